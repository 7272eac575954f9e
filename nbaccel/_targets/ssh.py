"""`SSH`: machines that the system's OpenSSH can reach."""

import math
import os
import re
import shlex
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress

from nbaccel._remote import greeting, links, machines
from nbaccel._remote.links import Link, Route, Startup, Watcher
from nbaccel._remote.versions import Remedy
from nbaccel._targets.base import Env, Lease, LiveTarget, PathLike, shell_path, text
from nbaccel.errors import ConfigError, MachineError

_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=8",
    # As scp has them: what the user's config does for a login has no place here.
    *("ControlMaster=no", "ClearAllForwardings=yes", "RemoteCommand=none", "ForwardX11=no"),
)


class SSH(LiveTarget):
    """Machines that `ssh` logs in to without a prompt, for `notebook_launcher(..., on=...)`.

    Example:
        >>> far = nbaccel.SSH(["gpu1", "gpu2"], python="~/venv/bin/python")
        >>> model = notebook_launcher(train, num_processes=4, on=far)  # 4 on each machine

    Args:
        hosts: One or several, as you would give them to `ssh`: an alias, `user@host` or
            `ssh://user@host:port`. Rank 0 is on the first.
        python: The interpreter there, which has nbaccel and your libraries.
        ssh_config: A file for `ssh -F`, in place of your own.
        env: The environment variables that travel: a dict, or the names of the kernel's.
        workdir: The ranks' working folder, which is made if need be. By default the home folder.
        link_timeout: After how many seconds of silence a machine is lost.
    """

    def __init__(
        self,
        hosts: str | Iterable[str],
        python: PathLike = "python3",
        ssh_config: PathLike | None = None,
        env: Env = None,
        workdir: PathLike | None = None,
        *,
        link_timeout: float = 30.0,
    ) -> None:
        super().__init__(env, link_timeout)
        is_several = isinstance(hosts, Iterable) and not isinstance(hosts, str | bytes)
        self._hosts = tuple(map(_host, hosts if is_several else [hosts]))
        if not self._hosts:
            raise ConfigError("hosts is empty. Name at least one machine.")
        if twice := [host for host in self._hosts if self._hosts.count(host) > 1]:
            raise ConfigError(
                f"hosts has {twice[0]} twice. num_processes says how many ranks each machine gets."
            )
        self._python = text("python", python)
        self._workdir = None if workdir is None else text("workdir", workdir)
        self._config = None
        if ssh_config is not None:
            self._config = os.path.abspath(os.path.expanduser(text("ssh_config", ssh_config)))
            if not os.path.exists(self._config):
                raise ConfigError(f"ssh_config is {self._config}, and there is no such file.")

    def __repr__(self) -> str:
        return f"SSH({list(self._hosts)!r}, python={self._python!r})"

    @property
    def _machines(self) -> int:
        return len(self._hosts)

    @property
    def _label(self) -> str:
        return links.listed(self._hosts)

    def _lease(self, startup: Startup, ranks_each: int = 1) -> Lease:
        return _Lease([self._route(host) for host in self._hosts], startup, self._link_timeout)

    def _home(self) -> "SSH":
        return self

    def _command(self, host: str, line: str) -> list[str]:
        """Runs a line of shell there."""
        alive = (
            f"ServerAliveInterval={math.ceil(self._link_timeout / 2)}",
            "ServerAliveCountMax=3",
        )
        options = [word for option in (*_OPTIONS, *alive) for word in ("-o", option)]
        return [*self._ssh(), "-T", *options, "--", host, line]

    def _ssh(self) -> list[str]:
        return ["ssh", "-F", self._config] if self._config else ["ssh"]

    def _line(self) -> str:
        return f"exec {shell_path(self._python)} -c {shlex.quote(greeting.BOOTSTRAP)}"

    def _route(self, host: str) -> Route:
        command = self._command(host, self._line())
        return Route(host, command, self._remedy(host), self._workdir, without_prompts())

    def _remedy(self, host: str) -> Remedy:
        return Remedy(shell_path(self._python), [*self._ssh(), host])


def _host(given: object) -> str:
    host = text("A host", given)
    # ssh would take a leading dash for an option, and may put the name into a ProxyCommand.
    if not re.fullmatch(r"[\w\[][\w.@:/%+=\[\]-]*", host):
        raise ConfigError(f"{host!r} is not a host's name. Options for ssh go in ssh_config.")
    return host


def without_prompts() -> dict[str, str]:
    """ssh's own environment. BatchMode does not reach the ssh that connects to a jump host."""
    return {**os.environ, "SSH_ASKPASS_REQUIRE": "never", "SSH_ASKPASS": "false"}


_idle: dict[object, list[Link]] = {}
"""Agents without ranks, which make the next launch quick. Each ends by itself after a while."""
_lock = threading.Lock()
os.register_at_fork(after_in_child=_idle.clear)


class _Lease(Lease):
    def __init__(self, routes: Sequence[Route], startup: Startup, link_timeout: float) -> None:
        self._routes, self._startup, self._link_timeout = routes, startup, link_timeout
        self._links: dict[str, Link] = {}

    def _key(self, route: Route) -> object:
        variables = frozenset(self._startup.environment.items())
        return tuple(route.command), route.workdir, variables, self._startup.arguments

    def links(self, watcher: Watcher, patience: float) -> list[Link]:
        self.close()
        with _lock:
            for idle in _idle.values():
                for link in [each for each in idle if not each.stream.is_open]:
                    idle.remove(link)
                    link.close()
            waiting = {route.name: _idle.get(self._key(route)) for route in self._routes}
            self._links = {name: idle.pop() for name, idle in waiting.items() if idle}
        try:
            machines.greet(list(self._links.values()), patience, self._link_timeout, watcher)
        except MachineError:  # One has ended meanwhile, and none of them is open now.
            self._links = {}
        if missing := [route for route in self._routes if route.name not in self._links]:
            new = links.connect(missing, self._startup, watcher)
            self._links |= {link.name: link for link in new}
            machines.greet(new, patience, self._link_timeout, watcher)
        return [self._links[route.name] for route in self._routes]

    def close(self) -> None:
        with _lock:
            for route in self._routes:
                with suppress(KeyError):
                    _idle.setdefault(self._key(route), []).append(self._links.pop(route.name))
