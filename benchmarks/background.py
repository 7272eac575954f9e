"""What running in the background costs, and how soon a long run can be shown."""

from functools import partial

from benchmarks.measuring import cell_seconds, kernel, report, take_turns

_FIRST_CELL = """
import nbaccel
from nbaccel import Accelerator, notebook_launcher
os.environ["NBACCEL_RUNS_DIR"] = os.path.abspath("runs")

def steps(count=150):
    accelerator = Accelerator()
    layer = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
    model, optimizer = accelerator.prepare(layer, torch.optim.AdamW(layer.parameters()))
    batch, times = torch.randn(8, 32, 128, device=accelerator.device), []
    for _ in nbaccel.tqdm(range(count)):
        times.append(now())
        optimizer.zero_grad()
        accelerator.backward(loss := model(batch).square().mean())
        optimizer.step()
        accelerator.log({"loss": loss})
    return (times[-1] - times[10]) / (count - 11)

def long_run():
    accelerator = Accelerator()
    for step in range(200_000):
        accelerator.log({name: 1 / (step + 7) for name in "abcde"})
        print("step", step, "of a long run")

def timed(**options):
    start = now()
    run = notebook_launcher(int, (), 2, **options)
    seconds = now() - start
    run and run.result()
    return seconds
"""
# The same run's journal as its agent writes it if the steps take a quarter of a second.
_SLOW_RUN = """
import json, pathlib, shutil
from nbaccel._runs import journal
shutil.copytree("runs/quick", "runs/slow", ignore=shutil.ignore_patterns("journal.jsonl"))
described = json.load(open("runs/quick/run.json")) | {"name": "slow"}
json.dump(described, open("runs/slow/run.json", "w"))
step = 0
writer = journal.Writer(pathlib.Path("runs/slow/journal.jsonl"), lambda: step / 4)
for step in range(200_000):
    writer.add(0, journal.Metrics("one", {name: ([step], [1 / (step + 7)]) for name in "abcde"}))
    writer.add(0, journal.Output("stdout", f"step {step} of a long run\\n"))
    writer.flush()
writer.flush(everything=True)
"""


def background() -> None:
    with kernel(_FIRST_CELL) as running:
        launches = {
            "in the foreground, to its end": partial(running.value, "timed()"),
            "in the background": partial(running.value, "timed(background=True)"),
        }
        report("Until the launch of an empty function returns", take_turns(launches, 15, 2))
        steps = {
            "in the foreground": "notebook_launcher(steps, (), 2)",
            "in the background": "notebook_launcher(steps, (), 2, background=True).result()",
        }
        rivals = {name: partial(running.value, code) for name, code in steps.items()}
        report("A step with a bar and a chart", take_turns(rivals, 21))
        running.run("notebook_launcher(long_run, (), 1, background=True, name='quick').result()")
        running.run(_SLOW_RUN)
        shows = {
            f"logged {how}": partial(cell_seconds, running, f"nbaccel.attach({n!r}).show()")
            for how, n in (("at full speed", "quick"), ("over 14 hours", "slow"))
        }
        report("Showing a million points and 200,000 lines", take_turns(shows, 5), ratios=False)
