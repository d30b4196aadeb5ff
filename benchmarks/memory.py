"""Measures the peak memory of `fp4kit quantize`, `FP4Config` and `load_model` as a model grows.

The models have random weights and Llama-3.1-8B's widths. At 32 layers they need 22 GB of temporary disk.
With --calibrating, it measures the command's calibration, on models narrow enough for a CPU.

python benchmarks/memory.py > memory.json
python benchmarks/memory.py --calibrating --layers 4 40 > calibration-memory.json
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

import fp4kit
from fp4kit import cli
from fp4kit.checkpoints.shards import INDEX, numbered
from fp4kit.core.environment import describe, find_device

WIDTHS = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
NARROW = {"hidden_size": 1024, "intermediate_size": 2816, "vocab_size": 1024}
# Its figures are those of Python, torch and transformers alone.
NEGLIGIBLE = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "num_hidden_layers": 1}
SHARD_BYTES = 5_000_000_000
TOKENS = 1024
GB = 1e9


def write_model(folder: Path, sizes: dict[str, int]) -> None:
    config = transformers.LlamaConfig(**sizes, dtype=torch.bfloat16)
    config.save_pretrained(folder)
    with torch.device("meta"):
        tensors = transformers.LlamaForCausalLM(config).bfloat16().state_dict()
    shards: list[list[str]] = [[]]
    for name, tensor in tensors.items():
        if tensor.nbytes + sum(tensors[each].nbytes for each in shards[-1]) > SHARD_BYTES:
            shards.append([])
        shards[-1].append(name)
    noise = torch.randn(1 << 20, dtype=torch.bfloat16) / 50

    def filled(shape: torch.Size) -> torch.Tensor:
        return noise.repeat(shape.numel() // len(noise) + 1)[: shape.numel()].view(shape)

    homes: dict[str, str] = {}
    for file, names in zip(numbered("model", len(shards), ".safetensors"), shards, strict=True):
        save_file({name: filled(tensors[name].shape) for name in names}, folder / file)
        homes |= dict.fromkeys(names, file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": homes}))


def write_text(folder: Path, count: int) -> Path:
    """Gives the model a tokenizer of `count` words, and returns a text that has each of them."""
    words = {str(number): number for number in range(count)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    (text := folder.parent / "text.txt").write_text(" ".join(list(words) * (TOKENS // count)))
    return text


def quantize(source: Path, out: Path, device: str, *flags: object) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        cli.app(list(map(str, ("quantize", source, out, "--device", device, *flags))), standalone_mode=False)


def quantize_on_loading(source: Path, device: str) -> None:
    transformers.AutoModelForCausalLM.from_pretrained(
        source, quantization_config=fp4kit.FP4Config(), device_map=device
    )


def peaks_of(work: Callable[[], object]) -> dict[str, float]:
    start = time.perf_counter()
    work()
    return {
        # Linux counts it in KiB.
        "peak host GB": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GB, 2),
        "peak GPU GB": round(torch.cuda.max_memory_allocated() / GB, 2),
        "seconds": round(time.perf_counter() - start, 1),
    }


def in_a_new_process(work: Callable[..., object], *arguments: Any, **options: Any) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(peaks_of, functools.partial(work, *arguments, **options)).result()


def size_of(folder: Path) -> float:
    return round(sum(file.stat().st_size for file in folder.iterdir()) / GB, 2)


def measure(sizes: dict[str, int], device: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch, "dense"), Path(scratch, "nvfp4")
        in_a_new_process(write_model, source, sizes)
        return {
            "quantize": in_a_new_process(quantize, source, out, device),
            "FP4Config": in_a_new_process(quantize_on_loading, source, device),
            "load_model": in_a_new_process(fp4kit.load_model, out, device=device),
            "source GB": size_of(source),
            "output GB": size_of(out),
        }


def measure_calibration(sizes: dict[str, int], device: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        in_a_new_process(write_model, source := Path(scratch, "dense"), sizes)
        text = write_text(source, sizes["vocab_size"])
        flags = "--calibration", text, "--tokens", TOKENS, "--shard-size", "100MB"
        return {
            "calibration": in_a_new_process(quantize, source, Path(scratch, "a"), device, *flags),
            "budget": in_a_new_process(quantize, source, Path(scratch, "b"), device, *flags, "--bits", 6),
            "source GB": size_of(source),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--calibrating", action="store_true")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    device = find_device(arguments.device)
    widths, run = (NARROW, measure_calibration) if arguments.calibrating else (WIDTHS, measure)
    models = {f"{count} layers": {**widths, "num_hidden_layers": count} for count in arguments.layers}
    figures = {}
    for name, sizes in {"negligible": NEGLIGIBLE, **models}.items():
        figures[name] = run(sizes, str(device))
        print(name, figures[name], file=sys.stderr)
    print(json.dumps({**describe(device), "transformers": transformers.__version__, **figures}, indent=1))


if __name__ == "__main__":
    main()
