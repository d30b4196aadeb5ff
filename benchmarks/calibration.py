"""Times calibration on the GPU, for blocks of Llama-3.1-8B's shape that are held on the host.

python benchmarks/calibration.py > calibration.json
"""

from __future__ import annotations

import json
import time

import torch
import transformers

import fp4kit
from fp4kit.bench.model import LLAMA_3_1_8B
from fp4kit.core.environment import describe, find_device

BLOCKS, BATCHES, BATCH = 2, 32, (4, 512)


def main() -> None:
    device = find_device("cuda")
    config = transformers.LlamaConfig(**LLAMA_3_1_8B | {"num_hidden_layers": BLOCKS})
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cpu()
    batches = torch.randint(config.vocab_size, (BATCHES, *BATCH))
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    fp4kit.quantize_model(model, calibration=batches.unbind())
    figures = {
        "blocks": BLOCKS,
        "tokens": batches.numel(),
        "seconds": round(time.perf_counter() - start, 1),
        "peak_gpu_bytes": torch.cuda.max_memory_allocated() - before,
    }
    print(json.dumps({**describe(device), **figures}, indent=1))


if __name__ == "__main__":
    main()
