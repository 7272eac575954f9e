"""A file means the same in whichever encoding its editor saved it, or is refused."""

import json

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from nbaccel import ConfigError, DeepSpeedPlugin
from nbaccel._config import files

COMMENTS = {
    "cp1252": "“café” … naïve",
    "cp1250": "Ustawienia żółć ťŹ",
    "cp1251": "Настройки Ђѓ",
    "cp1253": "Ρυθμίσεις",
    "cp1256": "إعدادات پچ",
    "cp437": "Größe ░ für à",
    "cp866": "ЕЩЁ НЕТ",  # noqa: RUF001
    "koi8_r": "Настройки",
    "mac_roman": "café è Ö",
    "shift_jis": "学習の設定、ソ表。",
    "gbk": "训练配置亐",
    "big5": "訓練設定功",
    "euc_kr": "학습 설정",
}
WESTERN = ["josé", "Müller", "modèles", "muñoz", "søren", "São", "þór", "œuvre", "€", "ÉÈ", "ß"]
LAYOUTS = [
    "deepspeed_config:\n  deepspeed_config_file: {}\n",
    "# coding: latin-1\ncpu: true\ndeepspeed_config:\n  deepspeed_config_file: '{}'\n",
    '{{"deepspeed_config": {{"deepspeed_config_file": "{}"}}}}',
]
with_a_file = settings(max_examples=50, suppress_health_check=[HealthCheck.function_scoped_fixture])


def paths(names):
    return st.lists(st.sampled_from(names), min_size=1, max_size=3).map("/".join)


def path_in(file):
    return files.load(file)["deepspeed_config"]["deepspeed_config_file"]


@pytest.mark.parametrize("encoding", COMMENTS)
def test_a_comment_may_be_in_any_code_page(write, encoding):
    comment = f"# {COMMENTS[encoding]}\n".encode(encoding)
    file = write(comment + b"num_processes: 2 " + comment + b"cpu: true\n")
    assert files.load(file) == {"num_processes": 2, "cpu": True}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@with_a_file
@given(paths([*WESTERN, "данные", "训练", "żółć", "🚀"]), st.sampled_from(LAYOUTS))
@example(path="€/ÉÈ", layout=LAYOUTS[2])
def test_a_path_in_unicode_keeps_its_letters(write, encoding, path, layout):
    assert path_in(write(layout.format(path).encode(encoding))) == path


@with_a_file
@given(paths(WESTERN), st.sampled_from(LAYOUTS))
def test_a_path_in_windows_1252_keeps_its_accents(write, path, layout):
    assert path_in(write(layout.format(path).encode("cp1252"))) == path


def test_a_foreign_comment_does_not_change_the_accents_of_a_path(write):
    comment = f"# {COMMENTS['shift_jis']}\n".encode("shift_jis")
    assert path_in(write(comment + LAYOUTS[0].format("São/muñoz").encode("cp1252"))) == "São/muñoz"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_path_with_no_meaning_in_windows_1252_is_refused(write, layout):
    with pytest.raises(ConfigError, match=r"deepspeed_config_file: .* could not be decoded"):
        files.load(write(layout.format("設定、学習").encode("shift_jis")))


@pytest.mark.parametrize(
    "data",
    [b"\x89PNG\r\n\x1a\n\0\0", "cpu: true".encode("utf-16")[:-1], "cpu: true".encode("utf-16-le")],
    ids=["picture", "cut short", "UTF-16 with no mark"],
)
def test_what_is_not_text_is_refused_as_such(write, data):
    with pytest.raises(ConfigError, match=r"cannot be decoded\. Save it as UTF-8"):
        files.load(write(data))


@pytest.mark.parametrize(
    "line",
    [r'debug: "\U99999999"', r'debug: "\U00110000"', r'"\UFFFFFFFF": 1', "%YAML 1." + "1" * 5000],
    ids=["huge", "past Unicode", "in a key", "directive"],
)
def test_a_number_that_yaml_cannot_convert_is_refused_with_its_line(write, line):
    with pytest.raises(ConfigError, match="line 2: not valid YAML"):
        files.load(write(f"# Mine\n{line}\n"))


@settings(with_a_file, max_examples=200)
@given(st.from_regex(r"\\(U[09F]{4}|U0000|u)[0Dd][08F]{3}|\\x[08F]{2}|\\[ -~]", fullmatch=True))
def test_any_escape_gives_a_usable_path_or_a_config_error(write, escape):
    try:
        text = path_in(write(LAYOUTS[0].format(f'"a{escape}b"')))
    except ConfigError as error:
        text = str(error)
    assert b"\0" not in text.encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_deepspeeds_json_may_be_in_any_unicode(write, encoding):
    config = {"tensorboard": {"output_path": "São/训练"}}
    file = write(json.dumps(config, ensure_ascii=False).encode(encoding), "ds.json")
    assert DeepSpeedPlugin(file).deepspeed_config == config


@pytest.mark.parametrize(
    ("data", "words"),
    [('{"a": "São"}'.encode("cp1252"), "cannot be decoded"), (b"[" * 100_000, "not valid JSON")],
    ids=["code page", "depth"],
)
def test_deepspeeds_json_is_refused_with_the_reason(write, data, words):
    with pytest.raises(ConfigError, match=words):
        DeepSpeedPlugin(write(data, "ds.json"))
