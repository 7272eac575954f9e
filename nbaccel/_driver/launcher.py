"""`notebook_launcher`: runs a function on fresh ranks, and brings back what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from nbaccel._driver import arguments
from nbaccel._driver.launch import Launch
from nbaccel._driver.tracebacks import without_inner_frames
from nbaccel._host import plan
from nbaccel._targets.base import LiveTarget, Target
from nbaccel.errors import ConfigError


@without_inner_frames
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
    background: bool = False,
    name: str | None = None,
    on: Target | None = None,
) -> Any:
    """Call `function(*args, **kwargs)` on several ranks, and return rank 0's value.

    An argument that is left out comes from the widget, the environment or the config file.

    Example:
        >>> model = notebook_launcher(train, (8,), num_processes=2)

    Args:
        function: Any callable. It is pickled, with the notebook's variables that it uses.
        args: Its positional arguments, of which each rank gets a copy.
        num_processes: Ranks on each machine. By default one for each device, and one on a CPU.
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
        background: Return a `Run` at once. It goes on when the kernel has ended.
        name: By which `attach` finds a background run. By default the function's, with a number.
        on: Other machines to run on, in place of this one: an `SSH`, a `Slurm` or a `SageMaker`.

    Returns:
        What the function returned, with its tensors on the CPU and its models unwrapped.

    Raises:
        RankError: A rank raised an exception, or died.
        DeadlockError: No rank could proceed.
        LaunchTimeoutError: `timeout` passed, or a machine never arrived.
        TransferError: The function or an argument cannot be pickled.
        ConfigError: An argument asks for something that cannot be done.
        MachineError: A machine of `on` cannot be reached, or its scheduler refuses the job.
    """
    kwargs = {} if kwargs is None else kwargs
    arguments.check_call(function, args, kwargs)
    arguments.check_results(results)
    arguments.check_seconds("monitor_interval", monitor_interval)
    if timeout is not None:
        arguments.check_seconds("timeout", timeout)
    if name is not None and not background:
        raise ConfigError("Only a background run has a name. Pass background=True as well.")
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
    how = (results == "all", timeout, log_line_prefix_template)
    if on is None:
        launch = Launch(plan.for_settings(settings), *how, str(rdzv_id), elect)
    else:
        from nbaccel._driver import far, far_launch

        target = far.check(on, settings)
        if not isinstance(target, LiveTarget):
            from nbaccel._driver.background import batches

            run = batches.submit(target, settings, how, function, args, kwargs, name, background)
            return run if background else batches.await_result(run, target)
        launch = far_launch.FarLaunch(far.plan_for(target, settings), *how)
    if background:
        from nbaccel._driver.background import submitting

        return submitting.launch(launch, function, args, kwargs, name)
    return launch.run(function, args, kwargs)


@without_inner_frames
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
