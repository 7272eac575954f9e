"""Plans ranks on other machines, from a target and what its machines offer."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from nbaccel._config.settings import Settings
from nbaccel._display.view import View
from nbaccel._host import plan as local_plan
from nbaccel._host.plan import Origin, Plan
from nbaccel._job import reports
from nbaccel._remote import code, machines, messages, versions
from nbaccel._remote.links import Link, Startup, Watcher
from nbaccel._remote.messages import Offer
from nbaccel._rendezvous import network
from nbaccel._runtime import logs, sources
from nbaccel._runtime.devices import Devices
from nbaccel._serialization import inventory
from nbaccel._targets.base import Lease, LiveTarget, Target
from nbaccel._targets.sagemaker import SageMaker
from nbaccel.errors import ConfigError


@contextmanager
def watched() -> Iterator[Watcher]:
    """In the running cell."""
    view = View([0])
    try:
        yield view
    except KeyboardInterrupt:
        view.close(interrupted=True)
        raise reports.interruption("the ranks had not started.") from None
    except BaseException:
        view.close(failed=True)
        raise
    view.close()


@dataclass(frozen=True, kw_only=True, repr=False)
class FarPlan(Plan):
    """`ranks` counts those of all machines. It holds all that they take from the kernel."""

    target: LiveTarget
    startup: Startup
    code: code.Code
    modules: Sequence[str]
    was_counted: bool
    """Whether the user has said how many ranks each machine gets."""
    stand_in: LiveTarget | None = None
    """The same machines, as a supervisor that is not beside the kernel reaches them."""

    @property
    def is_scheduled(self) -> bool:
        return self.target._is_scheduled

    @property
    def per_machine(self) -> int:
        return self.ranks // self.target._machines

    @property
    def where(self) -> str:
        return f"{self.devices.type} ({self.target._label})"

    def lease(self) -> Lease:
        return (self.stand_in or self.target)._lease(self.startup, self.per_machine)

    def variables_now(self) -> dict[str, str]:
        """Those that travel. One that this kernel lacks stays as it was."""
        return self.target._variables(self.startup.environment)

    def settings_of(self, machine: int) -> Settings:
        return replace(self.settings, num_machines=self.target._machines, machine_rank=machine)


def check(target: object, settings: Settings) -> LiveTarget | SageMaker:
    if not isinstance(target, LiveTarget | SageMaker):
        raise ConfigError(
            f"on is {target!r:.80}. It takes a target, such as nbaccel.SSH('gpu1'), "
            "nbaccel.Slurm(...) or nbaccel.SageMaker(...)."
        )
    local_plan.require_outside_ranks()
    if settings.num_machines > 1:
        raise ConfigError(
            f"num_nodes is {settings.num_machines}, but with on= the target says how many machines "
            "there are. Leave out num_nodes and node_rank."
        )
    return target


def origin_for(target: Target) -> Origin:
    origin = Origin.now()
    return replace(origin, state=origin.state.for_another_machine(target._variables()))


def plan_for(target: LiveTarget, settings: Settings) -> FarPlan:
    """`settings.num_processes` is for each machine. Machines that are there are surveyed."""
    logs.configure()
    origin, asked = origin_for(target), settings.num_processes
    with_shell = sources.ipython_shell() is not None
    startup = Startup(
        origin.state.environment, arguments=(with_shell,), libraries=versions.in_use()
    )
    if (foreseen := target._foresee(asked)) is None:
        with closing(target._lease(startup)) as lease, watched() as watcher:
            offer = survey(lease.links(watcher, target._link_timeout), settings, watcher)
        foreseen = offer.ranks, offer.device_type
    total = foreseen[0] * target._machines
    return FarPlan(
        replace(settings, num_processes=total),
        Devices("cpu" if settings.cpu else foreseen[1]),
        total,
        origin=origin,
        target=target,
        startup=startup,
        code=code.collect(settings),
        modules=list(inventory.take().installed),
        was_counted=asked is not None,
    )


def survey(links: Sequence[Link], settings: Settings, watcher: Watcher) -> Offer:
    """The first machine's offer, which all must match."""
    offers: list[Offer] = machines.ask(dict.fromkeys(links, messages.Survey(settings)), watcher)
    first = offers[0]
    for link, offer in zip(links, offers, strict=True):
        if offer.device_type != first.device_type:
            raise ConfigError(
                f"{links[0].name} would train on {first.device_type}, and {link.name} on "
                f"{offer.device_type}. All machines need the same kind of device."
            )
        if offer.ranks != first.ranks:
            raise ConfigError(
                f"{links[0].name} has {first.ranks} devices, and {link.name} has {offer.ranks}. "
                "Each machine gets the same number of ranks, so give num_processes."
            )
    return first


def main_address(plan: FarPlan, offer: Offer) -> str:
    """Of the first machine, for the others."""
    if plan.target._machines == 1:
        return network.LOOPBACK
    return plan.settings.main_process_ip or offer.address
