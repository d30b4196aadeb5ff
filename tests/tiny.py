"""Small transformers models with random weights, and a tokenizer for them."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MIXTURES = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 8,
        "max_position_embeddings": 131072,
    },
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
TOKENS = torch.arange(3, 27).view(2, 12) * 7
TEMPLATE = (
    "{% for turn in messages %}<s>{{ turn.role }}:{{ turn.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>{% endif %}"
)


def model(kind="llama", dtype=torch.bfloat16, **changes):
    if kind == "gemma3":
        config = transformers.Gemma3Config(
            text_config=SIZES | changes, vision_config=VISION, mm_tokens_per_image=4
        )
        built = transformers.Gemma3ForConditionalGeneration(config)
    elif kind == "llava":
        text, vision = transformers.LlamaConfig(**SIZES), transformers.CLIPVisionConfig(**VISION)
        config = transformers.LlavaConfig(text_config=text, vision_config=vision, image_token_index=287)
        built = transformers.LlavaForConditionalGeneration(config)
    else:
        config = transformers.AutoConfig.for_model(kind, **{"tie_word_embeddings": False, **SIZES, **changes})
        built = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for number, (name, parameter) in enumerate(built.named_parameters()):
            # Biases that count, and matrices with unlike maxima.
            if parameter.dim() > 1 or name.endswith("bias"):
                parameter.normal_(std=0.04 + 0.01 * (number % 5))
    built.config.dtype = dtype
    for parameter in built.parameters():
        parameter.data = parameter.data.to(dtype)
    return built.eval()


def mixture(kind, dtype=torch.bfloat16, **changes):
    return model(kind, dtype, **MIXTURES.get(kind, {}) | changes)


def tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    words = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    bytewise = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    special = dict(zip(("pad_token", "bos_token", "eos_token"), words, strict=False))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, chat_template=TEMPLATE, **special)


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model(input_ids=tokens.to(model.device)).logits.cpu()
