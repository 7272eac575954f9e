"""Files as people type them, files that are wrong, and saving."""

import os
import threading

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nbaccel._config import files, resolve, schema
from nbaccel._config.settings import Settings
from nbaccel.errors import ConfigError

CLEAN = """\
distributed_type: MULTI_GPU
num_processes: 2
gpu_ids: '0,1'
mixed_precision: 'no'
debug: true
dynamo_config:
  dynamo_backend: eager
"""
MEANING = Settings(
    num_processes=2, gpu_ids=(0, 1), debug=True, dynamo_config={"dynamo_backend": "eager"}
)
TYPED = {
    "clean": CLEAN,
    "bare no": CLEAN.replace("'no'", "no"),
    "bare NO": CLEAN.replace("'no'", "NO"),
    "byte-order mark": "\ufeff" + CLEAN,
    "UTF-16": CLEAN.encode("utf-16"),
    "Windows code page": ("# caf\xe9\n" + CLEAN).encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "upper case": CLEAN.upper(),
    "lower case": CLEAN.lower(),
    "hyphens": CLEAN.replace("_", "-"),
    "quoted number": CLEAN.replace("2", '"2"'),
    "decimal point": CLEAN.replace("2", "2.0"),
    "curly quotes": CLEAN.replace("'no'", "\u2018no\u2019"),
    "tabs": CLEAN.replace("  ", "\t").replace(": ", ":\t"),
    "bare list": CLEAN.replace("'0,1'", "0, 1"),
    "real list": CLEAN.replace("'0,1'", "[0, 1]"),
    "yes": CLEAN.replace("true", "Yes"),
    "document marks": f"---\n{CLEAN}...\n---\n",
    "blank values": CLEAN + "main_process_ip:\nfsdp_config: None\nstrategy: ~\n",
}
quick = settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.mark.parametrize("form", TYPED)
def test_a_file_as_typed_means_the_same_as_a_clean_one(write, form):
    assert resolve.stored(write(TYPED[form])) == MEANING


@pytest.mark.parametrize(
    "text", ["", "\n\n", "# nothing\n", "\ufeff", "{}", "---\n", "null", "~\n"]
)
def test_an_empty_file_means_the_defaults(write, text):
    assert resolve.stored(write(text)) == Settings()


@pytest.mark.parametrize("no", ["NO", "no", "'NO'", "false"])
def test_no_as_the_distributed_type_is_one_process(write, no):
    assert resolve.stored(write(f"distributed_type: {no}")) == Settings(num_processes=1)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("num_proceses: 2", ["num_proceses", "Did you mean 'num_processes'"]),
        ("mixed_precision: bf61", ["mixed_precision", "bf61", "Did you mean 'bf16'"]),
        ("distributed_type: MULTIGPU", ["distributed_type", "Did you mean 'MULTI_GPU'"]),
        ("fsdp_config: {fsdp_ofload_params: true}", ["Did you mean 'fsdp_offload_params'"]),
        ("dynamo_config: {dynamo_backend: inducter}", ["Did you mean 'inductor'"]),
        ("debug: ture", ["debug", "Did you mean 'true'"]),
        ("num_processes: two", ["num_processes", "whole number"]),
        ("num_processes: 0", ["num_processes", "from 1"]),
        ("num_processes: 1.5", ["num_processes", "whole number"]),
        ("gpu_ids: 0.1", ["gpu_ids", "such as 0,1"]),
        ("gpu_ids: 0,0", ["gpu_ids", "twice"]),
        ("main_process_ip: node:29500", ["main_process_ip", "without a port"]),
        ("cpu: true\ncpu: false", ["'cpu' is given twice"]),
        ("cpu: true\nCPU: false", ["cpu is given twice"]),
        ("distributed_type: FSDP\nstrategy: ddp", ["disagree"]),
        ("cpu: true\n  debug: [", ["line 2", "not valid YAML"]),
        ("- cpu", ["key: value"]),
        ("cpu: true\n---\ndebug: true", ["several YAML documents"]),
        (b"\x00\x01\x02", ["not a text file"]),
        ("cpu: !!python/object/apply:os.getpid []", ["cpu", "neither true nor false"]),
    ],
)
def test_a_mistake_gets_one_line_with_the_file(write, text, words):
    path = write(text)
    with pytest.raises(ConfigError) as caught:
        files.load(path)
    message = str(caught.value)
    assert message.startswith(f"{path}: ")
    assert "\n" not in message
    assert [word for word in words if word not in message] == []


ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 20)}]\n" for n in range(1, 9)
)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("#" * (files.MAX_BYTES + 1), "larger than 64 KiB"),
        ("[" * 30_000, "more than 10 levels"),
        ("commands: " + "[" * 30_000, "more than 10 levels"),
        ('{"commands": ' + "[" * 11 + "]" * 11 + "}", "more than 10 levels"),
        ("commands: [" + "x," * 5_000 + "]", "more than 2000 values"),
        (ALIASES, "more than 2000 values"),
    ],
    ids=["size", "deep JSON", "deep YAML", "valid JSON", "long", "aliases"],
)
def test_files_past_the_limits_are_refused(write, text, limit):
    with pytest.raises(ConfigError, match=limit):
        files.load(write(text))


_VALUES = st.recursive(
    st.sampled_from(["1", "-1", "no", "auto", "1e999", "nan", "*x", "&x 1", "''", "\u00b2", "a b"]),
    lambda inner: st.one_of(inner.map("[{}]".format), inner.map("{{backend: {}}}".format)),
    max_leaves=3,
)
_KEYS = st.sampled_from([*schema.SETTINGS, "distributed_type", "fp8_config", "<<", "fp16"])


@settings(quick, max_examples=300)
@given(st.dictionaries(_KEYS, _VALUES, max_size=2))
def test_any_file_gives_settings_or_a_config_error(write, lines):
    path = write("".join(f"{key}: {value}\n" for key, value in lines.items()))
    try:
        assert isinstance(resolve.stored(path), Settings)
    except ConfigError as error:
        assert str(path) in str(error)


def test_only_a_file_that_was_named_must_exist(tmp_path, monkeypatch):
    assert files.load() == {}
    with pytest.raises(ConfigError, match=r"absent\.yaml: cannot read"):
        files.load(tmp_path / "absent.yaml")
    monkeypatch.setenv("NBACCEL_CONFIG_FILE", str(tmp_path))
    with pytest.raises(ConfigError, match="Is a directory"):
        files.load()


def test_the_file_lives_under_xdg_config_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert files.location() == tmp_path / "nbaccel" / "config.yaml"
    monkeypatch.setenv("XDG_CONFIG_HOME", "relative")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert files.location() == tmp_path / ".config" / "nbaccel" / "config.yaml"


ANY_SETTINGS = st.builds(
    Settings,
    num_processes=st.none() | st.integers(1, 64),
    cpu=st.booleans(),
    gpu_ids=st.none() | st.lists(st.integers(0, 9), min_size=1, unique=True).map(tuple),
    mixed_precision=st.sampled_from(["no", "fp16", "bf16", "fp8"]),
    gradient_accumulation_steps=st.integers(1, 9),
    strategy=st.sampled_from([None, "ddp", "fsdp", "deepspeed", "xla"]),
    fsdp_config=st.sampled_from(
        [
            {},
            {"fsdp_reshard_after_forward": False, "fsdp_transformer_layer_cls_to_wrap": ["A", "B"]},
        ]
    ),
    deepspeed_config=st.sampled_from(
        [{}, {"zero_stage": 0, "offload_param_device": "none", "gradient_clipping": 0.5}]
    ),
    dynamo_config=st.sampled_from([{}, {"dynamo_backend": "aot_eager"}]),
    num_machines=st.just(2),
    machine_rank=st.integers(0, 1),
    main_process_ip=st.sampled_from([None, "no", "10.0.0.1", "fe80::1"]),
    main_process_port=st.none() | st.integers(0, 65535),
    debug=st.booleans(),
)


@quick
@given(ANY_SETTINGS, st.sampled_from(["a.yaml", "a.json"]))
def test_saved_settings_load_unchanged(tmp_path, chosen, name):
    assert resolve.stored(files.save(chosen, tmp_path / name)) == chosen


@quick
@given(ANY_SETTINGS)
def test_a_rank_resolves_the_settings_of_its_launcher(monkeypatch, chosen):
    files.save(Settings(max_restarts=7))
    with monkeypatch.context() as patch:
        patch.setenv("NBACCEL_RDZV_TIMEOUT", "5")
        for name, value in resolve.for_ranks(chosen).items():
            patch.setenv(name, value)
        assert resolve.resolve() == chosen


def test_a_reader_never_sees_half_a_file(tmp_path):
    versions = [Settings(num_processes=2, debug=True), Settings(cpu=True, max_restarts=3)]
    path = files.save(versions[0], tmp_path / "a.yaml")
    writer = threading.Thread(target=lambda: [files.save(each, path) for each in versions * 40])
    writer.start()
    while writer.is_alive():
        assert resolve.stored(path) in versions
    assert resolve.stored(path) == versions[1]


def test_a_failed_save_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = files.save(Settings(cpu=True), tmp_path / "folder" / "a.yaml")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ConfigError, match="No space left"):
        files.save(Settings(debug=True), path)
    assert resolve.stored(path) == Settings(cpu=True)
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_a_link_and_the_permissions(write, tmp_path):
    real, link = write("cpu: true"), tmp_path / "link.yaml"
    real.chmod(0o600)
    link.symlink_to(real)
    files.save(Settings(debug=True), link)
    assert link.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o600
    assert resolve.stored(real) == Settings(debug=True)
