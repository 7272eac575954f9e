"""Finding a TPU's cores and choosing among them, which needs no torch_xla."""

import sys

import pytest

from nbaccel import Accelerator, ConfigError, notebook_launcher
from nbaccel._config.settings import Settings
from nbaccel._strategies.xla import chips
from nbaccel._strategies.xla.chips import Chips


@pytest.mark.parametrize(
    ("device", "count", "expected"),
    [("0x006f", 1, Chips(1)), ("0x0063", 8, Chips(8)), ("0x0027", 4, Chips(4, 2))],
    ids=["v6e-1", "v5e-8", "v3-8"],
)
def test_chips_are_counted_on_the_bus(tmp_path, device, count, expected):
    others = [("0x1ae0", "0x0042"), ("0x10de", device)]  # a network card, and another maker's
    for number, ids in enumerate([*others, *[("0x1ae0", device)] * count]):
        (folder := tmp_path / str(number)).mkdir()
        for name, value in zip(("vendor", "device"), ids, strict=True):
            (folder / name).write_text(f"{value}\n")
    assert chips.on_bus(tmp_path) == expected


def test_a_launch_takes_one_core_or_all():
    found = Chips(4, 2)
    chosen = [chips.choose(found, Settings(count)) for count in (None, 8, 1)]
    assert chosen == [found, found, Chips(1, 1)]
    with pytest.raises(ConfigError, match="is 4, but this TPU runs on one core or on all 8"):
        chips.choose(found, Settings(4))
    with pytest.raises(ConfigError, match="is 8, but this TPU runs on its only core"):
        chips.choose(Chips(1), Settings(8))
    with pytest.raises(ConfigError, match="several machines"):
        chips.choose(found, Settings(num_machines=2))


def test_xla_is_chosen_by_itself_only_for_a_tpu(monkeypatch):
    monkeypatch.setenv("PJRT_DEVICE", "TPU")
    asked = (Settings(), Settings(cpu=True), Settings(strategy="ddp"))
    assert list(map(chips.are_wanted, asked)) == [True, False, False]
    monkeypatch.setenv("PJRT_DEVICE", "CPU")  # as importing torch_xla does where there is none
    assert not chips.are_wanted(Settings())


@pytest.mark.parametrize("use", [Accelerator, lambda: notebook_launcher(print)])
def test_the_missing_library_comes_with_its_command(monkeypatch, use):
    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    monkeypatch.setenv("NBACCEL_STRATEGY", "tpu")
    monkeypatch.setitem(sys.modules, "torch_xla", None)
    with pytest.raises(ConfigError, match=r'pip install "nbaccel\[tpu\]"'):
        use()
