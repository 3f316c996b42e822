"""The other libraries' functions for DeepSeek V4, which have no drop-in."""

from collections.abc import Callable
from typing import NoReturn


def needs_v4_rows(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            f"{name}: mla has no drop-in for this call. For DeepSeek V4, use mla.Cache.ds_v4 and mla.decode, "
            "or in vLLM --attention-backend MLA_KERNELS"
        )

    refuse.__name__ = refuse.__qualname__ = name
    return refuse
