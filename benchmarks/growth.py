"""How costs grow with the number of ranks, and with ten times the work."""

from functools import partial

from benchmarks.measuring import cell_seconds, kernel, report, take_turns

_JOBS = """
%load_ext nbaccel
from nbaccel import Accelerator, notebook_launcher

def step():
    accelerator = Accelerator()
    accelerator.backward(accelerator.prepare(nn.Linear(8, 8))(torch.ones(8)).sum())

def read(samples):
    for _ in Accelerator().prepare(DataLoader(TensorDataset(torch.zeros(samples)), 32, True)):
        pass

def log(points):
    accelerator = Accelerator()
    for step in range(points):
        accelerator.log({"value": step}, step=step)

def talk(lines):
    for line in range(lines):
        print(os.environ["RANK"], line)
"""
_TENFOLD = {"samples": ("read", 200_000), "log points": ("log", 50_000), "lines": ("talk", 20_000)}


def growth() -> None:
    with kernel(_JOBS, cpu=True) as running:
        run = partial(cell_seconds, running)
        by_ranks = {
            f"{n} ranks": partial(run, f"notebook_launcher(step, (), {n})") for n in (2, 4, 8)
        }
        report("A launch with one step", take_turns(by_ranks, 7))
        for unit, (job, size) in _TENFOLD.items():
            sizes = {
                f"{n:,} {unit}": partial(run, f"notebook_launcher({job}, ({n},), 2)")
                for n in (size, 10 * size)
            }
            report(f"Ten times the {unit}", take_turns(sizes, 3, warm_up=0))

    with kernel(_JOBS, cpu=True) as few, kernel(_JOBS, cpu=True) as many:
        cells = {}
        for running, count in ((few, 100), (many, 1000)):
            running.run("\n".join(f"v{n} = [{n}]" for n in range(count)))
            names = ", ".join(f"v{n}" for n in range(count))
            cells[f"{count:,} variables"] = partial(
                cell_seconds, running, f"%%distributed -n 2\n{names};"
            )
        report("Ten times the variables, all named in the cell", take_turns(cells, 15))
