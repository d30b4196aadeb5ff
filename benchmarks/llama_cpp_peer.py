"""Times generation on a CPU beside llama.cpp, and the first answer on an empty compiler cache.

python benchmarks/llama_cpp_peer.py smollm2-mxfp4 build/bin/llama-bench smollm2-mxfp4.gguf > result.json
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import fp4kit
from fp4kit.core.environment import describe

TOKENS, ROUNDS = 128, 7


def our_rate(model: Any, **options: Any) -> float:
    """Times a whole call on a prompt of one token, which is what `llama-bench` starts from."""
    prompt, start = torch.ones(1, 1, dtype=torch.long), time.perf_counter()
    model.generate(prompt, attention_mask=prompt, max_new_tokens=TOKENS, **options)
    return TOKENS / (time.perf_counter() - start)


def llama_cpp_rate(llama_bench: Path, gguf: Path) -> float:
    settings = "-m", gguf, "-t", torch.get_num_threads(), "-p", 0, "-n", TOKENS, "-r", 1, "-o", "json"
    printed = subprocess.run([llama_bench, *map(str, settings)], capture_output=True, check=True).stdout
    return json.loads(printed)[0]["avg_ts"]


def compile_seconds(folder: str) -> float:
    """Returns how much longer `fp4kit generate` takes on an empty cache than on a full one."""
    command = sys.executable, "-m", "fp4kit", "generate", folder, "Name a big city.", "--device", "cpu"
    times = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            start = time.perf_counter()
            subprocess.run(
                command, env=os.environ | {"NUMBA_CACHE_DIR": cache}, capture_output=True, check=True
            )
            times.append(time.perf_counter() - start)
    return times[0] - times[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="an FP4 checkpoint")
    parser.add_argument("llama_bench", type=Path)
    parser.add_argument("gguf", type=Path, nargs="+", help="the same model, for llama.cpp")
    args = parser.parse_args()

    model = fp4kit.load_model(args.model)
    # Greedy, and with no token that ends the answer early.
    model.generation_config = type(model.generation_config)(pad_token_id=0)
    contenders = {
        "fp4kit": functools.partial(our_rate, model),
        "fp4kit, on transformers' loop": functools.partial(our_rate, model, disable_compile=True),
    }
    for gguf in args.gguf:
        contenders[f"llama.cpp, {gguf.name}"] = functools.partial(llama_cpp_rate, args.llama_bench, gguf)
    _warm_up, *rounds = ({name: rate() for name, rate in contenders.items()} for _ in range(ROUNDS + 1))
    rates = {name: round(statistics.median(each[name] for each in rounds), 1) for name in contenders}
    results = {"tokens_per_second": rates, "compile_seconds": round(compile_seconds(args.model), 1)}
    print(json.dumps({**describe(torch.device("cpu")), **results}, indent=1))


if __name__ == "__main__":
    main()
