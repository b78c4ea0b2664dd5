"""Several products of one input in one launch, each with its own epilogue. The values are exact."""

from unittest import mock

import pytest
import torch

import triton_tiles as tt
from tests.kernels.gemm.test_quantized_sm90 import exact, quantized
from tests.kernels.test_compile_targets import compile_all
from tests.support import DEVICE, configured, kernels_of, laid_out, planning_for, quarters, recording
from triton_tiles.epilogues.ir.composition import identity
from triton_tiles.epilogues.ir.program import Builder, Output
from triton_tiles.ops.branch.concatenation import evaluate_concatenated
from triton_tiles.ops.branch.sums import Sum
from triton_tiles.plans.product import backends, concatenation, plan
from triton_tiles.plans.product.portable.config import PortableConfig
from triton_tiles.plans.product.sm90.config import HopperConfig
from triton_tiles.plans.product.spec import FORMATS, Operand, Storage
from triton_tiles.runtime.compiler import resources

BRAIN, SINGLE = torch.bfloat16, torch.float32
WIDTHS, DEPTH = (288, 96, 48), 384


def reversed_and_scaled(group):
    builder = Builder((SINGLE, BRAIN), (group, group))
    turned = builder.gather([0], range(group - 1, -1, -1))
    return builder.finish([Output(builder.emit("mul", SINGLE, turned, builder.cast(1, SINGLE)), SINGLE)])


def weight(width, form):
    """As a term takes it, and in fp64."""
    if form == "int4":
        w = quantized("int4", (1, 128), (width, DEPTH), BRAIN, has_zero_points=True)
        storage = Storage(FORMATS["int4"], 1, 128, DEPTH, 1)
        return Operand(w.data, storage, (w.scales, w.zero_points)).mT, exact(w).T
    w = laid_out("t", quarters(DEPTH, width, dtype=BRAIN))
    if form == "columns of one matrix":
        w = quarters(DEPTH, max(WIDTHS), dtype=BRAIN)[:, :width]
    return w, w.double()


def concatenated(m, forms, ranks=(0, 0, 0), group=16):
    """The results, and what they should be. The first two have groups of columns, and the last two a bias."""
    x, table, sums, expected = quarters(m, DEPTH, dtype=BRAIN), quarters(m, 1, group, dtype=BRAIN), [], []
    for index, (width, form, rank) in enumerate(zip(WIDTHS, forms, ranks, strict=True)):
        w, wide = weight(width, form)
        low_rank = [(quarters(m, rank, dtype=BRAIN) * 4, quarters(width, rank, dtype=BRAIN).T / 16)] if rank else []
        biases = (quarters(width, dtype=BRAIN),) if index else ()
        sums.append(Sum((*low_rank, (x, w)), biases))
        total = x.double() @ wide + sum(biases) + sum(a.double() @ b.double() for a, b in low_rank)
        expected.append(total if index == 2 else (total.view(m, -1, group).flip(-1) * table).flatten(1))
    programs = [*[reversed_and_scaled(group)] * 2, identity(SINGLE, SINGLE)]
    return evaluate_concatenated(sums, programs, [[table], [table], []]), expected


def choosing(config):
    return mock.patch.object(concatenation, "choose", lambda *given: backends.choose(*given, config))


def check(config, m=5, form="rows", **options):
    """Returns the kernels that ran."""
    with configured(None), choosing(config), recording() as plans:
        found, expected = concatenated(m, [form] * 3 if isinstance(form, str) else form, **options)
    for mine, its in zip(found, expected, strict=True):
        assert torch.equal(mine.double(), its)
    return kernels_of(plans[-1:])


@pytest.mark.parametrize(
    ("splits", "options"),
    [(1, {"m": 1}), (3, {}), (2, {"form": "int4"}), (1, {"m": 19, "form": "columns of one matrix"})],
    ids=str,
)
def test_portable(splits, options):
    assert check(PortableConfig((16, 128, 128), splits=splits, stages=2), **options) == [
        "portable_gemm",
        "pointwise_each",
    ]


def test_terms_that_cannot_be_chained_are_summed_first():
    assert len(check(None, ranks=(4, 0, 4))) == 4


def test_weights_that_are_not_alike_are_multiplied_apart():
    assert "pointwise_each" not in check(None, form=("rows", "int4", "rows"))


def test_groups_that_are_no_power_of_two_read_no_weight_past_its_end():
    with mock.patch.object(plan, "make_problem", wraps=plan.make_problem) as made:
        assert "pointwise_each" not in check(None, group=24)
    assert {call.args[2].shape[-1] for call in made.call_args_list} == set(WIDTHS)


def test_a_store_that_is_wider_than_its_weight_is_refused():
    with (
        mock.patch.object(backends, "BACKENDS", backends.BACKENDS[1:]),
        mock.patch.object(plan, "_why_not_in_a_tile", return_value=None),
        pytest.raises(ValueError, match="no product's store stage takes groups of 12 columns"),
    ):
        check(None, group=12)


HOPPER = [
    (HopperConfig(64, 64), {"m": 1}),
    (HopperConfig(64, 128, splits=3), {"form": "columns of one matrix"}),
    (HopperConfig(128, 192), {"m": 131, "ranks": (8, 0, 16)}),
    (HopperConfig(128, 128, consumers=2), {"m": 131}),
    (HopperConfig(64, 16, swapped=True, stream_k=True), {}),
    (HopperConfig(64, 8, swapped=True, stream_k=True, occupancy=2), {"form": "int4"}),
    (HopperConfig(32, 8, swapped=True, occupancy=2), {"form": "int4"}),
    (HopperConfig(128, 96, inline_ptx=True), {"m": 131, "ranks": (8, 0, 16)}),
    (HopperConfig(128, 32, swapped=True, splits=2), {"m": 29, "form": "int4"}),
]


@pytest.mark.hopper
@pytest.mark.parametrize(("config", "options"), HOPPER, ids=str)
def test_hopper(config, options):
    assert check(config, **options) == ["hopper_gemm", "pointwise_each"]


@pytest.mark.triton_version
@pytest.mark.skipif(DEVICE != "cpu", reason="plans for CPU tensors")
@pytest.mark.parametrize(
    ("arch", "form", "ranks"),
    [
        ("sm_90", "rows", (8, 0, 16)),
        ("sm_90", "int4", (0, 0, 0)),
        ("sm_80", "rows", (0, 0, 0)),
        ("sm_80", "int4", (0, 0, 0)),
    ],
)
def test_it_compiles_into_two_kernels(arch, form, ranks):
    with planning_for(arch) as plans:
        concatenated(5, [form] * 3, ranks)
    assert len(kernels_of(plans[-1:])) == 2
    assert [resources(kernel).spilled_bytes for kernel in compile_all(plans[-1:], arch).values()] == [0, 0]


@pytest.mark.skipif(DEVICE != "cpu", reason="plans for CPU tensors")
def test_it_compiles_in_inline_ptx_without_multicast():
    with planning_for("sm_90") as plans, choosing(HopperConfig(128, 96, inline_ptx=True)):
        concatenated(131, ["rows"] * 3)
    code = compile_all(plans[-1:], "sm_90")["hopper_gemm"].asm["ptx"]
    assert "m64n96k16" in code
    assert "multicast" not in code


def test_explain_shows_where_each_product_starts():
    (launch, _) = tt.explain(concatenated, 5, ["rows"] * 3).on("sm_90").launches
    assert any("start at columns 0, 320, 448" in line for line in launch.transfers)
