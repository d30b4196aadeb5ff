"""Writes what a user could store, for later releases to open: `python -m tests.releases`."""

import copy
import importlib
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


class Scaled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def layers():
    """An earlier release's state dicts have only some of them."""
    weights = fp4kit.quantize(torch.randn(2, 64, 32), "mxfp4"), fp4kit.quantize(torch.randn(2, 32, 32))
    linear = fp4kit.nn.Linear(32, 4, rotation=16, activations="nvfp4")
    linear.input_scale = torch.rand(()) / 100
    in_fp8 = (fp4kit.quantize(torch.randn(2, n, 32), "fp8") for n in (64, 32))
    return {
        "linear": linear,
        "experts": fp4kit.nn.Experts(*weights, torch.randn(2, 64), gating="gpt-oss"),
        "fp8_linear": fp4kit.nn.Linear(32, 4, format="fp8"),
        "fp8_experts": fp4kit.nn.Experts(*in_fp8),
        "embedding": fp4kit.quantize_model(torch.nn.Embedding(16, 32), embeddings="nvfp4"),
    }


def other_layers(experts):
    """Those that only a pickle holds."""
    from peft import LoraConfig, get_peft_model

    base = torch.nn.Sequential(fp4kit.nn.Linear(32, 4))
    adapted = get_peft_model(base, LoraConfig(r=2, target_modules=["0"], init_lora_weights="pissa"))
    return {
        "subclass": fp4kit.quantize_model(Scaled(32, 4)),
        "under_pissa": adapted.base_model.model[0].base_layer,
        "qat": fp4kit.prepare_qat(torch.nn.Sequential(torch.nn.Linear(32, 4))),
        "dense_experts": fp4kit.dequantize_model(copy.deepcopy(experts)),
    }


def gathered_state(modules):
    """The full state dict of the modules under FSDP2, on one rank."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    for module in (modules := copy.deepcopy(modules)).values():
        fully_shard(module, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
    state = get_model_state_dict(modules, options=StateDictOptions(full_state_dict=True))
    torch.distributed.destroy_process_group()
    return state


@torch.no_grad()
def answer_of(thing):
    if isinstance(thing, torch.Tensor):
        return thing.dequantize(torch.float32)
    if isinstance(thing, torch.nn.Embedding):
        return thing(TOKENS)
    if isinstance(thing, torch.nn.Module):
        return thing(X, *ROUTING) if hasattr(thing, "down_proj") else thing(X)
    return thing.to_float()


def logits_of(folder):
    return tiny.logits(fp4kit.load_model(folder, dtype=torch.float32, activations="checkpoint"), TOKENS)


def models():
    """Each with its dialect, by the name of its folder."""
    mixture = tiny.mixture("qwen3_moe", **SMALL, num_experts=2)
    gpt_oss = tiny.mixture("gpt_oss", **SMALL, num_local_experts=2)
    budget = {"calibration": [TOKENS], "bits": 7.5}
    tied = tiny.model(**SMALL, tie_word_embeddings=True)
    return {
        "compressed-tensors": ("compressed-tensors", fp4kit.quantize_model(tiny.model(**SMALL), rotation=16)),
        "modelopt": ("modelopt", fp4kit.quantize_model(mixture)),
        "gpt-oss": ("gpt-oss", fp4kit.quantize_model(gpt_oss, "mxfp4")),
        "compressed-tensors-mixed": (
            "compressed-tensors",
            fp4kit.quantize_model(tied, **budget, embeddings="fp8"),
        ),
        "modelopt-mixed": (
            "modelopt",
            fp4kit.quantize_model(tiny.model(**SMALL), **budget, embeddings="nvfp4", activations="nvfp4"),
        ),
    }


def write(folder):
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    weight, modules = torch.randn(4, 32), torch.nn.ModuleDict(layers())
    codes = (64 * weight).to(torch.float8_e4m3fn)
    tensors = {
        "mxfp4": fp4kit.quantize(weight, "mxfp4", rotation=32),
        "nvfp4": torch.nn.Parameter(fp4kit.quantize(weight.half()), False),
        "residual": fp4kit.extras.quantize_residual(weight),
        "fp8": fp4kit.quantize(weight, "fp8"),
        "fp8_blocks": fp4kit.FP8Tensor.from_packed(codes, torch.rand(4, 2), block_size=16),
    }
    objects = {**modules, **other_layers(modules.experts), "fireecho": fireecho.quantize_to_nvfp4(weight.T)}
    torch.save(tensors, folder / "tensors.pt")
    torch.save(objects, folder / "objects.pt")
    save_file(modules.state_dict(), folder / "state.safetensors")
    save_file(gathered_state(modules), folder / "state-fsdp.safetensors")
    answers = {name: answer_of(each) for name, each in (tensors | objects).items()}
    for name, (dialect, model) in models().items():
        fp4kit.save_model(model, folder / name, dialect=dialect)
        answers[name] = tiny.logits(model.float(), TOKENS)
    save_file(answers, folder / "answers.safetensors")


if __name__ == "__main__":
    # By its own name, since a pickle names the module of each class.
    importlib.import_module("tests.releases").write(FOLDER / fp4kit.__version__)
