"""Measures what each recipe costs SmolLM2-135M-Instruct, in fp32 on a CPU. It prints a line of JSON for each.

python benchmarks/quality.py valid.txt test.txt --recipe nvfp4,search,8 --peer out/*
"""

from __future__ import annotations

import argparse
import copy
import json
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import fp4kit
from fp4kit.models import texts
from fp4kit.models.evaluation import evaluate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, WINDOW = 8, 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument(
        "--recipe", nargs="+", default=[], help="FORMAT,RULE,WINDOWS[,ACTIVATIONS[,ROTATION]]"
    )
    parser.add_argument("--peer", nargs="+", type=Path, default=[], help="another library's checkpoints")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    reference = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def batches(path: Path, windows: int) -> Any:
        return texts.padded_batches(texts.read_windows(path, tokenizer, windows * WINDOW, WINDOW))

    def show(model: Any, **facts: object) -> None:
        for path in arguments.texts:
            report = evaluate(model, reference, batches(path, WINDOWS), by_layer=False)
            names = "kl", "top1_agreement", "perplexity", "reference_perplexity"
            facts[path.name] = {name: round(getattr(report, name), 4) for name in names}
        print(json.dumps(facts), flush=True)

    for recipe in arguments.recipe:
        format, rule, windows, activations, rotation, *_ = *recipe.split(","), "", ""
        options = {"activations": activations or None, "rotation": int(rotation) if rotation else None}
        data = batches(arguments.calibration, int(windows)) if int(windows) else None
        model, start = copy.deepcopy(reference), time.process_time()
        fp4kit.quantize_model(model, format, scale_rule=rule, calibration=data, **options)
        show(model, library="fp4kit", recipe=recipe, cpu_seconds=round(time.process_time() - start))
    for folder in arguments.peer:
        show(fp4kit.load_model(folder, dtype=torch.float32), library="peer", recipe=folder.name)
        model = fp4kit.load_model(folder, dtype=torch.float32, activations="checkpoint")
        if any(getattr(module, "activations", None) for module in model.modules()):
            show(model, library="peer", recipe=f"{folder.name} with its activations")


if __name__ == "__main__":
    main()
