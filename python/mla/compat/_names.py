"""Makes errors name the arguments of the library that is being stood in for."""

import functools
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

FLASHINFER_NAMES = {
    "q": "q_nope",
    "q.rope": "q_pe",
    "cache": "ckv_cache",
    "cache.rope": "kpe_cache",
    "cache.block_scales": "ckv_scale_arr",
    "pages.indptr": "kv_indptr",
    "pages.indices": "kv_indices",
}


def renaming(
    names: Mapping[str, str],
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Our errors start with an argument's name. This replaces it by `names[name]`."""

    def decorate(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        @functools.wraps(function)
        def renamed(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            try:
                return function(*args, **kwargs)
            except (TypeError, ValueError) as error:
                text = str(error)
                ours = text.partition(":")[0].partition("[")[0].partition(" ")[0]
                if ours in names:
                    error.args = (names[ours] + text.removeprefix(ours),)
                raise

        return renamed

    return decorate
