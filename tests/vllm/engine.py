"""Runs vLLM's engine on a checkpoint. Each run is a process, forked from one that has imported this."""

import collections
import importlib
import os
from typing import NamedTuple

import torch
import vllm
from vllm.lora.request import LoRARequest

import fp4kit
from fp4kit.dispatch import self_test

# Importing takes longer than a tiny model's whole run.
for name in ("entrypoints.llm", "v1.worker.gpu_worker", "model_executor.models.llama"):
    importlib.import_module(f"vllm.{name}")
# vLLM would start another Python to inspect each architecture, though this process is already disposable.
vllm.model_executor.models.registry._run_in_subprocess = lambda inspect: inspect()

ON_GPU = os.environ["FP4KIT_VLLM_TEST_DEVICE"] == "cuda"
NEW_TOKENS = 6


class Run(NamedTuple):
    # Each prompt with the tokens that were decoded after it, and the log-probability of all but its first.
    tokens: list
    scores: list
    # What `Inspector.report` found on each rank.
    ranks: list


class Inspector:
    """Extends each worker."""

    def watch(self):
        """Notes from now on each self-test, and each kernel of fp4kit's that is compiled or loaded."""
        self.late = []
        self_test.run_self_test = lambda status, test: self.late.append(status.name)
        self.compiled = _compiled_kernels()

    def report(self):
        layers = self.model_runner.get_model().modules()
        methods = [each for layer in layers if (each := vars(layer).get("quant_method"))]
        modules = [each.fp4 for method in methods if hasattr(each := getattr(method, "inner", method), "fp4")]
        weights = [
            each for module in modules for each in module.parameters() if isinstance(each, fp4kit.FP4Tensor)
        ]
        counter = vllm.compilation.counter.compilation_counter
        return {
            "methods": dict(collections.Counter(type(each).__name__ for each in methods)),
            "activations": sorted({str(module.activations) for module in modules}),
            "fp4 values": sum(each.numel() for each in weights),
            "late": self.late + ["a compile"] * (_compiled_kernels() - self.compiled),
            "inductor compiles": counter.num_inductor_compiles,
            "artifacts loaded": counter.num_compiled_artifacts_loaded + counter.num_aot_artifacts_loaded,
            "graphs": counter.num_cudagraph_captured,
        }


def _compiled_kernels():
    if not ON_GPU:
        from fp4kit.kernels.cpu import compiler

        return compiler.compiled.cache_info().misses
    from fp4kit.kernels import act_quant, gemm_general, moe, runtime

    kernels = [each for module in (act_quant, gemm_general, moe) for each in vars(module).values()]
    caches = [cache[0] for each in kernels for cache in getattr(each, "device_caches", {}).values()]
    return runtime.load.cache_info().misses + sum(map(len, caches))


def options_for(compiles=False, **changes):
    """vLLM's arguments for a tiny model."""
    options = {
        "quantization": "fp4kit",
        "max_model_len": 192,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 192,
        "kv_cache_memory_bytes": 64 << 20,
        "gpu_memory_utilization": 0.02,
        "enable_prefix_caching": False,
        "enforce_eager": not compiles,
    }
    if ON_GPU:
        # It takes any head size, and needs no library of attention kernels.
        options["attention_backend"] = "TRITON_ATTN"
    else:
        options["compilation_config"] = {"custom_ops": ["none"]}
    return options | changes


def run(folder, prompts, adapter=None, environment=(), first=None, **changes):
    """`first` names a method of the workers to call before generating."""
    os.environ.update(environment)
    extras = {"skip_tokenizer_init": True, "worker_extension_cls": f"{__name__}.Inspector"}
    llm = vllm.LLM(str(folder), **options_for(**extras, **changes))
    try:
        for method in filter(None, (first, "watch")):
            llm.collective_rpc(method)
        params = vllm.SamplingParams(
            temperature=0,
            max_tokens=NEW_TOKENS,
            ignore_eos=True,
            detokenize=False,
            prompt_logprobs=0,
            logprobs=0,
        )
        outputs = llm.generate(
            [{"prompt_token_ids": each} for each in prompts],
            params,
            lora_request=adapter and LoRARequest("adapter", 1, str(adapter)),
            use_tqdm=False,
        )
        tokens = [[*each.prompt_token_ids, *each.outputs[0].token_ids] for each in outputs]
        rows = [[*each.prompt_logprobs, *each.outputs[0].logprobs] for each in outputs]
        scores = [
            torch.tensor([row[token].logprob for row, token in zip(own[1:], ids[1:], strict=True)]).numpy()
            for own, ids in zip(rows, tokens, strict=True)
        ]
        return Run(tokens, scores, llm.collective_rpc("report"))
    finally:
        llm.llm_engine.engine_core.shutdown()


def parse(commands):
    """Returns each `vllm serve` command's quantisation and additional config, and all known options."""
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    serve = ServeSubcommand().subparser_init(parser.add_subparsers())
    parsed = [parser.parse_args(words[1:]) for words in commands]
    return [(each.quantization, each.additional_config) for each in parsed], set(serve._option_string_actions)
