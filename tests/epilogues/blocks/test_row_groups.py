"""Groups of rows and transposed results, as users write them."""

import pytest
import torch
import torch.nn.functional as F

import triton_tiles as tt
from tests.epilogues.blocks.reference import assert_cast
from tests.support import DEVICE, as_tuple, assert_matches, configured, kernels_of, quarters, randn, recording
from triton_tiles.plans.product.sm90.config import HopperConfig

DOUBLE = torch.float64


def groups(x, size=16):
    return x.unflatten(-2, (-1, size))


def scaled(acc, gain):
    largest = groups(acc).abs().amax(-2, keepdim=True)
    return (groups(acc * gain) / largest).flatten(-3, -2).mT, largest.squeeze(-2).mT


def square_blocks(acc, gain):
    *batch, m, n = acc.shape
    blocks = acc.view(*batch, m // 16, 16, n // 8, 8)
    total = blocks.square().sum((-3, -1), keepdim=True)
    return (blocks * total.rsqrt()).view(acc.shape) * gain, total


def norm_then_groups(acc, gain):
    normed = F.rms_norm(acc, gain.shape, gain, 1e-6)
    return normed, groups(normed).amax(-2)


FUNCTIONS = {
    "transposed": lambda acc, gain: (F.gelu(acc) * gain).mT,
    "both ways": lambda acc, gain: (acc * gain, acc.transpose(-1, -2).contiguous().float()),
    "transposed heads": lambda acc, gain: acc.unflatten(-1, (-1, 8)).flip(-1).movedim(-3, -1),
    "scaled": scaled,
    "square blocks": square_blocks,
    "a norm first": norm_then_groups,
    "pooled": lambda acc, gain: groups(acc).mean(-2) * gain,
    "softmax": lambda acc, gain: groups(acc * gain).softmax(-2),
    "logsumexp": lambda acc, gain: (acc * gain).mT.unflatten(-1, (-1, 16)).logsumexp(-1),
    "repeated": lambda acc, gain: acc * gain - groups(acc).amin(-2).repeat_interleave(16, -2),
    "expanded": lambda acc, gain: groups(acc).sum(-2, True).expand(*groups(acc).shape).reshape(acc.shape) * gain,
    "whole rows": lambda acc, gain: groups(acc * gain).sum(-2).amax(-1),
    "beside other reductions": lambda acc, gain: (groups(acc).amax(-2), acc.sum(-1), groups(acc * gain).sum((-3, -2))),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name):
    function, batch = FUNCTIONS[name], (2,) * (name in ("transposed", "scaled", "square blocks"))
    x, weight, gain = (randn(*shape, dtype=DOUBLE, grad=True) for shape in ((*batch, 32, 8), (24, 8), (24,)))
    assert_matches(
        lambda x, weight, gain: tt.linear(x, weight, epilogue=tt.epilogue(function), args=(gain,)),
        lambda x, weight, gain: function(F.linear(x, weight), gain),
        *(x, weight, gain),
    )


@pytest.mark.parametrize("name", ["scaled", "pooled", "repeated", "logsumexp"])
@pytest.mark.parametrize("rows", [1, 21])
def test_a_short_last_group_has_only_its_own_rows(name, rows):
    def in_pieces(x, gain):
        """The same function on each group, with that group's own size."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.Tensor, "unflatten", lambda x, dim, sizes: x.unsqueeze(dim - 1))
            patch.setattr(torch.Tensor, "repeat_interleave", lambda x, size, dim: x)
            pieces = [as_tuple(FUNCTIONS[name](piece, gain)) for piece in x.split(16, -2)]
        return [torch.cat(each, -1 if name in ("scaled", "logsumexp") else -2) for each in zip(*pieces, strict=True)]

    x, gain = (randn(rows, 5, dtype=DOUBLE) + 3).requires_grad_(), randn(5, dtype=DOUBLE, grad=True)
    assert_matches(lambda x, gain: tt.copy(x, epilogue=tt.epilogue(FUNCTIONS[name]), args=(gain,)), in_pieces, x, gain)


def test_a_second_derivative():
    x, gain = randn(5, 3, dtype=DOUBLE, grad=True), randn(3, dtype=DOUBLE, grad=True)
    function = tt.epilogue(lambda x, gain: (groups(x * gain, 4).logsumexp(-2).mT, (x.square() * gain).mT))
    assert torch.autograd.gradgradcheck(
        lambda x, gain: tt.copy(x, epilogue=function, args=(gain,)), (x, gain), fast_mode=True
    )


def test_groups_of_rows_ignore_a_grouped_products_offsets():
    x, weights, offs = quarters(48, 8), quarters(2, 8, 24), torch.tensor([21, 48], dtype=torch.int32, device=DEVICE)
    function = tt.epilogue(lambda acc: (groups(acc).amax(-2), acc.mT))
    exact = function(torch.cat([x[:21] @ weights[0], x[21:] @ weights[1]]))
    torch.testing.assert_close(tt.grouped_mm(x, weights, offs=offs, epilogue=function), exact, rtol=0, atol=0)


def test_a_view_with_the_size_written_out():
    function = tt.epilogue(lambda x: x.view(-1, 128, 128).sum(1))
    x = quarters(256, 128)
    assert torch.equal(tt.copy(x, epilogue=function), function(x))


def test_no_rows():
    data, scales = tt.copy(randn(0, 5), epilogue=tt.epilogue(scaled), args=(randn(5),))
    assert (data.shape, scales.shape) == ((5, 0), (5, 0))


def test_dropout_is_the_same_in_both_orientations():
    function = tt.epilogue(lambda x: (y := F.dropout(groups(x), 0.5).flatten(-3, -2), y.mT, groups(y).sum(-2)))
    y, transposed, sums = tt.copy(quarters(32, 24), epilogue=function)
    assert torch.equal(y.mT, transposed)
    assert torch.equal(groups(y).sum(-2), sums)
    assert len({tuple(row) for row in (y == 0).tolist()}) == 32


@pytest.mark.parametrize(("m", "n"), [(256, 256), (130, 200)])
def test_the_ready_made_cast(m, n):
    x, weight = quarters(m, 32, dtype=torch.bfloat16), quarters(n, 32, dtype=torch.bfloat16)
    with recording() as plans:
        data, scales, transposed, transposed_scales = tt.linear(
            x, weight, epilogue=tt.epilogues.block_fp8_and_transpose
        )
    exact = F.linear(x.double(), weight.double())
    assert_cast(data, scales, exact, (1, 128))
    assert_cast(transposed, transposed_scales, exact.mT, (1, 128))
    assert (transposed.shape, transposed.stride(), transposed_scales.shape) == ((n, m), (256, 1), (n, 2))
    assert ("pointwise" in kernels_of(plans)) == (n == 200)


def test_the_ready_made_cast_after_a_pair_whose_tile_is_narrower_than_a_group():
    x, gate, up = (quarters(rows, 32, dtype=torch.bfloat16) for rows in (200, 128, 128))
    function = tt.epilogue(lambda gate, up: tt.epilogues.block_fp8_and_transpose(gate * up))
    results = tt.linear(x, (gate, up), epilogue=function)
    assert_cast(*results[2:], (F.linear(x.double(), gate.double()) * F.linear(x.double(), up.double())).mT, (1, 128))


def test_a_norm_too_wide_for_a_tile():
    x, gain = randn(130, 640), randn(640)
    function = tt.epilogue(lambda x, gain: tt.epilogues.block_fp8_and_transpose(F.rms_norm(x, (640,), gain, 1e-6)))
    with recording() as plans:
        results = tt.copy(x, epilogue=function, args=(gain,))
    exact = F.rms_norm(x.double(), (640,), gain.double(), 1e-6)
    assert_cast(*results[:2], exact, (1, 128), error=1e-5)
    assert_cast(*results[2:], exact.mT, (1, 128), error=1e-5)
    assert [buffer.nbytes for buffer in plans[0].workspaces] == [130 * 4]


IN_HOPPER = {
    "transposed": lambda acc: (acc.mT, acc, acc.mT.float()),
    "centred": lambda acc: (groups(acc, 128) - groups(acc, 128).amax(-2, keepdim=True)).flatten(-3, -2),
    "square blocks": lambda acc: groups(acc, 128).unflatten(-1, (-1, 16)).abs().sum((-3, -1)),
    "heads after rows": lambda acc: groups(acc, 128).sum(-2).unflatten(-1, (-1, 16)).flip(-1),
}


def in_the_hopper_kernel(name, rows):
    x, weight = quarters(2, rows, 32, dtype=torch.bfloat16), quarters(272, 32, dtype=torch.bfloat16)
    with configured(HopperConfig(128, 256)), recording() as plans:
        results = tt.linear(x, weight, epilogue=tt.epilogue(IN_HOPPER[name]))
    assert kernels_of(plans) == ["hopper_gemm"]
    return as_tuple(results), F.linear(x.double(), weight.double())


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("name", "rows"), [("transposed", 200), ("transposed", 131), *((x, 384) for x in [*IN_HOPPER][1:])]
)
def test_in_the_hopper_kernel(name, rows):
    """TMA stores a transposed result whose columns end at 16 bytes."""
    results, product = in_the_hopper_kernel(name, rows)
    for found, exact in zip(results, as_tuple(IN_HOPPER[name](product)), strict=True):
        assert torch.equal(found, exact.to(found.dtype))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, gain: groups(F.rms_norm(x, gain.shape, gain, 1e-6), 128).amax(-2),
        lambda x, gain: (groups(x, 128).mean(-2) * gain).softmax(-1),
    ],
    ids=["before", "after"],
)
def test_work_across_a_row_too_wide_for_a_tile(function):
    x, gain = randn(256, 300, dtype=DOUBLE, grad=True), randn(300, dtype=DOUBLE, grad=True)
    assert_matches(lambda x, gain: tt.copy(x, epilogue=tt.epilogue(function), args=(gain,)), function, x, gain)


def test_compiled_exported_and_mapped():
    epilogue, x, gain = tt.epilogue(scaled), randn(2, 48, 24), randn(24)

    class Scale(torch.nn.Module):
        def forward(self, x):
            return tt.copy(x, epilogue=epilogue, args=(gain,))

    compiled = torch.compile(Scale(), backend="aot_eager", fullgraph=True, dynamic=True)
    for function in (compiled, torch.export.export(Scale(), (x,)).module(), torch.vmap(Scale())):
        torch.testing.assert_close(function(x), scaled(x, gain))
    longer = randn(3, 176, 24)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(longer), scaled(longer, gain))


REFUSED = {
    "power of two up to 256": lambda acc: groups(acc, 48).sum(-2),
    "groups of 16 and of 32": lambda acc: (groups(acc).sum(-2), groups(acc, 32).sum(-2)),
    "`sum`.*without each of their rows": lambda acc: groups(acc).sum(-3),
    "`amax`.*without each of their rows": lambda acc: groups(acc).sum(-2).amax(),
    "no index within a group": lambda acc: groups(acc).argmax(-2),
    "`flip`.*only some of the rows": lambda acc: groups(acc).flip(-2),
    "`__getitem__`.*only some of the rows": lambda acc: groups(acc)[..., 0, :],
    "depends on the number of rows": lambda acc: groups(acc).var(-2),
    "rows have moved": lambda acc: acc.permute(2, 0, 1),
    "`view`|failed": lambda acc: acc.view(-1, 16, 8).sum(1),  # its groups would run across the batch
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message):
    with pytest.raises(tt.EpilogueError, match=message):
        tt.copy(randn(2, 96, 8), epilogue=tt.epilogue(REFUSED[message]))


def test_refused_calls():
    transposed = tt.epilogue(lambda acc: acc.mT)
    with pytest.raises(ValueError, match="takes no transposed result"):
        tt.copy(randn(8, 8), epilogue=transposed, out=randn(8, 8))
    with pytest.raises(tt.EpilogueError, match="needs matrices"):
        tt.matmul(randn(8), randn(2, 8, 8), epilogue=transposed)
