"""What only a GPU shows: graphs, streams, threads, memory, TF32, and tensors past 2**31 elements."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import triton_tiles as tt
from tests.support import assert_accurate, assert_matches, configured, laid_out, launching, quarters, randn
from triton_tiles.ops.product import chunked_backward
from triton_tiles.plans.product.portable.config import PortableConfig
from triton_tiles.runtime.launcher import NativeCode

pytestmark = pytest.mark.gpu

BRAIN = torch.bfloat16
BOTH_KERNELS = pytest.mark.parametrize(("dtype", "kernel"), [(BRAIN, "hopper_gemm"), (torch.float32, "portable_gemm")])


@tt.epilogue
def with_sums(acc, scale):
    y = acc.relu() * scale
    return y, y.sum(-1)


def operands(dtype, m=200):
    return quarters(m, 72, dtype=dtype), quarters(264, 72, dtype=dtype)


def layer(x, weight):
    return tt.linear(x, weight, epilogue=with_sums, args=(0.5,))


def assert_right(results, x, weight):
    y, sums = with_sums(F.linear(x.double(), weight.double()), 0.5)
    assert torch.equal(results[0], y.to(x.dtype))
    assert torch.equal(results[1], sums.float())


@BOTH_KERNELS
def test_a_graph_captures_a_shape_never_seen(dtype, kernel):
    (x, weight), graph = operands(dtype, m=211), torch.cuda.CUDAGraph()
    with launching(kernel), torch.cuda.graph(graph):
        results = layer(x, weight)
    for _ in range(2):
        x.copy_(quarters(*x.shape))
        graph.replay()
        assert_right(results, x, weight)


def test_a_graph_captures_the_backward_pass():
    (x, weight), seed, graph = operands(BRAIN), quarters(200, 264, dtype=BRAIN), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        leaf = weight.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(tt.linear(x, leaf, epilogue=tt.epilogues.relu), leaf, seed)
    x.copy_(quarters(*x.shape))
    graph.replay()
    passed = seed.double() * (F.linear(x.double(), weight.double()) > 0)
    assert torch.equal(gradient, (passed.t() @ x.double()).to(BRAIN))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_host_never_waits():
    (x, weight), scale = operands(BRAIN), torch.tensor(0.5, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = tt.linear(x.requires_grad_(), weight, epilogue=with_sums, args=(scale,))
        results[1].sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_right(results, x, weight)


@BOTH_KERNELS
def test_a_side_stream_is_kept_in_order(dtype, kernel):
    (x, weight), stream = operands(dtype), torch.cuda.Stream()
    late = torch.zeros_like(x)
    layer(late, weight)
    stream.wait_stream(torch.cuda.current_stream())
    with launching(kernel), torch.cuda.stream(stream):
        torch.cuda._sleep(20_000_000)  # a launch on any other stream would overtake the copy
        results = layer(late.copy_(x), weight)
    stream.synchronize()
    assert_right(results, x, weight)


@BOTH_KERNELS
def test_two_threads_on_their_own_streams(dtype, kernel):
    def work(inputs):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [layer(*inputs) for _ in range(20)]

    jobs = [operands(dtype) for _ in range(2)]
    torch.cuda.synchronize()
    with launching(kernel), ThreadPoolExecutor(2) as threads:
        runs = list(threads.map(work, jobs))
    torch.cuda.synchronize()
    for inputs, run in zip(jobs, runs, strict=True):
        for results in run:
            assert_right(results, *inputs)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current():
    x, weight = (operand.to("cuda:1") for operand in operands(BRAIN))
    assert_right(layer(x, weight), x, weight)
    assert torch.cuda.current_device() == 0


def peak_bytes(function):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    function()
    return torch.cuda.max_memory_allocated() - before


def test_an_aligned_call_allocates_only_its_output():
    x, weight, bias = (quarters(*shape, dtype=BRAIN) for shape in [(2048, 512), (2048, 512), (2048,)])
    before = torch.cuda.memory_stats()
    with launching("hopper_gemm"):
        y = tt.linear(x, weight, bias, epilogue=tt.epilogues.gelu)
    after = torch.cuda.memory_stats()
    assert after["allocation.all.allocated"] - before["allocation.all.allocated"] == 1
    assert after["requested_bytes.all.allocated"] - before["requested_bytes.all.allocated"] == y.nbytes


def test_silu_in_bf16_is_within_1e_5_and_a_rounding_of_the_truth():
    x = torch.linspace(-40, 40, 1 << 20, device="cuda")
    found = tt.copy(x, epilogue=tt.epilogues.silu, out_dtype=BRAIN)
    torch.testing.assert_close(found.double(), torch.nn.functional.silu(x.double()), rtol=2**-8, atol=1.1e-5)
    special = torch.tensor([-torch.inf, torch.inf, torch.nan, 0, -3e38, 3e38], device="cuda", dtype=BRAIN)
    found = tt.copy(special, epilogue=tt.epilogues.silu)
    torch.testing.assert_close(found, torch.nn.functional.silu(special), rtol=0, atol=0, equal_nan=True)


def test_a_loss_never_holds_its_logits(monkeypatch):
    monkeypatch.setattr(chunked_backward, "CHUNK_BYTES", 16 << 20)
    x, weight = randn(4096, 64, dtype=BRAIN, grad=True), randn(32768, 64, dtype=BRAIN, grad=True)
    epilogue = tt.epilogue(lambda logits: logits.logsumexp(-1))
    assert peak_bytes(lambda: tt.linear(x, weight, epilogue=epilogue).sum().backward()) < 4096 * 32768 * 2 // 3


@pytest.mark.parametrize("layout", "nt")
def test_tf32_is_as_accurate_as_torchs(layout):
    a, b = randn(256, 256), laid_out(layout, randn(256, 256))
    torch.set_float32_matmul_precision("high")
    try:
        ours, torchs = tt.matmul(a, b), a @ b
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_accurate(ours, a.double() @ b.double(), torchs)
    assert not torch.equal(ours, tt.matmul(a, b))


@pytest.mark.parametrize("shape", [(4096, 3072, 768), (16, 4096, 4096), (128, 128, 16384), (1001, 1003, 1005)], ids=str)
def test_default_plans_at_real_sizes(shape):
    m, n, k = shape
    inputs = [randn(*size, dtype=BRAIN, grad=True) for size in [(m, k), (n, k), (n,)]]
    with launching("hopper_gemm"):
        assert_matches(tt.linear, F.linear, *inputs)


@BOTH_KERNELS
def test_a_batch_of_70000(dtype, kernel):
    with launching(kernel):
        assert_matches(tt.matmul, torch.matmul, *(quarters(70_000, 8, 8, dtype=dtype, grad=True) for _ in range(2)))


PATHS = {"hopper_gemm": None, "portable_gemm": PortableConfig((64, 64, 32))}


def test_a_configured_product_finds_nan_in_its_result():
    """Other tests rely on that to notice an element that no program stores."""
    with configured(None), mock.patch.object(NativeCode, "_launch"):
        assert tt.linear(*operands(BRAIN)).isnan().all()


@pytest.mark.large
@pytest.mark.parametrize("kernel", PATHS)
def test_past_2_to_the_31_elements(kernel):
    """One tensor of 4 GiB is in turn a result, an operand read either way, and a batch with far-apart matrices."""
    rows, columns = 2**16 + 128, 2**15
    left, right = quarters(rows, 8, dtype=BRAIN).sign(), quarters(8, columns, dtype=BRAIN).sign()
    probe = quarters(rows, 8, dtype=BRAIN).sign()
    left64, right64, probe64 = left.double(), right.double(), probe.double()
    with configured(PATHS[kernel]), launching(kernel):
        large = tt.matmul(left, right)
        for part in (slice(64), slice(-192, None)):
            assert torch.equal(large[part].double(), left64[part] @ right64)
        along = tt.matmul(large, right.t(), out_dtype=torch.float32)
        assert torch.equal(along.double(), left64 @ (right64 @ right64.t()))
        across = tt.matmul(probe.t(), large, out_dtype=torch.float32)
        assert torch.equal(across.double(), probe64.t() @ left64 @ right64)

        batch = large.as_strided((3, 64, 64), (2**30 + 2**15, columns, 1))
        assert torch.equal(tt.matmul(batch, batch), (batch.double() @ batch.double()).to(BRAIN))


@pytest.mark.large
def test_backward_past_2_to_the_31_elements():
    rows, columns = 2**16 + 128, 2**15
    x, weight = quarters(rows, 8, dtype=BRAIN, grad=True), quarters(columns, 8, dtype=BRAIN)
    seed = quarters(columns, dtype=BRAIN)
    y = tt.linear(x, weight, epilogue=tt.epilogue(lambda acc: acc * 2))
    (gradient,) = torch.autograd.grad(y, x, seed.expand_as(y))
    assert torch.equal(gradient, (2 * seed.double() @ weight.double()).to(BRAIN).expand_as(x))
