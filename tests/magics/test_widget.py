"""The configuration widget, driven through its controls in a real kernel."""

import pytest
import yaml

from nbaccel.magics._widget.machine import Gpu, Machine, platform
from tests.support import preamble
from tests.support.kernel import Kernel

CONTROLS = """
def walk(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from walk(child)

def control(name):
    return next(each for each in walk(widget) if getattr(each, "description", None) == name)

def text():
    return " ".join(each.value for each in walk(widget) if type(each).__name__ == "HTML")
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    kernel = Kernel(folder, XDG_CONFIG_HOME=str(folder))
    kernel.run("%load_ext nbaccel\n" + preamble.IMPORTS + CONTROLS)
    yield kernel
    kernel.close()


def test_it_is_emitted_with_a_useful_text(kernel):
    for code in ("%nbaccel config", "nbaccel.config_widget()"):
        [data] = kernel.run(code).displays
        assert "application/vnd.jupyter.widget-view+json" in data
        assert "Local" in data["text/plain"] and "notebook_launcher(" in data["text/plain"]


def test_its_settings_are_defaults_that_arguments_override(kernel):
    kernel.run("""
        widget = nbaccel.config_widget()
        control("Processes").value, control("Accumulation").value = 3, 4
        control("bf16").value = True
        def settings():
            found = Accelerator()
            return found.num_processes, found.mixed_precision, found.gradient_accumulation_steps
    """)
    assert kernel.value("notebook_launcher(settings)") == (1, "no", 1)
    kernel.run("control('Apply').click()")
    assert kernel.value("notebook_launcher(settings)") == (3, "bf16", 4)
    assert kernel.value("notebook_launcher(settings, (), 2, 'no')") == (2, "no", 4)

    kernel.run("control('Start').click()")
    assert "Running: 3 ranks" in kernel.value("text()")
    assert kernel.on_ranks("settings()") == [(3, "bf16", 4)] * 3
    kernel.run("control('Processes').value = 2; control('Apply').click()")
    assert "%nbaccel restart" in kernel.value("text()")
    kernel.run("%nbaccel restart")
    assert kernel.on_ranks("settings()") == [(2, "bf16", 4)] * 2
    kernel.run("control('Discard').click(); control('Stop').click()")
    assert "discards their variables" in kernel.value("text()")
    # An answer that waited behind a cell is not about that cell's work.
    kernel.run("%%distributed\nlater = 1")
    kernel.run("control('Discard').click()")
    assert kernel.on_ranks("later") == [1, 1]
    kernel.run("control('Stop').click(); control('Discard').click()")
    assert "No ranks" in kernel.run("%nbaccel status").text


def test_the_strategy_takes_the_ranks_that_the_meshs_sizes_leave(kernel):
    kernel.run("""
        widget = nbaccel.config_widget()
        control("Processes").value, control("Tensor").value, control("fsdp").value = 3, 2, True
        control("Apply").click()
    """)
    assert "and 3 rank(s) run" in kernel.value("text()")
    kernel.run("control('Processes').value = 4; control('Apply').click()")
    assert 'CONFIG={"dp_shard_size": -1, "tp_size": 2}' in kernel.value("repr(widget)")
    shape = "notebook_launcher(lambda: Accelerator().torch_device_mesh.shape)"
    assert kernel.value(f"tuple({shape})") == (1, 1, 2, 1, 2)
    kernel.run("control('Tensor').value = 1; control('ddp').value = True; control('Apply').click()")
    assert kernel.value("notebook_launcher(lambda: Accelerator().parallelism_config)") is None


def test_save_writes_the_file_and_keeps_its_other_keys(kernel):
    file = kernel.cwd / "nbaccel" / "config.yaml"
    file.parent.mkdir()
    file.write_text("max_restarts: 2\n")
    kernel.run("widget = nbaccel.config_widget(); control('Processes').value = 2")
    kernel.run("control('Save').click()")
    saved = yaml.safe_load(file.read_text())
    file.unlink()
    assert (saved["num_processes"], saved["max_restarts"]) == (2, 2)


def test_it_follows_the_variables_and_can_be_closed(kernel):
    kernel.run("""
        nbaccel._config.resolve.set_notebook_defaults()
        nbaccel.config_widget().close()
        widget = nbaccel.config_widget()
    """)
    kernel.run("%env NBACCEL_GRADIENT_ACCUMULATION_STEPS=6")
    assert kernel.value("control('Accumulation').value") == 6
    kernel.run("del os.environ['NBACCEL_GRADIENT_ACCUMULATION_STEPS']")
    assert kernel.value("control('Accumulation').value") == 1


def test_the_self_test_reports_each_check(kernel):
    kernel.run("widget = nbaccel.config_widget(); control('Self-test').click()")
    text = kernel.value("text()")
    assert "passed  training" in text and "FAILED" not in text


def test_the_code_that_it_shows_gives_the_same_settings(new_kernel):
    kernel = new_kernel()
    kernel.run(preamble.IMPORTS + CONTROLS + "widget = nbaccel.config_widget()")
    kernel.run("control('Processes').value, control('Accumulation').value = 2, 5")
    kernel.run("train = lambda: (a := Accelerator()).num_processes * a.gradient_accumulation_steps")
    code = kernel.value("repr(widget)").split("\n", 2)[2]
    assert kernel.run(code).displays[-1]["text/plain"] == "10"


def test_two_t4s_offer_fp16_and_say_why_not_bf16(kernel):
    kernel.run("""
        from nbaccel.magics._widget.machine import Gpu, Machine
        from nbaccel.magics._widget.widget import ConfigWidget
        widget = ConfigWidget(Machine("Kaggle", 4, (Gpu("<T4>", 15 << 30, has_bf16=False),) * 2))
    """)
    disabled = kernel.value(
        "[n for n in 'no fp16 bf16 fp8 fsdp xla'.split() if control(n).disabled]"
    )
    assert disabled == ["bf16", "fp8", "xla"]
    assert "the &lt;T4&gt; has no native bf16" in kernel.value("text()")
    assert "<T4>" not in kernel.value("text()")
    assert kernel.value("control('Processes').options") == (1, 2)
    kernel.run("control('0: <T4>').value = False")
    assert kernel.value("control('Processes').options") == (1,)
    assert "NBACCEL_GPU_IDS=1" in kernel.value("text()")


def test_a_tpu_runs_xla_on_one_core_or_all():
    machine = Machine("Kaggle", 96, tpu_cores=8, libraries=frozenset({"torch_xla"}))
    assert machine.process_counts(()) == [1, 8]
    assert [name for name, reason in machine.strategies().items() if not reason] == ["xla"]


def test_fp8_needs_every_chosen_gpu_and_torchao():
    gpus = (Gpu("H100", has_fp8=True), Gpu("A100"))
    assert "torchao" in Machine("Local", 8, gpus).precisions((0,))["fp8"]
    machine = Machine("Local", 8, gpus, libraries=frozenset({"torchao"}))
    assert machine.precisions((0,))["fp8"] is None and machine.precisions((0, 1))["fp8"]


def test_kaggle_is_not_taken_for_colab(monkeypatch):
    monkeypatch.setenv("COLAB_RELEASE_TAG", "x")
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    assert platform() == "Kaggle"
