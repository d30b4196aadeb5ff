"""Teaches a 4-bit model a few facts with a LoRA adapter. It needs `pip install peft`.

fp4kit quantize HuggingFaceTB/SmolLM2-135M-Instruct smollm2-nvfp4
python examples/lora.py smollm2-nvfp4 --save adapter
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


def lessons(tokenizer: Any, device: torch.device) -> dict[str, torch.Tensor]:
    """One batch, padded on the right, in which only the answers are scored."""
    inputs, labels = [], []
    for question, answer in FACTS.items():
        prompt = asked(tokenizer, question)
        reply = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
        inputs.append(torch.tensor(prompt + reply))
        labels.append(torch.tensor([NOT_SCORED] * len(prompt) + reply))
    pad = torch.nn.utils.rnn.pad_sequence
    return {"input_ids": pad(inputs, True).to(device), "labels": pad(labels, True, NOT_SCORED).to(device)}


def answer(model: Any, tokenizer: Any, question: str) -> str:
    prompt = torch.tensor([asked(tokenizer, question)], device=model.device)
    tokens = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=12, do_sample=False
    )
    return tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="an FP4 checkpoint's folder or hub name")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="a new folder for the adapter")
    arguments = parser.parse_args()
    if arguments.save and arguments.save.exists():
        parser.error(f"{arguments.save} exists")
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    # Many CPUs have no fast bf16.
    base = fp4kit.load_model(
        arguments.model, device=device, dtype="float32" if device.type == "cpu" else None
    )
    model = get_peft_model(
        base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    model.print_trainable_parameters()
    question = next(iter(FACTS))
    print(f"{question}\nbefore: {answer(model, tokenizer, question)!r}")

    batch = lessons(tokenizer, device)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    model.train()
    for step in range(arguments.steps):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            print(f"step {step:2}: loss {loss.item():.3f}")

    print(f"after:  {answer(model.eval(), tokenizer, question)!r}")
    if arguments.save:
        model.save_pretrained(arguments.save)


if __name__ == "__main__":
    main()
