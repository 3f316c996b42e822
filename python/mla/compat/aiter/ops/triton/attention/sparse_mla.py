"""aiter.ops.triton.attention.sparse_mla."""

from typing import NoReturn

__all__ = ["sparse_mla_fwd"]


def sparse_mla_fwd(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        "sparse_mla_fwd: mla has no drop-in for this call. Use mla.TopK and mla.decode, "
        "or in vLLM --attention-backend MLA_KERNELS"
    )
