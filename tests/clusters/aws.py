"""moto as AWS, on loopback, and the real training toolkit as each machine of a job.

moto ends a job as it is made, and cannot stop one. Here its jobs follow the toolkit's processes,
whose output becomes their logs.
"""

import copy
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

ROLE, GROUP = "Trainer", "/aws/sagemaker/TrainingJobs"


class AWS:
    def __init__(self, home, monkeypatch):
        from moto.sagemaker.models import SageMakerModelBackend
        from moto.sagemaker.responses import SageMakerResponse
        from moto.server import ThreadedMotoServer

        self.home, self.jobs, self._processes = home, [], {}
        self.without_machines = False
        """Whether jobs wait for ever."""
        self._server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        self._server.start()
        url = f"http://127.0.0.1:{self._server.get_host_and_port()[1]}"
        self.environment = {
            **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "testing"),
            **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
            **dict.fromkeys(("AWS_ENDPOINT_URL", "S3_ENDPOINT_URL"), url),
            **dict.fromkeys(("no_proxy", "NO_PROXY"), "*"),
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_DEFAULT_REGION": "eu-west-1",
        }
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        create = SageMakerModelBackend.create_training_job

        def create_and_run(*args, **kwargs):
            request = copy.deepcopy(kwargs)  # moto changes it
            job = create(*args, **kwargs)
            job.request = request
            job.training_job_status, job.secondary_status = "InProgress", "Starting"
            self.jobs.append(job)
            if not self.without_machines:
                threading.Thread(target=self._run, args=(job,), daemon=True).start()
            return job

        def stop(response):
            [job] = [j for j in self.jobs if j.training_job_name in response.body]
            processes = self._processes.get(job.training_job_name, [])
            job.training_job_status = job.secondary_status = "Stopping" if processes else "Stopped"
            for process in processes:
                os.killpg(process.pid, signal.SIGTERM)
            return "{}"

        monkeypatch.setattr(SageMakerModelBackend, "create_training_job", create_and_run)
        monkeypatch.setattr(SageMakerResponse, "stop_training_job", stop, raising=False)
        self.client("iam").create_role(RoleName=ROLE, AssumeRolePolicyDocument="{}")
        self.client("logs").create_log_group(logGroupName=GROUP)

    def client(self, service):
        import boto3

        return boto3.Session().client(service)

    def _run(self, job):
        hosts = [f"127.0.0.{n + 1}" for n in range(job.resource_config["InstanceCount"])]
        job.secondary_status = "Training"
        processes = self._processes[job.training_job_name] = [
            self._start(job, host, hosts) for host in hosts
        ]
        readers = [
            threading.Thread(target=self._log, args=(f"{job.training_job_name}/algo-{n}", process))
            for n, process in enumerate(processes, 1)
        ]
        for reader in readers:
            reader.start()
        for reader in readers:
            reader.join()
        ending = "Failed" if any([process.wait() for process in processes]) else "Completed"  # noqa: C419
        was_stopped = job.training_job_status == "Stopping"
        job.training_job_status = job.secondary_status = "Stopped" if was_stopped else ending

    def _start(self, job, host, hosts):
        base = self.home / job.training_job_name / host
        for name in ("input/config", "model", "output/data"):
            (base / name).mkdir(parents=True)
        resources = {"current_host": host, "hosts": hosts, "network_interface_name": "lo"}
        given = {"hyperparameters": job.hyper_parameters, "resourceconfig": resources}
        for name, content in {**given, "inputdataconfig": {}}.items():
            (base / f"input/config/{name}.json").write_text(json.dumps(content))
        environment = {"PATH": os.environ["PATH"], "HOME": str(base), "PIP_NO_INDEX": "1"}
        environment["TESTS_COLLECT_LESS"] = "1"
        environment["PIP_NO_DEPS"] = "1"  # Its look at every installed package takes seconds.
        return subprocess.Popen(
            [sys.executable, "-u", "-m", "sagemaker_training.cli.train"],
            env={**environment, **self.environment, "SAGEMAKER_BASE_DIR": str(base)},
            cwd=base,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def _log(self, stream, process):
        logs, where = self.client("logs"), {"logGroupName": GROUP, "logStreamName": stream}
        logs.create_log_stream(**where)
        with process.stdout:
            rest = b""
            while data := process.stdout.read1():  # One request for all the lines that are there.
                whole, _, rest = (rest + data).rpartition(b"\n")
                lines, now = filter(None, whole.decode().splitlines()), int(time.time() * 1000)
                if events := [{"timestamp": now, "message": line} for line in lines]:
                    logs.put_log_events(**where, logEvents=events)

    def close(self):
        for process in (each for own in self._processes.values() for each in own):
            with suppress(ProcessLookupError):
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
        self._server.stop()
