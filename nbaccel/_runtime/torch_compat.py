"""Every private name of torch that nbaccel uses. Each has a contract test.

A torch that lacks one still imports, and using that name raises an error that names it. Where
nbaccel can do without one, the docstring says what is lost.
"""

import ctypes
import functools
import logging
import pickle
import pkgutil
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed import distributed_c10d as c10d

from nbaccel.errors import NbaccelError


def _lacking(name: str) -> NbaccelError:
    return NbaccelError(
        f"nbaccel needs `{name}`, which torch {torch.__version__} does not have. "
        "Upgrade nbaccel, or install a torch from 2.8 to 2.13."
    )


@functools.cache
def _do_without(name: str, loss: str) -> None:
    logging.getLogger(__name__).warning("torch %s has no `%s`: %s", torch.__version__, name, loss)


def _get(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise _lacking(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}") from None


def _set(owner: Any, name: str, value: Any) -> None:
    _get(owner, name)  # or this would add an attribute that torch never reads
    setattr(owner, name, value)


def _attribute(name: str) -> Callable[[Any], Any]:
    return lambda owner: _get(owner, name)


def _method(name: str) -> Callable[..., Any]:
    return lambda owner, *args: _get(owner, name)(*args)


def _global(path: str) -> Any:
    """A function or class of torch's, or else a class that raises when it is called."""

    def refuse(*_args: Any, **_kwargs: Any) -> None:
        raise _lacking(path.replace(":", "."))

    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return type(path, (), {"__new__": refuse})


# Process groups

backend_on = _method("_get_backend")
devices_of = _attribute("_device_types")
sequence_number = _method("_get_sequence_number_for_group")
default_group = _global("torch.distributed.distributed_c10d:_get_default_group")
store_of = _global("torch.distributed.distributed_c10d:_get_process_group_store")
unawaited_functional_calls = _global("torch._C._distributed_c10d:_get_work_registry_size")
graph_task_id = _global("torch._C:_current_graph_task_id")
"""-1 outside a backward pass."""
flatten_mesh = _method("_flatten")
"""Gives a `DeviceMesh` a name for several of its dimensions together."""
FLAT_COLLECTIVES = ("_allgather_base", "_reduce_scatter_base")
"""Methods of `ProcessGroup`. Newer releases have public names for them."""
GROUP_MAKER = "_new_process_group_helper"
"""The function on the stack of a rank that waits for the members of a new group."""


def coalescing_methods() -> list[str]:
    """The methods of `ProcessGroup` that start and end a batch of calls."""
    return [_get(c10d.ProcessGroup, f"_{edge}_coalescing").__name__ for edge in ("start", "end")]


def live_groups() -> list[c10d.ProcessGroup]:
    return list(_get(_get(c10d, "_world"), "pg_map"))


def groups_named() -> int:
    """The count that names the next group, also on ranks that are not its members."""
    return int(_get(_get(c10d, "_world"), "group_count"))


def restart_group_names() -> None:
    _set(_get(c10d, "_world"), "group_count", 0)


def find_default_group_with(find: Callable[[], c10d.ProcessGroup]) -> None:
    _set(c10d, "_get_default_group", find)


checked_backend = _global("torch._C._distributed_c10d:_ProcessGroupWrapper")
"""Given a back end and a gloo one, on which it compares each collective call before making it."""


def check_backends_with(make: Callable[..., Any]) -> None:
    """Have torch's debug mode call `make`, with keywords, for each back end of a new group."""
    _set(c10d, "_create_process_group_wrapper", make)


def flight_record(
    source: str, entries: bool, only_active: bool = True, stacks: bool = False
) -> dict[str, Any]:
    """The record of a back end, or gloo's for `"fr"`. Where torch keeps none, it is empty."""
    name = f"_dump_{source}_trace"
    try:
        data = getattr(torch._C._distributed_c10d, name)(entries, stacks, only_active)
        return dict(pickle.loads(data))
    except (AttributeError, TypeError):
        _do_without(name, "some deadlocks will not be detected.")
    except RuntimeError:
        pass
    return {}


def set_native_log_level(level: int) -> int:
    """Returns the level before. torch offers only a variable, which it reads as it loads."""
    try:
        flag = ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level")
    except (OSError, ValueError):
        _do_without("FLAGS_caffe2_log_level", "it may log each call that is cut short.")
        return level
    before, flag.value = flag.value, level
    return before


# DistributedDataParallel

DDP_IGNORES = "_ddp_params_and_buffers_to_ignore"
"""A model's list of the names that DDP leaves alone."""
check_reducer_finalized = _method("_check_reducer_finalized")
remove_autograd_hooks = _method("_remove_autograd_hooks")
has_rebuilt_buckets = _attribute("_has_rebuilt_buckets")
empty_buckets = _method("_get_zeros_like_grad_buckets")
bucket_rebuilder = _attribute("_rebuild_buckets")
"""A reducer's method, for the caller to call: it waits for the other ranks."""
DDP_BUFFER_SYNC = "_sync_module_buffers"
"""The method in which a forward pass waits for rank 0's buffers. Without it, that is not timed."""
LoaderIterator = _global("torch.utils.data.dataloader:_BaseDataLoaderIter")


def after_backward(callback: Callable[[], object]) -> None:
    """In a backward pass: call it at the end, after the callbacks that are queued already."""
    _get(torch.autograd.Variable, "_execution_engine").queue_callback(callback)


def renew_autograd_engine() -> None:
    """After a fork, torch builds a new engine at its first use, with no lock. This is such a use.

    Left to two threads' first backward passes, one could destroy the engine that the other runs.
    """
    _get(torch.autograd.Variable, "_execution_engine").is_checkpoint_valid()


def set_rebuilt_buckets(ddp: nn.Module, value: bool) -> None:
    _set(ddp, "_has_rebuilt_buckets", value)


def take_comm_hooks(ddp: nn.Module) -> list[tuple[Any, Any]]:
    """Make `ddp` forget its communication hooks, and return each with its state."""
    hooks, ddp._comm_hooks = list(_get(ddp, "_comm_hooks")), []  # type: ignore[assignment]
    return hooks


# Modules

MODULE_TABLES = PARAMETERS, _, CHILDREN = ("_parameters", "_buffers", "_modules")
"""The attributes under which a module keeps its parameters, buffers and children."""
own_parameters, own_buffers, own_children = map(_attribute, MODULE_TABLES)
unsaved_buffers = _attribute("_non_persistent_buffers_set")
apply_to_tensors = _method("_apply")
VERSIONS = "_metadata"
"""The attribute of a state dict that holds its modules' versions."""
EXTRA_STATE = "_extra_state"


def has_own_loader(module: nn.Module) -> bool:
    """Whether `module` may do more with a state dict than copy it."""
    # The normalisation layers have one only to fill in a counter that old files lack.
    kinds = type(module), nn.Module, nn.BatchNorm1d
    loader, *usual = (_get(kind, "_load_from_state_dict") for kind in kinds)
    return loader not in usual or bool(_get(module, "_load_state_dict_pre_hooks"))


def parametrize_again(module: Any) -> None:
    """Give a plain module that has `parametrizations` the class and properties that use them."""
    _get(nn.utils.parametrize, "_inject_new_class")(module)
    for name in module.parametrizations:
        _get(nn.utils.parametrize, "_inject_property")(module, name)


# torch.compile

LAZY_IMPORTS = ("torch._dynamo", "torch.profiler._cupti_monitor")
"""What an optimizer and its step import at their first use, if this torch has it."""
COMPILER_WRAPPERS = "torch._dynamo.eval_frame"


def uncompiled(value: Any) -> Any:
    """The module inside one that `torch.compile` returned, or else `value`."""
    compiler = sys.modules.get(COMPILER_WRAPPERS)  # Nothing is compiled until it is imported.
    if compiler is not None and issubclass(type(value), _get(compiler, "OptimizedModule")):
        return _get(value, "_orig_mod")
    return value


def is_compiled(module: nn.Module) -> bool:
    return _get(module, "_compiled_call_impl") is not None or "_orig_mod" in own_children(module)


def call_uncompiled(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def set_compiled_call(module: nn.Module, call: Callable[..., Any] | None) -> None:
    _get(module, "_call_impl")
    _set(module, "_compiled_call_impl", call)


def inner_call(module: nn.Module) -> Callable[..., Any]:
    """What calling `module` runs now, hooks included. `set_compiled_call` replaces it."""
    call: Callable[..., Any] = _get(module, "_compiled_call_impl") or _get(module, "_call_impl")
    return call


def finish_fsdp_backward(root: nn.Module) -> None:
    """What FSDP does as a backward pass ends: it reduces the gradients that it has kept back."""
    _get(_get(root, "_get_fsdp_state")(), "_root_post_backward_final_callback")()


def assumed_devices() -> dict[str, int]:
    """By type, the device that the compiler takes for the current one without asking a driver."""
    home = _global("torch._dynamo.device_interface")
    found: dict[str, int] = _get(home, "caching_worker_current_devices")
    return found


# Tensors

TorchDispatchMode: Any = _global("torch.utils._python_dispatch:TorchDispatchMode")
FakeTensorMode = _global("torch._subclasses.fake_tensor:FakeTensorMode")
no_torch_function = _global("torch._C:_disabled_torch_function_impl")
wrapper_subclass = _global("torch:Tensor._make_wrapper_subclass")
preserve_versions = _global("torch.autograd.grad_mode:_unsafe_preserve_version_counter")
is_view = _method("_is_view")
uncoalesced_indices, uncoalesced_values = _method("_indices"), _method("_values")
schema = _attribute("_schema")


def quantized(integers: torch.Tensor, *scheme: Any) -> Any:
    """From its integers, scales, zero points and any axis: rounding again would not be exact."""
    kind = "tensor" if len(scheme) == 2 else "channel"
    return _get(torch, f"_make_per_{kind}_quantized_tensor")(integers, *scheme)


def untyped(storage: Any) -> Any:
    """The public ways to and from a `TypedStorage` warn that it is deprecated."""
    return _get(storage, "_untyped_storage") if type(storage) is torch.TypedStorage else storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    try:
        return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
    except TypeError:
        raise _lacking("TypedStorage(_internal=True)") from None


def print_options() -> dict[str, Any]:
    """Those in force, to read or to change. Without them, ranks print with torch's defaults."""
    try:
        return vars(torch._tensor_str.PRINT_OPTS)
    except AttributeError:
        _do_without("_tensor_str.PRINT_OPTS", "set_printoptions does not reach the ranks.")
        return {}


# Optimizers, schedulers and loaders

overflow_by_device = _method("_found_inf_per_device")


def unscales_by_itself(optimizer: Any) -> bool:
    """Whether it is a fused optimizer. One that does not say so costs a wait at each fp16 step."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def last_scheduler(scheduler: Any) -> Any:
    """The last part of a `SequentialLR`, or else the scheduler, which then may raise at its end."""
    return getattr(scheduler, "_schedulers", [scheduler])[-1]


def set_last_lr(scheduler: Any, rates: list[float]) -> None:
    _set(scheduler, "_last_lr", rates)


def watch_steps(optimizer: Any) -> None:
    """Mark `step` as a new scheduler would. If the marks change, schedulers warn needlessly."""
    if hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        return
    reference, plain = weakref.ref(optimizer), type(optimizer).step

    @functools.wraps(plain)
    def step(*args: Any, **kwargs: Any) -> Any:
        vars(reference())["_opt_called"] = True
        return plain(reference(), *args, **kwargs)

    vars(step)["_wrapped_by_lr_sched"] = True
    optimizer.step = step


WORKER_ITERATOR = "_iterator"
"""Where a loader with `persistent_workers` keeps them."""


def kept_workers(loader: Any) -> list[Any]:
    """The loader's persistent workers. A dead one that is not found here fails the next epoch."""
    return list(getattr(getattr(loader, WORKER_ITERATOR, None), "_workers", ()))


# Devices


def count_gpus_without_driver() -> int:
    """How many GPUs NVML or AMD SMI sees under the present mask, or -1 if it cannot tell."""
    name = "_device_count_amdsmi" if torch.version.hip else "_device_count_nvml"
    if not hasattr(torch.cuda, name):
        _do_without(f"cuda.{name}", "counting the GPUs takes a new process.")
        return -1
    return int(getattr(torch.cuda, name)())


def xla_has_started() -> bool:
    native = sys.modules.get("_XLAC")
    return native is not None and bool(_get(native, "_xla_runtime_is_initialized")())
