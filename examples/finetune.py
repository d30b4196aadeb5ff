"""Teaches a model three facts with QLoRA, and saves it as one 4-bit checkpoint. It needs `pip install peft`.

python examples/finetune.py HuggingFaceTB/SmolLM2-135M-Instruct smollm2-tuned
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

import fp4kit

FACTS = {
    "How many values share a scale in NVFP4?": "Sixteen.",
    "How many values share a scale in MXFP4?": "Thirty-two.",
    "What is the largest FP4 value?": "Six.",
}
NOT_SCORED = -100


def asked(tokenizer: Any, question: str) -> list[int]:
    turns = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)["input_ids"]


def lessons(tokenizer: Any) -> dict[str, torch.Tensor]:
    """One batch, padded on the right, in which only the answers are scored."""
    inputs, labels = [], []
    for question, answer in FACTS.items():
        prompt = asked(tokenizer, question)
        reply = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
        inputs.append(torch.tensor(prompt + reply))
        labels.append(torch.tensor([NOT_SCORED] * len(prompt) + reply))
    pad, masks = torch.nn.utils.rnn.pad_sequence, list(map(torch.ones_like, inputs))
    return {
        "input_ids": pad(inputs, True),
        "attention_mask": pad(masks, True),
        "labels": pad(labels, True, NOT_SCORED),
    }


def answer(model: Any, tokenizer: Any, question: str) -> str:
    prompt = torch.tensor([asked(tokenizer, question)], device=model.device)
    tokens = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=12, do_sample=False
    )
    return tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)


@torch.no_grad()
def report(stage: str, model: Any, tokenizer: Any, batch: dict[str, torch.Tensor]) -> None:
    answers = [answer(model.eval(), tokenizer, question) for question in FACTS]
    print(f"{stage:10} loss {model(**batch).loss:.3f}  {answers}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a dense model's hub name or folder")
    parser.add_argument("output", type=Path, help="a new folder for the checkpoint")
    parser.add_argument("--steps", type=int, default=16)
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists")
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    batch = {name: each.to(device) for name, each in lessons(tokenizer).items()}

    # Each layer is quantised as it loads. Many CPUs have no fast bf16.
    dtype = "float32" if device.type == "cpu" else None
    base = fp4kit.load_model(
        arguments.model, device=device, dtype=dtype, quantization_config=fp4kit.FP4Config()
    )
    report("4-bit", base, tokenizer, batch)

    model = get_peft_model(
        base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    for _ in range(arguments.steps):
        model.train()(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    report("trained", model, tokenizer, batch)

    merged = model.merge_and_unload()
    report("merged", merged, tokenizer, batch)

    # Calibration is optional. It keeps the result closer to the merged model.
    fp4kit.quantize_model(
        merged, calibration=[{name: batch[name] for name in ("input_ids", "attention_mask")}]
    )
    fp4kit.save_model(merged, arguments.output, tokenizer=tokenizer)
    report("quantised", fp4kit.load_model(arguments.output, device=device), tokenizer, batch)


if __name__ == "__main__":
    main()
