"""How each library is called. Its function does the planning, and returns None for a batch that it does not offer."""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from engine_rig import OFFLINE
from reference import DEVICE, SM_SCALE
from torch import Tensor

import mla
from comparison import two_caches
from comparison.batch import FP8_SCALE, Batch
from comparison.cases import SPARSE_CACHES
from comparison.two_caches import TwoCacheBatch

VLLM_GRAPH_SPLITS = 32  # what vLLM gives FlashAttention-3 in a captured graph


class Attention(NamedTuple):
    q: Tensor  # [tokens, heads, width], for the layer to write, in the type and layout that the library reads
    run: Callable[[int], Tensor]  # enqueues one of the graph's calls, and returns [tokens, heads, 512]


def new_query(batch: Batch, dtype: torch.dtype = torch.bfloat16, heads: int | None = None) -> Tensor:
    return torch.zeros(batch.tokens, heads or batch.heads, batch.width, dtype=dtype, device=DEVICE)


def prepare_mla_v4(batch: TwoCacheBatch) -> Attention:
    q = new_query(batch)
    if batch.cache == "v4":
        window, compressed = mla.Cache.ds_v4(batch.window_rows), mla.Cache.ds_v4(batch.rows)
    else:
        window, compressed = mla.Cache.ds_v41(batch.window_rows), mla.Cache.ds_v41_fp4(batch.rows)

    def run(call: int) -> Tensor:
        near, far = mla.TopK(batch.windows[call], batch.window_lengths), mla.TopK(batch.tables[call], batch.lengths)
        return mla.decode(q, window, near, extra=(compressed, far), sm_scale=two_caches.SM_SCALE, sinks=batch.sinks)

    return Attention(q, run)


def prepare_mla(_: ModuleType, batch: Batch) -> Attention:
    """Engines pass a page list at page size 1, and a block table above."""
    if isinstance(batch, TwoCacheBatch):
        return prepare_mla_v4(batch)
    q = new_query(batch, batch.rows.dtype if batch.fast else torch.bfloat16)
    cache = mla.Cache.ds_v32(batch.rows) if batch.cache == "sparse" else mla.Cache(batch.rows, batch.scale)
    if batch.cache in SPARSE_CACHES:
        lists = [mla.TopK(slots) for slots in batch.tables]
        return Attention(q, lambda call: mla.decode(q, cache, lists[call], sm_scale=SM_SCALE))
    pages = batch.page_lists if batch.page_size == 1 else [mla.BlockTable(t, batch.lengths) for t in batch.tables]
    even = all(request.queries * len(batch.requests) == batch.tokens for request in batch.requests)
    decode = functools.partial(
        mla.decode,
        sm_scale=SM_SCALE,
        qo_indptr=None if even else batch.qo_indptr,
        causal=batch.causal,
        precision="fast" if batch.fast else "accurate",
    )
    return Attention(q, lambda call: decode(q, cache, pages[call]))


def prepare_aiter(aiter_mla: ModuleType, batch: Batch) -> Attention | None:
    """The persistent kernel. With an fp8 cache it wants an fp8 q."""
    if batch.cache in SPARSE_CACHES or not batch.causal:
        return None
    aiter, dtype, most = importlib.import_module("aiter"), batch.rows.dtype, batch.most_queries
    q, q_scale = new_query(batch, dtype), None if batch.scale is None else torch.ones(1, device=DEVICE)
    info = aiter.get_mla_metadata_info_v1(len(batch.requests), most, batch.heads, dtype, dtype, is_sparse=False)
    buffers = [torch.empty(shape, dtype=kind, device=DEVICE) for shape, kind in info]
    meta, work_indptr, work_info, *reduce = buffers
    aiter.get_mla_metadata_v1(
        *(batch.qo_indptr, batch.indptr, batch.last_page_len, batch.heads, 1, True),
        *(meta, work_info, work_indptr, *reduce),
        page_size=batch.page_size,
        kv_granularity=max(batch.page_size, 16),
        max_seqlen_qo=most,
        uni_seqlen_qo=most if all(request.queries == most for request in batch.requests) else -1,
        dtype_q=dtype,
        dtype_kv=dtype,
    )
    out, lists = torch.empty(batch.tokens, batch.heads, 512, dtype=torch.bfloat16, device=DEVICE), batch.page_lists

    def run(call: int) -> Tensor:
        arguments = (q, batch.rows[:, :, None], out, batch.qo_indptr, *lists[call], most, batch.page_size, 1, SM_SCALE)
        aiter_mla.mla_decode_fwd(*arguments, 0.0, None, None, *buffers, q_scale, batch.scale)
        return out

    return Attention(q, run)


def prepare_flash_mla_v4(flash_mla: ModuleType, batch: TwoCacheBatch) -> Attention:
    """As vLLM calls it, with q and the sinks padded to 64 or 128 heads."""
    q, (plan, _) = new_query(batch, heads=-(-batch.heads // 64) * 64), flash_mla.get_mla_metadata()
    sinks = torch.nn.functional.pad(batch.sinks, (0, q.shape[1] - batch.heads), value=-torch.inf)

    def run(call: int) -> Tensor:
        out, _ = flash_mla.flash_mla_with_kvcache(
            *(q[:, None], batch.window_rows[:, :, None], None, None, 512, plan, None, two_caches.SM_SCALE),
            is_fp8_kvcache=True,
            indices=batch.windows[call][:, None],
            attn_sink=sinks,
            extra_k_cache=batch.rows[:, :, None],
            extra_indices_in_kvcache=batch.tables[call][:, None],
            topk_length=batch.window_lengths,
            extra_topk_length=batch.lengths,
        )
        return out[:, 0, : batch.heads]

    return Attention(q[:, : batch.heads], run)


def prepare_flash_mla_prefill(flash_mla: ModuleType, batch: Batch) -> Attention:
    q, rows, lists = new_query(batch), batch.rows.view(-1, 1, batch.width), batch.tables
    return Attention(q, lambda call: flash_mla.flash_mla_sparse_fwd(q, rows, lists[call][:, None], SM_SCALE)[0])


def prepare_flash_mla(flash_mla: ModuleType, batch: Batch) -> Attention | None:
    """It plans in its first call, which is not timed. Its sparse kernel takes only 64 or 128 heads."""
    if isinstance(batch, TwoCacheBatch):
        return prepare_flash_mla_v4(flash_mla, batch) if batch.cache == "v4" else None
    if batch.cache == "sparse_bf16":
        return prepare_flash_mla_prefill(flash_mla, batch)
    if batch.cache == "fp8" or batch.page_size != 64 or not batch.rectangular:
        return None
    sparse, tables = batch.cache == "sparse", batch.tables
    q = new_query(batch, heads=-(-batch.heads // 64) * 64 if sparse else None)
    plan = flash_mla.get_mla_metadata(batch.lengths, batch.most_queries * q.shape[1], 1)
    inputs = (q.unflatten(0, (-1, batch.most_queries)), batch.rows[:, :, None])

    def run(call: int) -> Tensor:
        if sparse:
            options = {"is_fp8_kvcache": True, "indices": tables[call][:, None]}
            out, _ = flash_mla.flash_mla_with_kvcache(*inputs, None, None, 512, *plan, SM_SCALE, **options)
        else:
            pages = (tables[call], batch.lengths)
            out, _ = flash_mla.flash_mla_with_kvcache(*inputs, *pages, 512, *plan, SM_SCALE, batch.causal)
        return out.flatten(0, 1)[:, : batch.heads]

    return Attention(q[:, : batch.heads], run)


def prepare_flash_mla_fp8(_: ModuleType, batch: Batch) -> Attention | None:
    """vLLM's dense fp8 fork of FlashMLA, which wants an fp8 q."""
    if batch.cache != "fp8" or batch.page_size != 64 or not batch.rectangular:
        return None
    ops, tables = torch.ops._flashmla_extension_C, batch.tables
    q, q_scale = new_query(batch, batch.rows.dtype), torch.ones(1, device=DEVICE)
    plan = ops.get_mla_decoding_metadata_dense_fp8(batch.lengths, batch.most_queries * batch.heads, 1)
    inputs = (q.unflatten(0, (-1, batch.most_queries)), batch.rows[:, :, None], 512, batch.lengths)

    def run(call: int) -> Tensor:
        out, _ = ops.fwd_kvcache_mla_fp8(*inputs, tables[call], SM_SCALE, batch.causal, *plan, q_scale, batch.scale)
        return out.flatten(0, 1)

    return Attention(q, run)


def prepare_flash_attn_3(flash_attn: ModuleType, batch: Batch, splits: int) -> Attention | None:
    """With 0 splits it chooses them for the true lengths, which a graph that is captured once cannot know."""
    if batch.cache != "bf16":
        return None
    q, tables = new_query(batch), batch.tables
    longest = tables[0].shape[1] * batch.page_size if splits else max(request.length for request in batch.requests)
    common = {
        "max_seqlen_q": batch.most_queries,
        "max_seqlen_k": longest,
        "cu_seqlens_q": batch.qo_indptr,
        "causal": batch.causal,
        "num_splits": splits,
    }
    plan = flash_attn.get_scheduler_metadata(
        batch_size=len(batch.requests),
        num_heads_q=batch.heads,
        num_heads_kv=1,
        headdim=64,
        headdim_v=512,
        cache_seqlens=batch.lengths,
        page_size=batch.page_size,
        **common,
    )
    (q_latent, q_rope), (latent, rope) = q.split([512, 64], -1), batch.rows[:, :, None].split([512, 64], -1)
    common |= {"q_v": q_latent, "seqused_k": batch.lengths, "softmax_scale": SM_SCALE, "scheduler_metadata": plan}

    def run(call: int) -> Tensor:
        return flash_attn.flash_attn_varlen_func(q_rope, rope, latent, block_table=tables[call], fa_version=3, **common)

    return Attention(q, run)


@functools.cache
def flashinfer_workspace() -> Tensor:
    return torch.empty(128 << 20, dtype=torch.uint8, device=DEVICE)


@functools.cache
def flashinfer_wrapper(flashinfer_mla: ModuleType, call: int) -> Any:
    """A plan holds its pages, so each call has a wrapper."""
    return flashinfer_mla.BatchMLAPagedAttentionWrapper(flashinfer_workspace())


def prepare_flashinfer(flashinfer_mla: ModuleType, batch: Batch) -> Attention | None:
    if batch.cache in SPARSE_CACHES:
        return None
    q, causal = new_query(batch), batch.causal and batch.most_queries > 1
    wrappers = [flashinfer_wrapper(flashinfer_mla, call) for call in range(batch.calls)]
    for wrapper, pages in zip(wrappers, batch.entries, strict=True):
        tables = (batch.qo_indptr, batch.indptr, pages, batch.lengths)
        wrapper.plan(*tables, batch.heads, 512, 64, batch.page_size, causal, SM_SCALE, q.dtype, batch.rows.dtype)
    scales = {} if batch.scale is None else {"ckv_scale": FP8_SCALE, "kpe_scale": FP8_SCALE}
    inputs = (*q.split([512, 64], -1), *batch.rows.split([512, 64], -1))
    return Attention(q, lambda call: wrappers[call].run(*inputs, **scales))


@functools.cache
def flashinfer_kernels(generate: Callable[[], Any]) -> Any:
    return generate().build_and_load()


def on_torch_stream(kernel: Callable[..., None], *arguments: object) -> None:
    with importlib.import_module("tvm_ffi").use_torch_stream():
        kernel(*arguments)


def prepare_flashinfer_fp8(jit: ModuleType, batch: Batch) -> Attention | None:
    """Its Hopper kernel for 8 heads and an fp8 q, which plans by the width of a table that has no room to spare."""
    queries, count = batch.most_queries, len(batch.requests)
    if (batch.cache, batch.heads, batch.page_size, batch.causal) != ("fp8", 8, 64, True):
        return None
    if queries > 6 or count > 128 or any(not queries == own.queries <= own.length for own in batch.requests):
        return None
    kernels = flashinfer_kernels(jit.gen_mla_decode_fp8_paged_sm90_module)
    kernels.init(torch.cuda.current_device())
    tables = [table[:, : max(batch.counts)].contiguous() for table in batch.tables]
    q, q_scale = new_query(batch, batch.rows.dtype), torch.ones(1, device=DEVICE)
    out = torch.empty(count, queries, 8, 512, dtype=torch.bfloat16, device=DEVICE)

    def run(call: int) -> Tensor:
        inputs = (q.unflatten(0, (count, queries)), batch.rows, tables[call], batch.lengths, q_scale, batch.scale)
        on_torch_stream(kernels.run, *inputs, SM_SCALE, out, flashinfer_workspace())
        return out.flatten(0, 1)

    return Attention(q, run)


def prepare_flashinfer_sparse(jit: ModuleType, batch: Batch) -> Attention | None:
    """Its Hopper kernel for 8 heads and lists of 2048."""
    if (batch.cache, batch.heads, batch.page_size) != ("sparse", 8, 64) or batch.tables[0].shape[1] != 2048:
        return None
    kernels, q = flashinfer_kernels(jit.gen_sparse_mla_sm90_module), new_query(batch)
    out = torch.empty(batch.tokens, 1, 8, 512, dtype=torch.bfloat16, device=DEVICE)

    def run(call: int) -> Tensor:
        inputs = (q[:, None], batch.rows, batch.tables[call][:, None], batch.lengths)
        on_torch_stream(kernels.run, *inputs, flashinfer_workspace(), out, SM_SCALE)
        return out[:, 0]

    return Attention(q, run)


# The module to import, and the function that takes it.
LIBRARIES: dict[str, tuple[str, Callable[[ModuleType, Batch], Attention | None]]] = {
    "mla": ("mla", prepare_mla),
    "aiter": ("aiter.mla", prepare_aiter),
    "flash_mla": ("flash_mla", prepare_flash_mla),
    "flashinfer": ("flashinfer.mla", prepare_flashinfer),
    "flashinfer_fp8": ("flashinfer.jit.mla_decode_fp8_paged_sm90", prepare_flashinfer_fp8),
    "flashinfer_sparse": ("flashinfer.jit.mla", prepare_flashinfer_sparse),
    "vllm_flash_mla": ("vllm.third_party.flashmla.flash_mla_interface", prepare_flash_mla),
    "vllm_fp8": ("vllm._flashmla_extension_C", prepare_flash_mla_fp8),
    "vllm_fa3": ("vllm.vllm_flash_attn", functools.partial(prepare_flash_attn_3, splits=VLLM_GRAPH_SPLITS)),
    "vllm_fa3_auto": ("vllm.vllm_flash_attn", functools.partial(prepare_flash_attn_3, splits=0)),
}


def import_kernels(module: str) -> ModuleType:
    """vLLM's kernels need nothing of the engine, so its package is registered without running its __init__."""
    if module.startswith("vllm.") and "vllm" not in sys.modules:
        os.environ.update(OFFLINE)
        if (spec := importlib.util.find_spec("vllm")) is not None:
            sys.modules["vllm"] = importlib.util.module_from_spec(spec)
    return importlib.import_module(module)


def load(library: str) -> Callable[[Batch], Attention | None]:
    module, prepare = LIBRARIES[library]
    return functools.partial(prepare, import_kernels(module))
