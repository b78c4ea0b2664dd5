"""A depthwise convolution is known by its call."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.nn.test_own_models import WIDTH, assert_alike, norm, reason, twins
from tests.support import kernels_of, randn, recording


class Mixer(nn.Module):
    def __init__(self, mix, padding=2):
        super().__init__()
        self.into, self.out, self.mix = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), mix
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=padding, groups=WIDTH)
        self.unpadded = nn.Conv1d(WIDTH, WIDTH, 4, groups=WIDTH)

    def forward(self, x):
        y = self.mix(self, self.into(norm(x)).transpose(1, 2), x.shape[1])
        return self.out(y.transpose(1, 2)).tanh()

    def by_call(self, y, **options):
        return F.conv1d(y, self.conv.weight, self.conv.bias, groups=WIDTH, **options)

    def on_an_image(self, y):
        return F.conv2d(y[..., None], self.conv.weight[..., None], None, 1, (1, 0), 1, WIDTH)[..., 0]


# With whether the convolution is then ours.
MIXERS = {
    "causal": (lambda s, y, n: F.silu(s.by_call(y, padding=2)[:, :, :n]), True),
    "causal, cut from the end": (lambda s, y, n: s.by_call(y, padding=4, dilation=2)[..., :-4] * y, True),
    "a causal layer": (lambda s, y, n: s.conv(y)[..., :n].tanh(), True),
    "centred": (lambda s, y, n: s.by_call(y, padding=1) + y, True),
    "in two dimensions": (lambda s, y, n: s.on_an_image(y), True),
    "padded first": (lambda s, y, n: F.silu(s.by_call(F.pad(y, (2, 0)))), True),
    "padded first, for a layer": (lambda s, y, n: s.unpadded(F.pad(y, (2, 1))).tanh(), True),
    "padded with ones": (lambda s, y, n: s.by_call(F.pad(y, (2, 0), value=1.0)), False),
    "padded with copies": (lambda s, y, n: s.by_call(F.pad(y, (2, 0), "replicate")), False),
    "padded too much": (lambda s, y, n: s.by_call(F.pad(y, (3, 0))), False),
    "padded, and read again": (lambda s, y, n: s.by_call(z := F.pad(y, (2, 0))) + z[..., 1:-1], False),
    "cut elsewhere": (lambda s, y, n: s.by_call(y, padding=2)[..., 1 : n + 1], False),
    "cut too much": (lambda s, y, n: s.by_call(y, padding=2)[..., :-3], False),
    "not cut": (lambda s, y, n: s.by_call(y, padding=2).tanh(), False),
}


@pytest.mark.parametrize("name", MIXERS)
def test_a_depthwise_convolution_is_known_by_its_call(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # which would use TF32
    mix, is_ours = MIXERS[name]
    ours, theirs = twins(Mixer(mix))
    for length in (5, 2):
        with recording() as plans:
            assert_alike(ours, theirs, randn(2, length, WIDTH, grad=True))
        assert any("convolution" in kernel for kernel in kernels_of(plans)) == is_ours, reason(ours)
        assert not is_ours or ours._traces.latest.unfused == (), reason(ours)
