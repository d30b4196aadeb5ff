"""Times a LoRA step over packed weights against bf16, on models with random weights, and measures its memory.

python benchmarks/training.py > training.json
"""

from __future__ import annotations

import argparse
import gc
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import peft
import torch
import transformers

import fp4kit
from fp4kit.bench.model import GPT_OSS_20B, LLAMA_3_1_8B
from fp4kit.core.environment import describe

TOKENS, RANK, WARM_UP, STEPS = 2048, 16, 2, 9
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


class Case(NamedTuple):
    checkpointing: bool
    on_experts: bool = False
    # Whether `prepare_model_for_kbit_training` casts the dense layers to fp32. It does so for good.
    upcast: bool = False


MODELS = {
    "Llama-3.1-8B": (transformers.LlamaConfig(**LLAMA_3_1_8B), "nvfp4", [Case(False), Case(True)]),
    "gpt-oss-20b": (transformers.GptOssConfig(**GPT_OSS_20B), "mxfp4", [Case(True), Case(True, True)]),
}


def stepper(model: Any) -> Callable[[], float]:
    """Returns one step as Trainer takes it with `bf16=True`: fp32 adapters, autocast and fused AdamW."""
    optimizer = torch.optim.AdamW(
        [each for each in model.parameters() if each.requires_grad], 1e-5, fused=True
    )
    tokens = torch.randint(
        model.config.vocab_size, (1, TOKENS), generator=torch.Generator().manual_seed(0)
    ).cuda()

    def step() -> float:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def adapted(base: Any, case: Case) -> Any:
    (base.gradient_checkpointing_enable if case.checkpointing else base.gradient_checkpointing_disable)()
    if case.upcast:
        peft.prepare_model_for_kbit_training(base)
    on_experts = EXPERTS if case.on_experts else None
    config = peft.LoraConfig(r=RANK, target_modules="all-linear", target_parameters=on_experts)
    return peft.get_peft_model(base, config).train()


def measure(step: Callable[[], float]) -> dict[str, float]:
    loss = min(step() for _ in range(WARM_UP))
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated()
    return {
        "ms": round(1e3 * statistics.median(times), 1),
        "peak_gb": round(peak / 1e9, 2),
        "reserved_gb": round(torch.cuda.max_memory_reserved() / 1e9, 2),
        "loss": round(loss, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append")
    results = []
    for name in parser.parse_args().model or MODELS:
        config, format, cases = MODELS[name]
        with torch.device("cuda"):
            base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for weights in ("bf16", format):
            if weights == format:
                fp4kit.quantize_model(base, format)
            for case in cases if weights == "bf16" else (*cases, cases[-1]._replace(upcast=True)):
                model = adapted(base, case)
                results.append(
                    {"model": name, "weights": weights, **case._asdict(), **measure(stepper(model))}
                )
                print(results[-1], file=sys.stderr)
                model.unload()
        del base, model
        gc.collect()
    versions = {"transformers": transformers.__version__, "peft": peft.__version__}
    print(json.dumps({**describe(torch.device("cuda")), **versions, "results": results}, indent=1))


if __name__ == "__main__":
    main()
