"""Measures how time and peak memory grow when the layers, shards, experts or rows are ten times as many.

The models are very narrow, so that what is done for each tensor counts for more than its arithmetic.
Host memory is read from Linux's /proc.

pip install peft
python benchmarks/scaling.py > scaling.json
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import io
import json
import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import fp4kit
from fp4kit import cli
from fp4kit.core.environment import describe, find_device

NARROW = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
WIDTH = 1024
FACTOR = 10
MB = 1e6

# Each step has a name, and may use what the steps before it wrote.
Steps = Iterator[tuple[str, Callable[[], object]]]


def command(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        status = cli.app(list(map(str, arguments)), standalone_mode=False)
    if status:
        raise RuntimeError(errors.getvalue())


def on_disk(folder: Path, device: str) -> Steps:
    """Yields the steps that work on the dense checkpoint in `folder`."""
    dense, packed = folder / "dense", folder / "packed"
    yield "quantize", lambda: command("quantize", dense, packed, "--device", device)
    yield "inspect", lambda: command("inspect", packed)
    yield "convert", lambda: command("convert", packed, folder / "converted", "--dialect", "modelopt")
    yield "load_model", lambda: fp4kit.load_model(packed, device=device)
    config = fp4kit.FP4Config(embeddings="fp8")
    yield "FP4Config", lambda: fp4kit.load_model(dense, device=device, quantization_config=config)


def whole_model(config: Any, folder: Path, device: str) -> Steps:
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "dense")
    yield from on_disk(folder, device)
    batches = torch.randint(config.vocab_size, (4, 1, 64))
    yield "calibrate", lambda: fp4kit.quantize_model(model.to(device), calibration=list(batches))
    yield "save_model", lambda: fp4kit.save_model(model, folder / "saved")
    yield "load_state_dict", lambda: model.load_state_dict(model.state_dict())
    prompt = batches[0].to(device)
    fp4kit.generate(model, prompt, min_new_tokens=2, max_new_tokens=2)
    yield "generate", lambda: fp4kit.generate(model, prompt, min_new_tokens=8, max_new_tokens=8)
    yield "warm_up", lambda: fp4kit.warm_up(model, 64)
    yield from fine_tuning(model, prompt)
    fresh = fp4kit.load_model(folder / "dense", device=device)
    yield "bits", lambda: fp4kit.quantize_model(fresh, calibration=[prompt], bits=5.5)


def fine_tuning(model: Any, tokens: torch.Tensor) -> Steps:
    def step() -> None:
        model(input_ids=tokens, labels=tokens).loss.backward()

    def adapt() -> None:
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        adapted.append(peft.get_peft_model(model, config))

    adapted: list[Any] = []
    yield "get_peft_model", adapt
    yield "LoRA step", step
    yield "merge_and_unload", adapted.pop().merge_and_unload
    yield "quantize_model", lambda: fp4kit.quantize_model(model)
    yield "dequantize_model", lambda: fp4kit.dequantize_model(model)
    yield "prepare_qat", lambda: fp4kit.prepare_qat(model.requires_grad_())
    yield "QAT step", step
    yield "convert_qat", lambda: fp4kit.convert_qat(model)


def layers(count: int, folder: Path, device: str) -> Steps:
    return whole_model(transformers.LlamaConfig(**NARROW, num_hidden_layers=count), folder, device)


def experts(count: int, folder: Path, device: str) -> Steps:
    sizes = {"num_experts": count, "num_experts_per_tok": min(count, 8), "moe_intermediate_size": 64}
    return whole_model(transformers.Qwen3MoeConfig(**NARROW, **sizes, num_hidden_layers=1), folder, device)


def shards(count: int, folder: Path, device: str) -> Steps:
    """A layer has nine tensors, and each gets a file."""
    config = transformers.LlamaConfig(**NARROW, num_hidden_layers=max(1, count // 9))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "dense", max_shard_size=1)
    yield from on_disk(folder, device)


def rows(count: int, folder: Path, device: str) -> Steps:
    """In the grouped GEMM, each expert has 32 rows, so the experts grow too."""
    x = torch.randn(count, WIDTH, device=device, dtype=torch.bfloat16, requires_grad=True)
    w, groups = fp4kit.quantize(torch.randn(WIDTH, WIDTH, device=device)), max(1, count // 32)
    stack = fp4kit.quantize(torch.randn(groups, 64, WIDTH, device=device), "mxfp4")
    bias = torch.zeros(groups, 64, device=device, requires_grad=True)
    offsets = torch.arange(1, groups + 1, device=device, dtype=torch.int32) * 32
    steps: dict[str, Callable[[], object]] = {
        "quantize": lambda: fp4kit.quantize(x),
        "linear": lambda: fp4kit.linear(x, w),
        "linear, quantising x": lambda: fp4kit.linear(x, w, activations="nvfp4"),
        "linear and its gradient": lambda: torch.autograd.grad(fp4kit.linear(x, w).sum(), x),
        "grouped_linear": lambda: fp4kit.grouped_linear(x, stack, offsets, bias),
        "grouped_linear and its gradients": lambda: torch.autograd.grad(
            fp4kit.grouped_linear(x, stack, offsets, bias).sum(), (x, bias)
        ),
    }
    for name, step in steps.items():
        # The kernel depends on the rows, so it may not have been compiled yet.
        step()
        yield name, step


# Dense experts train on torch's grouped GEMM, which on a GPU takes at most 1024.
USUAL = {layers: 32, shards: 160, experts: 100, rows: 8192}


def resident_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def cost_of(step: Callable[[], object], device: str) -> dict[str, float]:
    """Memory is the peak, less what was in use beforehand."""
    is_gpu = device != "cpu"
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    if is_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    host, gpu, start = resident_bytes("VmRSS"), torch.cuda.memory_allocated(), time.perf_counter()
    step()
    if is_gpu:
        torch.cuda.synchronize()
    cost = {"seconds": time.perf_counter() - start, "host MB": (resident_bytes("VmHWM") - host) / MB}
    if is_gpu:
        cost["GPU MB"] = (torch.cuda.max_memory_allocated() - gpu) / MB
    return {name: round(figure, 4) for name, figure in cost.items()}


def measure(steps: Callable[[int, Path, str], Steps], count: int, device: str) -> dict[str, Any]:
    """A very small case goes first, and takes the imports and the compiling."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    for size in (2, count):
        with tempfile.TemporaryDirectory() as folder:
            costs = {name: cost_of(step, device) for name, step in steps(size, Path(folder), device)}
    return costs


def in_a_new_process(*arguments: Any) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def main() -> None:
    by_name = {steps.__name__: steps for steps in USUAL}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--of", nargs="+", choices=by_name, default=list(by_name), help="what grows")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    device, figures = find_device(arguments.device), {}
    for name in arguments.of:
        counts = USUAL[by_name[name]], FACTOR * USUAL[by_name[name]]
        usual, large = (in_a_new_process(by_name[name], count, str(device)) for count in counts)
        figures[name] = dict(zip(counts, (usual, large), strict=True))
        for step in usual:
            changes = (f"{usual[step][unit]:.3g} to {large[step][unit]:.3g} {unit}" for unit in usual[step])
            print(f"{counts[0]} to {counts[1]} {name}, {step}:", ", ".join(changes), file=sys.stderr)
    print(json.dumps({**describe(device), "transformers": transformers.__version__, **figures}, indent=1))


if __name__ == "__main__":
    main()
