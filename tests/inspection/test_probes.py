"""What can be known of the GPU checks without a GPU: the probes compile, and the comparisons can fail."""

import re

import numpy as np
import pytest

from bench.lanes import attention, casts, comparison, copies, counters, gathers, owners, probes
from bench.lanes.instrumentation import sign_accesses
from triton_tiles import lanes
from triton_tiles.inspection.compiled_layouts import model_of
from triton_tiles.runtime.compiler import Variant
from triton_tiles.runtime.device import TARGETS
from triton_tiles.runtime.listings import placements


def compiled(launch):
    return Variant.of(launch).compile("sm_90")


@pytest.mark.parametrize(
    "name",
    [
        "portable, bf16, 16-byte loads",
        "Hopper, 64×128",
        "Hopper, epilogue warps",
        "Hopper, dequantising",
        "Hopper, sliced-K",
        "Hopper, 32 rows",
        "Hopper, block-scaled",
    ],
)
def test_the_accumulator_probe_runs_in_the_accumulators_layout(name):
    case = owners.CASES[name]
    launch = case.launch(case.buffers("cpu"), TARGETS["sm_90"])
    original, probed = compiled(launch), compiled(probes.with_accumulator_probe(launch))
    assert owners.layouts_around_probe(original, probed)["passed"]
    signed = [model_of(x) for x in placements(probed) if x.role == "assembly" and x not in placements(original)]
    assert signed
    assert all(owners.same_owners(case.model(original), model) for model in signed)


@pytest.mark.parametrize("name", gathers.CASES)
def test_a_gathering_producer_has_a_model_and_can_be_probed(name):
    tensors = gathers.inputs(name, "cpu")
    _, launch = gathers.plan(name, tensors, TARGETS["sm_90"]).launches
    original, probed = compiled(launch), compiled(probes.with_access_probe(launch, tensors, "sm_90"))
    assert owners.model_for(original, "load", gathers.CASES[name][2]).threads == 128
    assert probed.asm["ptx"].count("@live st.global") >= 8 * original.asm["ptx"].count("cp.async.cg") > 0


@pytest.mark.parametrize("name", attention.CASES)
def test_attention_has_models_and_can_be_signed(name):
    launch, buffers = attention.launches(TARGETS["sm_90"], "cpu")[name]
    for role, shape in zip(("load", "store"), attention.tile_shapes(name, launch), strict=True):
        assert not any(owners.model_for(compiled(launch), role, shape).coverage())
    assert "ir_override" in dict(probes.with_access_probe(launch, buffers, "sm_90").options)


@pytest.mark.parametrize("name", casts.CASES)
def test_a_cast_has_a_model_for_each_orientation_and_can_be_probed(name):
    tensors = casts.inputs(name, "cpu")
    (launch,) = casts.plan(name, tensors, TARGETS["sm_90"]).launches
    along_rows, down_columns = (casts.store_model(compiled(launch), axis).owner_grid() for axis in (1, 0))
    assert len({*along_rows[0, :16]}) == len({*down_columns[:16, 0]}) == 1
    assert "@live st.global" in compiled(probes.with_access_probe(launch, tensors, "sm_90")).asm["ptx"]


def test_the_access_probe_changes_only_the_ptx():
    case = owners.CASES["portable, bf16, 16-byte loads"]
    buffers = case.buffers("cpu")
    launch = case.launch(buffers, TARGETS["sm_90"])
    original, probed = compiled(launch), compiled(probes.with_access_probe(launch, buffers, "sm_90"))
    assert probed.asm["ttgir"] == original.asm["ttgir"]
    assert probed.asm["cubin"] != original.asm["cubin"]


@pytest.mark.parametrize(
    ("access", "condition", "offsets"),
    [
        ("@%p3 ld.global.v2.b32 { %r1, %r2 }, [ %rd7 + 8 ];", "8, 0, %p3", [1008, 1010, 1012, 1014]),
        ("st.global.b16 [ %rd7 + 0 ], { %rs1 };", "2, 0", [1000]),
        ("cp.async.ca.shared.global [ %r1 + 0 ], [ %rd7 + 0 ], 0x4, %r9;", "%r9, 0", [1000, 1002]),
    ],
)
def test_signatures_cover_the_bytes_accessed(access, condition, offsets):
    signed = sign_accesses(access, shadow=1000)
    assert signed.endswith(access)
    assert f"live, {condition};" in signed
    assert list(map(int, re.findall(r"@live st.global.u16 \[%rd7 \+ (\d+)\]", signed))) == offsets


def test_an_access_that_cannot_be_signed_is_not_passed_over():
    with pytest.raises(ValueError, match="only 0 of the kernel's 1"):
        sign_accesses("ld.global.b32 %r1, [table];", shadow=1000)


def test_a_wrong_one_to_one_map_fails():
    model = lanes.MmaAccumulator((32, 16), (2, 1))
    observed = np.tile(model.owner_grid(), (2, 3))[:-5, :-3]
    assert comparison.judge(model, observed)["passed"]
    assert not comparison.judge(comparison.with_lane_bits_swapped(model), observed)["passed"]
    observed[-1, -1] = -1
    assert comparison.judge(model, observed)["mismatches"] == 1


def ncu_output(launches):
    heading = "ID,Process ID,Kernel Name,Block Size,Section Name,Metric Name,Metric Unit,Metric Value".split(",")  # noqa: SIM905
    rows = [
        [index, 7, "tile_copy", "(128, 1, 1)", "Command line profiler metrics", name, "", value]
        for index, launch in enumerate(launches)
        for name, value in sorted(launch.items())
    ]
    table = [",".join(f'"{cell}"' for cell in row) for row in (heading, *rows)]
    return "\n".join(["==PROF== Connected to process 7", "==PROF== Disconnected from process 7", *table])


def test_counters_are_read_and_one_wrong_figure_fails_its_map():
    launches = [
        {name: f"{getattr(getattr(costs, step), figure):,}" for name, (step, figure) in counters.COUNTERS.items()}
        for costs in (case.copy.predict(case.source("cpu")) for case in copies.MAPS.values())
        for _ in range(counters.REPEATS)
    ]
    counter = next(iter(counters.COUNTERS))
    launches[0][counter], launches[-1][counter] = "n/a", "1"
    verdicts = counters.compare(counters.parse(ncu_output(launches)))
    assert {name: each["mismatches"] for name, each in verdicts.items() if not each["passed"]} == {
        list(copies.MAPS)[-1]: [counter]
    }
    with pytest.raises(RuntimeError, match="ncu reported 2 launches"):
        counters.compare(counters.parse(ncu_output(launches[:2])))
