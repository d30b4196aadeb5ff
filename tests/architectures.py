"""A miniature of any causal or vision-language model in transformers, from its default config."""

import contextlib
import inspect

import torch

from tests.tiny import transformers

KINDS = sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VISION_LANGUAGE = (
    *("llava", "llava_next", "llava_onevision", "paligemma", "mistral3", "mistral_large4", "mllama", "aria"),
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "idefics3", "smolvlm", "internvl", "glm4v"),
    *("glm4v_moe", "molmo2", "kimi_k25", "cohere2_vision", "lfm2_vl", "minimax_m3_vl"),
)
MAX_PARAMETERS = 30_000_000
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
    " attention_hidden_size out_hidden_size projector_input_dim projector_output_dim vision_output_dim",
    192: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_ff d_inner dff ffn_hidden_size"
    " intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size",
    256: "mamba_d_ssm",
    288: "vocab_size vocab_size_per_layer_input unpadded_vocab_size encoder_hash_byte_group_vocab",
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
    **{kind: {"head_dim": 64} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{
        f"{kind}_text": {
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
        }
        for kind in ("qwen2_vl", "qwen2_5_vl", "glm4v")
    },
    "glm4v_moe_text": {"head_dim": 128},
    "bailing_hybrid": {"num_group": 1},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"ffn_hidden_size": 192, "hidden_size": 128},
    },
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 32},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "molmo2": {
        "adapter_config": {
            "vision_feature_layer": [2, 1],
            "hidden_size": 128,
            "intermediate_size": 192,
            "text_hidden_size": 128,
        }
    },
    "reformer": {"is_decoder": True, "axial_pos_embds_dim": [64, 64], "attn_layers": ["local", "local"]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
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


def auto_class(kind):
    return (
        transformers.AutoModelForImageTextToText
        if kind in VISION_LANGUAGE
        else transformers.AutoModelForCausalLM
    )


def miniature(kind):
    """In bf16, with random weights. None, if shrinking gives no small model that runs."""
    with contextlib.suppress(Exception):
        default = transformers.AutoConfig.for_model(kind)
        config = type(default)(**_shrunk(default))
        with torch.device("meta"):
            if auto_class(kind).from_config(config).num_parameters() > MAX_PARAMETERS:
                return None
        model = auto_class(kind).from_config(config, dtype=torch.bfloat16).eval()
        with torch.no_grad():
            for number, parameter in enumerate(model.parameters()):
                if parameter.dim() > 1:
                    parameter.normal_(std=0.04 + 0.01 * (number % 5))
        return model if logits(model).isfinite().all() else None


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS, use_cache=False).logits.double()
