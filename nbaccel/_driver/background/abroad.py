"""Starts a run's agent on another machine, where it needs neither the kernel nor its link."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from nbaccel._driver import far
from nbaccel._driver.background import mirrors
from nbaccel._driver.far import FarPlan
from nbaccel._ipc.descriptors import Descriptor
from nbaccel._remote import chunks, machines, messages
from nbaccel._remote.links import Link, Watcher
from nbaccel._runs.folder import RunFolder
from nbaccel._runs.tunnel import Gather, Join, Submit
from nbaccel._targets.ssh import SSH
from nbaccel._worker.call import Call

_FOR_THE_GATEWAY = (
    *("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "LD_LIBRARY_PATH", "TMPDIR"),
    *(chunks.FOLDER, chunks.LIMIT, "XDG_CACHE_HOME"),
)
"""Of the variables that travel, the only ones that are stored."""


def hand_over(
    made: RunFolder, lock: Descriptor, plan: FarPlan, call: Call | None, timeout: float | None
) -> None:
    """`made` becomes the mirror of the run's folder there."""
    home, stand_in = plan.target._home(), plan.target._from_home()
    assert isinstance(home, SSH)
    with closing(home._lease(plan.startup)) as lease, far.watched() as watcher:
        links = lease.links(watcher, home._link_timeout)
        try:
            gathered = () if stand_in else _gather(links, plan, watcher)
            order = Submit(
                made.description, replace(plan, stand_in=stand_in), call, timeout, gathered
            )
            [path] = machines.ask({links[0]: order}, watcher)
        finally:
            links[0].stream.send(messages.Finish())
    made.mark("queued" if plan.is_scheduled else "running")
    mirrors.start(made, Descriptor(os.dup(lock.fileno())), _way_back(home, plan, path))


def _gather(links: Sequence[Link], plan: FarPlan, watcher: Watcher) -> list[str]:
    for link in links:  # The agents that stay are forks of these ones' servers.
        machines.update(link, link.code, plan.modules)
    offer = far.survey(links, replace(plan.settings, num_processes=plan.per_machine), watcher)
    if others := links[1:]:
        host, secret = far.main_address(plan, offer), os.urandom(32)
        gather = Gather(host, plan.settings.main_process_port or 0, secret)
        [port] = machines.ask({links[0]: gather}, watcher)
        joins = {link: Join(host, port, secret, number) for number, link in enumerate(others, 1)}
        machines.ask(joins, watcher)
    return [link.name for link in links]


def _way_back(home: SSH, plan: FarPlan, path: str) -> dict[str, Any]:
    route, variables = home._route(home._hosts[0]), plan.startup.environment
    return {
        "kind": "ssh",
        "name": route.name,
        "command": route.command,
        "python": route.remedy.python,
        "ssh": route.remedy.ssh,
        "environment": {name: variables[name] for name in _FOR_THE_GATEWAY if name in variables},
        "link_timeout": home._link_timeout,
        "folder": path,
    }
