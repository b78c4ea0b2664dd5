"""Swapped tiles, wgmma in inline PTX, multicast and stream-K, alone and together, on outputs that start as NaN."""

import pytest
import torch

import triton_tiles as tt
from tests.kernels.gemm import test_chained as chained
from tests.kernels.gemm.test_sm90 import operand, run, statistics
from tests.support import HAS_GPU, assert_accurate, configured, laid_out, quarters, randn, recording
from triton_tiles.kernels.gemm.cluster import CLUSTER_SHAPES
from triton_tiles.plans.product.sm90.config import HopperConfig

pytestmark = pytest.mark.hopper

# Ragged along every axis. On a GPU it has several tiles for each multiprocessor, and a last wave that is partial.
M, N, K = (2184, 2312, 648) if HAS_GPU else (296, 392, 328)


def named(config, *others):
    return pytest.param(config, *others, id=", ".join([config.name, *map(str, others)]))


def assert_exact_statistics(config, a, b, args):
    y, sums, peaks = statistics(a.double() @ b.double(), *args)
    found = run(config, a, b, epilogue=statistics, args=args)
    torch.testing.assert_close(found, (y.bfloat16(), sums.float(), peaks.float()), rtol=0, atol=0)


ANY_LAYOUT = [
    HopperConfig(128, 128, swapped=True),
    HopperConfig(128, 256, stream_k=True),
    HopperConfig(128, 192, consumers=2, inline_ptx=True),
    HopperConfig(128, 256, inline_ptx=True, cluster=(2, 2)),
    HopperConfig(128, 128, consumers=2, inline_ptx=True, cluster=(1, 2)),
]
TRIMMED = [
    HopperConfig(128, 104, swapped=True, splits=2, inline_ptx=True),
    HopperConfig(256, 152, swapped=True, stream_k=True, inline_ptx=True, cluster=(2, 1)),
    HopperConfig(64, 200, swapped=True, inline_ptx=True),
    HopperConfig(128, 144, consumers=2, swapped=True, inline_ptx=True, cluster=(4, 1)),
]
EACH_CONFIG = pytest.mark.parametrize("config", [*map(named, ANY_LAYOUT + TRIMMED)])


@pytest.mark.parametrize(
    ("config", "layouts"),
    [named(x, layouts) for x in ANY_LAYOUT for layouts in ("nt", "tn")]
    + [named(x, layouts) for x in TRIMMED for layouts in ("nn", "tn")],
)
def test_ragged(config, layouts):
    for m, n, k in [(M, N, K), (8, 8, 8)]:
        a, b = operand(layouts[0], m, k), operand(layouts[1], k, n)
        assert torch.equal(run(config._replace(splits=1), a, b), (a.double() @ b.double()).bfloat16()), (m, n, k)


@pytest.mark.parametrize(("m", "layout"), [(M + 3, "n"), (M, "t")])
@pytest.mark.parametrize("config", [named(HopperConfig(128, 96, swapped=True, inline_ptx=True, cluster=(1, 4)))])
def test_every_width_of_one_kernel(config, m, layout):
    a, b = operand(layout, m, K), operand("t", K, N)
    for columns in (72, 80, 88, 96):
        assert torch.equal(run(config._replace(columns=columns), a, b), (a.double() @ b.double()).bfloat16()), columns


@pytest.mark.parametrize("config", [*map(named, [*TRIMMED, ANY_LAYOUT[2]])])
def test_every_cluster_of_one_kernel(config):
    """The smaller one repeats tiles along both axes to fill a cluster, and each must count once in the reductions."""
    for m, n in [(M + 3, N), (139, 328)]:
        a, b, args = operand("n", m, K), operand("t", K, n), (quarters(n), operand("n", m, n))
        for shape in CLUSTER_SHAPES:
            assert_exact_statistics(config._replace(cluster=shape), a, b, args)


def test_programs_that_are_launched_in_pairs_without_multicast():
    """Each releases only its own stages."""
    a, b = operand("n", 800, K), operand("t", K, N)
    with recording() as plans:
        found = run(TRIMMED[2], a, b)
    assert plans[0].launches[0].cluster == 2
    assert torch.equal(found, (a.double() @ b.double()).bfloat16())


@EACH_CONFIG
def test_arguments_and_reductions(config):
    a, b, args = operand("n", M + 3, K), operand("t", K, N), (quarters(N), operand("n", M + 3, N))
    assert_exact_statistics(config, a, b, args)


@EACH_CONFIG
def test_broadcast_batches_with_an_odd_width(config):
    a, b = quarters(2, 1, 201, 136, dtype=torch.float16), laid_out("t", quarters(2, 136, 267, dtype=torch.float16))
    assert torch.equal(run(config, a, b), (a.double() @ b.double()).half())


@EACH_CONFIG
def test_in_place(config):
    a, b, c = operand("n", 504, K), operand("t", K, 504), operand("n", 504, 504)
    expected = (c.double() + a.double() @ b.double()).bfloat16()
    with configured(config._replace(cluster=(1, 1))):
        assert torch.equal(tt.addmm(c, a, b, out=c), expected)


@pytest.mark.parametrize("config", [*map(named, TRIMMED[1:])])
def test_arguments_and_reductions_of_a_weight_gradient(config):
    """Along M it loads whole boxes, and so more columns than the tile has."""
    a, b, args = operand("t", M, K), operand("n", K, N), (quarters(N), operand("n", M, N))
    assert_exact_statistics(config, a, b, args)


@pytest.mark.parametrize("layout", "nt")
@pytest.mark.parametrize("config", [*map(named, [HopperConfig(256, 64, swapped=True), TRIMMED[1], ANY_LAYOUT[3]])])
def test_gated_pair(config, layout):
    epilogue = tt.epilogue(lambda gate, up: gate.relu() - 2 * up)
    a, gate, up = operand("n", M, K), operand(layout, K, N), operand(layout, K, N)
    expected = epilogue(a.double() @ gate.double(), a.double() @ up.double())
    assert torch.equal(run(config, a, (gate, up), epilogue=epilogue), expected.bfloat16())


@pytest.mark.parametrize("config", [*map(named, [ANY_LAYOUT[3], TRIMMED[1]])])
def test_chained(config):
    chained.a_pair_with_terms_of_its_own(config)


@pytest.mark.parametrize(("m", "layouts"), [(1, "nt"), (13, "nn"), (8, "tn")])
@pytest.mark.parametrize("stream_k", [False, True])
def test_few_tokens(m, layouts, stream_k):
    a, b = operand(layouts[0], m, K), operand(layouts[1], K, N)
    config = HopperConfig(64, 16, swapped=True, stream_k=stream_k)
    assert torch.equal(run(config, a, b), (a.double() @ b.double()).bfloat16())


@pytest.mark.parametrize("config", [*map(named, [HopperConfig(64, 16, swapped=True), TRIMMED[1]])])
def test_tokens_that_are_not_loaded_reach_no_reduction(config):
    args, b = (quarters(N), operand("n", 5, N)), operand("t", K, N)
    run(config, torch.full_like(operand("n", 200, K), torch.nan), b)  # which stays in shared memory
    a = operand("n", 5, K)
    assert_exact_statistics(config, a, b, args)


@pytest.mark.parametrize("layout", "nt")
@pytest.mark.parametrize("config", [named(HopperConfig(128, 224, inline_ptx=True, cluster=(2, 1)))])
def test_a_width_of_three_panels(config, layout):
    a, b = operand("n", M, K), operand(layout, K, N)
    assert torch.equal(run(config, a, b), (a.double() @ b.double()).bfloat16())


def test_stream_k_repeats_to_the_bit_on_workspaces_that_it_used_before():
    a, b = randn(200, 2048, dtype=torch.bfloat16), randn(2048, 264, dtype=torch.bfloat16)
    first = run(ANY_LAYOUT[1], a, b)
    assert_accurate(first, a.double() @ b.double(), a @ b)
    with configured(ANY_LAYOUT[1], poisons=False):
        for sign in (1, -1, 1, -1):
            assert torch.equal(tt.matmul(sign * a, b), sign * first)


def test_a_graph_replays_stream_k():
    a, b, graph = operand("n", 200, 2048), operand("n", 2048, 264), torch.cuda.CUDAGraph()
    with configured(ANY_LAYOUT[1], poisons=False), torch.cuda.graph(graph):
        result = tt.matmul(a, b)
    for _ in range(3):
        a.copy_(quarters(*a.shape))
        graph.replay()
        assert torch.equal(result, (a.double() @ b.double()).bfloat16())
