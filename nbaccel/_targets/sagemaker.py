"""`SageMaker`: a training job, which takes no connections. All goes through S3 and its log."""

import importlib
import importlib.util
import io
import json
import os
import re
import tarfile
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from nbaccel._ipc import descriptors
from nbaccel._ipc.descriptors import Descriptor
from nbaccel._remote import chunks, greeting, versions
from nbaccel._remote.chunks import Chunk
from nbaccel._remote.links import TICK, Watcher
from nbaccel._remote.machines import Bars
from nbaccel._remote.stream import Transfer
from nbaccel._serialization import memory
from nbaccel._serialization.payload import Payload
from nbaccel._targets.base import Env, Target, count, text
from nbaccel.errors import ConfigError, MachineError

ENTRY = "nbaccel_job.py"
ORDER = "nbaccel_order.json"
_ENTRY_CODE = b"from nbaccel._agent import batch\n\nbatch.main()\n"
_LOG_GROUP = "/aws/sagemaker/TrainingJobs"
_SMALL_CHUNKS = "nbaccel_call.payload"
_VALUES = "nbaccel-values"
"""Beside the jobs' folders: the large chunks of their payloads, by content."""
_DAY, _UNUSED_DAYS = 86_400, 30
"""SageMaker lets a job run for 28 days, and a spot job may start again in that time."""
_AT_ONCE = 8

Files = Mapping[str, bytes | Path]


class SageMaker(Target):
    """A SageMaker training job for each launch, for `notebook_launcher(..., on=...)`.

    It needs `boto3`, and takes credentials as that does. It runs no `%%distributed` cells, and a
    background run on it has no `pull`, `call` or `stacks`.

    Example:
        >>> aws = nbaccel.SageMaker(role="SageMakerRole", instance_type="ml.g5.12xlarge")
        >>> model = notebook_launcher(train, on=aws)

    Args:
        role: The name or the ARN of the IAM role that the job runs as.
        instance_type: Such as `"ml.g5.12xlarge"`.
        instance_count: How many machines.
        image_uri: An image with the SageMaker training toolkit. By default AWS's PyTorch image for
            the kernel's torch and Python, which the SageMaker SDK looks up.
        region: By default boto3's.
        profile: One of your AWS profiles.
        output_path: An `s3://` folder for the code and the result. By default the bucket
            `sagemaker-REGION-ACCOUNT`, which is made if need be.
        inputs: `s3://` folders by the names of their channels. `SM_CHANNEL_NAME` has the path of
            the channel `name` in a rank.
        requirements: What pip installs in the job first.
        env: The environment variables that travel: a dict, or the names of the kernel's.
        job_name: The start of each job's name.
        max_run: Seconds after which SageMaker stops the job.
        volume_size: Gigabytes of disk on each machine.
        link_timeout: After how many seconds with no sign of its kernel a foreground job stops.
        **request: Further fields of `CreateTrainingJob`, such as `VpcConfig` or `Tags`.
    """

    def __init__(
        self,
        role: str,
        instance_type: str,
        instance_count: int = 1,
        *,
        image_uri: str | None = None,
        region: str | None = None,
        profile: str | None = None,
        output_path: str | None = None,
        inputs: Mapping[str, str] | None = None,
        requirements: Iterable[str] = (),
        env: Env = None,
        job_name: str = "nbaccel",
        max_run: int = 86_400,
        volume_size: int = 30,
        link_timeout: int = 300,
        **request: Any,
    ) -> None:
        super().__init__(env)
        self._role, self._type = text("role", role), text("instance_type", instance_type)
        self._machines = count("instance_count", instance_count)
        self._image = None if image_uri is None else text("image_uri", image_uri)
        self._region, self._profile = region, profile
        self._output = None if output_path is None else _s3("output_path", output_path)
        if not isinstance(inputs or {}, Mapping):
            raise ConfigError(f"inputs must be a dict of s3:// folders, and is {inputs!r:.80}.")
        self._inputs = {name: _s3(f"inputs[{name!r}]", uri) for name, uri in (inputs or {}).items()}
        listed = [requirements] if isinstance(requirements, str) else requirements
        self._requirements = [text("A requirement", each) for each in listed]
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9-]*", text("job_name", job_name)):
            raise ConfigError(f"job_name is {job_name!r}. It can have letters, digits and hyphens.")
        self._name, self._request = job_name, request
        self._max_run, self._volume = count("max_run", max_run), count("volume_size", volume_size)
        self._link_timeout = count("link_timeout", link_timeout, 3)
        if unknown := [name for name in request if not name[0].isupper()]:
            raise ConfigError(
                f"SageMaker has no argument {unknown[0]}. Fields of CreateTrainingJob are spelt "
                "as in its API, such as VpcConfig."
            )

    def __repr__(self) -> str:
        return f"SageMaker({self._role!r}, {self._type!r}, {self._machines})"

    @property
    def _label(self) -> str:
        return f"{self._machines} {self._type} of SageMaker"

    def _submit(
        self,
        order: Mapping[str, Any],
        files: Files,
        framework: tuple[str | None, str | None],
        watcher: Watcher,
        payload: Payload | None = None,
    ) -> "TrainingJob":
        """`framework` has the versions of torch and Python, for an image that is looked up."""
        with _calling_aws():
            session = _session(self._profile, self._region)
            image = self._image or find_image(session.region_name, self._type, *framework)
            role = self._role
            if not role.startswith("arn:"):
                role = session.client("iam").get_role(RoleName=role)["Role"]["Arn"]
            stamp = time.strftime("%Y-%m-%d-%H-%M-%S", time.gmtime())
            name = f"{self._name[:36]}-{stamp}-{os.urandom(3).hex()}"
            output = self._output or _default_bucket(session)
            job = TrainingJob(name, f"{output}/{name}", session.region_name, self._profile)
            parts = chunks.split(payload.file, payload.cuts) if payload else []
            listed = [(part.position, part.size, part.name) for part in parts]
            order = {**order, "job": job.fields | {"profile": None}, "chunks": listed}
            own = {ORDER: json.dumps(order).encode()}
            if payload is not None:
                job.store_values(payload.file, [p for p in parts if p.is_worth_storing], watcher)
                small = (part.read(payload.file) for part in parts if not part.is_worth_storing)
                own[_SMALL_CHUNKS] = b"".join(small)
            with _archive({**files, **own}, self._requirements) as archive:
                _upload(session.client("s3"), archive, *job.place("source.tar.gz"), watcher)
            if order.get("link_timeout"):
                job.send_heartbeat()
            request = self._fields(job, image, role, output)
            try:
                session.client("sagemaker").create_training_job(**request)
            except KeyboardInterrupt:  # The request may have arrived.
                with suppress(MachineError):
                    job.stop()
                raise
        return job

    def _fields(self, job: "TrainingJob", image: str, role: str, output: str) -> dict[str, Any]:
        for_toolkit = {
            "sagemaker_program": ENTRY,
            "sagemaker_submit_directory": f"{job.folder}/source.tar.gz",
            "sagemaker_region": job.region,
            "sagemaker_job_name": job.name,
        }
        fields: dict[str, Any] = {
            "TrainingJobName": job.name,
            "RoleArn": role,
            "AlgorithmSpecification": {"TrainingImage": image, "TrainingInputMode": "File"},
            "HyperParameters": {name: json.dumps(value) for name, value in for_toolkit.items()},
            "OutputDataConfig": {"S3OutputPath": output},
            "ResourceConfig": {
                "InstanceType": self._type,
                "InstanceCount": self._machines,
                "VolumeSizeInGB": self._volume,
            },
            "StoppingCondition": {"MaxRuntimeInSeconds": self._max_run},
        }
        if self._inputs:
            whole = {"S3DataType": "S3Prefix", "S3DataDistributionType": "FullyReplicated"}
            fields["InputDataConfig"] = [
                {"ChannelName": name, "DataSource": {"S3DataSource": {"S3Uri": uri, **whole}}}
                for name, uri in self._inputs.items()
            ]
        for name, value in self._request.items():
            is_section = isinstance(value, Mapping) and name in fields
            fields[name] = {**fields[name], **value} if is_section else value
        return {**fields, "TrainingJobName": job.name}


def _s3(name: str, uri: object) -> str:
    if not re.fullmatch(r"s3://[^/]+(/.*)?", given := text(name, uri)):
        raise ConfigError(f"{name} is {uri!r}. It must begin with s3:// and a bucket.")
    return given.rstrip("/") if name == "output_path" else given


def _session(profile: str | None, region: str | None) -> Any:
    session = importlib.import_module("boto3").Session(profile_name=profile, region_name=region)
    if not session.region_name:
        raise ConfigError("No AWS region is set. Give region=, or set AWS_DEFAULT_REGION.")
    return session


@contextmanager
def _calling_aws() -> Iterator[None]:
    if importlib.util.find_spec("boto3") is None:
        raise ConfigError("SageMaker needs boto3. Install it with: pip install boto3")
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (Boto3Error, BotoCoreError, ClientError) as error:
        raise MachineError(f"A request to AWS has failed: {error}") from None


def _default_bucket(session: Any) -> str:
    account, region = session.client("sts").get_caller_identity()["Account"], session.region_name
    bucket, s3 = f"sagemaker-{region}-{account}", session.client("s3")
    try:
        # Results are pickles, and anybody can guess this name.
        s3.head_bucket(Bucket=bucket, ExpectedBucketOwner=account)
    except s3.exceptions.ClientError as error:
        if error.response["Error"]["Code"] not in ("404", "NoSuchBucket"):
            raise
        where = {"CreateBucketConfiguration": {"LocationConstraint": region}}
        s3.create_bucket(Bucket=bucket, **({} if region == "us-east-1" else where))
    return f"s3://{bucket}"


def _upload(s3: Any, file: IO[bytes], bucket: str, key: str, watcher: Watcher) -> None:
    from boto3.s3.transfer import ProgressCallbackInvoker, TransferConfig, create_transfer_manager

    sent: list[int] = []  # A part that is tried again counts backwards first.
    with create_transfer_manager(s3, TransferConfig()) as manager:
        upload = manager.upload(
            file, bucket, key, subscribers=[ProgressCallbackInvoker(sent.append)]
        )
        _await_uploads([upload], os.fstat(file.fileno()).st_size, sent, watcher)


def _await_uploads(futures: Sequence[Any], total: int, sent: list[int], watcher: Watcher) -> None:
    """Other threads send, and this one draws the bar and takes an interrupt."""
    bars, transfer = Bars([]), Transfer(True, total)
    bars.add("S3", transfer)
    while futures:
        time.sleep(TICK)
        ended = [each for each in futures if each.done()]
        for each in ended:
            each.result()
        futures = list({*futures} - {*ended})
        transfer.done = min(sum(sent), total - 1) if futures else total
        for report in bars.reports():
            watcher.handle(0, report)
        watcher.tick()


def find_image(region: str, instance_type: str, torch: str | None, python: str | None) -> str:
    """AWS's PyTorch image. A version of `None` is the newest that the SDK knows."""
    for module in ("sagemaker.core.image_uris", "sagemaker.image_uris"):
        with suppress(ImportError):
            image_uris = importlib.import_module(module)
            break
    else:
        raise ConfigError(
            "Give image_uri=, or let the SageMaker SDK look up AWS's PyTorch image. "
            "Install it with: pip install sagemaker-core"
        )
    known = image_uris.config_for_framework("pytorch")["training"]["versions"]
    newest = sorted(known, key=lambda version: tuple(map(int, version.split("."))))[-3:]
    try:
        wanted = {"version": torch or newest[-1], "py_version": python, "image_scope": "training"}
        return str(image_uris.retrieve("pytorch", region, instance_type=instance_type, **wanted))
    except ValueError as error:
        pairs = ", ".join(f"torch {v} on {' or '.join(known[v]['py_versions'])}" for v in newest)
        raise ConfigError(
            f"The SageMaker SDK has no image with torch {torch} on {python} for {instance_type} in "
            f"{region}: {str(error).partition('. ')[0]}. Its newest have {pairs}. "
            "Use one of those pairs here, upgrade the SDK, or give image_uri=."
        ) from None


@contextmanager
def _archive(files: Files, requirements: Iterable[str]) -> Iterator[Any]:
    """With nbaccel itself, which is not on PyPI. The toolkit installs `requirements.txt`."""
    pickler = ".".join((greeting.version("cloudpickle") or "3").split(".")[:2])
    needed = [*(name for name in versions.NEEDED if name != "torch"), f"cloudpickle=={pickler}.*"]
    ours = {f"nbaccel/{name}": versions.PACKAGE / name for name in versions.files()}
    ours |= {
        str(p.relative_to(versions.PACKAGE.parent)): p for p in versions.PACKAGE.rglob("*.pyi")
    }
    listed = "\n".join([*needed, *requirements, ""]).encode()
    with tempfile.TemporaryFile() as file:
        with tarfile.open(fileobj=file, mode="w:gz", compresslevel=1) as archive:
            for name, source in {
                **files,
                **ours,
                ENTRY: _ENTRY_CODE,
                "requirements.txt": listed,
            }.items():
                if isinstance(source, Path):
                    archive.add(source.resolve(), name)
                else:
                    entry = tarfile.TarInfo(name)
                    entry.size, entry.mtime = len(source), int(time.time())
                    archive.addfile(entry, io.BytesIO(source))
        file.seek(0)
        yield file


@dataclass(frozen=True)
class JobStatus:
    state: str
    """InProgress, Stopping, Completed, Failed or Stopped."""
    is_training: bool
    text: str

    @property
    def is_over(self) -> bool:
        return self.state in ("Completed", "Failed", "Stopped")


@dataclass(frozen=True)
class TrainingJob:
    name: str
    folder: str
    """In S3."""
    region: str
    profile: str | None = None
    _clients: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def fields(self) -> dict[str, Any]:
        """From which it can be made again."""
        return {name: value for name, value in vars(self).items() if name != "_clients"}

    def _client(self, service: str) -> Any:
        if service not in self._clients:
            self._clients[service] = _session(self.profile, self.region).client(service)
        return self._clients[service]

    def place(self, name: str) -> tuple[str, str]:
        """The bucket and the key of a file in its folder."""
        bucket, _, key = f"{self.folder}/{name}".removeprefix("s3://").partition("/")
        return bucket, key

    def _values(self) -> tuple[str, str]:
        """The bucket and the prefix of the chunks that jobs share."""
        bucket, key = self.place("")
        return bucket, f"{key.removesuffix(f'{self.name}/')}{_VALUES}/"

    def store_values(self, file: Descriptor, parts: Sequence[Chunk], watcher: Watcher) -> None:
        """Upload those that no earlier job has left, and delete what none has used for long."""
        s3, (bucket, prefix), sent = self._client("s3"), self._values(), list[int]()
        pages = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        days = {
            each["Key"]: (time.time() - each["LastModified"].timestamp()) / _DAY
            for each in filter(None, pages.search("Contents[]"))
            if re.fullmatch("[0-9a-f]{32}", each["Key"].removeprefix(prefix))
        }
        wanted = {prefix + part.name: part for part in parts}

        def renew(key: str) -> None:
            if key in wanted and key not in days:
                s3.put_object(Bucket=bucket, Key=key, Body=wanted[key].read(file))
                sent.append(wanted[key].size)
            elif key in wanted:  # A copy onto itself makes it new, and sends nothing.
                source = {"Bucket": bucket, "Key": key}
                s3.copy_object(**source, CopySource=source, MetadataDirective="REPLACE")
            else:
                with suppress(s3.exceptions.ClientError):  # The user may lack that right.
                    s3.delete_object(Bucket=bucket, Key=key)

        new = [key for key in wanted if key not in days]
        old = [key for key in days if days[key] > (1 if key in wanted else _UNUSED_DAYS)]
        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            futures = [pool.submit(renew, key) for key in (*new, *old)]
            _await_uploads(futures, sum(wanted[key].size for key in new), sent, watcher)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def fetch_payload(self, listed: Iterable[tuple[int, int, str]]) -> Descriptor:
        """In the job, from its order's list of chunks."""
        parts = [Chunk(position, size, bytes.fromhex(name)) for position, size, name in listed]
        file, (bucket, prefix) = descriptors.anonymous_file(), self._values()

        def fetch(part: Chunk) -> None:
            key = prefix + part.name
            if not part.restore(file, s3.get_object(Bucket=bucket, Key=key)["Body"].read()):
                raise MachineError(f"s3://{bucket}/{key} is damaged. Delete it, and launch again.")

        with open(_SMALL_CHUNKS, "rb") as small:
            for part in (each for each in parts if not each.is_worth_storing):
                memory.write(file, memoryview(small.read(part.size)), part.position)
        with _calling_aws(), ThreadPoolExecutor(_AT_ONCE) as pool:
            s3 = self._client("s3")
            list(pool.map(fetch, (each for each in parts if each.is_worth_storing)))
        return file

    def status(self) -> JobStatus:
        with _calling_aws():
            found = self._client("sagemaker").describe_training_job(TrainingJobName=self.name)
        state, stage = found["TrainingJobStatus"], found.get("SecondaryStatus", "")
        steps = found.get("SecondaryStatusTransitions") or [{}]
        why = found.get("FailureReason") or steps[-1].get("StatusMessage", "")
        text = f"SageMaker job {self.name}: {stage or state}{f' ({why})' * bool(why)}."
        return JobStatus(state, stage not in ("Starting", "Pending", "Downloading"), text)

    def read_log(self, cursors: dict[str, str]) -> Iterator[str]:
        """The lines after `cursors`, which it moves on. Each machine has its own stream."""
        with _calling_aws():
            logs = self._client("logs")
            with suppress(logs.exceptions.ResourceNotFoundException):
                pages = logs.get_paginator("describe_log_streams").paginate(
                    logGroupName=_LOG_GROUP, logStreamNamePrefix=f"{self.name}/"
                )
                for stream in pages.search("logStreams[].logStreamName"):
                    while True:
                        since = {"nextToken": cursors[stream]} if stream in cursors else {}
                        page = logs.get_log_events(
                            logGroupName=_LOG_GROUP,
                            logStreamName=stream,
                            startFromHead=True,
                            **since,
                        )
                        yield from (event["message"] for event in page["events"])
                        if not page["events"]:
                            break
                        cursors[stream] = page["nextForwardToken"]

    def send_heartbeat(self) -> None:
        bucket, key = self.place("heartbeat")
        with _calling_aws():
            self._client("s3").put_object(Bucket=bucket, Key=key, Body=os.urandom(16))

    def last_heartbeat(self) -> str:
        """It differs after each."""
        bucket, key = self.place("heartbeat")
        with _calling_aws():
            return str(self._client("s3").head_object(Bucket=bucket, Key=key)["ETag"])

    def stop(self) -> None:
        with _calling_aws():
            self._client("sagemaker").stop_training_job(TrainingJobName=self.name)

    def upload(self, folder: Path, machine: int) -> None:
        with _calling_aws():
            for file in sorted(folder.iterdir(), key=lambda each: each.suffix == ".json"):
                self._client("s3").upload_file(
                    str(file), *self.place(f"result/{machine}/{file.name}")
                )

    def download(self, into: Path) -> list[Path]:
        """A folder for each machine that has left something, in their order."""
        bucket, prefix = self.place("result/")
        with _calling_aws():
            pages = self._client("s3").get_paginator("list_objects_v2")
            keys = pages.paginate(Bucket=bucket, Prefix=prefix).search("Contents[].Key")
            for key in filter(None, keys):
                if re.fullmatch(r"\d+/\w[\w.-]*", name := key.removeprefix(prefix)):
                    (into / name).parent.mkdir(0o700, exist_ok=True)
                    self._client("s3").download_file(bucket, key, str(into / name))
                    (into / name).chmod(0o600)
        return sorted(into.iterdir(), key=lambda folder: int(folder.name))
