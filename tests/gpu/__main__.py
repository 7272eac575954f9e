"""`make gpu`: runs the `gpu` tests and a short benchmark in this Python, and says what ran."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

TESTS_SECONDS, TOTAL_SECONDS = 360, 450
NEEDED = (
    *("torch", "pytest", "pytest_timeout", "xdist", "hypothesis", "ipykernel", "jupyter_client"),
    *("cloudpickle", "ipywidgets", "psutil", "safetensors", "tblib", "xxhash"),
    "charset_normalizer",
)


def run(command, seconds):
    """The exit status, or `None` if it had to be stopped."""
    process = subprocess.Popen([sys.executable, *command], start_new_session=True)
    try:
        return process.wait(seconds)
    except (subprocess.TimeoutExpired, KeyboardInterrupt):
        process.send_signal(signal.SIGINT)  # pytest then writes its report
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
        return None


def outcomes(report):
    """How many tests of each file had each outcome."""
    found = defaultdict(list)
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        verdict = "passed"
        if (skipped := case.find("skipped")) is not None:
            verdict = f"skipped: {skipped.get('message')}"
        if case.find("failure") is not None or case.find("error") is not None:
            verdict = f"FAILED: {case.get('name')}"
        if (error := case.find("error[@message='collection failure']")) is not None:
            lacking = re.search(r"No module named '(?!nbaccel|tests)(\w+)", error.text)
            verdict = f"skipped: needs {lacking[1]}" if lacking else verdict
        if case.get("name"):
            found[case.get("classname").removeprefix("tests.") or case.get("name"), verdict] += [1]
    return [(where, len(cases), verdict) for (where, verdict), cases in sorted(found.items())]


def main():
    start = time.monotonic()
    if missing := [name for name in NEEDED if find_spec(name) is None]:
        sys.exit(f"This Python lacks {', '.join(missing)}. See `make gpu` in docs/development.md.")
    import torch

    if not (count := torch.cuda.device_count()):
        sys.exit("torch sees no GPU here. `make gpu-sim` needs none.")
    os.environ.update(NBACCEL_SHARE_GPUS="1", NBACCEL_TEST_PATIENCE="60", HF_HUB_OFFLINE="1")
    os.environ.setdefault("NBACCEL_SOAK_ROUNDS", "8")
    workers = max(1, min(4, len(os.sched_getaffinity(0)) // 3))
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        options = ["-m", "gpu", "-n", str(workers), "--dist", "loadfile", "-q", "--tb=short"]
        options += ["--continue-on-collection-errors"]
        options += [
            f"--ignore={path}"
            for path in Path("tests").rglob("test_*.py")
            if "mark.gpu" not in path.read_text()
        ]
        status = run(
            ["-m", "pytest", *options, f"--junitxml={report}", *sys.argv[1:]], TESTS_SECONDS
        )
        rows = outcomes(report)
    if status is None:
        rows.append(("the other tests", "", f"FAILED: not reached in {TESTS_SECONDS} s"))
    elif status not in (0, 1) or not rows:  # with 1, the rows say what failed
        rows.append(("pytest", "", f"FAILED: exit status {status}"))
    if sys.argv[1:] or find_spec("accelerate") is None:
        verdict = "skipped: " + ("ARGS was given" if sys.argv[1:] else "needs accelerate")
    else:
        left = TOTAL_SECONDS - (time.monotonic() - start)
        verdict = "ran" if run(["-m", "benchmarks", "short"], left) == 0 else "FAILED"
    rows.append(("benchmark", 1, verdict))
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    print(
        f"\n{count} x {torch.cuda.get_device_name()}, torch {torch.__version__}, NCCL {nccl}, ",
        end="",
    )
    print(f"{time.monotonic() - start:.0f} s{'; two ranks share the GPU' * (count == 1)}\n")
    print("| what | count | outcome |\n|---|---|---|")
    print("\n".join("| {} | {} | {} |".format(*row) for row in rows))
    sys.exit(any("FAILED" in row[2] for row in rows))


main()
