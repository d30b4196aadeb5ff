"""What each of two ranks checks, under torchrun. It writes every check's outcome to a file of its own."""

import copy
import datetime
import faulthandler
import json
import sys
import traceback
import warnings
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import fp4kit
from fp4kit.nn import ColumnParallelLinear, RowParallelLinear
from tests import tiny
from tests.oracles import assert_gemm, relative_error, rounded_activations, values_of
from tests.samples import rows

LLAMA = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 128}


def layer_of(k, n, mesh, format="nvfp4", **options):
    return fp4kit.nn.Linear.from_linear(torch.nn.Linear(k, n, device=mesh.device_type), format, **options)


def own(x, mesh):
    return x.chunk(2, -1)[mesh.get_local_rank()]


def size_of(model):
    return sum(each.nbytes for each in model.parameters())


def check_layers(mesh):
    for format in ("nvfp4", "mxfp4"):
        layer, x = layer_of(192, 70, mesh, format), rows(33, 192, torch.bfloat16, mesh.device_type)
        if format == "nvfp4":
            parts = layer.weight.codes, layer.weight.scales, format
            layer.weight.data = fp4kit.FP4Tensor.from_packed(
                *parts, global_scale=torch.rand(70, 1) / 999, dtype=torch.float32
            )
        values = values_of(layer.weight)
        with torch.no_grad():
            assert_gemm(ColumnParallelLinear(layer, mesh, gather_output=True)(x), x, values, layer.bias)
            assert_gemm(ColumnParallelLinear(layer, mesh)(x), x, own(values.T, mesh).T, own(layer.bias, mesh))
            assert_gemm(RowParallelLinear(layer, mesh)(own(x, mesh)), x, values, layer.bias)


def check_a_row_is_quantised_by_its_whole_peak(mesh):
    x = rows(9, 128, torch.bfloat16, mesh.device_type)
    x[::2, :64] *= 37
    x[4] = 0
    for activations, scale in (("nvfp4", None), ("nvfp4", 0.01), ("fp8", None), ("mxfp4", None)):
        layer = layer_of(128, 40, mesh, activations=activations)
        layer.input_scale = scale and torch.tensor(scale, device=x.device)
        split = RowParallelLinear(layer, mesh).requires_grad_(False)
        y = split(own(x, mesh))
        assert_gemm(y, rounded_activations(x, activations, scale), values_of(layer.weight), split.bias)
        spoilt = x.clone()
        spoilt[3, 100] = torch.nan
        assert split(own(spoilt, mesh)).isfinite().any(1).tolist() == [row != 3 for row in range(9)]
    layer = layer_of(128, 40, mesh, activations="nvfp4", rotation=32)
    assert (
        relative_error(RowParallelLinear(layer, mesh)(own(x, mesh).float()), layer(x.float()).double()) < 1e-5
    )


def check_logits_and_gradients(mesh):
    for kind, format, changes in (
        ("llama", "nvfp4", LLAMA | {"attention_bias": True, "mlp_bias": True}),
        ("qwen3", "mxfp4", LLAMA | {"num_key_value_heads": 1, "tie_word_embeddings": True}),
        ("qwen2", "nvfp4", LLAMA | {"vocab_size": 287}),
        ("qwen3_moe", "nvfp4", LLAMA),
        ("gpt_oss", "mxfp4", LLAMA),
        ("llama", "mxfp4", LLAMA | {"tie_word_embeddings": True}),
        ("llama", "fp8", LLAMA),
    ):
        options = {"embeddings": "nvfp4"} if (kind, format) == ("llama", "mxfp4") else {}
        if format == "fp8":
            format, options = "nvfp4", {"calibration": [tiny.TOKENS], "bits": 16, "embeddings": "fp8"}
        whole = fp4kit.quantize_model(tiny.mixture(kind, torch.float32, **changes), format, **options)
        model = fp4kit.shard_model(copy.deepcopy(whole), mesh)
        whole.to(mesh.device_type)
        assert model.device == whole.device
        assert relative_error(tiny.logits(model), tiny.logits(whole).double()) < 1e-5, kind
        assert size_of(model) < 0.55 * size_of(whole) or kind == "qwen2", kind
        x = torch.randn(2, 5, 64).to(model.device).requires_grad_()
        ours, theirs = (
            torch.autograd.grad(each(inputs_embeds=x).logits.square().sum(), x)[0] for each in (model, whole)
        )
        assert relative_error(ours, theirs.double()) < 1e-4, kind


def check_gradients_of_what_several_ranks_hold(mesh):
    changes = LLAMA | {"num_key_value_heads": 1, "attention_bias": True}
    whole = fp4kit.quantize_model(tiny.model("qwen3", torch.float32, **changes)).requires_grad_(False)
    model = fp4kit.shard_model(copy.deepcopy(whole), mesh)
    found = []
    for each in (model, whole.to(mesh.device_type)):
        attention = each.model.layers[0].self_attn
        values = getattr(attention.v_proj, "local", attention.v_proj)
        held = [
            own.requires_grad_() for own in (attention.q_norm.weight, attention.k_norm.weight, values.bias)
        ]
        each(input_ids=tiny.TOKENS.to(each.device)).logits.square().sum().backward()
        found.append([own.grad for own in held])
    for ours, theirs in zip(*found, strict=True):
        assert relative_error(ours, theirs.double()) < 1e-4


def check_a_loaded_model_generates_and_keeps_only_its_slice(mesh):
    folder = Path(sys.argv[1], f"model-{mesh.get_local_rank()}")
    fp4kit.save_model(fp4kit.quantize_model(tiny.model(dtype=torch.float16, **LLAMA)), folder)
    model, whole = fp4kit.load_model(folder), fp4kit.load_model(folder, device=mesh.device_type)
    codes = weakref.ref(model.model.layers[1].mlp.down_proj.weight._codes)
    fp4kit.shard_model(model, mesh)
    assert codes() is None
    assert all(
        each._codes.untyped_storage().nbytes() == each._codes.nbytes
        for each in model.parameters()
        if hasattr(each, "_codes")
    )
    assert relative_error(tiny.logits(model), tiny.logits(whole).double()) < 2e-3
    prompt, options = tiny.TOKENS.to(model.device), {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(fp4kit.generate(model, prompt, **options), whole.generate(prompt, **options))
    for call in (
        fp4kit.quantize_model,
        lambda each: fp4kit.save_model(each, folder / "again"),
        lambda each: fp4kit.shard_model(each, mesh),
    ):
        with pytest.raises(ValueError, match="sharded"):
            call(model)


def check_refusals(mesh):
    with pytest.raises(
        ValueError, match=r"96 inputs in blocks of 32, .* 2 ways; a mesh of 1 or 3 would work"
    ):
        RowParallelLinear(layer_of(96, 8, mesh, activations="mxfp4"), mesh)
    with pytest.raises(ValueError, match=r"9 outputs, .* a mesh of 1, 3 or 9 would"):
        ColumnParallelLinear(layer_of(32, 9, mesh), mesh)
    with pytest.raises(TypeError, match=r"must be a DeviceMesh .* got ProcessGroup"):
        ColumnParallelLinear(layer_of(32, 8, mesh), mesh.get_group())

    model = fp4kit.quantize_model(
        tiny.model(num_attention_heads=6, hidden_size=96, num_key_value_heads=6), "mxfp4"
    )
    before = repr(model)
    with pytest.raises(
        ValueError, match=r"model\.layers\.0\.mlp\.down_proj has 96 inputs .* a mesh of 1 or 3 would"
    ):
        fp4kit.shard_model(model, mesh)
    assert repr(model) == before
    with pytest.raises(TypeError, match=r"q_norm\.weight, of shape \[64\], is not known"):
        fp4kit.shard_model(tiny.model("olmo2"), mesh)
    with pytest.raises(TypeError, match="Phi3ForCausalLM has no attention with q_proj"):
        fp4kit.shard_model(tiny.model("phi3"), mesh)


CHECKS = {
    name.removeprefix("check_"): check for name, check in dict(globals()).items() if name.startswith("check_")
}


def main(checks, folder, device_type):
    faulthandler.enable()
    warnings.simplefilter("ignore", fp4kit.SlowPathWarning)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    # Both ranks share one GPU, if any.
    torch.zeros(1, device=device_type)
    mesh, outcomes = DeviceMesh.from_group(dist.group.WORLD, device_type), {}
    for name, check in checks.items():
        torch.manual_seed(0)
        print(name, file=sys.stderr, flush=True)
        try:
            outcomes[name] = check(mesh)
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
            # The ranks may now be out of step, and die before they write their files.
            print(outcomes[name], file=sys.stderr, flush=True)
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(CHECKS, *sys.argv[1:])
