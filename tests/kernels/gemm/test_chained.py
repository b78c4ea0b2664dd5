"""Sums of products as one Hopper product, and arguments that come through the L2 cache. The values are exact."""

import pytest
import torch

import triton_tiles as tt
from tests.support import DEVICE, configured, laid_out, planning_for, quarters, recording
from triton_tiles.epilogues.ir.composition import identity
from triton_tiles.epilogues.ir.program import Output, Program
from triton_tiles.ops.branch.sums import Sum, evaluate
from triton_tiles.plans.product.sm90.config import HopperConfig
from triton_tiles.runtime.compiler import Variant, resources

BRAIN, FLOAT = torch.bfloat16, torch.float32
CONFIGS = [
    HopperConfig(128, 256),
    HopperConfig(128, 192),
    HopperConfig(128, 128, consumers=2),
    HopperConfig(64, 64),
    HopperConfig(64, 128, splits=3),
    HopperConfig(128, 256, tail=(128, HopperConfig(64, 128))),
]


def term(m, n, k, layout="t"):
    return quarters(m, k, dtype=BRAIN), laid_out(layout, quarters(k, n, dtype=BRAIN))


def assert_sums(config, sums):
    program = Program((FLOAT,) * len(sums), (), tuple(Output(index, FLOAT) for index in range(len(sums))))
    with configured(config), recording() as plans:
        found = evaluate([Sum(tuple(reversed(terms))) for terms in sums], program)
    assert "chained" in plans[0].launches[0].name
    for result, terms in zip(found, sums, strict=True):
        assert torch.equal(result.double(), sum(a.double() @ b.double() for a, b in terms))


def three_terms(config, layout="t", m=131):
    assert_sums(config, [[term(m, 264, k, layout) for k in (136, 16, 200)]])


def a_pair_with_terms_of_its_own(config, layout="t"):
    (x, gate), (_, up) = term(131, 264, 136, layout), term(131, 264, 136, layout)
    assert_sums(config, [[(x, gate), term(131, 264, 8, layout)], [(x, up), term(131, 264, 16, layout)]])


@pytest.mark.hopper
@pytest.mark.parametrize(("config", "layout"), [*zip(CONFIGS, "tntntn", strict=True)], ids=str)
def test_three_terms(config, layout):
    three_terms(config, layout)


@pytest.mark.hopper
@pytest.mark.parametrize("m", [1, 20])
def test_few_rows(m):
    three_terms(HopperConfig(64, 64), m=m)


@pytest.mark.hopper
@pytest.mark.parametrize(("config", "layout"), [(CONFIGS[0], "t"), (CONFIGS[2], "n")], ids=str)
def test_a_pair_with_terms_of_its_own(config, layout):
    a_pair_with_terms_of_its_own(config, layout)


@pytest.mark.parametrize(
    ("arch", "second", "is_chained"),
    [("sm_90", (16, "t"), True), ("sm_80", (16, "t"), False), ("sm_90", (4, "t"), False), ("sm_90", (16, "n"), False)],
)
def test_only_terms_that_tma_reads_alike_are_chained(arch, second, is_chained):
    terms = [[x.cpu() for x in term(64, 64, *each)] for each in ((64, "t"), second)]
    with planning_for(arch) as plans:
        evaluate([Sum(tuple(reversed(terms)))], identity(FLOAT, BRAIN))
    assert ["chained" in launch.name for launch in plans[0].launches] == ([True] if is_chained else [False, False])


@pytest.mark.triton_version
def test_a_chained_product_with_prefetched_arguments_compiles_without_spills():
    terms = [[torch.empty(shape, dtype=BRAIN) for shape in ((4096, k), (k, 4096))] for k in (4096, 16)]
    program = Program((FLOAT,) * 2, (), (Output(0, FLOAT), Output(1, BRAIN)))
    with planning_for("sm_90") as plans, configured(CONFIGS[0], poisons=False):
        evaluate([Sum(tuple(reversed(terms)))], program, [torch.empty(4096, 4096)])
    compiled = Variant.of(plans[0].launches[0]).compile("sm_90")
    assert "prefetch.global.L2" in compiled.asm["ptx"]
    assert resources(compiled).spilled_bytes == 0


@tt.epilogue
def with_three(acc, wide, first, second):
    return acc * first + wide - second


def prefetched_arguments(config, k=136):
    (a, b), args = term(131, 264, k), [quarters(131, 264, dtype=dtype) for dtype in (FLOAT, BRAIN, BRAIN)]
    with configured(config), recording() as plans:
        found = tt.matmul(a, b, epilogue=with_three, args=args, out_dtype=FLOAT)
    assert any(getattr(each, "prefetched", 0) for each in plans[0].launches[0].arguments)
    assert torch.equal(found.double(), with_three(a.double() @ b.double(), *(x.to(DEVICE).double() for x in args)))


@pytest.mark.hopper
@pytest.mark.parametrize(("config", "k"), [*zip(CONFIGS[:2], (1160, 136), strict=True)], ids=str)
def test_prefetched_arguments(config, k):
    prefetched_arguments(config, k)
