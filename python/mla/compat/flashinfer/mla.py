"""flashinfer.mla."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

import mla
from mla._checks import FP8, HALF, STORED, expect_choice, expect_dtype, expect_tensor
from mla.compat._names import FLASHINFER_NAMES, renaming

__all__ = ["BatchMLAPagedAttentionWrapper"]


class _Plan(NamedTuple):
    qo_indptr: Tensor
    tokens: int
    pages: mla.PageList
    q_row: tuple[int, int]  # heads, latent
    rope_row: tuple[int, int]  # page size, rope
    causal: bool
    sm_scale: float
    q_dtype: torch.dtype
    cache_dtype: torch.dtype


class BatchMLAPagedAttentionWrapper:
    """`plan` turns lengths in tokens into a page list, and `run` is one `mla.decode`.

    `float_workspace_buffer` gives only the device: workspace comes from torch's allocator. With
    `use_cuda_graph`, every plan fills the same buffers, so a captured `run` follows later plans.
    """

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        backend: str = "auto",
    ) -> None:
        if backend == "cutlass":
            raise NotImplementedError("backend: cutlass takes a block table. Pass mla.BlockTable to mla.decode")
        expect_choice("backend", backend, ("auto", "fa2", "fa3"))
        self.device = expect_tensor("float_workspace_buffer", float_workspace_buffer).device
        self._plan: _Plan | None = None
        self._reserved: dict[str, Tensor] = {}
        if use_cuda_graph:
            given = {"qo_indptr": qo_indptr, "kv_indptr": kv_indptr, "kv_indices": kv_indices, "kv_len_arr": kv_len_arr}
            self._reserved = {name: _expect_indices(name, buffer) for name, buffer in given.items()}
            self._reserved["indptr"] = torch.empty_like(self._reserved["qo_indptr"])
            self._reserved["last_page_len"] = torch.empty_like(self._reserved["kv_len_arr"])

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        num_heads: int,
        head_dim_ckv: int,
        head_dim_kpe: int,
        page_size: int,
        causal: bool,
        sm_scale: float,
        q_data_type: torch.dtype,
        kv_data_type: torch.dtype,
        use_profiler: bool = False,
    ) -> None:
        """Reads `qo_indptr`, `kv_indptr` and `kv_len_arr` on the host, as FlashInfer does."""
        if use_profiler:
            raise NotImplementedError("use_profiler: there is no profiler inside the kernel")
        expect_dtype("q_data_type", q_data_type, HALF)
        expect_dtype("kv_data_type", kv_data_type, STORED)
        if page_size < 1:
            raise ValueError(f"page_size: expected at least 1, got {page_size}")
        tokens = _query_tokens(_expect_indices("qo_indptr", qo_indptr).cpu())
        batch = qo_indptr.shape[0] - 1
        starts = _expect_indices("kv_indptr", kv_indptr, batch + 1)[: batch + 1].cpu()
        lengths = _expect_indices("kv_len_arr", kv_len_arr, batch)[:batch].cpu()
        indptr, indices, last = _page_list(starts, _expect_indices("kv_indices", kv_indices), lengths, page_size)

        tables = {"qo_indptr": qo_indptr, "indptr": indptr, "kv_indices": indices, "last_page_len": last}
        if self._reserved:
            reserved = self._reserved["kv_indices"].untyped_storage()
            if indices is not kv_indices and reserved is kv_indices.untyped_storage():
                raise NotImplementedError(
                    "kv_indices: lists pages beyond a request's length, and is the reserved buffer itself, which "
                    "dropping them would overwrite. Pass a copy"
                )
            self._fill_reserved(tables | {"kv_indptr": starts, "kv_len_arr": lengths})
            tables = self._reserved
        else:
            tables = {name: table.to(self.device, copy=name != "kv_indices") for name, table in tables.items()}
        pages = mla.PageList(tables["indptr"], tables["kv_indices"], tables["last_page_len"])
        rows = ((num_heads, head_dim_ckv), (page_size, head_dim_kpe))
        self._plan = _Plan(tables["qo_indptr"], tokens, pages, *rows, causal, sm_scale, q_data_type, kv_data_type)

    @renaming(FLASHINFER_NAMES)
    def run(
        self,
        q_nope: Tensor,
        q_pe: Tensor,
        ckv_cache: Tensor,
        kpe_cache: Tensor,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: Tensor | None = None,
        kv_len: Tensor | None = None,
        page_table: Tensor | None = None,
        return_lse_base_on_e: bool = False,
        o_scale: float | None = None,
        *,
        ckv_scale: float | None = None,
        ckv_scale_arr: Tensor | None = None,
        kpe_scale: float | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Returns the output and, on request, the LSE: in base 2 unless `return_lse_base_on_e`."""
        plan = self._plan
        if plan is None:
            raise RuntimeError("call plan() before run()")
        if profiler_buffer is not None or kv_len is not None or page_table is not None or o_scale is not None:
            raise NotImplementedError("profiler_buffer, kv_len, page_table and o_scale are not supported")
        _expect_planned("q_nope", q_nope, plan.q_dtype, plan.q_row)
        _expect_planned("kpe_cache", kpe_cache, plan.cache_dtype, plan.rope_row)
        if q_nope.shape[0] < plan.tokens:
            raise ValueError(f"q_nope: expected at least {plan.tokens} tokens, as planned, got {q_nope.shape[0]}")

        if plan.cache_dtype in FP8:
            cache, q_pe = _scaled_cache(q_pe, ckv_cache, kpe_cache, ckv_scale, ckv_scale_arr, kpe_scale)
        elif ckv_scale is None and ckv_scale_arr is None and kpe_scale is None:
            cache = mla.Cache((ckv_cache, kpe_cache))
        else:
            raise ValueError("ckv_scale / ckv_scale_arr / kpe_scale are only valid when kv_data_type is FP8")
        return mla.decode(
            (q_nope, q_pe),
            cache,
            plan.pages,
            sm_scale=plan.sm_scale,
            qo_indptr=plan.qo_indptr,
            causal=plan.causal,
            lse_base="e" if return_lse_base_on_e else "2",
            out=out,
            lse=lse,
            return_lse=return_lse,
        )

    def _fill_reserved(self, tables: dict[str, Tensor]) -> None:
        for name, table in tables.items():
            size, room = table.shape[0], self._reserved[name].shape[0]
            if size > room or (size < room and name != "kv_indices"):
                raise ValueError(f"{name}: the buffer reserved for graphs has {room} entries, got {size}")
        for name, table in tables.items():
            self._reserved[name][: table.shape[0]].copy_(table)


def _expect_indices(name: str, value: object, least: int = 0) -> Tensor:
    tensor = expect_tensor(name, value, "count")
    expect_dtype(name, tensor.dtype, (torch.int32,))
    if tensor.shape[0] < least:
        raise ValueError(f"{name}: expected at least {least} entries, to match qo_indptr, got {tensor.shape[0]}")
    return tensor


def _expect_planned(name: str, tensor: Tensor, dtype: torch.dtype, row: tuple[int, int]) -> None:
    expect_dtype(name, expect_tensor(name, tensor).dtype, (dtype,))
    if tensor.shape[1:] != row:
        raise ValueError(f"{name}: expected shape [*, {row[0]}, {row[1]}], as planned, got {list(tensor.shape)}")


def _query_tokens(offsets: Tensor) -> int:
    if offsets.shape[0] == 0:
        raise ValueError("qo_indptr: expected batch + 1 offsets, got none")
    if offsets[0] != 0:
        raise NotImplementedError(f"qo_indptr[0]: expected 0, got {int(offsets[0])}. Slice q and out instead")
    if (falls := offsets.diff() < 0).any():
        entry = int(falls.nonzero()[0]) + 1
        raise ValueError(f"qo_indptr[{entry}]: expected at least {int(offsets[entry - 1])}, got {int(offsets[entry])}")
    return int(offsets[-1])


def _page_list(starts: Tensor, indices: Tensor, lengths: Tensor, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """FlashInfer reads the pages that a length needs, from a request's start, whatever the next start is."""
    counts = -(-lengths // page_size)
    last = lengths - (counts - 1).clamp(min=0) * page_size
    outside = (lengths < 0) | (starts[:-1] < 0) | (counts > indices.shape[0] - starts[:-1])
    if outside.any():
        request = int(outside.nonzero()[0])
        raise ValueError(
            f"kv_len_arr[{request}]: expected a length that fits kv_indices, of {indices.shape[0]} pages, from "
            f"entry {int(starts[request])} on, got {int(lengths[request])}"
        )
    if torch.equal(counts, starts.diff()):
        return starts, indices, last
    indptr = torch.cat([counts.new_zeros(1), counts.cumsum(0, dtype=torch.int32)])
    shifts = (starts - indptr)[:-1].repeat_interleave(counts)
    return indptr, indices[(torch.arange(shifts.shape[0], device="cpu") + shifts).to(indices.device)], last


def _scaled_cache(
    q_pe: Tensor,
    ckv: Tensor,
    kpe: Tensor,
    ckv_scale: float | None,
    block_scales: Tensor | None,
    kpe_scale: float | None,
) -> tuple[mla.Cache, Tensor]:
    """A cache has one scale, so what the rope part needs beyond that goes into q's rope part."""
    if (ckv_scale is None) == (block_scales is None):
        raise ValueError("Exactly one of ckv_scale or ckv_scale_arr is required when kv_data_type is FP8")
    if kpe_scale is None:
        raise ValueError("kpe_scale is required when kv_data_type is FP8")
    scale = 1.0 if ckv_scale is None else float(ckv_scale)
    for name, value in (("ckv_scale", scale), ("kpe_scale", kpe_scale)):
        if not 0 < value < math.inf:
            raise ValueError(f"{name}: expected a finite positive value, got {value}")
    if block_scales is None:
        return mla.Cache((ckv, kpe), scale), q_pe if kpe_scale == scale else q_pe * (kpe_scale / scale)
    if kpe.shape[2] != 0:
        raise NotImplementedError("ckv_scale_arr: supported only with head_dim_kpe=0")
    expect_dtype("ckv_cache", ckv.dtype, (torch.float8_e4m3fn,))
    return mla.Cache.ds_v32((ckv, block_scales, kpe.new_empty(kpe.shape, dtype=torch.bfloat16))), q_pe
