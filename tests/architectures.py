"""A miniature of any causal language model that transformers has, made by shrinking its default config."""

import contextlib
import inspect

import torch

from tests.tiny import transformers

KINDS = sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MAX_PARAMETERS = 20_000_000
TOKENS = torch.arange(3, 27).view(2, 12) * 7
_NAMES_BY_SIZE = {
    1: "n_group topk_group first_k_dense_replace n_shared_experts num_dense_layers n_groups mamba_n_groups",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts num_key_value_heads num_attention_heads n_head"
    " n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads num_kv_heads"
    " linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads o_groups zero_expert_num"
    " swa_num_attention_heads swa_num_key_value_heads",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_experts"
    " num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads",
    16: "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size rotary_dim",
    32: "qk_rope_head_dim qk_nope_head_dim hidden_size_per_layer_input",
    64: "head_dim v_head_dim kv_lora_rank q_lora_rank o_lora_rank moe_intermediate_size mamba_head_dim"
    " mamba_d_head linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim global_head_dim"
    " shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size kv_channels"
    " moe_shared_expert_intermediate_size swa_head_dim",
    128: "hidden_size n_embd d_model embed_dim emb_dim embedding_size word_embed_proj_dim lru_width"
    " attention_hidden_size",
    192: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_ff d_inner dff ffn_hidden_size"
    " intermediate_size_mlp dense_intermediate_size",
    256: "mamba_d_ssm",
    288: "vocab_size vocab_size_per_layer_input",
}
SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# What a default config leaves off, or shrinking would.
CHANGES = {
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 4},
}


def _shrunk(config):
    """The arguments that make a small config of this kind."""
    stated, accepted = config.to_dict(), inspect.signature(type(config).__init__).parameters
    sizes = {
        name: size
        for name, size in SIZES.items()
        if name in accepted and (isinstance(stated.get(name), int) or "num" in name or "expert" in name)
    }
    if "kv_lora_rank" in sizes:
        sizes.pop("head_dim", None)
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            sizes[name] = {"model_type": inner.model_type, **_shrunk(inner)}
    return sizes | CHANGES.get(config.model_type, {})


def miniature(kind):
    """In bf16, with random weights. None, if shrinking gives no small model that runs."""
    with contextlib.suppress(Exception):
        default = transformers.AutoConfig.for_model(kind)
        config = type(default)(**_shrunk(default))
        with torch.device("meta"):
            if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > MAX_PARAMETERS:
                return None
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        with torch.no_grad():
            for number, parameter in enumerate(model.parameters()):
                if parameter.dim() > 1:
                    parameter.normal_(std=0.04 + 0.01 * (number % 5))
        return model if logits(model).isfinite().all() else None


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS, use_cache=False).logits.double()
