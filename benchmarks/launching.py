"""How long it takes from a cell to the end of one DDP step on two ranks."""

import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial

from benchmarks.measuring import kernel, report, take_turns
from tests.support.kernel import Kernel

_COMMON = """
import socket

def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]

def step(prepare, backward, device, *_payload):
    model = build()
    model, optimizer = prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    backward(loss_of(model, device))
    optimizer.step()
    if dist.get_rank() == 0:
        assert dist.get_world_size() == 2
        with open("stepped", "w") as file:
            file.write(repr(now()))

def timed(*payload):
    "Seconds to the end of the step, and until the launcher has returned."
    start = now()
    launch(*payload)
    return float(open("stepped").read()) - start, now() - start
"""
_LINEAR = """
def build(): return nn.Linear(8, 8)
def loss_of(model, device): return model(torch.ones(4, 8, device=device)).sum()
"""
_BERT = """
from transformers import BertConfig, BertForSequenceClassification
sizes = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64)
def build(): return BertForSequenceClassification(BertConfig(vocab_size=100, **sizes))
def loss_of(model, device): return model(torch.ones(2, 8, dtype=int, device=device)).logits.sum()
"""
_WITH_ACCELERATOR = """
from {library} import Accelerator, notebook_launcher
def train(*payload):
    accelerator = Accelerator()
    step(accelerator.prepare, accelerator.backward, accelerator.device, *payload)
def launch(*payload): notebook_launcher(train, payload, num_processes=2{port})
"""
_RIVALS = {
    "nbaccel": _WITH_ACCELERATOR.format(library="nbaccel", port=""),
    "Accelerate": _WITH_ACCELERATOR.format(
        library="accelerate", port=", use_port=str(free_port())"
    ),
    "Fabric": """
from lightning_fabric import Fabric
def train(fabric, *payload): step(fabric.setup, fabric.backward, fabric.device, *payload)
def launch(*payload):
    os.environ.pop("MASTER_PORT", None)
    fabric = Fabric(accelerator="cuda" if ON_GPUS else "cpu", devices=2, strategy="ddp_notebook")
    fabric.launch(train, *payload)
""",
    "DDP by hand, forked": """
def train(rank, port, *payload):
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if ON_GPUS else torch.device("cpu")
    address = f"tcp://127.0.0.1:{port}"
    dist.init_process_group("nccl" if ON_GPUS else "gloo", address, rank=rank, world_size=2)
    prepare = lambda model, optimizer: (DistributedDataParallel(model.to(device)), optimizer)
    step(prepare, torch.Tensor.backward, device, *payload)
def launch(*payload):
    torch.multiprocessing.start_processes(train, (free_port(), *payload), 2, start_method="fork")
""",
}
# Forked ranks import nothing if the kernel has already built an optimizer.
_BEST_CASE = "torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()\n"


def _compare(title: str, cells: dict[str, str], rounds: int = 11) -> None:
    returns: dict[str, list[float]] = {name: [] for name in cells}

    def once(name: str, running: Kernel) -> float:
        stepped, returned = running.value("timed()")
        returns[name].append(returned)
        return float(stepped)

    with ExitStack() as stack:
        kernels = {
            name: stack.enter_context(kernel(_COMMON + cell)) for name, cell in cells.items()
        }
        rivals = {name: partial(once, name, running) for name, running in kernels.items()}
        report(f"{title}, to the end of the step", take_turns(rivals, rounds))
    report(f"{title}, until the launcher returns", {n: each[1:] for n, each in returns.items()})


def relaunch() -> None:
    usual = {name: _LINEAR + code for name, code in _RIVALS.items()}
    best = {f"{name}, best case": cell + _BEST_CASE for name, cell in list(usual.items())[1:]}
    _compare("Relaunch", usual | best)


def relaunch_with_transformers() -> None:
    cells = {name: _BERT + code for name, code in _RIVALS.items()}
    _compare("Relaunch of a tiny BERT", cells, rounds=25)


def first_launch() -> None:
    def once(code: str) -> float:
        with kernel(_COMMON + _LINEAR + code) as running:
            time.sleep(5)
            return float(running.value("timed()")[0])

    rivals = {name: partial(once, code) for name, code in _RIVALS.items()}
    report("First launch, 5 s after the import", take_turns(rivals, 3, warm_up=0))


_COPY = """
import psutil
large = torch.ones(1 << 28)

def one_copy():
    start = now()
    with open(os.memfd_create("copy"), "wb", buffering=0) as file:
        file.write(large.numpy().data)
        return now() - start

def extra_gib(ranks):
    "The growth of shared memory and of all the ranks' own, while each reads the whole tensor."
    from nbaccel.utils import gather_object
    def read(*tensors):
        accelerator = Accelerator()
        [each.sum() for each in tensors]
        accelerator.wait_for_everyone()
        used = psutil.virtual_memory().shared / ranks + psutil.Process().memory_full_info().uss
        return sum(gather_object([used]))
    without = notebook_launcher(read, (), ranks)
    time.sleep(1)
    return (notebook_launcher(read, (large.clone(),), ranks) - without) / 2**30
"""


def large_argument() -> None:
    with ExitStack() as stack:
        kernels = {
            name: stack.enter_context(
                kernel(_COMMON + _LINEAR + _RIVALS[name] + _BEST_CASE + _COPY)
            )
            for name in ("nbaccel", "Accelerate", "Fabric")
        }
        rivals = {"one copy into a memory file": partial(kernels["nbaccel"].value, "one_copy()")}
        rivals["nbaccel, a new tensor"] = partial(
            kernels["nbaccel"].value, "timed(large.add_(1))[0]"
        )
        for name, running in kernels.items():
            rivals[name] = partial(running.value, "timed(large)[0]")
        report("A 1 GiB tensor as an argument, to the end of the step", take_turns(rivals, 7))
    with kernel(_RIVALS["nbaccel"] + _COPY, cpu=True) as running:
        for ranks in (2, 4, 8):
            time.sleep(1)
            print(
                f"\nExtra memory on {ranks} ranks: {running.value(f'extra_gib({ranks})'):.2f} GiB"
            )


def importing() -> None:
    def once(statement: str) -> float:
        script = (
            f"import torch, time; t = time.monotonic(); {statement}; print(time.monotonic() - t)"
        )
        # Installed packages have their bytecode cached, so let this checkout have it too.
        cached = f"import sys; sys.dont_write_bytecode = False; {script}"
        return float(subprocess.check_output([sys.executable, "-c", cached]))

    statements = (
        "import accelerate",
        "import nbaccel",
        "from nbaccel import Accelerator",
        "from nbaccel import Accelerator, notebook_launcher",
    )
    rivals = {f"`{statement}`": partial(once, statement) for statement in statements}
    report("Importing, after torch", take_turns(rivals, 7))
