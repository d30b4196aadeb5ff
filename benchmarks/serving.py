"""Measures tokens per second inside vLLM, with fp4kit and with vLLM's own FP4 kernels, on random weights.

    python benchmarks/serving.py > serving.json
    python benchmarks/serving.py --model gpt-oss-20b --kernels fp4kit --kernels marlin

It needs a GPU, and fp4kit's [vllm,transformers] extras. Each engine is a process of its own. They start side
by side, since that takes most of the time, and then take turns on the GPU.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import fp4kit
from fp4kit.bench.model import subject
from fp4kit.core.environment import describe

FORMATS = {"Llama-3.1-8B": "nvfp4", "gpt-oss-20b": "mxfp4"}
KERNELS: dict[str, dict[str, Any]] = {
    "fp4kit": {"quantization": "fp4kit"},
    "fp4kit auto": {"quantization": "fp4kit", "additional_config": {"fp4kit": {"activations": "auto"}}},
    **{
        name: {"kernel_config": {"linear_backend": name, "moe_backend": name}}
        for name in ("marlin", "humming")
    },
    # vLLM's own choice for gpt-oss on Hopper.
    "triton": {"kernel_config": {"moe_backend": "triton"}},
}
# Each case's requests, the tokens in each prompt, and the tokens in each answer.
CASES = {"batch 1": (1, 5, 256), "batch 16": (16, 5, 256), "batch 64": (64, 5, 256), "prefill": (16, 900, 1)}
ROUNDS = 3

_llm: Any = None


def write_checkpoint(name: str, folder: Path) -> None:
    device = torch.device("cuda")
    _, kind, config = subject(None if name.startswith("Llama") else name, device)
    torch.manual_seed(0)
    with device:
        model = kind._from_config(config, dtype=torch.bfloat16)
    fp4kit.save_model(fp4kit.quantize_model(model, FORMATS[name]), folder)


def start(folder: Path, kernels: str, attention: str | None) -> float:
    """Starts this process's engine, and returns the seconds that that took."""
    global _llm
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    from vllm import LLM

    began = time.perf_counter()
    _llm = LLM(
        str(folder),
        skip_tokenizer_init=True,
        max_model_len=1024,
        max_num_seqs=64,
        max_num_batched_tokens=2048,
        kv_cache_memory_bytes=3 << 30,
        gpu_memory_utilization=0.05,
        enable_prefix_caching=False,
        attention_backend=attention,
        compilation_config={"cudagraph_capture_sizes": [1, 2, 4, 8, 16, 32, 64]},
        **KERNELS[kernels],
    )
    return time.perf_counter() - began


def tokens_per_second(case: str) -> float:
    from vllm import SamplingParams

    requests, prompt, answer = CASES[case]
    # Each request has other tokens, so that a batch reaches many experts.
    tokens = torch.randint(3, 30_000, (requests, prompt), generator=torch.Generator().manual_seed(0))
    prompts = [{"prompt_token_ids": each} for each in tokens.tolist()]
    params = SamplingParams(temperature=0, max_tokens=answer, ignore_eos=True, detokenize=False)
    began = time.perf_counter()
    _llm.generate(prompts, params, use_tqdm=False)
    return requests * max(prompt, answer) / (time.perf_counter() - began)


def measure(folder: Path, kernels: list[str], attention: str | None) -> dict[str, dict[str, float]]:
    processes = {name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for name in kernels}
    starts = {name: each.submit(start, folder, name, attention) for name, each in processes.items()}
    figures: dict[str, dict[str, float]] = {}
    for name, started in starts.items():
        if error := started.exception():
            print(f"{name} did not start: {error!r}", file=sys.stderr)
        else:
            figures[name] = {"start-up seconds": round(started.result())}
    for case in CASES:
        # The first round only warms up.
        _, *rounds = (
            {name: processes[name].submit(tokens_per_second, case).result() for name in figures}
            for _ in range(1 + ROUNDS)
        )
        for name, own in figures.items():
            own[case] = round(statistics.median(each[name] for each in rounds))
        print(case, {name: own[case] for name, own in figures.items()}, file=sys.stderr, flush=True)
    for each in processes.values():
        each.shutdown()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=FORMATS, default="Llama-3.1-8B")
    parser.add_argument(
        "--kernels", choices=KERNELS, action="append", help="repeatable; all but triton by default"
    )
    parser.add_argument("--attention-backend", help="vLLM's own choice by default")
    arguments = parser.parse_args()
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as writer:
            writer.submit(write_checkpoint, arguments.model, folder).result()
        figures = measure(folder, arguments.kernels or list(KERNELS)[:-1], arguments.attention_backend)

    import vllm

    setting = {"vllm": vllm.__version__, "attention": arguments.attention_backend, "model": arguments.model}
    print(json.dumps({**describe(torch.device("cuda")), **setting, "tokens per second": figures}, indent=1))


if __name__ == "__main__":
    main()
