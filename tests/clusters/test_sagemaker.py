"""Jobs go to moto through boto3, and run under SageMaker's own training toolkit."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from nbaccel._ipc import descriptors
from nbaccel._remote import chunks
from nbaccel._remote.links import Callbacks
from nbaccel._targets import sagemaker
from nbaccel.errors import MachineError
from tests.cli.support import free_port
from tests.clusters import training
from tests.clusters.aws import AWS, ROLE
from tests.clusters.sshd import REPOSITORY
from tests.clusters.test_ssh import TRAIN
from tests.support import preamble
from tests.support.kernel import Kernel

pytestmark = pytest.mark.integration

SDK = Path(os.environ.get("NBACCEL_TEST_SAGEMAKER_SDK", REPOSITORY / ".venv-sagemaker"))


@pytest.fixture(scope="module")
def aws(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        aws = AWS(tmp_path_factory.mktemp("aws"), monkeypatch)
        yield aws
        aws.close()


def start(folder):
    kernel = Kernel(folder, KERNELS_SECRET="hush")
    kernel.run("%load_ext nbaccel\n" + preamble.IMPORTS + preamble.TRAINING + TRAIN)
    kernel.run(f"on = lambda n=1, **more: nbaccel.SageMaker({ROLE!r}, 'ml.m5.large', n, **more)")
    return kernel


@pytest.fixture(scope="module")
def kernel(aws, tmp_path_factory):
    kernel = start(tmp_path_factory.mktemp("notebook"))
    yield kernel
    kernel.close()


def test_training_on_two_instances_matches_one_process(kernel, aws):
    (kernel.cwd / "mine.py").write_text("VALUE = 5")
    cell = kernel.run(f"""
        big = os.urandom(2**23)
        def work():
            import mine
            assert len(big) == 2**23
            Accelerator().log({{"loss": 0.5}})
            names = "SM_CURRENT_HOST TOKEN KERNELS_SECRET".split()
            return train(3), mine.VALUE, *map(os.environ.get, names), nbaccel.__file__
        two = on(2, image_uri="image", env={{"TOKEN": "t"}})
        got = notebook_launcher(work, on=two, results="all", use_port={free_port()})
    """)
    assert kernel.value("type(got[0][0]) is Net")
    assert kernel.value("distance(got[0][0], in_one_process(12, 3))") < 1e-5
    facts = kernel.value("[each[1:] for each in got]")
    assert [each[:-1] for each in facts] == [(5, f"127.0.0.{n}", "t", None) for n in (1, 2)]
    assert facts[1][-1].endswith("127.0.0.2/code/nbaccel/__init__.py")
    assert cell.text.count("trained on") == 2 and "Sending to S3: 100%" in cell.text
    assert kernel.value("nbaccel.history()['loss'].values.tolist()") == [0.5]
    assert kernel.value("[row.rank for row in nbaccel.report().ranks]") == [0, 1]
    assert aws.jobs[-1].role_arn.endswith(f":role/{ROLE}")
    assert kernel.value("len(nbaccel.runs())") == 0


def test_a_kernels_death_stops_a_foreground_job_and_not_a_background_one(kernel, tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__init__.py").touch()
    (tmp_path / "shop/weights.bin").touch()
    doomed = start(tmp_path)
    try:
        cell = doomed.run(f"""
            big = os.urandom(2**23)
            def fails():
                import shop
                accelerator = Accelerator()
                if rank() == 1:
                    print("about to fail", len(big))
                    open(os.path.join(*shop.__path__, "weights.bin"))
                accelerator.wait_for_everyone()
            two = on(2, image_uri="image")
            notebook_launcher(fails, on=two, background=True, name="aws", use_port={free_port()})
        """)
        assert "Sending to S3" in cell.text
        assert "cannot reach a SageMaker job" in doomed.fail("_.pull('model')").traceback
        cell = doomed.start("""
            def dawdle():
                time.sleep(8)
                print("still here", sum(big))
                time.sleep(600)
            print(sum(big), "is the sum")
            notebook_launcher(dawdle, on=on(image_uri="image", link_timeout=5))
        """)
        doomed.follow(cell, until=lambda cell: "still here" in cell.text)
        os.kill(doomed.pid, signal.SIGKILL)
    finally:
        doomed.close()
    assert f"still here {cell.text.split()[0]}" in cell.text and "Sending to S3" not in cell.text
    cell = kernel.fail("(run := nbaccel.attach('aws')).result()")
    assert "rank 1 on 127.0.0.2 raised FileNotFoundError" in cell.traceback
    assert "weights.bin has stayed on the kernel's machine" in cell.traceback
    assert kernel.value("run.output().count('about to fail')") == 1
    kernel.fail("run.delete(); (run := nbaccel.attach('dawdle-1')).result()")
    assert kernel.value("run.status, 'no sign for 5 s' in run.output()") == ("stopped", True)
    kernel.run("run.delete()")


def test_values_in_s3_go_when_no_job_has_used_them_for_30_days(aws, tmp_path, monkeypatch):
    def store(*parts, days_later=0):
        with monkeypatch.context() as patch:
            patch.setattr(sagemaker.time, "time", lambda: now() + days_later * 86_400)
            job.store_values(file, parts, Callbacks())
        return {each["Key"] for each in s3.list_objects_v2(Bucket="own")["Contents"]}

    s3, now, file = aws.client("s3"), time.time, descriptors.anonymous_file()
    s3.create_bucket(Bucket="own", CreateBucketConfiguration={"LocationConstraint": "eu-west-1"})
    s3.put_object(Bucket="own", Key=(other := "a/nbaccel-values/notes"), Body=b"")
    job = sagemaker.TrainingJob("job", "s3://own/a/job", "eu-west-1")
    os.write(file.fileno(), os.urandom(2**18))
    parts = chunks.split(file, [2**17])
    keys = [f"a/nbaccel-values/{part.name}" for part in parts]
    assert store(*parts) == store(days_later=29) == {*keys, other}
    assert store(parts[0], days_later=31) == {keys[0], other}
    monkeypatch.chdir(tmp_path)
    Path(sagemaker._SMALL_CHUNKS).touch()
    listed = [(0, 2**17, parts[0].name)]
    assert parts[0].read(job.fetch_payload(listed)) == parts[0].read(file)
    s3.put_object(Bucket="own", Key=keys[0], Body=bytes(2**17))
    with pytest.raises(MachineError, match=f"{keys[0]} is damaged"):
        job.fetch_payload(listed)


def test_a_waiting_job_says_so_and_an_interrupt_stops_it(kernel, aws, monkeypatch):
    monkeypatch.setattr(aws, "without_machines", True)
    cell = kernel.start("notebook_launcher(print, on=on(image_uri='image'))")
    kernel.follow(cell, until=lambda cell: "Starting (Preparing the instances" in cell.text)
    kernel.interrupt()
    assert kernel.follow(cell).error["ename"] == "KeyboardInterrupt"
    assert aws.jobs[-1].training_job_status == "Stopped"
    assert "has left no result" in kernel.fail("nbaccel.attach('print-1').result()").traceback
    kernel.run("nbaccel.attach('print-1').delete()")


def test_cells_and_an_unknown_role_are_refused(kernel):
    assert (
        "SageMaker runs no %%distributed"
        in kernel.fail("x = on()\n%nbaccel start --on x").traceback
    )
    cell = kernel.fail("notebook_launcher(print, on=nbaccel.SageMaker('No', 'ml', image_uri='i'))")
    assert cell.error["ename"] == "MachineError" and "Role No not found" in cell.traceback
    assert kernel.value("len(nbaccel.runs())") == 0


def test_accelerates_config_file_runs_a_script(aws, tmp_path):
    from accelerate.commands.config.config_args import SageMakerConfig

    shutil.copy(training.__file__, tmp_path / "train.py")
    (tmp_path / ".env").write_text("SECRET=1")
    (tmp_path / "metrics.tsv").write_text("name\tregex\nloss\tloss=(.*);\n")
    SageMakerConfig(
        *("AMAZON_SAGEMAKER", "DATA_PARALLEL", "no", False, False, "ml.m5.large", ROLE, "image"),
        region="eu-west-1",
        num_machines=2,
        sagemaker_metrics_file="metrics.tsv",
        additional_args={"max_run": 600},
    ).to_yaml_file(tmp_path / "aws.yaml")
    flags = f"--config_file aws.yaml --main_process_port {free_port()}"
    line = f"-m nbaccel launch {flags} train.py --lr 0.3 --out {tmp_path}/result.pt"
    ended = subprocess.run([sys.executable, *line.split()], cwd=tmp_path, capture_output=True)
    assert ended.returncode == 0, (ended.stdout + ended.stderr).decode()
    assert b"Reporting training SUCCESS" in ended.stdout
    training.check(tmp_path / "result.pt", lr=0.3, ranks=2)
    job = aws.jobs[-1]
    assert job.stopping_condition == {"MaxRuntimeInSeconds": 600}
    assert job.request["algorithm_specification"]["MetricDefinitions"] == [
        {"Name": "loss", "Regex": "loss=(.*);"}
    ]
    sent = {path.name for path in aws.home.glob(f"{job.training_job_name}/*/code/code/*")}
    assert "train.py" in sent and ".env" not in sent


def test_the_sdk_looks_up_the_image(aws):
    if not SDK.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run .ci/sagemaker-env first")
    code = """if True:
        import json
        from nbaccel._targets.sagemaker import find_image
        versions = [("2.8", "py312"), (None, None)]
        found = [find_image("eu-west-1", "ml.g5.xlarge", *each) for each in versions]
        try:
            find_image("eu-west-1", "ml.g5.xlarge", "2.8", "py310")
        except ValueError as error:
            print(json.dumps([*found, str(error)]))
    """
    environment = {**os.environ, "PYTHONPATH": f"{SDK}:{REPOSITORY}"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment)
    pinned, newest, refusal = json.loads(printed.splitlines()[-1])
    assert ".dkr.ecr.eu-west-1.amazonaws.com/pytorch-training:2.8-gpu-py312" in pinned
    assert "/pytorch-training:2." in newest and newest != pinned
    assert "no image with torch 2.8 on py310" in refusal and "image_uri=" in refusal
