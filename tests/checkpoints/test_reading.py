"""`load_tensors` on what other libraries write."""

import contextlib
import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import fp4kit
from fp4kit import CheckpointError, FP4Tensor
from fp4kit.checkpoints import open_checkpoint
from tests.drafts import CT, DOWN, INDEX, INPUT_SCALE, MO, QUARK, Draft, Q, golden_answers, golden_folder
from tests.oracles import assert_same, relative_error, rotated, values_of

DENSE_GOLDEN = [
    *("ct_nvfp4_w4a16", "ct_nvfp4_w4a4", "ct_mxfp4_w4a4"),
    *("modelopt_nvfp4_w4a16", "modelopt_nvfp4_w4a4", "modelopt_mxfp4_mlp"),
    *("quark_mxfp4_w4a16", "quark_mxfp4_w4a4", "quark_nvfp4_w4a4"),
    "torchao_mixed",
]


def weights_in(name):
    return {key: value for key, value in golden_answers(name).items() if "layers" in key}


def packed_in(tensors):
    return {name: tensor for name, tensor in tensors.items() if isinstance(tensor, FP4Tensor)}


def assert_reads(folder, draft):
    tensors = {name: each for name, each in fp4kit.load_tensors(folder).items() if "input_scale" not in name}
    assert tensors.keys() == draft.values.keys()
    for name, tensor in tensors.items():
        values = tensor.dequantize(torch.float32) if isinstance(tensor, FP4Tensor) else tensor.float()
        assert_same(values, draft.values[name])


@pytest.mark.parametrize("name", [*DENSE_GOLDEN, "moe_qwen3_ct_nvfp4"])
def test_golden_weights_are_exact(name, device):
    tensors, expected = fp4kit.load_tensors(golden_folder(name)), weights_in(name)
    assert packed_in(tensors).keys() == expected.keys()
    for key, weight in expected.items():
        assert_same(tensors[key].to(device).dequantize(), weight)
    if name in DENSE_GOLDEN:
        source = load_file(golden_folder("source") / "model.safetensors")
        assert {key for key in tensors if not key.endswith(".input_scale")} == source.keys()
        for key in source.keys() - expected.keys():
            assert_same(tensors[key], source[key])


def test_golden_input_scales_agree_as_multipliers():
    names = ("ct_nvfp4_w4a4", "modelopt_nvfp4_w4a4", "quark_nvfp4_w4a4")
    scales = [fp4kit.load_tensors(golden_folder(name))[f"{Q}.input_scale"] for name in names]
    assert all(scale.shape == () and scale.dtype == torch.float32 for scale in scales)
    assert scales[1] == load_file(golden_folder(names[1]) / "model.safetensors")[f"{Q}.input_scale"]
    assert max(scales) < 1.2 * min(scales)


def test_golden_hadamard_weights_carry_their_rotation(device):
    name = "ct_mxfp4_w4a16_hadamard"
    tensors, source = fp4kit.load_tensors(golden_folder(name)), fp4kit.load_tensors(golden_folder("source"))
    assert tensors.keys() == source.keys()
    for key, stored in weights_in(name).items():
        weight = tensors[key].to(device)
        assert_same(values_of(weight), stored.float())
        assert relative_error(weight.dequantize(torch.float32).cpu(), rotated(stored, 32)) < 1e-6


@pytest.mark.parametrize("separator", ["_", "."])
def test_golden_gpt_oss(separator, tmp_path, device):
    stored = load_file(golden_folder("gpt_oss_mxfp4") / "model.safetensors")
    spelt = {
        key.replace("_blocks", f"{separator}blocks").replace("_scales", f"{separator}scales"): value
        for key, value in stored.items()
    }
    save_file(spelt, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((golden_folder("gpt_oss_mxfp4") / "config.json").read_bytes())
    tensors, expected = packed_in(fp4kit.load_tensors(tmp_path)), weights_in("gpt_oss_mxfp4")
    assert tensors.keys() == expected.keys()
    for key, weight in expected.items():
        assert_same(tensors[key].to(device).dequantize().mT, weight)


@pytest.mark.parametrize("inside", ["", "model.gguf"])
def test_golden_gguf(inside, device):
    gguf = pytest.importorskip("gguf")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    tensors = packed_in(fp4kit.load_tensors(golden_folder("gguf_mxfp4") / inside))
    expected = {names.get_name(key, [".weight"]): each for key, each in weights_in("gguf_mxfp4").items()}
    assert tensors.keys() == expected.keys()
    for key, weight in expected.items():
        assert_same(tensors[key].to(device).dequantize(), weight)


def write_gguf(path, tensors, **options):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(path, "llama", **options)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    for step in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        step()


@pytest.mark.parametrize("split", [0, 2])
def test_gguf_nvfp4_stacks_and_other_types(tmp_path, split):
    gguf = pytest.importorskip("gguf")
    types, random = gguf.GGMLQuantizationType, np.random.default_rng(0)
    nv = random.integers(0, 256, (3, 5, 2, 36), dtype=np.uint8)
    nv[..., :4] &= 0x7F
    nv[0, 0, 0, 0] = 0x7F
    dense = random.normal(size=(4, 64)).astype(np.float32)
    multipliers = np.array([0.5, 2, 4], np.float32)
    stored = {"up.weight": (nv.reshape(3, 5, 72), "NVFP4"), "up.scale": (multipliers, "F32")}
    stored |= {kind: (gguf.quantize(dense, types[kind]), kind) for kind in ("MXFP4", "Q8_0", "BF16", "F16")}
    write_gguf(tmp_path / "model.gguf", stored, split_max_tensors=split)

    tensors = fp4kit.load_tensors(tmp_path)
    assert packed_in(tensors).keys() == {"up.weight", "MXFP4"}
    assert tensors.keys() == stored.keys() - {"up.scale"}
    for name, tensor in tensors.items():
        expected = gguf.dequantize(stored[name][0], types[stored[name][1]])
        expected = expected * multipliers[:, None, None] if name == "up.weight" else expected
        values = tensor.dequantize(torch.float32) if isinstance(tensor, FP4Tensor) else tensor.float()
        assert_same(values, torch.from_numpy(expected))


@pytest.mark.parametrize("length", [0, 3, 40, -40])
def test_a_truncated_gguf(tmp_path, length):
    write_gguf(file := tmp_path / "model.gguf", {"w": (np.zeros((8, 34), np.uint8), "MXFP4")})
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(CheckpointError, match=r"model\.gguf: is truncated"):
        fp4kit.load_tensors(file)


@pytest.mark.parametrize("blocked", [False, True])
def test_torchao_as_it_writes_awkward_shapes(tmp_path, blocked):
    support = pytest.importorskip("torchao.prototype.safetensors.safetensors_support")
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
    from torchao.quantization import Float8Tensor

    weight = torch.randn(200, 96, dtype=torch.bfloat16)
    layers = {
        "mx.weight": MXTensor.to_mx(weight, torch.float4_e2m1fn_x2, is_swizzled_scales=blocked),
        "mx8.weight": MXTensor.to_mx(weight, torch.float8_e4m3fn, is_swizzled_scales=blocked),
        "nv.weight": NVFP4Tensor.to_nvfp4(weight, is_swizzled_scales=blocked),
        "fp8.weight": Float8Tensor.from_hp(weight),
    }
    flat, metadata = support.flatten_tensor_state_dict(layers)
    save_file(flat, tmp_path / "any name.safetensors", metadata)
    tensors = fp4kit.load_tensors(tmp_path / "any name.safetensors")
    assert packed_in(tensors).keys() == {"mx.weight", "nv.weight"}
    for name, expected in layers.items():
        assert_same(tensors[name].dequantize().bfloat16(), expected.dequantize(torch.bfloat16))


@pytest.mark.parametrize("dialect", [CT, MO, QUARK])
@pytest.mark.parametrize("has_config", [True, False])
def test_each_dialect_in_shards(tmp_path, dialect, format, has_config):
    draft = Draft.of(dialect, format, w4a4=True)
    draft.write(tmp_path, shards=3)
    if not has_config:
        (tmp_path / "config.json").unlink()
    assert_reads(tmp_path, draft)
    assert fp4kit.load_tensors(tmp_path).get(f"{Q}.input_scale") == (
        INPUT_SCALE if format == "nvfp4" else None
    )


@pytest.mark.parametrize("shards", [1, 3])
def test_stray_files_are_not_opened(tmp_path, shards):
    draft = Draft.of()
    draft.write(tmp_path, shards)
    for name in ("consolidated.safetensors", "._model.safetensors", "pytorch_model.bin", "model.gguf"):
        (tmp_path / name).write_bytes(b"junk")
    assert_reads(tmp_path, draft)
    if shards > 1:
        (tmp_path / INDEX).unlink()
        assert_reads(tmp_path, draft)


@contextlib.contextmanager
def room_for_files(count):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture(params=["safetensors", "gguf"])
def many_shards(request, tmp_path):
    """Their folder, and the one tensor that each holds."""
    tensors = {f"tensor.{number}": torch.full((4,), float(number)) for number in range(200)}
    if request.param == "gguf":
        stored = {name: (tensor.numpy(), "F32") for name, tensor in tensors.items()}
        write_gguf(tmp_path / "model.gguf", stored, split_max_tensors=1)
    else:
        for number, name in enumerate(tensors, 1):
            save_file({name: tensors[name]}, tmp_path / f"model-{number:05}-of-00200.safetensors")
    return tmp_path, tensors


def test_more_shards_than_a_process_may_have_open(many_shards):
    folder, tensors = many_shards
    with room_for_files(32):
        torch.testing.assert_close(fp4kit.load_tensors(folder), tensors)


def test_a_shard_that_is_replaced_after_its_header_was_read(many_shards):
    checkpoint = open_checkpoint(many_shards[0])
    first, second, *_ = checkpoint.files
    os.utime(second.replace(first), (0, 0))
    with pytest.raises(CheckpointError, match=r"00001-of-00200\.\w+: changed while"):
        checkpoint.entries["tensor.0"].read()


def test_an_index_left_over_from_an_older_save(tmp_path):
    draft = Draft.of()
    for shard in draft.write(tmp_path, 3).glob("*.safetensors"):
        shard.unlink()
    assert_reads(draft.write(tmp_path), draft)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(tmp_path, encoding):
    draft = Draft.of()
    for file in draft.write(tmp_path, 2).glob("*.json"):
        file.write_text(json.dumps(json.loads(file.read_text()), indent=1), encoding, newline="\r\n")
    assert_reads(tmp_path, draft)


def test_a_global_scale_for_each_row(tmp_path):
    draft = Draft.of(MO)
    factors = torch.exp2(torch.arange(64.0) % 3)
    draft.tensors[f"{Q}.weight_scale_2"] = draft.tensors[f"{Q}.weight_scale_2"] * factors
    draft.values[f"{Q}.weight"] *= factors[:, None]
    assert_reads(draft.write(tmp_path), draft)


@pytest.mark.parametrize(
    ("block", "shape", "name"),
    [
        ((0, 0), (), "weight_scale"),
        ((0, 0), (1,), "weight_scale"),
        ((1, 0), (64,), "weight_scale"),
        ((1, 0), (64, 1), "weight_scale"),
        ((1, 32), (64, 3), "weight_scale"),
        ((40, 40), (2, 3), "weight_scale_inv"),
        ((40, 40), (2, 1, 3, 1), "weight_scale"),
    ],
)
def test_fp8_layers_read_as_dense(tmp_path, block, shape, name):
    draft = Draft.of(MO)
    draft.make_fp8(DOWN, block, shape, name)
    draft.tensors[f"{DOWN}.input_scale"] = torch.tensor(0.1)
    layers = {Q: {"quant_algo": "NVFP4"}, DOWN: {"quant_algo": "FP8_PB_WO", "group_size": 40}}
    draft.quant_config.update(quant_algo="MIXED_PRECISION", quantized_layers=layers)
    assert_reads(draft.write(tmp_path), draft)


def test_what_was_read_outlives_the_file(tmp_path):
    draft = Draft.of()
    tensors = fp4kit.load_tensors(draft.write(tmp_path))
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    assert_same(tensors[f"{Q}.weight"].dequantize(torch.float32), draft.values[f"{Q}.weight"])
