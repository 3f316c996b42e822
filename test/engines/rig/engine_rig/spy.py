"""Logs each mla.decode of any process to the file RIG_CALLS.

With RIG_DROP_A_TOKEN, it hides each request's newest. With RIG_DROP_EXTRA, it hides V4's compressed cache.
"""

import json
import os

import mla


def install():
    decode, select_tokens, selections = mla.decode, mla.select_tokens, []

    def counted(*arguments, **options):
        selections.append(select_tokens(*arguments, **options))
        return selections[-1]

    def logged(q, cache, pages, **options):
        first = q[0] if isinstance(q, tuple) else q
        tokens, heads, _ = first.shape
        offsets, shard = options.get("qo_indptr"), options.get("shard")
        call = {
            "table": type(pages).__name__,
            "addresses": [tensor.data_ptr() for tensor in pages if tensor is not None],
            "query": str(first.dtype),
            "cache": cache.format,
            "page_size": cache._layout[3],
            "heads": heads,
            "queries": [tokens // len(pages[0])] * len(pages[0]) if offsets is None else offsets.diff().tolist(),
            "rank": shard and shard.rank,
            "batch_invariant": options.get("batch_invariant", False),
            "precision": options.get("precision"),
            "extra": options.get("extra") and options["extra"][0]._layout[3],
            "selected": bool(selections),
        }
        selections.clear()
        with open(os.environ["RIG_CALLS"], "a") as log:
            print(json.dumps(call), file=log)
        if os.environ.get("RIG_DROP_A_TOKEN"):
            pages = _without_newest(pages)
        if os.environ.get("RIG_DROP_EXTRA"):
            options.pop("extra", None)
        return decode(q, cache, pages, **options)

    mla.decode, mla.select_tokens = logged, counted


def _without_newest(pages):
    if isinstance(pages, mla.TopK):
        last = (pages.slots >= 0).sum(1, keepdim=True) - 1
        return pages._replace(slots=pages.slots.scatter(1, last.clamp(min=0), -1))
    return pages._replace(lengths=(pages.lengths - 1).clamp(min=0))
