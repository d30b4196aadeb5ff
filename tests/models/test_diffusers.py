"""A diffusers transformer: a tiny Flux."""

import copy
from pathlib import Path

import pytest
import torch

import fp4kit
from fp4kit import CheckpointError, FP4Config
from tests import tiny
from tests.models.test_architectures import dense_twin, packed
from tests.models.test_commands import IN, OUT, in_a_scratch_folder, run  # noqa: F401
from tests.models.test_native import may_register, registered  # noqa: F401
from tests.models.test_save import assert_same_weights, contents
from tests.oracles import assert_same, relative_error

diffusers = pytest.importorskip("diffusers")
pytestmark = pytest.mark.filterwarnings("error:fp4kit", "ignore::fp4kit.SlowPathWarning")
PARTS = dict.fromkeys(("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"))


def flux():
    sizes = {"num_layers": 2, "num_single_layers": 2, "attention_head_dim": 32, "num_attention_heads": 2}
    sizes |= {"joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (8, 12, 12)}
    transformer = diffusers.FluxTransformer2DModel(in_channels=16, guidance_embeds=True, **sizes)
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8,),
        norm_num_groups=1,
        shift_factor=0.1,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )
    pipe = diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(), vae.eval(), transformer=transformer.eval(), **PARTS
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def whole_flux():
    """With text encoders and tokenizers, so that it loads with no more arguments."""
    sizes = {"vocab_size": 288, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoders = (
        tiny.transformers.CLIPTextModel(tiny.transformers.CLIPTextConfig(**sizes, intermediate_size=32)),
        tiny.transformers.T5EncoderModel(tiny.transformers.T5Config(**sizes, d_ff=32)),
    )
    (pipe := flux()).register_modules(
        **dict(zip(PARTS, (*encoders, tiny.tokenizer(), tiny.tokenizer()), strict=True))
    )
    return pipe


def draw(pipe, seed=0):
    random, device = torch.Generator().manual_seed(seed), pipe._execution_device
    prompts = {
        "prompt_embeds": torch.randn(2, 24, 32, generator=random),
        "pooled_prompt_embeds": torch.randn(2, 32, generator=random),
    }
    prompts = {name: each.to(device) for name, each in prompts.items()}
    return pipe(
        **prompts, height=16, width=16, num_inference_steps=3, generator=random, output_type="pt"
    ).images.cpu()


def calls_of(pipe, seeds):
    calls = []
    with pipe.transformer.register_forward_pre_hook(
        lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True
    ):
        for seed in seeds:
            draw(pipe, seed)
    return calls


def test_it_quantises_saves_loads_and_runs_in_its_pipeline(registered, device):  # noqa: F811
    flux().save_pretrained(IN)
    pipe, twin = (diffusers.FluxPipeline.from_pretrained(IN, **PARTS).to(device) for _ in range(2))
    fp4kit.quantize_model(pipe.transformer)
    assert len(packed(pipe.transformer)) == sum(
        type(each) is torch.nn.Linear for each in twin.transformer.modules()
    )
    assert pipe.transformer.get_memory_footprint() < twin.transformer.get_memory_footprint() / 6
    twin.transformer = dense_twin(pipe.transformer, twin.transformer)
    assert relative_error(image := draw(pipe), draw(twin).double()) < 1e-3

    before = contents(IN)
    with pytest.raises(CheckpointError, match="holds the source"):
        pipe.transformer.save_pretrained(IN / "transformer")
    assert contents(IN) == before
    pipe.save_pretrained(OUT)
    run("quantize", IN / "transformer", "by_command", "--device", device)
    kind = diffusers.FluxTransformer2DModel
    again = diffusers.FluxPipeline.from_pretrained(OUT, **PARTS).to(device)
    for other in (
        again.transformer,
        fp4kit.load_model(OUT / "transformer", device=device),
        fp4kit.load_model("by_command"),
        kind.from_pretrained(OUT, subfolder="transformer"),
        kind.from_pretrained(IN, subfolder="transformer", quantization_config=FP4Config()),
    ):
        assert_same_weights(pipe.transformer, other)
    assert relative_error(draw(again), image.double()) < 1e-5


def test_its_text_encoder_may_be_fp4_too(registered):  # noqa: F811
    whole_flux().save_pretrained(IN)
    pipe = diffusers.FluxPipeline.from_pretrained(IN)
    fp4kit.quantize_model(pipe.text_encoder_2)
    pipe.save_pretrained(OUT)
    assert_same_weights(pipe.text_encoder_2, diffusers.FluxPipeline.from_pretrained(OUT).text_encoder_2)
    assert {file.name for file in (OUT / "text_encoder_2").iterdir()} == {"config.json", "model.safetensors"}


def test_diffusers_alone_raises():
    fp4kit.save_model(fp4kit.quantize_model(flux().transformer), OUT)
    with pytest.raises((ValueError, OSError)):
        diffusers.FluxTransformer2DModel.from_pretrained(OUT)


def test_it_calibrates_on_its_pipelines_calls(device):
    pipe = flux().to(device)
    original, calls, (held_out, *_) = pipe.transformer, calls_of(pipe, range(8)), calls_of(pipe, [99])
    assert calls[0]["timestep"].dim() == 1
    plain, calibrated = (
        fp4kit.quantize_model(copy.deepcopy(original), calibration=data) for data in (None, calls)
    )
    with torch.no_grad():
        errors = [
            relative_error(each(**held_out)[0], original(**held_out)[0].double())
            for each in (plain, calibrated)
        ]
    assert errors[1] < 0.9 * errors[0]


@pytest.mark.parametrize("how", ["enable_sequential_cpu_offload", "enable_model_cpu_offload"])
def test_its_pipeline_offloads_it(fragment_gpu, how):
    pipe = flux()
    fp4kit.quantize_model(pipe.transformer)
    expected = draw(pipe.to(fragment_gpu))
    getattr(pipe.to("cpu"), how)(device=fragment_gpu)
    assert_same(draw(pipe), expected)


def test_a_missing_tensor_is_named():
    model = fp4kit.quantize_model(flux().transformer)
    model.proj_out.bias = None
    fp4kit.save_model(model, Path("out"))
    with pytest.raises(CheckpointError, match=r"proj_out\.bias is missing"):
        fp4kit.load_model(OUT)
