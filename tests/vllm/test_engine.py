"""The plugin under vLLM's compiler, its workers, LoRA and its server, and the settings that it takes."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import numpy
import peft
import pytest
import torch

import fp4kit
from tests import pages, tiny
from tests.conftest import HAS_GPU
from tests.drafts import CT, Draft, quant_config
from tests.vllm.answers import (
    DTYPE,
    PROMPTS,
    TOLERANCES,
    assert_answers,
    assert_refuses,
    assert_serves,
    errors_of,
    fp4_values,
)

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit")
needs_two_devices = pytest.mark.skipif(
    HAS_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs, or none"
)
# Wide enough for two ranks, and for whole tiles.
WIDE = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}


def saved(folder, kind="llama", format="nvfp4", rotation=None, **sizes):
    model = tiny.mixture(kind, **WIDE | sizes)
    fp4kit.save_model(fp4kit.quantize_model(model, format, rotation=rotation), folder, overwrite=True)
    return folder


def setting(activations):
    return {"additional_config": {"fp4kit": {"activations": activations}}}


# --- Compiling


def test_a_cached_graph_serves_other_weights_at_the_same_path(engine, tmp_path):
    """The second weights' scales are too far apart for the kernel that the first ones got."""
    model = tiny.mixture("qwen3_moe", **WIDE)
    draft = Draft.of(format="mxfp4", model=model)
    draft.quant_config["ignore"].append("re:.*mlp.gate$")
    [first] = assert_serves(engine, draft.write(tmp_path), compiles=True).ranks
    assert first["inductor compiles"] > 0
    assert bool(first["graphs"]) == HAS_GPU

    for name in [name for name in draft.tensors if name.endswith("weight_scale")]:
        draft.tensors[name][:, 0] -= 40
    [second] = assert_serves(engine, draft.write(tmp_path), compiles=True).ranks
    assert second["artifacts loaded"] > second["inductor compiles"] == 0


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_bf16_under_cuda_graphs(engine, tmp_path, kind):
    if not HAS_GPU:
        pytest.skip("needs a GPU")
    folder = saved(tmp_path, kind, "mxfp4", rotation=32 if kind == "llama" else None)
    [rank] = assert_serves(engine, folder, dtype="bfloat16", compiles=True).ranks
    assert rank["graphs"] > 0


# --- Ranks


@needs_two_devices
@pytest.mark.parametrize(
    ("kind", "model", "options"),
    [
        ("qwen3_moe", {"rotation": 32, "moe_intermediate_size": 64}, {}),
        ("qwen3_moe", {}, {"enable_expert_parallel": True}),
        # Three blocks, so that the ranks get unequal shares.
        ("gpt_oss", {"format": "mxfp4"}, {}),
    ],
    ids=["tensor", "expert", "uneven tensor"],
)
def test_two_ranks(engine, tmp_path, kind, model, options):
    run = assert_serves(engine, saved(tmp_path, kind, **model), tensor_parallel_size=2, **options)
    assert len(run.ranks) == 2


@needs_two_devices
def test_a_pipeline(engine, tmp_path):
    first, second = assert_serves(engine, saved(tmp_path, rotation=32), pipeline_parallel_size=2).ranks
    assert first["fp4 values"] == second["fp4 values"]


@needs_two_devices
def test_two_ranks_add_a_bias_once_and_keep_unequal_global_scales(engine, tmp_path):
    draft = Draft.of(model=tiny.model(**WIDE, attention_bias=True, mlp_bias=True))
    assert_serves(engine, draft.write(tmp_path), draft.reference(), tensor_parallel_size=2)


# --- LoRA


def test_an_adapter_on_the_dense_layers_of_a_mixture(engine, tmp_path):
    model = fp4kit.load_model(saved(tmp_path / "model", "qwen3_moe"), device="cpu", dtype=torch.float32)
    plain = tiny.logits(model)
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj", "o_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(model, config)).save_pretrained(tmp_path / "adapter")
    assert (tiny.logits(adapted) - plain).abs().mean() > 10 * TOLERANCES["float16"]
    options = {"enable_lora": True, "lora_target_modules": ["qkv_proj", "o_proj"], "dtype": "float16"}
    run = engine("run", tmp_path / "model", PROMPTS, tmp_path / "adapter", **options)
    assert_answers(run, adapted, "float16")


# --- Settings


def test_the_setting_quantises_activations(engine, tmp_path):
    """Only the last layer is FP4, because a rounding of x that tips the other way grows in each later one."""
    draft, last = Draft.dense(tiny.model(**WIDE), CT), "model.layers.1.mlp.down_proj"
    draft.make_fp4(last, "mxfp4")
    draft.config["quantization_config"] = quant_config(CT, "mxfp4", False)
    draft.quant_config["config_groups"]["group_0"]["targets"] = [last]
    run = engine("run", draft.write(tmp_path), PROMPTS, dtype=DTYPE, **setting("mxfp4"))
    assert (run.ranks[0]["activations"], run.ranks[0]["late"]) == (["mxfp4"], [])
    models = (
        fp4kit.load_model(tmp_path, device="cpu", dtype=torch.float32, activations=each)
        for each in ("mxfp4", None)
    )
    same, other = (errors_of(run, model)[0].median() for model in models)
    assert same < other / 2


def test_dummy_weights(engine, tmp_path):
    run = engine("run", saved(tmp_path, "qwen3_moe"), PROMPTS, dtype=DTYPE, load_format="dummy")
    assert numpy.isfinite(numpy.concatenate(run.scores)).all()
    assert run.ranks[0]["fp4 values"] == fp4_values(fp4kit.load_model(tmp_path, device="cpu"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (setting("int8"), "activations must be one of none, auto, mxfp4, nvfp4, fp8, got 'int8'"),
        ({"additional_config": {"fp4kit": "auto"}}, r"""must be \{"activations": ...\}, got 'auto'"""),
        (
            setting("mxfp4"),
            "model.layers.0.mlp.experts with 48 inputs on each rank, in blocks of 32",
        ),
        ({"cpu_offload_gb": 1}, "offloading weights; leave out --cpu-offload-gb"),
        ({"environment": {"VLLM_BATCH_INVARIANT": "1"}}, "VLLM_BATCH_INVARIANT; the order of its sums"),
        ({"load_format": "sharded_state"}, "--load-format sharded_state"),
        ({"enable_lora": True}, "LoRA adapters on the experts of model.layers.0.mlp.experts; name the dense"),
    ],
)
def test_what_the_plugin_cannot_do_is_refused(engine, tmp_path, options, message):
    assert_refuses(engine, saved(tmp_path, "qwen3_moe", moe_intermediate_size=48), message, **options)


def test_reloading_weights_raises(engine, tmp_path):
    """Newer releases of vLLM notice first."""
    with pytest.raises((ValueError, RuntimeError), match=r"replacing weights while serving|direct reload"):
        engine("run", saved(tmp_path), PROMPTS, dtype=DTYPE, first="reload_weights")


# --- Whole programs


def test_the_docs_commands_and_options_are_vllms(engine):
    commands = [words for page in pages.PAGES for words in pages.commands(page) if words[0] == "vllm"]
    parsed, options = engine("parse", commands)
    assert {quantization for quantization, _ in parsed} == {"fp4kit"}
    assert setting("auto")["additional_config"] in [additional for _, additional in parsed]
    assert set(re.findall(r"`(--[\w-]+)", pages.prose("docs/serving.md"))) <= options


def test_without_the_flag_nothing_is_imported_or_changed(environment, tmp_path):
    script = """
import sys
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

arguments = EngineArgs(sys.argv[1], skip_tokenizer_init=True)
import vllm.model_executor.models.registry as registry
registry._run_in_subprocess = lambda inspect: inspect()
assert arguments.create_model_config().quantization == "compressed-tensors"
assert "fp4kit" in QUANTIZATION_METHODS
assert [name for name in sys.modules if name.startswith("fp4kit")] == ["fp4kit_vllm"]
"""
    subprocess.run([sys.executable, "-c", script, saved(tmp_path)], env=environment, check=True)


@pytest.mark.parametrize(
    "ranks", ["", pytest.param("--data-parallel-size 2 --enable-expert-parallel", marks=needs_two_devices)]
)
def test_vllm_serve_answers_a_chat_request(environment, tmp_path, ranks):
    tokenizer = tiny.tokenizer()
    tokenizer.save_pretrained(saved(tmp_path, "qwen3_moe" if ranks else "llama", vocab_size=259))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = f"""
        --quantization fp4kit --additional-config.fp4kit.activations none --host 127.0.0.1 --port {port}
        --dtype {DTYPE} --enforce-eager --max-model-len 128 --max-num-batched-tokens 128 --max-num-seqs 4
        --kv-cache-memory-bytes 64M --gpu-memory-utilization 0.02 {ranks}
        {"--attention-backend TRITON_ATTN" if HAS_GPU else "-cc.custom_ops+=none"}
    """
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", tmp_path, *arguments.split()]
    messages = [{"role": "user", "content": "Hello"}]
    body = {
        "messages": messages,
        "temperature": 0,
        "max_tokens": 5,
        "logprobs": True,
        "return_token_ids": True,
    }
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )

    variables = {**environment, "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with subprocess.Popen(command, env=variables, start_new_session=True) as server:
        try:
            [choice] = answer_to(request, server)["choices"]
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGKILL)

    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    ids = torch.tensor([prompt + choice["token_ids"]])
    scores = tiny.logits(fp4kit.load_model(tmp_path, device="cpu", dtype=torch.float32), ids).log_softmax(-1)
    best = scores[0, len(prompt) - 1 : -1].amax(-1).tolist()
    served = [each["logprob"] for each in choice["logprobs"]["content"]]
    assert served == pytest.approx(best, abs=2 * TOLERANCES[DTYPE])
    # vLLM holds back the bytes of a character that is not complete.
    text = tokenizer.decode(choice["token_ids"], skip_special_tokens=True)
    assert choice["message"]["content"].rstrip("\ufffd") == text.rstrip("\ufffd")


def answer_to(request, server, seconds=600):
    direct, deadline = (
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
        time.monotonic() + seconds,
    )
    while server.poll() is None and time.monotonic() < deadline:
        try:
            with direct.open(request, timeout=seconds) as response:
                return json.load(response)
        except urllib.error.URLError as error:
            if not isinstance(error.reason, ConnectionError):
                raise
            time.sleep(1)
    pytest.fail(f"the server gave no answer, and its exit status is {server.poll()}")
