"""Stands in for FlashInfer's MLA wrapper. It is here, and also in the submodule where FlashInfer has it."""

from mla.compat.flashinfer.mla import BatchMLAPagedAttentionWrapper

__all__ = ["BatchMLAPagedAttentionWrapper"]
