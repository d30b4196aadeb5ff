"""Measures what each recipe costs SmolLM2-135M-Instruct, in fp32 on a CPU. It prints a line of JSON for each.

python benchmarks/quality.py valid.txt test.txt --recipe nvfp4,search,8 --peer out/*
"""

from __future__ import annotations

import argparse
import copy
import functools
import json
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import fp4kit
from fp4kit.core.activations import ActQuant
from fp4kit.core.formats import FORMATS
from fp4kit.models import texts
from fp4kit.models.evaluation import evaluate
from fp4kit.reference import linear, round_weight_to_fp8

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, WINDOW = 8, 512


def as_on_fp8_cores(model: Any) -> None:
    """Makes each FP4 layer round x and its weight as W4A8 does on the FP8 tensor cores. Sums stay exact."""

    def forward(layer: Any, x: torch.Tensor) -> torch.Tensor:
        w = layer.weight
        rounded = round_weight_to_fp8(w.codes, w.scales, FORMATS[w.format], w.global_scale)
        y = (
            linear(x.flatten(0, -2), rounded, ActQuant("fp8", w.rotation))
            .to(x.dtype)
            .unflatten(0, x.shape[:-1])
        )
        return y if layer.bias is None else y + layer.bias

    for layer in model.modules():
        if isinstance(layer, fp4kit.nn.Linear):
            layer.forward = functools.partial(forward, layer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument(
        "--recipe",
        nargs="+",
        default=[],
        help="FORMAT,RULE,WINDOWS[,ACTIVATIONS[,ROTATION[,BITS[,EMBEDDINGS]]]]",
    )
    parser.add_argument("--peer", nargs="+", type=Path, default=[], help="another library's checkpoints")
    parser.add_argument("--w4a8", action="store_true", help="also run each recipe as the FP8 tensor cores do")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    reference = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def batches(path: Path, windows: int) -> Any:
        return texts.padded_batches(
            texts.read_windows(texts.Source(str(path)), tokenizer, windows * WINDOW, WINDOW)
        )

    def show(model: Any, **facts: object) -> None:
        for path in arguments.texts:
            report = evaluate(model, reference, batches(path, WINDOWS), by_layer=False)
            names = "kl", "top1_agreement", "perplexity", "reference_perplexity"
            facts[path.name] = {name: round(getattr(report, name), 4) for name in names}
        print(json.dumps(facts), flush=True)

    for recipe in arguments.recipe:
        format, rule, windows, activations, rotation, bits, embeddings, *_ = *recipe.split(","), *[""] * 4
        options = {"activations": activations or None, "rotation": int(rotation) if rotation else None}
        options |= {"bits": float(bits) if bits else None, "embeddings": embeddings or None}
        data = batches(arguments.calibration, int(windows)) if int(windows) else None
        model, start = copy.deepcopy(reference), time.process_time()
        fp4kit.quantize_model(model, format, scale_rule=rule, calibration=data, **options)
        show(model, library="fp4kit", recipe=recipe, cpu_seconds=round(time.process_time() - start))
        if arguments.w4a8:
            as_on_fp8_cores(model)
            show(model, library="fp4kit", recipe=f"{recipe} on the FP8 tensor cores")
    for folder in arguments.peer:
        show(fp4kit.load_model(folder, dtype=torch.float32), library="peer", recipe=folder.name)
        model = fp4kit.load_model(folder, dtype=torch.float32, activations="checkpoint")
        if any(getattr(module, "activations", None) for module in model.modules()):
            show(model, library="peer", recipe=f"{folder.name} with its activations")


if __name__ == "__main__":
    main()
