"""What a cast to e4m3 with block scales must give, in fp64."""

import torch
import torch.nn.functional as F

BLOCKS = {"rows": (False, True), "columns": (True, False), "blocks": (True, True), "transposed_blocks": (True, True)}


def block_shape(orientation, size=128):
    return tuple(size if spans else 1 for spans in BLOCKS[orientation])


def exact_scales(value, block):
    """For each block, the least power of two from 2**-60 on that brings it within 448."""
    (m, n), (rows, columns) = value.shape[-2:], block
    padded = F.pad(value.double().abs(), (0, -n % columns, 0, -m % rows))
    largest = padded.unflatten(-1, (-1, columns)).amax(-1).unflatten(-2, (-1, rows)).amax(-2)
    return (largest / 448).clamp(min=2.0**-60).log2().ceil().exp2()


def spread(scales, block, shape):
    """Each element's scale."""
    return scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]


def assert_cast(data, scales, value, block, error=0.0):
    """To the bit, or where `value` is known only to a relative `error`, as near as that allows."""
    data, scales, value = (
        data.cpu().reshape(value.shape),
        scales.cpu(),
        value.cpu().double(),
    )  # CUDA's log2 is not exact
    expected = exact_scales(value, block)
    assert (data.dtype, scales.dtype, scales.numel()) == (torch.float8_e4m3fn, torch.float32, expected.numel())
    scales = scales.reshape(expected.shape).double()
    each = spread(scales, block, value.shape)
    if not error:
        assert torch.equal(scales, expected)
        assert torch.equal(data.double(), (value / each).float().to(torch.float8_e4m3fn).double())
        return
    assert (
        (scales == exact_scales(value * (1 - error), block)) | (scales == exact_scales(value * (1 + error), block))
    ).all()
    assert ((data.double() * each - value).abs() <= value.abs() * 2**-4 + each * (2**-10 + 448 * error)).all()


def assert_casts(results, value, orientations, size=128, error=0.0):
    """The results of `with_fp8_results`, each with the right axis contiguous."""
    for data, scales, orientation in zip(results[::2], results[1::2], orientations, strict=True):
        assert_cast(data, scales, value, block_shape(orientation, size), error)
        data = data.view(value.shape)
        if orientation in ("columns", "transposed_blocks") and min(value.shape[-2:]) > 1:
            assert (data.stride(-2), data.stride(-1) % 16) == (1, 0)
        elif orientation in ("rows", "blocks"):
            assert data.is_contiguous()
