"""The sharding strategies from cells, the widget, the command line and config files."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.cli.support import own_settings, shell  # noqa: F401
from tests.strategies import support, xla

pytestmark = pytest.mark.integration

SCRIPT = """
    import torch
    from tests.strategies import loops

    training = loops.Training(gradient_accumulation_steps=None).run()
    accelerator, block = training.accelerator, training.model.blocks[0]
    held = getattr(block.up.weight, "to_local", lambda: block.up.weight)().numel()
    accelerator.save((accelerator.distributed_type.value, held, training.weights()), "result.pt")
"""
FSDP1 = """
    distributed_type: FSDP
    num_processes: 2
    gradient_accumulation_steps: 2
    fsdp_config:
      fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
      fsdp_backward_prefetch: BACKWARD_PRE
      fsdp_sharding_strategy: FULL_SHARD
      fsdp_state_dict_type: SHARDED_STATE_DICT
      fsdp_transformer_layer_cls_to_wrap: Block
      fsdp_use_orig_params: true
"""
ZERO = "distributed_type: DEEPSPEED\nnum_processes: 2\n"
ZERO += "deepspeed_config: {deepspeed_config_file: ds.json}"
JSON = {
    "zero_optimization": {"stage": "auto", "stage3_param_persistence_threshold": 0},
    "gradient_accumulation_steps": 2,
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


@pytest.mark.parametrize(
    ("flags", "config", "kind", "held"),
    [("", FSDP1, "FSDP", 256), ("--use_deepspeed --zero_stage 3", ZERO, "DEEPSPEED", 0)],
    ids=["fsdp1", "deepspeed"],
)
def test_a_script_is_configured_from_outside(shell, flags, config, kind, held):  # noqa: F811
    shell.write("train.py", SCRIPT)
    shell.write("ds.json", json.dumps(JSON))
    shell.write("config.yaml", config)
    shell.run(f"launch --cpu --config_file config.yaml {flags} train.py", PYTHONPATH=str(xla.ROOT))
    *found, weights = torch.load(shell.folder / "result.pt")
    assert found == [kind, held]
    support.assert_same_weights(weights, support.plain_training()[0])


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed"])
def test_the_widgets_choice_trains_over_cells_and_is_pulled_whole(kernel, strategy):
    kernel.run(
        f"""
        %reset -f
        import os, sys
        sys.path.insert(0, {str(xla.ROOT)!r})
        os.environ.update(NBACCEL_CPU="1", NBACCEL_DEEPSPEED_CONFIG='{{"zero_stage": 3}}')
        %load_ext nbaccel
        %nbaccel stop
        import nbaccel
        from tests.strategies import loops, support

        def press(widget, name):
            if getattr(widget, "description", None) == name:
                widget.click() if hasattr(widget, "click") else widget.set_trait("value", True)
            for child in getattr(widget, "children", ()):
                press(child, name)

        press(widget := nbaccel.config_widget(), {strategy!r})
        press(widget, "Apply")
        """
    )
    first = kernel.run(
        """
        %%distributed -n 2
        training = loops.Training().run(1)
        accelerator.print(accelerator.distributed_type.value)
        """
    )
    assert strategy.upper() in first.text
    kernel.run("%%distributed\nmodel = training.run(1).model")
    kernel.run("%nbaccel pull model")
    kernel.run(
        """
        expected = support.plain_training()[0]
        support.assert_ordinary(model, expected)
        support.assert_same_weights(model.state_dict(), expected)
        """
    )
    rebuild = """
        %%distributed
        net = support.build()
        net, optimizer = accelerator.prepare(net, support.adam(net))
        accelerator.backward(net(support.dataset().tensors[0]).sum())
        optimizer.step()
        built.append(weakref.ref(net))
        """
    kernel.run("%%distributed\nimport weakref\nbuilt = []")
    for _ in range(3):
        kernel.run(rebuild)
    kernel.run("%%distributed\nassert built[0]() is None")
    stuck = kernel.fail("%%distributed\nif accelerator.is_main_process: training.run(1)")
    assert "%nbaccel restart" in stuck.traceback
    if "fsdp" in strategy:
        assert "cannot be reached" in kernel.fail("%nbaccel pull model").traceback
        kernel.run("support.assert_ordinary(model, expected)")


def test_the_memory_benchmark_meets_its_targets():
    script = xla.ROOT / "benchmarks" / "fsdp_memory.py"
    command = [sys.executable, script, "--ranks", "2", "--width", "256"]
    done = subprocess.run(command, env={**os.environ, "NBACCEL_CPU": "1"}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert b"| FSDP | 2 | 38 | 38 | 76 |" in done.stdout
