"""Small models with random weights and real attention widths, and what transformers makes of them in float32."""

import safetensors.torch
import torch
import transformers
from engine_rig import choice

VOCABULARY = 256
# On the error in any log-probability. The last is for a q in fp8 too, whose rounding is independent of the cache's.
# The tests show that a dropped token exceeds all three.
BOUND, FP8_BOUND, FP8_QUERY_BOUND = 0.06, 0.2, 0.2 * 2**0.5
# On an indexer's shortfall. It allows for the rounding of a score, in which Hopper's fp8 products keep 14 bits.
SHORTFALL_BOUND = 1e-3
_LOCAL_HEADS = 2
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 2,
    "moe_layer_freq": 1,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 128,
    "max_position_embeddings": 1024,
    "initializer_range": 0.04,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 2.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
# One layer of each kind. The rig has no routed experts.
_V4_SIZES = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "mlp_layer_types": ["moe"] * 3,
    "num_key_value_heads": 1,
    "o_lora_rank": 128,
    "hc_sinkhorn_iters": 1,
    "n_routed_experts": 2,
    "num_experts_per_tok": 1,
    "routed_scaling_factor": 0.0,
}


def make(folder, kind, **sizes):
    """Saves the model, and returns it in float32 with the same weights."""
    torch.manual_seed(0)
    model = _make_v4(folder, _SIZES | _V4_SIZES | sizes) if kind == "deepseek_v4" else _make_v3(folder, kind, sizes)
    model.config.dtype = torch.bfloat16
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    return model.eval()


@torch.no_grad()
def _make_v4(folder, sizes):
    config = transformers.AutoConfig.for_model("deepseek_v4", o_groups=sizes["num_attention_heads"] // 8, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for layer in model.model.layers:
        attention = layer.self_attn
        attention.sinks.normal_(4, 1)
        attention.o_b_proj.weight /= config.o_groups**0.5
        if attention.compressor is not None:
            attention.compressor.kv_norm.weight *= 2  # or the window would drown these rows
        _make_local_heads(attention, attention.kv_proj, config)
    for weight in model.parameters():
        weight.copy_(weight.bfloat16())
    model.save_pretrained(folder)
    weights = safetensors.torch.load_file(file := folder / "model.safetensors")
    # transformers does not give these two the names that DeepSeek's checkpoints have.
    kept = {
        name.replace("hc_head.hc_", "hc_head_").replace("attn.norm.", "attn.kv_norm."): weight.clone()
        for name, weight in weights.items()
        if ".experts." not in name and ".ffn.gate." not in name
    }
    safetensors.torch.save_file(kept, file)
    return model


def _make_v3(folder, kind, sizes):
    yarn = _YARN | {"original_max_position_embeddings": (_SIZES | sizes)["max_position_embeddings"] // 2}
    rope = {"rope_parameters": yarn} if kind.startswith("deepseek") else {}
    config = transformers.AutoConfig.for_model(kind, **_SIZES | rope | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # Sharp attention, or one token more or less would hardly show.
            weight.copy_((weight * (6 if "q_b_proj" in name else 1)).bfloat16())
        for layer in model.model.layers:
            _make_local_heads(layer.self_attn, layer.self_attn.kv_a_proj_with_mqa, config)
            output = layer.self_attn.o_proj.weight
            output.copy_((output * (16 / config.num_attention_heads) ** 0.5).bfloat16())
    model.save_pretrained(folder)
    for layer in model.model.layers:
        if getattr(layer.self_attn, "indexer", None) is not None:
            layer.self_attn.indexer.forward = lambda hidden_states, *_, **__: _chosen(hidden_states, config)
    return model


def _make_local_heads(attention, keys, config):
    """Gives a few heads a rope query that is parallel to the token's own key, so that they attend mostly to that token.

    With random weights alone, the newest of hundreds of tokens often gets no weight in any head.
    """
    rope = config.qk_rope_head_dim
    attention.q_a_proj.weight[:rope] = keys.weight[-rope:]
    heads = attention.q_b_proj.weight.view(config.num_attention_heads, -1, config.q_lora_rank)[:_LOCAL_HEADS]
    heads.zero_()
    heads[:, -rope:, :rope] = 3 * torch.eye(rope)


def _chosen(hidden_states, config):
    """transformers knows no -1, and ignores a position that is named twice."""
    queries = torch.arange(hidden_states.shape[1])
    positions = choice.positions(queries, config.index_topk)
    return positions.where(positions >= 0, queries[:, None].int())[None].to(hidden_states.device)


@torch.no_grad()
def error(model, prompt, reply):
    """The largest difference from the log-probabilities that an engine gave at any step of its reply."""
    tokens = torch.tensor([prompt + reply["tokens"]], device=model.device)
    logits = model(tokens, use_cache=False).logits[0, len(prompt) - 1 : -1].cpu()
    steps = zip(logits.log_softmax(-1), reply["logprobs"], strict=True)
    return torch.tensor([right[token] - given for right, step in steps for token, given in step]).abs().max().item()
