"""`notebook_launcher`: runs a function on fresh ranks, and brings back what it returns."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType, MethodType
from typing import Any, Literal
from weakref import WeakSet

import torch

from nbaccel._display import surface
from nbaccel._driver import arguments, foreground
from nbaccel._driver.workers import WorkerGroup
from nbaccel._host import plan
from nbaccel._host.plan import Plan
from nbaccel._job import reports
from nbaccel._job.restarts import with_restarts
from nbaccel._runtime.topology import name_ranks
from nbaccel._serialization import unpacking
from nbaccel._serialization.packing import ToRanks
from nbaccel._serialization.payload import Payload
from nbaccel._serialization.shared_objects import SharedObjects
from nbaccel._worker.call import Call, Returned
from nbaccel._worker.writes import may_hold_results
from nbaccel.errors import DeadlockError, NbaccelError, RankError

_warned_about: WeakSet[torch.nn.Module] = WeakSet()
_warned_about_writes: set[tuple[str, int]] = set()


def notebook_launcher(
    function: Callable[..., Any],
    args: Sequence[Any] = (),
    num_processes: int | None = None,
    mixed_precision: str | None = None,
    use_port: str | int | None = None,
    master_addr: str | None = None,
    node_rank: int | None = None,
    num_nodes: int | None = None,
    rdzv_backend: str | None = None,
    rdzv_endpoint: str = "",
    rdzv_conf: Mapping[str, Any] | None = None,
    rdzv_id: str = "none",
    max_restarts: int | None = None,
    monitor_interval: float = 0.1,
    log_line_prefix_template: str | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    results: Literal["main", "all"] = "main",
    timeout: float | None = None,
) -> Any:
    """Call `function(*args, **kwargs)` on several ranks, and return rank 0's value.

    An argument that is left out comes from the widget, the environment or the config file.

    Example:
        >>> model = notebook_launcher(train, (8,), num_processes=2)

    Args:
        function: Any callable. It is pickled, with the notebook's variables that it uses.
        args: Its positional arguments, of which each rank gets a copy.
        num_processes: Ranks on this machine. By default one for each device, and one on a CPU.
        mixed_precision: The default of each `Accelerator` in the ranks: "no", "fp16", "bf16" or
            "fp8".
        use_port: Where the ranks meet. By default a free port, or 29500 on several machines.
        master_addr: The address of machine 0. One machine always uses loopback.
        node_rank: This machine's number, from 0.
        num_nodes: How many machines make the same call. Each returns its own ranks' values.
        rdzv_backend: "static", or "c10d" to number the machines as they arrive.
        rdzv_endpoint: `master_addr` and `use_port` as one `host:port`.
        rdzv_conf: `{"timeout": seconds}` to wait for the other machines.
        rdzv_id: A name on which all machines must agree.
        max_restarts: How many more times to call the function, on new ranks, after a failure.
        monitor_interval: Accepted for Accelerate's sake. A failure is noticed at once.
        log_line_prefix_template: The label of a rank's lines, such as `"[${rank}] "`.
        kwargs: The function's keyword arguments.
        results: "all" returns a list with each rank's value.
        timeout: Seconds after which to give up, and show where each rank is.

    Returns:
        What the function returned, with its tensors on the CPU and its models unwrapped.

    Raises:
        RankError: A rank raised an exception, or died.
        DeadlockError: No rank could proceed.
        LaunchTimeoutError: `timeout` passed, or a machine never arrived.
        TransferError: The function or an argument cannot be pickled.
        ConfigError: An argument asks for something that cannot be done.
    """
    try:
        kwargs = {} if kwargs is None else kwargs
        arguments.check_call(function, args, kwargs)
        arguments.check_results(results)
        arguments.check_seconds("monitor_interval", monitor_interval)
        if timeout is not None:
            arguments.check_seconds("timeout", timeout)
        settings = arguments.settings(
            num_processes,
            rdzv_endpoint,
            rdzv_conf,
            mixed_precision=mixed_precision,
            main_process_port=use_port,
            main_process_ip=master_addr,
            machine_rank=node_rank,
            num_machines=num_nodes,
            rdzv_backend=rdzv_backend,
            max_restarts=max_restarts,
        )
        elect = settings.rdzv_backend == "c10d" and node_rank is None and not settings.machine_rank
        launch = Launch(
            plan.for_settings(settings),
            results == "all",
            timeout,
            log_line_prefix_template,
            str(rdzv_id),
            elect,
        )
        return launch.run(function, args, kwargs)
    except (NbaccelError, KeyboardInterrupt) as error:
        # Our frames would tell the user nothing, and would keep the launch's memory alive.
        error.__suppress_context__ = True
        raise error.with_traceback(None)  # noqa: B904


def debug_launcher(
    function: Callable[..., Any], args: Sequence[Any] = (), num_processes: int = 2
) -> Any:
    """`notebook_launcher` on the CPU, whatever devices there are.

    Args:
        function: What each rank calls.
        args: Its positional arguments.
        num_processes: How many ranks.

    Returns:
        Rank 0's value.
    """
    arguments.check_call(function, args, {})
    settings = replace(arguments.settings(num_processes, num_machines=1), cpu=True, strategy=None)
    return Launch(plan.for_settings(settings)).run(function, args, {})


@dataclass(frozen=True)
class Launch:
    plan: Plan
    all_results: bool = False
    timeout: float | None = None
    prefix_template: str | None = None
    run_id: str = "none"
    elect: bool = False

    def run(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        shared = SharedObjects()
        payload, watched = _pack(
            function, args, kwargs, shared, self.plan.settings.num_processes or 1
        )
        allowed = self.plan.settings.max_restarts

        def announce(restart: int, error: Exception) -> None:
            cause = str(error).splitlines()[0]
            surface.current().note(f"Restart {restart} of {allowed}, after: {cause}")

        try:
            returned = with_restarts(partial(self._attempt, payload, shared), allowed, announce)
        except (RankError, DeadlockError) as error:
            if allowed:
                reports.extend(error, f"All {allowed + 1} attempts failed; this was the last.")
            raise
        values = [_open(each, rank, shared) for rank, each in returned.items()]
        if all(value is None for value in values):
            _mention_lost_training(returned, shared)
        _mention_lost_writes(returned, watched)
        return values if self.all_results else values[0]

    def _attempt(
        self, payload: Payload, shared: SharedObjects, restarts: int
    ) -> dict[int, Returned]:
        group = WorkerGroup(replace(self.plan, restarts=restarts), shared, self.run_id, self.elect)
        try:
            with foreground.attend(group, prefix_template=self.prefix_template) as cell:
                wanted = group.ranks if self.all_results else group.ranks[:1]
                tasks = {rank: Call(payload, rank in wanted) for rank in group.ranks}
                try:
                    values = cell.run_with_other_machines(tasks, self.timeout)
                    returned = self._wanted_results(cell, values)
                except (NbaccelError, KeyboardInterrupt) as error:
                    if damage := _damage(group):
                        reports.extend(error, damage)
                    if busy := [state.rank for state in group.busy if state.ready]:
                        reports.extend(error, f"Still busy, and being ended: {name_ranks(busy)}.")
                    cell.drive(group.abandon())
                    raise
                if killed := cell.drive(group.stop()):
                    cell.view.note(
                        f"Ended {name_ranks(killed)}, which had returned but was kept from "
                        "exiting by a thread or an exit handler."
                    )
        finally:
            if not group.lingers:
                group.close()
        return returned

    def _wanted_results(
        self, cell: foreground.Foreground, values: Mapping[int, Returned | None]
    ) -> dict[int, Returned]:
        """The first is the launch's result. After a caught interrupt it may not be rank 0's."""
        group = cell.group
        returned = {rank: values[rank] or Returned(None, ()) for rank in group.ranks}
        first, note = group.ranks[0], _damage(group)
        if not self.all_results:
            if group[first].device.damaged and returned[first].payload:
                whole = (r for r in returned if returned[r].payload and not group[r].device.damaged)
                if (first := next(whole, -1)) < 0:
                    raise reports.interruption("no rank returned a result that can be trusted.")
                note += f" This is the result of rank {first}."
            others = {r: replace(each, payload=None) for r, each in returned.items() if r != first}
            returned = {first: returned[first], **others}
        if note:
            cell.view.note(note)
        return returned


def _damage(group: WorkerGroup) -> str:
    return reports.damage({s.rank: s.device for s in group.states if s.death is None})


def _pack(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    shared: SharedObjects,
    ranks: int,
) -> tuple[Payload, dict[str, Any]]:
    """Also gives, by name, the values into which the function may write its results."""
    packer = _Noting(vars(sys.modules["__main__"]), shared, ranks)
    name = getattr(function, "__name__", "")
    packer.add(name if name.isidentifier() else "function", function)
    packer.add("args", tuple(args))
    packer.add("kwargs", dict(kwargs))
    given = {f"args[{i}]": v for i, v in enumerate(args)} | {**kwargs}
    if isinstance(function, partial):
        given |= {f"function.args[{i}]": v for i, v in enumerate(function.args)} | function.keywords
    elif isinstance(function, MethodType):
        given["self"] = function.__self__
    variables = {id(v): name for name, v in list(packer.namespace.items()) if name[0] != "_"}
    candidates = packer.used | {variables.get(id(v), name): v for name, v in given.items()}
    watched = {name: value for name, value in candidates.items() if may_hold_results(value)}
    packer.add("variables", watched)
    return packer.finish(), watched


class _Noting(ToRanks):
    """Notes the models that it packs, and the variables that the cells' functions use."""

    def __init__(self, namespace: dict[str, Any], shared: SharedObjects, ranks: int) -> None:
        super().__init__(namespace, shared, ranks)
        self.used: dict[str, Any] = {}

    def globals_to_pack(self, used: dict[str, Any]) -> dict[str, Any]:
        self.used.update(used)
        return used

    def reduce_definition(self, value: Any) -> Any:
        if type(value) is FunctionType and value.__globals__ is self.namespace:
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                with suppress(ValueError):  # it is empty
                    self.used.setdefault(name, cell.cell_contents)
        return super().reduce_definition(value)

    def unwrapped(self, value: Any) -> Any:
        inner = super().unwrapped(value)
        if inner is value and issubclass(type(value), torch.nn.Module):
            self.introduce(value)
        return inner


def _open(returned: Returned, rank: int, shared: SharedObjects) -> Any:
    if returned.payload is None:
        return None
    value, missing = unpacking.in_kernel(returned.payload, shared, "result")
    if missing:
        surface.current().note(unpacking.describe(missing, f"rank {rank}'s result"))
    return value


def _mention_lost_training(returned: Mapping[int, Returned], shared: SharedObjects) -> None:
    tokens = {token for each in returned.values() for token in each.trained}
    models = [shared[token] for token in tokens if token in shared]
    if any(model not in _warned_about for model in models):
        _warned_about.update(models)
        surface.current().note(
            "The ranks trained their own copies of the model, and the kernel's copy is unchanged. "
            "To get the trained one, end the function with `return model`, and write "
            "`model = notebook_launcher(...)`."
        )


def _mention_lost_writes(returned: Mapping[int, Returned], watched: Mapping[str, Any]) -> None:
    lost = {name for each in returned.values() for name in each.written}
    lost -= {name for each in returned.values() if each.payload for name in each.brought}
    names = sorted(n for n in lost if (n, id(watched[n])) not in _warned_about_writes)
    if names:
        _warned_about_writes.update((name, id(watched[name])) for name in names)
        surface.current().note(
            f"The ranks wrote into their own copies of {', '.join(f'`{n}`' for n in names)}, and "
            "the kernel's are unchanged. Return what you need from the function: "
            "`notebook_launcher` gives rank 0's value, or every rank's with `results=\"all\"`."
        )
