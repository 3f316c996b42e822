"""The audit's reading of assembly, on loops small enough to count by eye."""

# ruff: noqa: PT009, PT027  (unittest, so that the C++ tests need no Python package)

import unittest

from audit import assembly, bars, hazards, pipes, startup
from audit.build import AuditError
from audit.chips import CHIPS

MFMA = "v_mfma_f32_16x16x16_bf16 v[0:3], v[4:5], v[6:7], v[0:3]"
LOAD = "global_load_dwordx4 v[0:3], v[4:5], off"

# A loop over pieces around a main loop, in which some waves skip an MFMA and a rare block rescales.
KERNEL = f"""
.LBB0_1:
    {MFMA}
.LBB0_2:  ; the main loop
    s_cbranch_vccnz .LBB0_3
    {MFMA}
    v_exp_f32_e32 v0, v0
.LBB0_3:
    s_barrier
    s_cbranch_vccz .LBB0_4
    ; rare path 3
    v_mul_f32_e32 v0, v0, v1
    v_mul_f32_e32 v2, v2, v1
.LBB0_4:
    s_cbranch_execz .LBB0_5
    ds_write_b32 v0, v1
.LBB0_5:
    {MFMA}
    s_cbranch_scc1 .LBB0_2
    s_cbranch_scc0 .LBB0_1
    s_endpgm
"""

# One loop for each wave group. The compiler began the first in the middle of a step.
TWO_WAVE_GROUPS = f"""
    s_cbranch_scc1 .LBB0_2
.LBB0_1:
    {MFMA}
    s_barrier
    ; end of a step
    v_mov_b32_e32 v0, v1
    v_mov_b32_e32 v2, v1
    s_barrier
    s_cbranch_scc1 .LBB0_1
    s_endpgm
.LBB0_2:
    {MFMA}
    s_barrier
    v_exp_f32_e32 v0, v0
    s_barrier
    ; end of a step
    s_cbranch_scc1 .LBB0_2
    s_endpgm
"""


def trip(*lines):
    return assembly.parse_blocks("\n".join(lines))[0].instructions


class MainLoop(unittest.TestCase):
    def test_takes_the_longest_path_of_the_inner_loop_but_for_rare_blocks(self):
        (loop,) = assembly.main_loops(assembly.parse_blocks(KERNEL))
        self.assertEqual(loop.label, ".LBB0_2")
        counts = {kind: assembly.count(loop.hot, kind) for kind in assembly.KINDS}
        self.assertEqual(counts, {"mfma": 2, "valu": 1, "lds": 1, "load": 0, "scalar": 4, "wait": 1})
        self.assertEqual((len(loop.light), loop.rare_extra, loop.longest), (7, {3: 2}, 11))

    def test_counts_an_unmarked_branch_in_full(self):
        (loop,) = assembly.main_loops(assembly.parse_blocks(KERNEL.replace(assembly.RARE_MARK, ";")))
        self.assertEqual(len(loop.hot), 11)

    def test_lines_up_two_wave_groups_with_the_scoring_one_first(self):
        loops = [loop.from_start_of_step(1) for loop in assembly.main_loops(assembly.parse_blocks(TWO_WAVE_GROUPS), 2)]
        self.assertEqual([loop.label for loop in loops], [".LBB0_2", ".LBB0_1"])
        self.assertEqual([[i.kind for i in loop.hot].index("mfma") for loop in loops], [1, 4])

    def test_refuses_two_wave_groups_that_it_cannot_line_up(self):
        loops = assembly.main_loops(assembly.parse_blocks(TWO_WAVE_GROUPS.replace(assembly.STEP_MARK, "")), 2)
        with self.assertRaisesRegex(AuditError, "does not mark"):
            loops[0].from_start_of_step(1)

    def test_refuses_a_kernel_without_one(self):
        with self.assertRaisesRegex(AuditError, "no loop with an MFMA"):
            assembly.main_loops(assembly.parse_blocks(f"{MFMA}\ns_endpgm"))


class Parse(unittest.TestCase):
    METADATA = "amdhsa.kernels:\n  - .agpr_count: 4\n    .name: k\n"

    def test_reads_resources_and_code(self):
        (kernel,) = assembly.parse(f"\nk:\n{MFMA}\ns_endpgm\n.Lfunc_end0:\n{self.METADATA}")
        self.assertEqual((kernel.resources, len(kernel.blocks[0].instructions)), ({"agpr_count": 4}, 2))

    def test_refuses_what_would_leave_nothing_to_check(self):
        with self.assertRaisesRegex(AuditError, "no kernel"):
            assembly.parse("s_endpgm")
        with self.assertRaisesRegex(AuditError, "cannot find the code"):
            assembly.parse(self.METADATA)


class Hazards(unittest.TestCase):
    SHALLOW = "v_mfma_f32_16x16x32_fp8_fp8 v[0:3], v[4:5], a[0:1], v[0:3]"
    DEEP = "v_mfma_f32_16x16x128_f8f6f4 v[0:3], v[8:15], a[0:7], v[0:3]"
    COPY = "global_load_lds_dwordx4 v[0:1], off offset:64"

    def count(self, *lines, target="gfx950"):
        return len(hazards.find(assembly.Kernel("k", {}, assembly.parse_blocks("\n".join(lines))), target))

    def test_unlike_mfmas_on_one_sum_need_wait_states(self):
        self.assertEqual([self.count(self.SHALLOW, f"s_nop {n}", self.DEEP) for n in (4, 5)], [1, 0])
        self.assertEqual([self.count(self.DEEP, f"s_nop {n}", self.SHALLOW) for n in (8, 9)], [1, 0])
        self.assertEqual(self.count(self.SHALLOW, self.SHALLOW), 0)
        self.assertEqual(self.count(self.SHALLOW, self.DEEP.replace("v[0:3]", "a[0:3]")), 0)

    def test_follow_branches(self):
        self.assertEqual(self.count(self.SHALLOW, "s_cbranch_scc1 .LBB0_1", "s_nop 7", ".LBB0_1:", self.DEEP), 1)

    def test_a_copy_needs_wait_states_after_m0(self):
        self.assertEqual(self.count("s_mov_b32 m0, s1", self.COPY), 1)
        self.assertEqual(self.count("s_mov_b32 m0, s1", "s_nop 0", self.COPY), 0)
        self.assertEqual([self.count("v_readfirstlane_b32 m0, v1", f"s_nop {n}", self.COPY) for n in (3, 4)], [1, 0])

    def test_some_instructions_are_never_right(self):
        self.assertEqual(self.count("s_swappc_b64 s[30:31], s[0:1]"), 1)
        self.assertEqual(self.count(self.DEEP.replace("v_mfma", "v_mfma_scale")), 1)
        packed = "v_pk_fma_f32 v[0:1], v[2:3], v[4:5], v[0:1] op_sel:[0,1,0]"
        self.assertEqual([self.count(packed, target=target) for target in CHIPS], [0, 1])


class BytesInFlight(unittest.TestCase):
    def test_are_those_that_the_deepest_wait_leaves(self):
        self.assertEqual(pipes.least_bytes_in_flight(trip(LOAD, "s_waitcnt vmcnt(5)", "s_waitcnt vmcnt(3)")), 3072)

    def test_are_none_after_a_full_wait(self):
        self.assertEqual(pipes.least_bytes_in_flight(trip(LOAD, "s_waitcnt vmcnt(0) lgkmcnt(1)", LOAD)), 0)

    def test_ignore_lds_waits_and_count_each_load_at_its_width(self):
        loads = trip(LOAD, "global_load_lds_dword v[0:1], off", "s_waitcnt lgkmcnt(0)", "s_waitcnt vmcnt(2)")
        self.assertEqual(pipes.least_bytes_in_flight(loads), 1024 + 256)


class Replay(unittest.TestCase):
    def clocks(self, trips):
        return pipes.replay(trips, CHIPS["gfx942"], 1, 1)

    def test_vector_work_hides_behind_an_mfma(self):
        self.assertEqual(self.clocks([trip(MFMA, *["v_mov_b32 v8, v9"] * 3)] * 4), 16)

    def test_waves_share_their_simd_and_the_lds(self):
        self.assertEqual(self.clocks([trip(MFMA)] * 8), 32)
        self.assertEqual(self.clocks([trip("ds_read_b128 v[0:3], v4")] * 4), 32)

    def test_packed_fp32_waits_for_the_mfma(self):
        self.assertEqual(self.clocks([trip(MFMA, "v_pk_mul_f32 v[8:9], v[8:9], v[8:9]")] * 4), 20)

    def test_the_higher_priority_issues_first(self):
        def clocks(of_vector, of_matrix):
            vector = trip(f"s_setprio {of_vector}", *["v_mov_b32 v8, v9"] * 12, "s_barrier")
            matrix = trip(f"s_setprio {of_matrix}", *[MFMA] * 4, "s_barrier")
            return self.clocks([vector] * 4 + [matrix] * 4)

        self.assertEqual((clocks(0, 1), clocks(1, 0)), (72, 110))

    def test_a_barrier_waits_for_the_slowest_wave(self):
        early, late = trip("s_nop 9", "s_barrier", "s_barrier"), trip("s_barrier", "s_nop 9", "s_barrier")
        self.assertEqual(self.clocks([early, late]), 88)

    def test_refuses_a_barrier_that_a_wave_never_reaches(self):
        with self.assertRaisesRegex(AuditError, "different numbers of barriers"):
            self.clocks([trip("s_barrier", "s_barrier"), trip("s_barrier")])


class Startup(unittest.TestCase):
    def follow(self, *lines):
        return startup.follow(trip(*lines), CHIPS["gfx942"])

    def test_takes_the_longest_way_that_enters_no_rare_block_and_no_other_loop(self):
        body = """
            s_cbranch_scc0 .LBB0_2
        .LBB0_1:
            s_nop 0
            s_cbranch_scc0 .LBB0_1
        .LBB0_2:
            s_cbranch_scc0 .LBB0_3
            ; rare path 1
            s_nop 1
        .LBB0_3:
            s_cbranch_scc0 .LBB0_4
            s_nop 2
        .LBB0_4:
            s_nop 3
            ; first rows
            s_nop 4
            s_cbranch_scc0 .LBB0_3
            s_endpgm
        """
        way = assembly.longest_way(assembly.parse_blocks(body), assembly.FIRST_ROWS.__eq__)
        self.assertEqual([each.operands for each in way if each.opcode == "s_nop"], ["2", "3"])

    def test_refuses_a_kernel_that_marks_no_first_rows(self):
        with self.assertRaises(AuditError):
            startup.of_decode(assembly.Kernel("k", {}, assembly.parse_blocks(KERNEL)), CHIPS["gfx942"])

    def test_loads_in_flight_together_share_a_round_trip(self):
        wait = "s_waitcnt vmcnt(0)"
        self.assertEqual(self.follow(LOAD, LOAD, "s_waitcnt vmcnt(1)", wait).round_trips, 1)
        self.assertEqual(self.follow(LOAD, wait, LOAD, wait, LOAD).round_trips, 2)

    def test_only_a_new_line_of_parameters_takes_one(self):
        def read(*offsets):
            return [*(f"s_load_dword s2, s[0:1], {offset:#x}" for offset in offsets), "s_waitcnt lgkmcnt(0)"]

        self.assertEqual(self.follow(*read(0), *read(64), *read(128)).parameter_trips, 3)
        self.assertEqual(self.follow(*read(0, 64), *read(4), *read(124)).parameter_trips, 1)

    def test_instructions_hide_behind_a_load(self):
        def seconds(count):
            return self.follow(LOAD, *["s_nop 0"] * count, "s_waitcnt vmcnt(0)").seconds

        self.assertEqual(seconds(100), seconds(0))
        self.assertGreater(seconds(1000), seconds(0))


class Spills(unittest.TestCase):
    def test_count_in_the_inner_loop_alone_rare_blocks_included(self):
        def spills(after):
            body = KERNEL.replace(after, f"{after}\n scratch_load_dword v0, off, off")
            return len(assembly.spills_in_main_loops(assembly.parse_blocks(body)))

        self.assertEqual([spills(".LBB0_1:"), spills(".LBB0_5:"), spills("; rare path 3")], [0, 1, 1])


class Chips(unittest.TestCase):
    def test_budgets(self):
        self.assertEqual([round(chip.clocks_to_read(576)) for chip in CHIPS.values()], [69, 44])

    def test_occupancy(self):
        fitting = CHIPS["gfx942"].resident_workgroups
        self.assertEqual([fitting(256, 32768, 4), fitting(257, 32768, 4), fitting(64, 32769, 4)], [2, 1, 1])


class Bars(unittest.TestCase):
    def test_a_spill_in_any_kernel_misses_the_bar(self):
        clean = {"private_segment_fixed_size": 0, "vgpr_spill_count": 0, "sgpr_spill_count": 0}
        for field, reached in (("vgpr_spill_count", [True, False, True]), ("sgpr_spill_count", [True, True, False])):
            kernels = [assembly.Kernel("k", clean, []), assembly.Kernel("k", clean | {field: 1}, [])]
            self.assertEqual([bar.reaches(bar.limit) for bar in bars.of_resources(kernels)], reached)
