"""Chooses the addresses that a job listens on, as few as will work."""

import ipaddress
import os
import socket
from contextlib import suppress

import psutil
import torch.distributed as dist

from nbaccel.errors import ConfigError

LOOPBACK = "127.0.0.1"
_EVERYWHERE = ""


def listening_address(main: str) -> str:
    """Where machine 0 listens, so that the others reach it as `main`."""
    if main == "localhost":
        return LOOPBACK
    # A name may mean another address on other machines: Debian gives its own 127.0.1.1.
    return main if _is_numeric(main) and is_this_machine(main) else _EVERYWHERE


def is_this_machine(host: str) -> bool:
    with suppress(OSError):
        for family, _, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family) as probe:
                probe.bind(address)
                return True
    return False


def bind(address: str, port: int) -> socket.socket:
    """A socket that holds `port`, or a free one for 0, and does not listen yet."""
    six = ":" in address or (address == _EVERYWHERE and socket.has_dualstack_ipv6())
    holder = socket.socket(socket.AF_INET6 if six else socket.AF_INET)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if six:
        holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    try:
        holder.bind((address, port))
    except OSError:
        holder.close()
        raise
    return holder


def serve(main: str, port: int) -> dist.TCPStore:
    """Host a store. torch's rendezvous in this process shares it, and so opens no other."""
    address = listening_address(main)
    try:
        listener = bind(address, port)
        listener.listen(socket.SOMAXCONN)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on port {port}: {error.strerror}. Choose another with "
            "--main_process_port or use_port, and check that only one machine is number 0."
        ) from None
    port = listener.getsockname()[1]
    return dist.TCPStore(
        own_address(main),
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def own_address(main: str) -> str:
    """How machine 0 reaches its own store."""
    return listening_address(main) or LOOPBACK


def interfaces(main: str) -> dict[str, str]:
    """The variables that put the ranks' own connections on an interface that works."""
    if main == "localhost" or is_loopback(main):
        name = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
        return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name}
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return {}
    with suppress(OSError):
        if not is_loopback(socket.gethostbyname(socket.gethostname())):
            return {}
    # gloo would offer the other machines a loopback address.
    source = _source_address(main)
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == source for entry in addresses):
            return {"GLOO_SOCKET_IFNAME": name}
    return {}


def _source_address(host: str) -> str | None:
    """This machine's address on the route to `host`. Connecting by UDP sends nothing."""
    with suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    return None


def _is_numeric(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    return _is_numeric(host) and ipaddress.ip_address(host).is_loopback
