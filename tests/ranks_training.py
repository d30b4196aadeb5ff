"""What each of two ranks checks of DDP and FSDP2, against one process that trains on both ranks' data."""

import contextlib
import copy
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

import fp4kit
from tests import tiny
from tests.oracles import assert_same, relative_error
from tests.ranks import main

peft, accelerate = map(pytest.importorskip, ("peft", "accelerate"))
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
# Odd numbers of rows and of experts shard unevenly, and a single expert leaves a rank with nothing.
MODELS = (
    ("llama", {"vocab_size": 287, "tie_word_embeddings": True}, {"embeddings": "nvfp4"}, {"use_dora": True}),
    ("gpt_oss", {"num_local_experts": 3}, {"format": "mxfp4", "rotation": 32}, {"target_parameters": STACKS}),
    ("qwen3_moe", {"num_experts": 1, "num_experts_per_tok": 1}, {"embeddings": "fp8"}, {}),
)
SGD = {"lr": 0.1, "momentum": 0.5}
ROWS = [{"input_ids": row, "labels": row} for row in tiny.TOKENS]


def adapted(mesh, kind, changes, quantisation, options, seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    base = fp4kit.quantize_model(tiny.mixture(kind, dtype, **changes), **quantisation)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(base.to(mesh.device_type), config)


def optimizer_for(model):
    return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], **SGD)


def train(model, tokens, optimizer=None):
    optimizer = optimizer or optimizer_for(model)
    for _ in range(2):
        model.train()(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def own_tokens(mesh):
    return tiny.TOKENS[mesh.get_local_rank(), None].to(mesh.device_type)


def trained_alone(mesh, *case, **options):
    return train(adapted(mesh, *case, **options), tiny.TOKENS.to(mesh.device_type))


@torch.no_grad()
def logits(model, mesh):
    return model(input_ids=tiny.TOKENS.to(mesh.device_type)).logits.cpu()


def assert_close(model, alone, mesh, bound=1e-4):
    assert (error := relative_error(logits(model, mesh), logits(alone, mesh).double())) < bound, error


def shard(model, mesh, **options):
    for layer in model.get_decoder().layers:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def packed_bytes(model):
    local = (getattr(each, "_local_tensor", each) for each in model.parameters())
    return sum(each.nbytes for each in local if hasattr(each, "codes"))


def check_ddp_starts_from_the_first_ranks_weights(mesh):
    for case in MODELS:
        model = torch.nn.parallel.DistributedDataParallel(adapted(mesh, *case, seed=mesh.get_local_rank()))
        assert_close(train(model, own_tokens(mesh)), trained_alone(mesh, *case), mesh)


def check_fsdp_shards_the_packed_weights(mesh):
    for case, checkpointing in zip(MODELS, (False, True, False), strict=True):
        model = adapted(mesh, *case)
        if checkpointing:
            model.gradient_checkpointing_enable()
        whole, text = packed_bytes(model), repr(model.get_decoder().layers[0].mlp)
        shard(model, mesh)
        dist.all_reduce(total := torch.tensor(packed_bytes(model)))
        # A shard has a global scale for each row.
        assert packed_bytes(model) < 0.7 * whole
        assert total < 1.11 * whole
        assert repr(model.get_decoder().layers[0].mlp) == text

        gathered = []
        mlp = model.get_decoder().layers[0].mlp
        mlp.register_forward_hook(
            lambda mlp, *_, found=gathered: found.extend(
                each._codes for each in mlp.parameters() if hasattr(each, "codes")
            )
        )
        alone = trained_alone(mesh, *case)
        assert_close(train(model, own_tokens(mesh)), alone, mesh)
        assert gathered
        assert not any(each.untyped_storage().nbytes() for each in gathered)
        options = {"input_ids": tiny.TOKENS.to(mesh.device_type), "max_new_tokens": 3, "do_sample": False}
        assert torch.equal(model.generate(**options), alone.generate(**options))


def check_fsdp_with_offloading(mesh):
    offload = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda")
    model = shard(adapted(mesh, *MODELS[1]), mesh, offload_policy=offload)
    assert_close(train(model, own_tokens(mesh)), trained_alone(mesh, *MODELS[1]), mesh)


def check_fsdp_with_mixed_precision(mesh):
    """The model has no router, whose choices the rounding would tip."""
    case, policy = ("llama", {}, {}, {}), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = train(shard(adapted(mesh, *case), mesh, mp_policy=policy), own_tokens(mesh))
    assert logits(model, mesh).dtype == torch.bfloat16
    assert_close(model, trained_alone(mesh, *case), mesh, 0.05)


def check_fsdp_checkpoints(mesh):
    for number, case in enumerate(MODELS):
        model = train(shard(adapted(mesh, *case), mesh), own_tokens(mesh))
        expected, folder = logits(model, mesh), Path(sys.argv[1], f"dcp-{number}")
        dcp.save(get_model_state_dict(model), checkpoint_id=folder)
        full = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))

        # Each has run with other weights, and so has gathered and scanned those.
        first, second = (shard(adapted(mesh, *case, seed=7), mesh) for _ in range(2))
        assert not any(torch.equal(logits(each, mesh), expected) for each in (first, second))
        first.reshard(), second.reshard()
        dcp.load(state := get_model_state_dict(first), checkpoint_id=folder)
        set_model_state_dict(first, state)
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(second, {} if mesh.get_local_rank() else dict(full), options=options)
        (whole := adapted(mesh, *case, seed=7)).load_state_dict(full)
        for each in (first, second, whole):
            assert_same(logits(each.eval(), mesh), expected)
        fp4kit.save_model(whole.unload(), folder / f"model-{mesh.get_local_rank()}")


def check_fsdp_refusals(mesh):
    model = shard(adapted(mesh, *MODELS[0]), mesh)
    for call in (model.merge_and_unload, lambda: fp4kit.dequantize_model(model)):
        with pytest.raises(ValueError, match="sharded by FSDP"):
            call()
    with pytest.raises(RuntimeError, match="load an unsharded model's state before sharding"):
        model.load_state_dict(adapted(mesh, *MODELS[0]).state_dict())
    full = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    for other, cause in (
        ({"rotation": 32}, "needs a rotation"),
        ({"format": "mxfp4"}, r"rows of 40 bytes do not hold \[64\] mxfp4 values"),
    ):
        with pytest.raises(RuntimeError, match=cause):
            adapted(mesh, *MODELS[0][:2], MODELS[0][2] | other, MODELS[0][3]).load_state_dict(full)
    with pytest.raises(ValueError, match="FSDP has sharded"):
        model.unload().save_pretrained(Path(sys.argv[1], "refused"))


def check_qat_under_fsdp(mesh):
    alone = fp4kit.prepare_qat(tiny.model(dtype=torch.float32).to(mesh.device_type))
    model = copy.deepcopy(alone)
    fully_shard(model.model.layers[0].self_attn.k_proj, mesh=mesh)
    assert_close(shard(model, mesh), alone, mesh, 1e-6)
    train(model, own_tokens(mesh))
    with pytest.raises(ValueError, match="is sharded"):
        fp4kit.convert_qat(model)
    alone.load_state_dict(get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)))
    assert_close(model, fp4kit.convert_qat(alone), mesh, 1e-5)


@contextlib.contextmanager
def accelerating(mesh, with_fsdp):
    """Gives accelerate a fresh state. It would use FSDP only on GPUs, and each rank's own."""
    state, kinds = accelerate.state.AcceleratorState, accelerate.DistributedType
    stock, kind = state.__init__, kinds.FSDP if with_fsdp else None

    def init(self, *args, fsdp_plugin=None, **kwargs):
        stock(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if kind and fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin, self.device_mesh = kind, fsdp_plugin, None
            accelerate.PartialState._shared_state["distributed_type"] = kind

    with mock.patch.dict(
        os.environ, LOCAL_RANK="0" if mesh.device_type == "cuda" else os.environ["LOCAL_RANK"]
    ):
        with mock.patch.object(state, "__init__", init):
            yield
        state._reset_state(True)


def check_accelerate(mesh):
    for with_fsdp in (False, True):
        with accelerating(mesh, with_fsdp):
            plugin = accelerate.FullyShardedDataParallelPlugin(
                fsdp_version=2, auto_wrap_policy="transformer_based_wrap", cpu_ram_efficient_loading=True
            )
            accelerator = accelerate.Accelerator(
                cpu=mesh.device_type == "cpu", fsdp_plugin=plugin if with_fsdp else None
            )
            model = adapted(mesh, *MODELS[1], seed=mesh.get_local_rank())
            whole = packed_bytes(model)
            model, optimizer = accelerator.prepare(model, optimizer_for(model))
            assert (packed_bytes(model) < whole) == with_fsdp
            accelerator.save_state(folder := Path(sys.argv[1], f"accelerate-{with_fsdp}"))
            accelerator.wait_for_everyone()
            before = logits(model.eval(), mesh)
            assert_close(train(model, own_tokens(mesh), optimizer), trained_alone(mesh, *MODELS[1]), mesh)
            accelerator.load_state(folder)
            assert_same(logits(model, mesh), before)


def check_trainer(mesh):
    for with_fsdp in (False, True):
        with accelerating(mesh, with_fsdp):
            folder = Path(sys.argv[1], f"trainer-{with_fsdp}")
            arguments = tiny.transformers.TrainingArguments(
                folder,
                max_steps=2,
                save_steps=1,
                lr_scheduler_type="constant",
                max_grad_norm=0,
                per_device_train_batch_size=1,
                use_cpu=mesh.device_type == "cpu",
                report_to=[],
                disable_tqdm=True,
                **({"fsdp": True, "fsdp_config": {"version": 2}} if with_fsdp else {}),
            )
            alone = trained_alone(mesh, *MODELS[1])
            for resumed in (None, str(folder / "checkpoint-1")):
                whole = packed_bytes(model := adapted(mesh, *MODELS[1]))
                trainer = tiny.transformers.Trainer(
                    model, arguments, train_dataset=ROWS, optimizer_cls_and_kwargs=(torch.optim.SGD, SGD)
                )
                trainer.train(resumed)
                assert (packed_bytes(model) < whole) == with_fsdp
                assert_close(model.eval(), alone, mesh)
            trainer.save_model(folder / "adapter")
            dist.barrier()
            assert_close(
                peft.PeftModel.from_pretrained(adapted(mesh, *MODELS[1]).unload(), folder / "adapter"),
                alone,
                mesh,
            )


def gathered_in_place(tensor, gather_dim, group, tag=""):
    """Stands in for torch's functional all-gather, in which gloo crashes on a GPU."""
    mesh, axis = group
    dist.all_gather(
        pieces := [torch.empty_like(tensor) for _ in range(2)], tensor.contiguous(), mesh.get_group(axis)
    )
    return torch.cat(pieces, gather_dim)


CHECKS = {
    name.removeprefix("check_"): check for name, check in dict(globals()).items() if name.startswith("check_")
}

if __name__ == "__main__":
    if sys.argv[2] == "cuda":
        funcol.all_gather_tensor = gathered_in_place
    # transformers 5.17 resumes on the device "cpu:0", which torch.load does not know.
    torch.serialization.register_package(
        0, lambda _: None, lambda data, where: data if where == "cpu:0" else None
    )
    main(CHECKS, *sys.argv[1:])
