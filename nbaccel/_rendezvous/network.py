"""Chooses the addresses that a job listens on, as few as will work."""

import ctypes
import functools
import ipaddress
import os
import platform
import re
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch.distributed as dist

from nbaccel.errors import ConfigError

LOOPBACK = "127.0.0.1"
_EVERYWHERE = ""
_host_sources_lock = threading.Lock()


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
    with without_name_server(is_offline()):
        return dist.TCPStore(
            own_address(main),
            port,
            is_master=True,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=listener.detach(),
        )


@functools.cache
def is_offline() -> bool:
    """Whether the lookup fails that torch makes for each connection to a store on loopback."""
    try:
        socket.getnameinfo((f"::ffff:{LOOPBACK}", 0), socket.NI_NUMERICSERV)
    except OSError as error:
        return error.errno == socket.EAI_AGAIN
    return False


@contextmanager
def without_name_server(offline: bool) -> Iterator[None]:
    """If `offline`, have the C library look up hosts in /etc/hosts alone, for the block.

    torch connects to an IPv4 address in its IPv6 form, and asks for the name of that. No hosts
    file has it, so the question goes to a name server, for which torch waits and then warns.
    No other address avoids that: `::1` is missing from many containers, or from their hosts file.
    """
    usual = _host_sources() if offline else None
    if usual is None:
        yield
        return
    configure = ctypes.CDLL(None)["__nss_configure_lookup"]  # of <nss.h>
    with _host_sources_lock:
        try:
            configure(b"hosts", b"files")
            yield
        finally:
            configure(b"hosts", usual)


def needs_no_name_server(host: str) -> bool:
    """Whether `host` is an address, or a name that /etc/hosts has."""
    if _is_numeric(host):
        return True
    with suppress(OSError), without_name_server(offline=True):
        return bool(socket.getaddrinfo(host, 0))
    return False


def _host_sources() -> bytes | None:
    """Where glibc looks up hosts. `None` if that cannot be changed and then put back."""
    library, version = platform.libc_ver()
    if library != "glibc" or tuple(map(int, version.split(".")[:2])) < (2, 33):
        return None
    with suppress(OSError):
        text = Path("/etc/nsswitch.conf").read_bytes()
        if line := re.search(rb"(?m)^\s*hosts\s*:([^#\n]+)", text):
            return line[1].strip()
    return b"files dns"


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
