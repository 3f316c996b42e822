"""Times mla.select_tokens beside DeepGEMM's logits with each of vLLM's top-k kernels, and checks every output.

    python bench/compare_indexer.py                                  # seven shapes at two sizes
    python bench/compare_indexer.py --shape 4x65536q2 --size 16,1024

The method is that of bench/compare.py: a time is what a call adds to a model's layer, DeepGEMM's planning left out.
The peers are timed if vLLM is installed.
"""

import argparse
import functools
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / folder) for folder in ("bench", "test/python", "test/engines/rig")]

import torch  # noqa: E402
from comparison.batch import ENGINE_CONTEXT  # noqa: E402
from comparison.cases import parse_shape  # noqa: E402
from comparison.libraries import Attention, import_kernels  # noqa: E402
from comparison.timing import Contender, Layers, make_flush, warm_up  # noqa: E402
from torch import Tensor  # noqa: E402

import mla  # noqa: E402

SHAPES = ("1x131072", "1x131072q6", "16x32768", "16x32768q2", "16x32768q6", "64x8192", "32x131072")
SIZES = ((64, 2048), (32, 512))  # heads and k
PAGE_SIZE, LEAST_PAGES, LAYERS = 64, 65536, 8
TOLERANCE = 2.0**-10  # of a score, relative to the sum of its terms' magnitudes: Hopper's fp8 sums are short

Select = Callable[[Tensor, int], Tensor]  # from q and a layer's number to positions


class Keys:
    """A batch of equal requests. Each layer goes on through a pool of random keys, in shuffled pages."""

    def __init__(self, shape: str, heads: int, k: int) -> None:
        first, *others = requests = parse_shape(shape, 1)
        if any(other != first for other in others) or not 1 <= first.queries <= first.length - k:
            raise ValueError(f"expected equal requests of more than k keys, with a query token or more, got '{shape}'")
        self.batch, (self.length, self.queries), self.heads, self.k = len(requests), first, heads, k
        self.tokens, used = self.batch * self.queries, -(-self.length // PAGE_SIZE)
        self.rows = make_pool(max(LEAST_PAGES, self.batch * used))
        order = torch.randperm(len(self.rows), dtype=torch.int32, device="cuda")
        self.tables = order.new_zeros(LAYERS, self.batch, max(used, ENGINE_CONTEXT // PAGE_SIZE))
        places = torch.arange(LAYERS * self.batch * used, device="cuda").view(LAYERS, self.batch, used)
        self.tables[..., :used] = order[places % len(order)]
        self.lengths = order.new_full((self.batch,), self.length)
        self.visible = (self.lengths[:, None] + torch.arange(1 - self.queries, 1, device="cuda")).int().flatten()
        self.weights = torch.randn(self.tokens, heads, device="cuda")

    def is_right(self, q: Tensor, positions: Tensor) -> bool:
        """For the last layer's first and last query token: k keys, and none left out that is clearly better."""
        for token in {0, self.tokens - 1}:
            pages = self.rows.flatten(1)[self.tables[-1, token // self.queries, : -(-self.length // PAGE_SIZE)]]
            codes, scales = (part.contiguous() for part in pages.split([128 * PAGE_SIZE, 4 * PAGE_SIZE], 1))
            keys = codes.view(torch.float8_e4m3fn).view(-1, 128).double() * scales.view(torch.float32).view(-1, 1)
            keys, weights, own = keys[: self.visible[token]], self.weights[token].double(), q[token].double()
            scores = weights @ (own @ keys.T).relu()
            slack = TOLERANCE * weights.abs() @ own.abs() @ keys.abs().T
            chosen = torch.isin(torch.arange(len(keys), device="cuda"), positions[token])
            if chosen.sum() != self.k or (scores + slack)[chosen].min() < (scores - slack)[~chosen].max():
                return False
        return True


@functools.lru_cache(maxsize=1)
def make_pool(pages: int) -> Tensor:
    rows = torch.empty(pages, PAGE_SIZE, 132, dtype=torch.uint8, device="cuda")
    for slots in torch.arange(pages * PAGE_SIZE, device="cuda").split(1 << 18):
        mla.IndexKeys(rows).append(torch.randn(len(slots), 128, dtype=torch.bfloat16, device="cuda"), slots)
    return rows


def prepare_mla(keys: Keys) -> Select:
    cache, pages = mla.IndexKeys(keys.rows), [mla.BlockTable(table, keys.lengths) for table in keys.tables]
    return lambda q, layer: mla.select_tokens(q, keys.weights, cache, pages[layer], keys.k)


def prepare_peer(deep_gemm: ModuleType, top_k: Callable[..., None], keys: Keys) -> Select:
    """DeepGEMM gets a request's query tokens in twos, or else one by one."""
    together = 1 if keys.queries % 2 else 2
    tables, lengths = keys.tables.repeat_interleave(keys.queries // together, 1), keys.visible.view(-1, together)
    plan = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, deep_gemm.get_num_sms())
    positions, workspace = lengths.new_empty(keys.tokens, keys.k), keys.rows.new_zeros(1 << 20)

    def select(q: Tensor, layer: int) -> Tensor:
        inputs = ((q.unflatten(0, (-1, together)), None), keys.rows[:, :, None], keys.weights, lengths)
        logits = deep_gemm.fp8_fp4_paged_mqa_logits(*inputs, tables[layer], plan, tables.shape[2] * PAGE_SIZE)
        top_k(logits, keys.visible, positions, workspace, keys.k, keys.length)
        return positions

    return select


def find_peers() -> dict[str, Callable[[Keys], Select]]:
    if importlib.util.find_spec("vllm") is None:
        return {}
    deep_gemm = import_kernels("vllm.third_party.deep_gemm")
    import_kernels("vllm._C_stable_libtorch")
    names = ("persistent", "cooperative")
    return {name: functools.partial(prepare_peer, deep_gemm, getattr(torch.ops._C, f"{name}_topk")) for name in names}


def measure(keys: Keys, selects: dict[str, Select], replays: int) -> dict[str, str]:
    """Each library's microseconds, or that it is wrong."""
    layers, flush = Layers(keys.tokens, keys.heads, LAYERS), make_flush()
    q = torch.zeros(keys.tokens, keys.heads, 128, dtype=torch.float8_e4m3fn, device="cuda")
    attended = torch.randn(keys.tokens, keys.heads, 512, dtype=torch.bfloat16, device="cuda")
    positions: dict[str, Tensor] = {}

    def run(name: str, layer: int) -> Tensor:
        positions[name] = selects[name](q, layer)
        return attended

    contenders = {}
    for name in selects:
        attention = Attention(q, functools.partial(run, name))
        contenders[name] = Contender(attention, warm_up(layers, attention, LAYERS), layers, LAYERS, layered=True)
        positions[name].fill_(-1)
    attended.normal_()
    for _ in range(replays + 1):
        for contender in contenders.values():
            contender.take_turn(flush)
    return {
        name: f"{contender.microseconds:.1f}" if keys.is_right(q, positions[name]) else "wrong"
        for name, contender in contenders.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)

    def size(text: str) -> tuple[int, int]:
        heads, k = map(int, text.split(","))
        return heads, k

    parser.add_argument("--shape", nargs="+", default=SHAPES, help="such as 16x32768q6: requests, keys, query tokens")
    parser.add_argument("--size", nargs="+", type=size, default=SIZES, metavar="HEADS,K")
    parser.add_argument("--replays", type=int, choices=range(1, 1001), default=15, metavar="N")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: this needs a GPU; on the CPU, use the program bench_select_cpu")

    libraries = {"mla": prepare_mla} | find_peers()
    print(f"{torch.cuda.get_device_name()}; microseconds added to a layer")
    print(f"{'shape':<14}{'heads':>6}{'k':>6}", *(f"{name:>12}" for name in libraries))
    wrong = False
    for heads, k in options.size:
        for shape in options.shape:
            try:
                keys = Keys(shape, heads, k)
            except ValueError as error:
                parser.error(str(error))
            takes = {"mla": True, "persistent": k in (512, 1024, 2048)}
            takes["cooperative"] = takes["persistent"] and keys.tokens <= 64
            times = measure(keys, {name: libraries[name](keys) for name in libraries if takes[name]}, options.replays)
            print(f"{shape:<14}{heads:>6}{k:>6}", *(f"{times.get(name, '-'):>12}" for name in libraries), flush=True)
            wrong |= times["mla"] == "wrong"
    if wrong:
        sys.exit("mla gave a wrong output")


if __name__ == "__main__":
    main()
