"""Torch versions of the compiled operators that vLLM's CPU build has, and its wheel for GPUs lacks.

They cover greedy sampling and ordinary attention. In a batch, request i has the tokens from `starts[i]` to
`starts[i + 1]`, and keeps its state in row `slots[i]` of the runner's tables.
"""

import torch


def tokens_of(starts, count):
    """Returns each token's request, and its index within that request."""
    starts = starts[: count + 1].long()
    request = torch.repeat_interleave(starts.diff())
    return request, torch.arange(len(request)) - starts[request]


# --- Preparing a batch


def init_cpu_memory_env(*_):
    pass


def prepare_prefill_inputs_cpu(input_ids, next_tokens, slots, starts, all_tokens, prompt_lengths, computed):
    slots = slots.long()
    request, index = tokens_of(starts, len(slots))
    slot = slots[request]
    is_prompt = computed[slot] < prompt_lengths[slot]
    input_ids[: len(slot)][is_prompt] = all_tokens[slot, computed[slot] + index][is_prompt]
    ends = computed[slots] + starts[: len(slots) + 1].diff()
    goes_on = ends < prompt_lengths[slots]
    next_tokens[..., slots[goes_on]] = all_tokens[slots[goes_on], ends[goes_on]]


def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    request, index = tokens_of(starts, len(slots))
    positions[: len(index)] = computed[slots][request] + index
    lengths.zero_()[: len(slots)] = computed[slots] + starts[: len(slots) + 1].diff()


def combine_sampled_and_draft_tokens_cpu(input_ids, slots, last_sampled, starts, lengths, prompt_lengths, *_):
    last = starts[1 : len(slots) + 1].long() - 1
    is_decoding = lengths[: len(slots)] > prompt_lengths[slots]
    input_ids[last[is_decoding]] = last_sampled[slots[is_decoding]].flatten().to(input_ids.dtype)
    return last


def gather_block_table_cpu(table, out, slots, *_):
    out[: len(slots)] = table[slots]


def compute_slot_mapping_kernel_impl(starts, positions, table, places, block_size):
    request, _ = tokens_of(starts, len(starts) - 1)
    position = positions[: len(request)]
    places[: len(request)] = table[request, position // block_size] * block_size + position % block_size


def compute_slot_mapping_cpu(table, places, slots, starts, positions, block_size, is_enabled, padding):
    places.fill_(padding)
    if is_enabled:
        compute_slot_mapping_kernel_impl(
            starts[: len(slots) + 1], positions, table[slots], places, block_size
        )


# --- The model


def get_scheduler_metadata(*_, **__):
    return torch.empty(0)


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, places, *_, **__):
    [token] = (places >= 0).nonzero(as_tuple=True)
    place, block_size = places[token].long(), key_cache.shape[2]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[place // block_size, :, place % block_size] = new[token]


def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, starts, lengths, scale, causal, *more):
    """A sink is gpt-oss's extra logit for each head."""
    alibi_slopes, window, block_table, softcap, _, sinks, *_ = more
    assert alibi_slopes is None, "ALiBi is not stood in for"
    group = query.shape[1] // key_cache.shape[1]
    for request, length in enumerate(lengths.tolist()):
        own = slice(*starts[request : request + 2].tolist())
        blocks = block_table[request, : -(-length // key_cache.shape[2])].long()
        k, v = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float().repeat_interleave(group, 0)
            for cache in (key_cache, value_cache)
        )
        scores = query[own].float().transpose(0, 1) @ k.mT * scale
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        age = torch.arange(length - scores.shape[1], length)[:, None] - torch.arange(length)
        scores.masked_fill_((causal & (age < 0)) | ((window > 0) & (age >= window)), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        total = total if sinks is None else total.logaddexp(sinks.float()[:, None, None])
        # A block that has left the window may hold anything.
        output[own] = ((scores - total).exp() @ v.nan_to_num()).transpose(0, 1).reshape(output[own].shape)


def mla_decode_kvcache(output, query, cache, scale, block_table, lengths):
    """In latent attention, a value is the first part of its key."""
    for request, length in enumerate(lengths.tolist()):
        keys = cache[block_table[request].long()].flatten(0, 1)[:length].float()
        output[request] = (query[request].float() @ keys.T * scale).softmax(-1) @ keys[:, : output.shape[-1]]


def _gated(activation):
    def run(out, both):
        gates, ups = both.chunk(2, -1)
        out.copy_(activation(gates) * ups)

    return run


def topk_softmax(weights, chosen, _, logits, renormalises, *__):
    top, index = logits.float().softmax(-1).topk(chosen.shape[1])
    chosen.copy_(index)
    weights.copy_(top / top.sum(-1, keepdim=True) if renormalises else top)


# --- Data parallelism. These are methods of the communicator, and each rank has `sizes[rank]` rows.


def all_gatherv(communicator, tensors, dim, sizes):
    gathered = [None] * len(sizes)
    torch.distributed.all_gather_object(gathered, tensors, communicator.cpu_group)
    return [torch.cat(parts, dim) for parts in zip(*gathered, strict=True)]


def reduce_scatterv(communicator, tensor, dim, sizes):
    torch.distributed.all_reduce(tensor := tensor.clone(), group=communicator.cpu_group)
    return tensor.split(sizes, dim)[communicator.rank_in_group]


# --- Sampling


def gumbel_sample_cpu(logits, slots, temperatures, *_):
    assert not temperatures[slots].any(), "only greedy sampling is stood in for"
    return logits.argmax(-1)


def get_prompt_logprobs_token_ids_cpu(count, starts, slots, computed, all_tokens):
    request, index = tokens_of(starts, len(slots))
    slot = slots[request]
    following = all_tokens[slot, (computed[slot] + index + 1).clamp(max=all_tokens.shape[1] - 1)].long()
    return torch.nn.functional.pad(following, (0, count - len(following)))


def post_update_cpu(slots, computed, last_sampled, _, sampled, counts, rejected, starts, all_tokens, lengths):
    for request, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        if counts[request]:
            all_tokens[slot, lengths[slot]] = last_sampled[slot] = sampled[request, 0].item()
            lengths[slot] += 1
        if starts is not None:
            computed[slot] += starts[request + 1] - starts[request]
        computed[slot] -= rejected[request]


def install():
    functional = torch.nn.functional
    operators = {name: each for name, each in globals().items() if "cpu" in name or "_impl" in name}
    operators |= {each.__name__: each for each in (get_scheduler_metadata, mla_decode_kvcache)}
    operators["gelu_new"] = lambda out, x: out.copy_(functional.gelu(x, approximate="tanh"))
    operators["silu_and_mul"] = _gated(functional.silu)
    operators["gelu_and_mul"] = _gated(functional.gelu)
    operators["gelu_tanh_and_mul"] = _gated(lambda gates: functional.gelu(gates, approximate="tanh"))
    vars(torch.ops._C).update(operators)
    torch.ops._moe_C.topk_softmax = topk_softmax
