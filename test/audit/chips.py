"""The two chips, from AMD's published specifications."""

from dataclasses import dataclass

SIMDS = 4  # in a CU
LANES = 64


@dataclass(frozen=True)
class Chip:
    target: str
    card: str
    compute_units: int
    clock_hz: float
    bytes_per_second: float
    lds_bytes: int
    lds_granule: int
    lds_read_bytes_per_clock: int
    # The most that published MLA decode kernels reach; docs/simulator.md has the sources.
    reached_bytes_per_second: float
    reached_flops: float

    def clocks_to_read(self, size: float) -> float:
        """The clocks in which one CU gets `size` bytes, while all share the peak bandwidth."""
        return size * self.compute_units * self.clock_hz / self.bytes_per_second

    def resident_workgroups(self, vector_registers: int, lds_bytes: int, waves: int) -> int:
        """How many workgroups fit in a CU. A SIMD has 512 registers a lane, given out in eights."""
        waves_per_simd = min(512 // round_up(vector_registers, 8), 8)
        return min(waves_per_simd * SIMDS // waves, self.lds_bytes // round_up(lds_bytes, self.lds_granule))


def round_up(value: int, multiple: int) -> int:
    return max(-(-value // multiple), 1) * multiple


CHIPS = {
    "gfx942": Chip("gfx942", "MI300X", 304, 2.1e9, 5.3e12, 64 * 1024, 512, 128, 4.0e12, 367e12),
    "gfx950": Chip("gfx950", "MI355X", 256, 2.4e9, 8.0e12, 160 * 1024, 1280, 256, 6.0e12, 1.27e15),
}
