"""Times `generate` on GPT-2 with 8 of its 17 modules on the disk, against the resident model.

Run it on Linux as `python benchmarks/big_models.py`. It exits with 1 if a target is missed.
"""

import argparse
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import accelerate
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import nbaccel

BUDGET = 340_000_000
SLOWDOWN = 1.1


def anonymous_memory():
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def bytes_in(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


def generate(model, prompt, tokens):
    result = model.generate(
        **prompt,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return result.sequences, torch.stack(result.logits)


def peak_anonymous_memory(model, prompt, tokens):
    samples = []
    hooks = [
        module.register_forward_hook(lambda *_: samples.append(anonymous_memory()))
        for module in model.modules()
    ]
    model.generate(**prompt, max_new_tokens=tokens, pad_token_id=0)
    for hook in hooks:
        hook.remove()
    return max(samples)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()

    files = ["*.json", "*.txt", "model.safetensors"]
    folder = snapshot_download("openai-community/gpt2", allow_patterns=files)
    prompt = AutoTokenizer.from_pretrained(folder)("Once upon a time,", return_tensors="pt")

    def empty():
        with nbaccel.init_empty_weights():
            return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval()

    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as scratch:
        offloaded, before = empty(), anonymous_memory()
        nbaccel.load_checkpoint_and_dispatch(
            offloaded, folder, "auto", {"cpu": BUDGET}, offload_folder=ours
        )
        memory = peak_anonymous_memory(offloaded, prompt, args.tokens) - before
        resident = nbaccel.load_checkpoint_and_dispatch(empty(), folder, "cpu")

        # Accelerate needs the checkpoint under the model's own names.
        renamed, theirs = Path(scratch, "renamed"), Path(scratch, "offload")
        AutoModelForCausalLM.from_pretrained(folder).save_pretrained(renamed)
        baseline = accelerate.load_checkpoint_and_dispatch(
            empty(), str(renamed), offloaded.hf_device_map, offload_folder=theirs
        )

        models = {"resident": resident, "nbaccel": offloaded, "accelerate": baseline}
        written = {"resident": 0, "nbaccel": bytes_in(ours), "accelerate": bytes_in(theirs)}
        outputs = {name: generate(model, prompt, args.tokens) for name, model in models.items()}
        seconds = {name: [] for name in models}
        for _ in range(args.rounds):  # In turn, so that a busy machine slows all of them alike.
            for name, model in models.items():
                start = time.perf_counter()
                generate(model, prompt, args.tokens)
                seconds[name].append(time.perf_counter() - start)

    on_disk = list(offloaded.hf_device_map.values()).count("disk")
    print(f"{on_disk} modules on disk, {args.tokens} tokens, {torch.get_num_threads()} threads")
    ratios, same = {}, {}
    for name, times in seconds.items():
        ratios[name] = statistics.median(map(float.__truediv__, times, seconds["resident"]))
        same[name] = all(map(torch.equal, outputs[name], outputs["resident"]))
        print(
            f"{name:10} {statistics.median(times):5.2f} s  {ratios[name]:.2f} x  "
            f"{written[name] / 1e6:4.0f} MB written  identical logits: {same[name]}"
        )
    print(f"anonymous memory: {memory / 1e6:.0f} MB of a budget of {BUDGET / 1e6:.0f} MB")
    met = ratios["nbaccel"] <= SLOWDOWN and same["nbaccel"] and not written["nbaccel"]
    sys.exit(0 if met and memory <= BUDGET else 1)


if __name__ == "__main__":
    main()
