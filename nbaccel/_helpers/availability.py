"""The `is_*_available` family: whether a package is installed, or a kind of device is here."""

import os
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch

from nbaccel._helpers.versions import compare_versions
from nbaccel._runtime import devices

_DISTRIBUTIONS = {
    "mlflow": ("mlflow", "mlflow-skinny"),
    "pynvml": ("pynvml", "nvidia-ml-py"),
    "triton": ("triton", "triton-xpu", "pytorch-triton"),
}


def _installed(module: str, min_version: str | None = None) -> bool:
    """Being importable is not enough: a folder of runs named `wandb` is too."""
    if find_spec(module) is not None:
        for name in _DISTRIBUTIONS.get(module, [module]):
            with suppress(ModuleNotFoundError):
                return compare_versions(name, ">=", min_version or "0.dev0")
    return False


def _has_device(kind: str, plugin: str | None, check_device: bool = False) -> bool:
    """`plugin` is the package that adds `kind` to torch."""
    try:
        if plugin:
            import_module(plugin)
        return bool(getattr(torch, kind).is_available())
    except (ImportError, AttributeError, RuntimeError):
        return False


is_4bit_bnb_available = partial(_installed, "bitsandbytes", "0.39")
is_8bit_bnb_available = partial(_installed, "bitsandbytes", "0.37.2")
is_aim_available = partial(_installed, "aim")
is_amdsmi_available = partial(_installed, "amdsmi")
is_bnb_available = partial(_installed, "bitsandbytes")
is_boto3_available = partial(_installed, "boto3")
is_clearml_available = partial(_installed, "clearml")
is_comet_ml_available = partial(_installed, "comet_ml")
is_datasets_available = partial(_installed, "datasets")
is_deepspeed_available = partial(_installed, "deepspeed")
is_dvclive_available = partial(_installed, "dvclive")
is_fp8_available = partial(_installed, "torchao")
is_import_timer_available = partial(_installed, "import_timer")
is_lomo_available = partial(_installed, "lomo_optim")
is_matplotlib_available = partial(_installed, "matplotlib")
is_mlflow_available = partial(_installed, "mlflow")
is_numpy_available = partial(_installed, "numpy")
is_pandas_available = partial(_installed, "pandas")
is_peft_available = partial(_installed, "peft")
is_pynvml_available = partial(_installed, "pynvml")
is_pytest_available = partial(_installed, "pytest")
is_sagemaker_available = partial(_installed, "sagemaker")
is_schedulefree_available = partial(_installed, "schedulefree")
is_swanlab_available = partial(_installed, "swanlab")
is_tensorboard_available = partial(_installed, "tensorboard")
is_timm_available = partial(_installed, "timm")
is_torchao_available = partial(_installed, "torchao")
is_torchdata_available = partial(_installed, "torchdata")
is_torchdata_stateful_dataloader_available = partial(_installed, "torchdata", "0.8")
is_torchvision_available = partial(_installed, "torchvision")
is_tqdm_available = partial(_installed, "tqdm")
is_trackio_available = partial(_installed, "trackio")
is_transformer_engine_available = partial(_installed, "transformer_engine")
is_transformers_available = partial(_installed, "transformers")
is_triton_available = partial(_installed, "triton")
is_wandb_available = partial(_installed, "wandb")

is_hpu_available = partial(_has_device, "hpu", "habana_frameworks.torch")
is_mlu_available = partial(_has_device, "mlu", "torch_mlu")
is_mps_available = partial(_has_device, "mps", None)
is_musa_available = partial(_has_device, "musa", "torch_musa")
is_neuron_available = partial(_has_device, "neuron", "torch_neuronx")
is_npu_available = partial(_has_device, "npu", "torch_npu")
is_sdaa_available = partial(_has_device, "sdaa", "torch_sdaa")
is_xpu_available = partial(_has_device, "xpu", None)


def is_cuda_available() -> bool:
    return devices.detect().type == "cuda"  # which, unlike torch's check, starts no driver


def is_rocm_available() -> bool:
    return torch.version.hip is not None and is_cuda_available()


def is_torch_xla_available(check_is_tpu: bool = False, check_is_gpu: bool = False) -> bool:
    if not _installed("torch_xla"):
        return False
    kinds = ["TPU"] * check_is_tpu + ["GPU", "CUDA"] * check_is_gpu
    return not kinds or import_module("torch_xla.runtime").device_type() in kinds


def is_bf16_available(ignore_tpu: bool = False) -> bool:
    if is_torch_xla_available(check_is_tpu=True):
        return not ignore_tpu
    module = torch.get_device_module(devices.detect().type)
    return not hasattr(module, "is_bf16_supported") or bool(module.is_bf16_supported())


def is_fp16_available() -> bool:
    return True


def is_megatron_lm_available() -> bool:
    return False  # nbaccel cannot use it, installed or not


def is_rich_available() -> bool:
    asked = os.environ.get("ACCELERATE_ENABLE_RICH", "").lower()
    return asked in ("1", "true", "yes", "on") and _installed("rich")


def is_torch_distributed_available() -> bool:
    return torch.distributed.is_available()


def is_xccl_available() -> bool:
    return torch.distributed.is_xccl_available()


if not TYPE_CHECKING:  # A type checker would read it as empty.
    __all__ = [name for name in globals() if name.startswith("is_")]
