"""Every architecture quantises, runs, saves and reloads, and every route gives the same weights."""

import copy
import json
import os

import pytest
import torch

import fp4kit
from fp4kit import FP4Tensor
from fp4kit.models.decoding import hook
from fp4kit.models.decoding.loop import Conversation
from tests import architectures
from tests.models import generation
from tests.models.test_commands import IN, OUT, in_a_scratch_folder, run  # noqa: F401
from tests.models.test_save import assert_same_weights
from tests.oracles import relative_error, values_of

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit. left unq", "error:fp4kit. (expanded|.* has no use)")
# One of each way in which a model holds, names or uses its weights.
SAMPLE = (
    *("llama", "gpt2", "falcon", "bloom", "gpt_bigcode", "mamba", "rwkv", "recurrent_gemma", "olmo_hybrid"),
    *("llama4", "nemotron_h", "ergo", "granitemoe", "gpt_oss", "hunyuan_v1_moe", "deepseek_v4", "jetmoe"),
    *("hrm_text", "zamba2", "gemma3", "qwen3_vl_moe", "mistral_large4"),
)
KINDS = (
    sorted({*architectures.KINDS, *architectures.VISION_LANGUAGE})
    if os.environ.get("FP4KIT_EVERY_ARCHITECTURE")
    else SAMPLE
)
# The least share of the blocks' matrices that becomes FP4, where it is not 0.9.
SHARES = {"deepseek_v4": 0.8, "inkling_text": 0.8, "recurrent_gemma": 0.85, "rwkv": 0.65}
# Their experts are in layouts of their own, and stay dense.
SHARES |= {"dbrx": 0.15, "jetmoe": 0.05}


def packed(model):
    return {name: each for name, each in model.named_parameters() if isinstance(each, FP4Tensor)}


def dense_twin(model, original):
    """`original` in fp32, with the model's FP4 values in place of its own."""
    twin = copy.deepcopy(original).float()
    for name, weight in packed(model).items():
        held, owner = twin.get_parameter(name), twin.get_submodule(name.rpartition(".")[0])
        is_transposed = getattr(
            owner, "is_transposed", type(owner).__name__ in ("Conv1D", "Llama4TextExperts")
        )
        held.data = (values_of(weight).mT if is_transposed else values_of(weight)).to(held).contiguous()
    return twin


def share_packed(model):
    towers = ("vis", "audio", "image", "adapter", "projector")
    matrices = [
        each
        for name, each in model.named_parameters()
        if each.dim() > 1
        and any(map(str.isdigit, name.split(".")))
        and not any(word in name for word in (*towers, "embed"))
    ]
    return sum(each.numel() for each in matrices if isinstance(each, FP4Tensor)) / sum(
        map(torch.numel, matrices)
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_from_end_to_end(kind):
    if (miniature := architectures.miniature(kind)) is None:
        pytest.skip("this transformers has no such model, or it does not shrink")
    miniature.save_pretrained(IN)
    # About a third are MXFP4. gpt-oss is not, since its attention would then stay dense.
    format = "mxfp4" if len(kind) % 3 == 0 else "nvfp4"
    original = type(miniature).from_pretrained(IN)

    model = fp4kit.quantize_model(copy.deepcopy(original), format)
    assert share_packed(model) > SHARES.get(kind, 0.9)
    expected = architectures.logits(dense_twin(model, original))
    assert relative_error(architectures.logits(copy.deepcopy(model).float()), expected) < 1e-4

    model.save_pretrained("saved")
    summary = json.loads(run("quantize", IN, OUT, "--format", format, "--device", "cpu", "--json").stdout)
    dense = {name for name, each in model.named_modules() if type(each) is torch.nn.Linear}
    assert summary["left_dense"].keys() >= dense
    on_loading = type(miniature).from_pretrained(IN, quantization_config=fp4kit.FP4Config(format))
    for other in (on_loading, fp4kit.load_model("saved"), fp4kit.load_model(OUT)):
        assert_same_weights(model, other)
        # transformers 5.17 cannot run DeepSeek-V4 in bf16 once it has loaded it.
        assert kind == "deepseek_v4" or architectures.logits(copy.deepcopy(other)).isfinite().all()
        assert relative_error(architectures.logits(other.float()), expected) < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_generate_is_transformers_own_on_whichever_loop_it_takes(device, kind):
    """A conversation has even a CPU run the model's own code on a static cache."""
    if (model := architectures.miniature(kind)) is None or not model.can_generate():
        pytest.skip("no miniature generates")
    model, conversation = model.float().to(device), Conversation() if device.type == "cpu" else None
    try:
        expected, exact = generation.run(model, generation.theirs)
    except Exception as error:
        pytest.skip(f"transformers cannot generate with it: {error}")
    tokens, logits = generation.run(
        model, lambda model, **options: hook.generate(model, None, options, conversation)
    )
    # A forced last token leaves the other logits at minus infinity, and XLM's miniature gives only zeros.
    logits, exact = (each.where(each != -torch.inf, 0) for each in (logits, exact))
    assert (logits - exact).norm() <= 1e-4 * exact.norm()
    assert torch.equal(tokens, expected)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_fine_tuning(kind):
    peft = pytest.importorskip("peft")
    if (original := architectures.miniature(kind)) is None:
        pytest.skip("this transformers has no such model, or it does not shrink")
    model = fp4kit.prepare_qat(copy.deepcopy(original.float()))
    trained = architectures.logits(model)
    twin = dense_twin(fp4kit.convert_qat(model), original)
    assert relative_error(trained, architectures.logits(twin).double()) < 1e-4

    # PEFT refuses some of Mamba's layers, and would not find every model's stacks by itself.
    names = [name for name in packed(model) if not name.endswith("out_proj.weight")]
    targets = {
        "target_modules": [name.removesuffix(".weight") for name in names if name.endswith(".weight")],
        "target_parameters": [name for name in names if not name.endswith(".weight")],
    }
    results, adapted = [], []
    for base in (model, twin):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, init_lora_weights=False, **copy.deepcopy(targets))
        adapted.append(peft.get_peft_model(base, config))
        (logits := base(input_ids=architectures.TOKENS, use_cache=False).logits).square().mean().backward()
        gradients = [each.grad.flatten() for each in base.parameters() if each.grad is not None]
        results.append((logits.double(), torch.cat(gradients).double()))
    assert max(relative_error(*pair) for pair in zip(*results, strict=True)) < 1e-3
    fp4kit.dequantize_model(adapted[0].merge_and_unload())
    assert relative_error(architectures.logits(model), results[0][0]) < 1e-3
    assert list(map(type, model.modules())) == list(map(type, original.modules()))
