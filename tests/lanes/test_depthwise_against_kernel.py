"""The emulated depthwise convolution and the Triton kernel give the same results, and touch the same elements."""

import numpy as np
import pytest
import torch

from tests.lanes import pipelines
from tests.lanes.traffic import recorded_traffic
from tests.support import surrounded
from triton_tiles.ops.depthwise.api import depthwise_conv2d


def channels_last(x):
    return x.permute(0, 2, 3, 1)


@pytest.mark.parametrize("memory_order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("shape", "taps", "stride", "padding", "dilation"),
    [
        ((1, 1, 1, 1), (1, 1), 1, 0, 1),
        ((2, 19, 5, 7), (3, 3), 1, 1, 1),
        ((1, 5, 12, 11), (3, 2), 2, 0, 1),
        ((1, 17, 9, 14), (2, 3), 3, 4, 2),
    ],
)
def test_depthwise(shape, taps, stride, padding, dilation, memory_order):
    values, weight = (torch.randint(-9, 10, size).float() for size in (shape, (shape[1], 1, *taps)))
    emulated = pipelines.depthwise(
        channels_last(values).numpy(),
        channels_last(weight.transpose(0, 1))[0].numpy(),
        stride=stride,
        padding=padding,
        dilation=dilation,
    )
    x = surrounded(values.permute(memory_order), margin=2).permute(*np.argsort(memory_order))
    with recorded_traffic() as traffic:
        out = depthwise_conv2d(x, weight, None, stride, padding, dilation)

    np.testing.assert_array_equal(channels_last(out), emulated.output.values)
    np.testing.assert_array_equal(traffic.writes(channels_last(out)), emulated.output.writes)
    assert traffic.reads(weight).all()
    assert traffic.reads(x._base).sum() == traffic.reads(x).sum()
    # The kernel's spare lanes may read rows below the last that any output needs. They store nothing.
    needed, read = emulated.inputs[0].reads > 0, traffic.reads(channels_last(x)) > 0
    rows = np.nonzero(needed)[1].max() + 1
    np.testing.assert_array_equal(read[:, :rows], needed[:, :rows])
