"""Writes llm-compressor's checkpoints for `quality.py`, calibrated on the same windows.

It pins other versions of transformers, so give it an environment of its own.
"""

from __future__ import annotations

import argparse
import copy
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.autoround import AutoRoundModifier
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.qad import QADModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, WINDOW = 8, 512


def modifiers(recipe: str) -> list[Any]:
    """A recipe is SCHEME,METHOD,OBSERVER, and for GPTQ its damping. An empty observer is the scheme's own."""
    name, method, observer, *damping = recipe.split(",")
    scheme = copy.deepcopy(preset_name_to_scheme(name, ["Linear"]))
    scheme.weights.observer = observer or scheme.weights.observer
    common = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}
    if method == "rtn":
        return [QuantizationModifier(**common)]
    if method == "autoround":
        # Its default of 8 windows a step would take hours on a CPU.
        return [AutoRoundModifier(scheme=name, ignore=["lm_head"], batch_size=1, enable_torch_compile=False)]
    gptq = GPTQModifier(**common, dampening_frac=float(damping[0]))
    # It keeps the scales that GPTQ rounded under.
    distillation = QADModifier(reobserve_weights=False)
    return {"gptq": [gptq], "awq+gptq": [AWQModifier(), gptq], "gptq+qad": [gptq, distillation]}[method]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="a text file")
    parser.add_argument("out", type=Path, help="gets a folder for each recipe")
    parser.add_argument("recipes", nargs="+", help="such as NVFP4A16,gptq,nvfp4_expanded_imatrix,0.01")
    arguments = parser.parse_args()

    if not torch.cuda.is_available():
        # AWQ and distillation pin their caches, which takes a GPU's driver.
        torch.Tensor.pin_memory = lambda tensor: tensor

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(arguments.calibration.read_text("utf-8"), verbose=False).input_ids
    windows = torch.tensor(tokens[: WINDOWS * WINDOW]).view(WINDOWS, WINDOW)
    data = {"input_ids": windows.tolist(), "attention_mask": torch.ones_like(windows).tolist()}
    for recipe in arguments.recipes:
        (folder := arguments.out / recipe).mkdir(parents=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        oneshot(
            model=model,
            processor=tokenizer,
            dataset=datasets.Dataset.from_dict(data),
            recipe=modifiers(recipe),
            num_calibration_samples=WINDOWS,
            max_seq_length=WINDOW,
            shuffle_calibration_samples=False,
            pipeline="sequential" if "qad" in recipe else "independent",
        )
        model.save_pretrained(folder, save_compressed=True)


if __name__ == "__main__":
    main()
