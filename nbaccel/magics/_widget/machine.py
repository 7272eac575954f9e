"""What this machine is, and which of the widget's choices cannot work on it."""

import functools
import os
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from nbaccel._config.settings import Settings
from nbaccel._driver.launch import Launch
from nbaccel._engine import fp8
from nbaccel._host import plan
from nbaccel._host.gpus import visible
from nbaccel._runtime import sources
from nbaccel._strategies.xla import chips


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int = 0
    has_bf16: bool = True
    has_fp8: bool = False


@dataclass(frozen=True)
class Machine:
    platform: str
    cores: int
    gpus: tuple[Gpu, ...] = ()
    tpu_cores: int = 0
    libraries: frozenset[str] = frozenset()
    """Those of the optional ones that are installed."""

    def describe(self) -> str:
        names = [
            f"{g.name} ({g.memory / 2**30:.0f} GiB)" if g.memory else g.name for g in self.gpus
        ]
        found = [
            f"{names.count(name)} \N{MULTIPLICATION SIGN} {name}" for name in dict.fromkeys(names)
        ]
        found += [f"a TPU with {_count(self.tpu_cores, 'core')}"] * bool(self.tpu_cores)
        listed = ", ".join(found) or "no GPU or TPU"
        return f"{self.platform}: {listed}, {_count(self.cores, 'CPU core')}"

    def precisions(self, gpu_ids: tuple[int, ...]) -> dict[str, str | None]:
        """Each choice, with the reason if it cannot work on these GPUs."""
        gpus = [self.gpus[index] for index in gpu_ids]
        old = next((gpu.name for gpu in gpus if not gpu.has_bf16), None)
        can_fp8 = bool(gpus) and all(gpu.has_fp8 for gpu in gpus)
        return {
            "no": None,
            "fp16": "a TPU computes in bf16" if self.tpu_cores else None,
            "bf16": old and f"the {old} has no native bf16, so use fp16",
            "fp8": self._lacks("torchao")
            if can_fp8
            else "it needs an L4, H100, MI300 or newer GPU",
        }

    def strategies(self) -> dict[str, str | None]:
        on_tpu = "it does not run on a TPU" if self.tpu_cores else None
        return {
            "ddp": on_tpu,
            "fsdp": on_tpu,
            "deepspeed": on_tpu or self._lacks("deepspeed"),
            "xla": self._lacks("torch_xla") if self.tpu_cores else "there is no TPU here",
        }

    def process_counts(self, gpu_ids: tuple[int, ...], shared: bool = False) -> list[int]:
        if self.tpu_cores:
            return sorted({1, self.tpu_cores})
        most = len(gpu_ids) if gpu_ids and not shared else min(max(self.cores, 8), 64)
        return list(range(1, most + 1))

    def _lacks(self, library: str) -> str | None:
        return None if library in self.libraries else f"it needs `pip install {library}`"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def platform() -> str:
    # Kaggle's image is built on Colab's, and has its variables too.
    if os.environ.get("KAGGLE_KERNEL_RUN_TYPE"):
        return "Kaggle"
    return (
        "Colab" if type(sources.ipython_shell()).__module__.startswith("google.colab") else "Local"
    )


def survey() -> Machine:
    """It initialises no device in this process."""
    libraries = frozenset(filter(find_spec, ("deepspeed", "torchao", "torch_xla")))
    tpu = chips.on_bus()
    if "torch_xla" in libraries and chips.are_wanted(Settings()):
        tpu = chips.available()
    found = visible()
    gpus = tuple(Gpu(found.type.upper()) for _ in found.indices)
    if found.type == "cuda":
        gpus = _cuda_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))
    return Machine(platform(), os.cpu_count() or 1, gpus, tpu.cores, libraries)


@functools.cache
def _cuda_gpus(_visible: str | None) -> tuple[Gpu, ...]:
    # Asking for a GPU's name starts the driver, so a worker does it.
    found: tuple[Gpu, ...] = Launch(plan.for_settings(Settings(1, cpu=True))).run(_ask_cuda, (), {})
    return found


def _ask_cuda() -> tuple[Gpu, ...]:
    return tuple(
        Gpu(
            each.name,
            each.total_memory,
            bool(torch.version.hip) or each.major >= 8,
            fp8.has_units(torch.device("cuda", index)),
        )
        for index in range(torch.cuda.device_count())
        for each in [torch.cuda.get_device_properties(index)]
    )
