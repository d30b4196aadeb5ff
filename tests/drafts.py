"""Checkpoints written by hand from the formats' descriptions, to be bent into the shapes of real ones."""

import json
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.oracles import BLOCK, decode

CT, MO, QUARK = "compressed-tensors", "modelopt", "quark"
Q, K, DOWN = (f"model.layers.0.{name}" for name in ("self_attn.q_proj", "self_attn.k_proj", "mlp.down_proj"))
INDEX = "model.safetensors.index.json"
NAMES = {
    CT: ("weight_packed", "weight_global_scale", "input_global_scale"),
    MO: ("weight", "weight_scale_2", "input_scale"),
    QUARK: ("weight", "weight_scale_2", "input_scale_2"),
}
INPUT_SCALE = 2.0**-9


def golden_folder(name):
    if not os.environ.get("FP4KIT_GOLDEN_DIR"):
        pytest.skip("FP4KIT_GOLDEN_DIR is not set")
    return Path(os.environ["FP4KIT_GOLDEN_DIR"], "formats/checkpoints", name, "model")


def golden_answers(name):
    return load_file(golden_folder(name).parent / "expected.safetensors")


def quant_config(dialect, format, w4a4):
    block = BLOCK[format]
    if dialect == MO:
        algorithm = format.upper() if w4a4 else f"W4A16_{format.upper()}"
        return {"quant_method": MO, "quant_algo": algorithm, "group_size": block, "ignore": ["lm_head"]}
    if dialect == QUARK:
        weight = {"dtype": "fp4", "qscheme": "per_group", "group_size": block}
        rule = {"weight": weight, "input_tensors": {**weight, "is_dynamic": True} if w4a4 else None}
        rules = {"global_quant_config": rule, "layer_quant_config": {}, "layer_type_quant_config": {}}
        return {"quant_method": QUARK, **rules, "exclude": ["lm_head"], "export": {"kv_cache_group": []}}
    weights = {"num_bits": 4, "type": "float", "group_size": block, "symmetric": True, "dynamic": False}
    weights["strategy"] = "tensor_group" if format == "nvfp4" else "group"
    inputs = {**weights, "dynamic": "local" if format == "nvfp4" else True} if w4a4 else None
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    packing = f"{format}-pack-quantized"
    return {"quant_method": CT, "format": packing, "config_groups": {"group_0": group}, "ignore": ["lm_head"]}


def hadamard(
    size=32, locations=("input", "weight_input"), targets=("Linear",), ignore=("lm_head",), **changes
):
    steps = [{"targets": list(targets), "ignore": list(ignore), "location": each} for each in locations]
    return {"type": "hadamard", "head_dim": size, "randomize": False, "apply": steps, **changes}


@dataclass
class Draft:
    dialect: str
    config: dict
    # As the files will hold them.
    tensors: dict
    # What they mean, in fp32, under the dense checkpoint's names.
    values: dict
    kind: type
    files: dict = field(default_factory=dict)

    @classmethod
    def dense(cls, model=None, dialect=None):
        model = model or tiny.model()
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            config = json.loads(Path(folder, "config.json").read_text())
            tensors = {name: each.clone() for name, each in load_file(f"{folder}/model.safetensors").items()}
        return cls(
            dialect, config, tensors, {name: each.float() for name, each in tensors.items()}, type(model)
        )

    @classmethod
    def of(cls, dialect=CT, format="nvfp4", model=None, w4a4=False):
        draft = cls.dense(model, dialect)
        draft.config["quantization_config"] = quant_config(dialect, format, w4a4)
        for name in list(draft.tensors):
            if name.endswith("proj.weight"):
                draft.make_fp4(name.removesuffix(".weight"), format, w4a4)
        return draft

    @property
    def quant_config(self):
        return self.config["quantization_config"]

    def clear(self, layer):
        for name in [name for name in self.tensors if name.startswith(f"{layer}.") and "bias" not in name]:
            del self.tensors[name]
        return self.values[f"{layer}.weight"].shape

    def make_fp4(self, layer, format="nvfp4", w4a4=False):
        """Random bytes, and a global scale that no other layer has."""
        n, k = self.clear(layer)
        codes = torch.randint(256, (n, k // 2), dtype=torch.uint8)
        lowest = 0x60 if format == "nvfp4" else 119
        scales = torch.randint(lowest, lowest + 3, (n, k // BLOCK[format]), dtype=torch.uint8)
        codes_name, global_name, input_name = NAMES[self.dialect]
        parts, multiplier = {codes_name: codes, "weight_scale": scales}, None
        if format == "nvfp4":
            divisor = 1500 + 1000 * torch.rand(())
            multiplier = 1 / divisor
            parts["weight_scale"] = scales.view(torch.float8_e4m3fn)
            parts[global_name] = divisor[None] if self.dialect == CT else multiplier
            if w4a4:
                parts[input_name] = torch.tensor([1 / INPUT_SCALE] if self.dialect == CT else INPUT_SCALE)
        self.tensors |= {f"{layer}.{name}": part for name, part in parts.items()}
        self.values[f"{layer}.weight"] = decode(codes, scales, format, multiplier)

    def make_fp8(self, layer, block, scale_shape, scale_name="weight_scale"):
        n, k = self.clear(layer)
        values = (torch.randn(n, k) * 50).to(torch.float8_e4m3fn)
        down, across = block[0] or n, block[1] or k
        scales = torch.exp2(torch.randint(-11, -8, (-(-n // down), -(-k // across))).float())
        self.tensors |= {f"{layer}.weight": values, f"{layer}.{scale_name}": scales.reshape(scale_shape)}
        spread = torch.kron(scales, torch.ones(down, across))[:n, :k]
        self.values[f"{layer}.weight"] = values.float() * spread

    def make_dense(self, layer):
        self.clear(layer)
        self.tensors[f"{layer}.weight"] = self.values[f"{layer}.weight"].bfloat16()
        self.values[f"{layer}.weight"] = self.tensors[f"{layer}.weight"].float()

    def rename(self, change):
        self.tensors = {change(name): tensor for name, tensor in self.tensors.items()}

    def write(self, folder, shards=1):
        """Tensors are dealt out in turn, so a layer's parts land in different shards."""
        folder.mkdir(parents=True, exist_ok=True)
        names = [f"model-{number + 1:05}-of-{shards:05}.safetensors" for number in range(shards)]
        names = names if shards > 1 else ["model.safetensors"]
        homes = {tensor: names[turn % shards] for turn, tensor in enumerate(sorted(self.tensors))}
        for name in names:
            held = {tensor: self.tensors[tensor].contiguous() for tensor in homes if homes[tensor] == name}
            save_file(held, folder / name, {"format": "pt"})
        index = {INDEX: {"metadata": {}, "weight_map": homes}} if shards > 1 else {}
        for name, values in {"config.json": self.config, **index, **self.files}.items():
            (folder / name).write_text(json.dumps(values))
        return folder

    def reference(self):
        """A plain fp32 transformers model with these values."""
        config = {key: value for key, value in self.config.items() if key != "quantization_config"}
        config = self.kind.config_class.from_dict(config)
        return self.kind.from_pretrained(
            None, config=config, state_dict=dict(self.values), dtype=torch.float32
        )


def amds_gpt_oss():
    """A Linear for each expert's interleaved gate and up, with static FP8 activations."""
    draft, stacks = Draft.dense(tiny.mixture("gpt_oss"), QUARK), {}
    for name in [name for name in draft.tensors if name.endswith("_proj")]:
        layer, _, leaf = name.rpartition(".")
        del draft.tensors[name]
        members = [f"{layer}.{number}.{leaf}" for number in range(4)]
        for member, weight, bias in zip(
            members, draft.values[name], draft.tensors.pop(f"{name}_bias"), strict=True
        ):
            draft.values[f"{member}.weight"] = weight.T
            draft.make_fp4(member, "mxfp4")
            draft.tensors |= {f"{member}.bias": bias.clone(), f"{member}.input_scale": torch.tensor(0.1)}
        stacks[name] = torch.stack([draft.values.pop(f"{member}.weight").T for member in members])
    draft.values |= stacks
    draft.config["quantization_config"] = quant_config(QUARK, "mxfp4", False)
    inputs = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
    draft.quant_config["global_quant_config"]["input_tensors"] = inputs
    return draft


def nvidias_llama_4(model):
    """Stacked, and transposed after packing, with one global scale for all experts."""
    draft = Draft.dense(model, MO)
    for name in [name for name in draft.tensors if name.endswith("_proj")]:
        count, k, n = draft.tensors.pop(name).shape
        draft.values["flat.weight"] = torch.empty(count * n, k)
        draft.make_fp4("flat", w4a4=True)
        draft.values[name] = draft.values.pop("flat.weight").view(count, n, k).mT.contiguous()
        for part in ("weight", "weight_scale", "weight_scale_2", "input_scale"):
            tensor = draft.tensors.pop(f"flat.{part}")
            draft.tensors[name if part == "weight" else f"{name}_{part}"] = (
                tensor.view(count, n, -1).mT if tensor.dim() else tensor
            )
    draft.config["quantization_config"] = quant_config(MO, "nvfp4", True)
    return draft
