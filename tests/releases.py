"""Writes what a user could store, for later releases to open: `python -m tests.releases`."""

from pathlib import Path

import torch
from safetensors.torch import save_file

import fp4kit
from fp4kit.compat import fireecho
from tests import tiny

FOLDER = Path(__file__).parent / "data" / "releases"
SMALL = {
    "vocab_size": 16,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
TOKENS = torch.arange(3, 9)[None]
X = torch.linspace(-2, 2, 96).view(3, 32)
ROUTING = torch.tensor([[0, 1], [1, 0], [1, 1]]), torch.linspace(0.1, 0.6, 6).view(3, 2)


def layers():
    weights = fp4kit.quantize(torch.randn(2, 64, 32), "mxfp4"), fp4kit.quantize(torch.randn(2, 32, 32))
    linear = fp4kit.nn.Linear(32, 4, rotation=16, activations="nvfp4")
    linear.input_scale = torch.rand(()) / 100
    return {"linear": linear, "experts": fp4kit.nn.Experts(*weights, torch.randn(2, 64), gating="gpt-oss")}


@torch.no_grad()
def answer_of(thing):
    if isinstance(thing, torch.Tensor):
        return thing.dequantize(torch.float32)
    if isinstance(thing, torch.nn.Module):
        return thing(X, *ROUTING) if isinstance(thing, fp4kit.nn.Experts) else thing(X)
    return thing.to_float()


def logits_of(folder):
    return tiny.logits(fp4kit.load_model(folder, dtype=torch.float32, activations="checkpoint"), TOKENS)


def write(folder):
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    weight, modules = torch.randn(4, 32), layers()
    tensors = {
        "mxfp4": fp4kit.quantize(weight, "mxfp4", rotation=32),
        "nvfp4": torch.nn.Parameter(fp4kit.quantize(weight.half()), False),
        "residual": fp4kit.extras.quantize_residual(weight),
    }
    objects = {**modules, "fireecho": fireecho.quantize_to_nvfp4(weight.T)}
    torch.save(tensors, folder / "tensors.pt")
    torch.save(objects, folder / "objects.pt")
    save_file(torch.nn.ModuleDict(modules).state_dict(), folder / "state.safetensors")
    answers = {name: answer_of(each) for name, each in (tensors | objects).items()}
    models = {
        "compressed-tensors": fp4kit.quantize_model(tiny.model(**SMALL), rotation=16),
        "modelopt": fp4kit.quantize_model(tiny.mixture("qwen3_moe", **SMALL, num_experts=2)),
        "gpt-oss": fp4kit.quantize_model(tiny.mixture("gpt_oss", **SMALL, num_local_experts=2), "mxfp4"),
    }
    for dialect, model in models.items():
        fp4kit.save_model(model, folder / dialect, dialect=dialect)
        answers[dialect] = tiny.logits(model.float(), TOKENS)
    save_file(answers, folder / "answers.safetensors")


if __name__ == "__main__":
    write(FOLDER / fp4kit.__version__)
