"""What the dense and the sparse back end share. These classes come before vLLM's among the bases."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backend import MultipleOf

import mla
from mla import _jit, _layer
from mla._checks import HALF, STORED
from mla._layer import PAGE_SIZE, Layer

Query = Tensor | tuple[Tensor, Tensor]
_FORMATS = {"float16": "fp16", "bfloat16": "bf16", "fp8_ds_mla": "ds_v32"}
_FP8 = ("fp8", "fp8_e4m3")
_log = init_logger("vllm.mla_kernels")


class Backend:
    supported_dtypes = tuple(HALF)
    supported_kv_cache_dtypes = ("auto", *_FORMATS, *_FP8)

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return PAGE_SIZE

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        """Any: `Layer` checks the two parts of a row, and names them."""
        return []

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return (capability.major, capability.minor) in (((9, 4), (9, 5)) if current_platform.is_rocm() else ((9, 0),))


class Impl:
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_pcp = False
    _index_heads: int | None = None

    # vLLM's classes set these.
    num_heads: int
    dcp_world_size: int
    kv_lora_rank: int
    qk_rope_head_dim: int
    kv_cache_dtype: str
    scale: float
    need_to_return_lse_for_decode: bool

    def __init__(self, **arguments: Any) -> None:
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap"):
            if arguments.get(name):
                raise NotImplementedError(f"MLA_KERNELS does not serve a layer with {name}")
        super().__init__(**arguments)
        self._batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self._precision = get_current_vllm_config().additional_config.get("mla_precision", "accurate")
        self._dtype = torch.get_default_dtype()
        # This also refuses a layer before the weights are loaded.
        self.supports_quant_query_input = self.describe(PAGE_SIZE).rounds_query

    def describe(self, page_size: int | None) -> Layer:
        name, dtype = self.kv_cache_dtype, HALF[self._dtype]
        cache = STORED[current_platform.fp8_dtype()] if name in _FP8 else _FORMATS.get(name, dtype)
        sizes = (self.kv_lora_rank, self.qk_rope_head_dim, self.num_heads * self.dcp_world_size, page_size)
        return Layer(dtype, cache, *sizes, self._index_heads, self._precision)

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel() == 0:  # vLLM is measuring its memory
            return
        slots = slot_mapping.flatten()
        tokens = slots.shape[0]  # under a graph the rows are padded, and the slots are not
        mla.append(self._cache(kv_cache, k_scale), kv_c_normed[:tokens], k_pe[:tokens].squeeze(1), slots)

    def _cache(self, rows: Tensor, scale: Tensor) -> mla.Cache:
        if self.kv_cache_dtype == "fp8_ds_mla":
            return mla.Cache.ds_v32(rows)
        if self.kv_cache_dtype in _FP8:
            return mla.Cache(rows, scale, self.kv_lora_rank, dtype=current_platform.fp8_dtype())
        return mla.Cache(rows, latent=self.kv_lora_rank)

    def _attend(
        self, q: Query, rows: Tensor, pages: mla.BlockTable | mla.TopK, layer: Any, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        if isinstance(q, Tensor) and q.dtype != self._dtype:
            out = q.new_empty((*q.shape[:2], self.kv_lora_rank), dtype=self._dtype)
            options |= {"q_scale": layer._q_scale, "out": out}
        result = mla.decode(
            q,
            self._cache(rows, layer._k_scale),
            pages,
            sm_scale=self.scale,
            precision=self._precision,
            batch_invariant=self._batch_invariant,
            return_lse=self.need_to_return_lse_for_decode,
            **options,
        )
        return result if isinstance(result, tuple) else (result, None)


def prepare(config: Any, layer_names: list[str], device: torch.device, page_size: int | None) -> None:
    """For a metadata builder to call: vLLM makes those once it has settled the page size, and before any graph."""
    layers = config.compilation_config.static_forward_context
    for layer in {layers[name].impl.describe(page_size) for name in layer_names}:
        _layer.prepare(layer.configs(_jit.target_of(device)))
        _log.info_once("mla %s is ready for %s", mla.__version__, layer)
