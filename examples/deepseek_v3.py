"""Hugging Face's DeepSeek-V3 generating through mla: absorbed weights, a paged cache, mla.append and mla.decode.

The model has the real attention widths, few layers and random weights. The script checks its logits against
those of the stock attention, on a GPU if there is one.

    pip install transformers && python examples/deepseek_v3.py
"""

import argparse
import copy
import sys

import torch
from torch import Tensor, nn
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention

import mla

PAGE_SIZE = 16


class Batch:
    """The state that an engine keeps: each request's pages and length, and where this step's tokens go.

    Requests are packed end to end into one sequence, so prompts of different lengths need no padding.
    """

    def __init__(self, requests: int, capacity: int, device: torch.device) -> None:
        self.page_count = requests * -(-capacity // PAGE_SIZE)
        self.table = torch.randperm(self.page_count, dtype=torch.int32, device=device).view(requests, -1)
        self.lengths = torch.zeros(requests, dtype=torch.int32, device=device)

    def extend(self, counts: list[int]) -> None:
        new = self.lengths.new_tensor(counts)
        self.qo_indptr = torch.cat([new.new_zeros(1), new.cumsum(0, dtype=torch.int32)])
        owner = torch.repeat_interleave(new)
        self.positions = torch.arange(sum(counts), device=new.device) + (self.lengths - self.qo_indptr[:-1])[owner]
        self.slots = self.table[owner, self.positions // PAGE_SIZE] * PAGE_SIZE + self.positions % PAGE_SIZE
        self.lengths += new


class PagedAttention(nn.Module):
    """Takes the place of a DeepseekV3Attention, and shares its weights.

    The stock layer expands each cached latent row to a key and a value per head. Here the key matrix is applied
    to q and the value matrix to the output, so attention runs on the cached rows as they are.
    """

    def __init__(self, stock: DeepseekV3Attention, batch: Batch, cos: Tensor, sin: Tensor) -> None:
        super().__init__()
        self.stock, self.batch, self.cos, self.sin = stock, batch, cos, sin
        expand = stock.kv_b_proj.weight.view(stock.num_heads, -1, stock.kv_lora_rank)
        self.to_key, self.to_value = expand.split([stock.qk_nope_head_dim, stock.v_head_dim], dim=1)
        width = stock.kv_lora_rank + stock.qk_rope_head_dim
        self.cache = mla.Cache(expand.new_empty(batch.page_count, PAGE_SIZE, width))

    def forward(self, hidden_states: Tensor, **_: object) -> tuple[Tensor, None]:
        stock, batch, x = self.stock, self.batch, hidden_states[0]
        latent, rope = stock.kv_a_proj_with_mqa(x).split([stock.kv_lora_rank, stock.qk_rope_head_dim], dim=-1)
        rotary = mla.Rotary(batch.positions, self.cos, self.sin, "interleaved")
        mla.append(self.cache, stock.kv_a_layernorm(latent), rope, batch.slots, rotary=rotary)

        q = stock.q_b_proj(stock.q_a_layernorm(stock.q_a_proj(x))).unflatten(-1, (stock.num_heads, -1))
        q_nope, q_rope = q.split([stock.qk_nope_head_dim, stock.qk_rope_head_dim], dim=-1)
        q_latent = torch.bmm(q_nope.transpose(0, 1), self.to_key).transpose(0, 1)  # read as it lies, transposed
        pages = mla.BlockTable(batch.table, batch.lengths)
        out = mla.decode(
            (q_latent, self.rotate(q_rope)), self.cache, pages, sm_scale=stock.scaling, qo_indptr=batch.qo_indptr
        )
        return stock.o_proj(torch.einsum("thl,hvl->thv", out, self.to_value).flatten(1))[None], None

    def rotate(self, rope: Tensor) -> Tensor:
        turn = torch.complex(self.cos, self.sin)[self.batch.positions, None]
        pairs = torch.view_as_complex(rope.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * turn).flatten(-2).to(rope.dtype)


def generate(model: DeepseekV3ForCausalLM, prompts: list[Tensor], steps: int) -> tuple[Tensor, Tensor]:
    """Swaps the model's attention, and decodes greedily. Returns tokens [requests, steps] and their logits."""
    capacity = max(map(len, prompts)) + steps
    batch = Batch(len(prompts), capacity, model.device)
    positions = torch.arange(capacity, device=model.device)[None]
    cos, sin = (table[0].chunk(2, dim=-1)[0] for table in model.model.rotary_emb(positions.float(), positions))
    for layer in model.model.layers:
        layer.self_attn = PagedAttention(layer.self_attn, batch, cos, sin)

    new, counts, logits = torch.cat(prompts), [len(prompt) for prompt in prompts], []
    for _ in range(steps):
        batch.extend(counts)
        logits.append(model(new[None], use_cache=False, logits_to_keep=batch.qo_indptr[1:] - 1).logits[0])
        new, counts = logits[-1].argmax(-1), [1] * len(prompts)
    stacked = torch.stack(logits, 1)
    return stacked.argmax(-1), stacked


def stock_logits(model: DeepseekV3ForCausalLM, prompts: list[Tensor], tokens: Tensor) -> Tensor:
    """The logits that an unchanged model gives at each step of the same text."""
    texts = [torch.cat([prompt, new[:-1]]) for prompt, new in zip(prompts, tokens, strict=True)]
    return torch.cat([model(text[None], logits_to_keep=tokens.shape[1]).logits for text in texts])


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--heads", type=int, default=16, help="128 in the real model, and 16 on each of 8 GPUs")
    options = parser.parse_args()

    torch.manual_seed(0)
    config = DeepseekV3Config(
        vocab_size=512,
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=2,
        first_k_dense_replace=2,
        num_attention_heads=options.heads,
        num_key_value_heads=options.heads,
        initializer_range=0.04,  # peaks the softmax enough that a wrong position or mask shows
    )
    exact = DeepseekV3ForCausalLM(config).to(options.device).eval()
    for weight in exact.parameters():
        weight.copy_(weight.bfloat16())
    model = copy.deepcopy(exact)
    for weight in model.parameters():  # not the buffers: RoPE's frequencies stay in float32
        weight.data = weight.bfloat16()
    stock = copy.deepcopy(model)

    prompts = [torch.randint(config.vocab_size, (length,), device=options.device) for length in (3, 14, 37)]
    tokens, logits = generate(model, prompts, steps=6)

    wanted = stock_logits(exact, prompts, tokens)
    ours, theirs = (
        float(((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max())
        for found in (logits, stock_logits(stock, prompts, tokens))
    )
    print(f"generated {tokens.tolist()} on {options.device}")
    print(f"largest relative error of a step's logits against float32: mla {ours:.4f}, stock bf16 {theirs:.4f}")
    if not ours <= 1.5 * theirs:
        sys.exit("mismatch: the error is well above that of the stock attention in the same precision")


if __name__ == "__main__":
    main()
