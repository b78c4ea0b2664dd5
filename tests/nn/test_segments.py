"""Attention over each segment of a packed sequence is traced once, for any number of segments."""

import pytest
import torch

from tests.nn.families import assert_agree, fused_steps
from tests.nn.test_own_models import WIDTH, Bare, norm, reason, twins
from tests.support import DEVICE, randn

ATTENTIONS = pytest.importorskip("transformers.modeling_utils").ALL_ATTENTION_FUNCTIONS


class Tower(Bare):
    """Its `body` takes attention over one segment, and the segments."""

    def forward(self, x, offsets):
        def attend(q, k, v, scaling=0.25):
            return ATTENTIONS["sdpa"](self, q, k, v, None, scaling=scaling, is_causal=False)[0]

        lengths, normed = offsets[1:] - offsets[:-1], norm(x)
        heads = [(normed @ w).unflatten(-1, (2, -1)).transpose(0, 1)[None] for w in (self.a, self.b, self.a.T)]
        results = self.body(attend, [*zip(*(y.split(lengths.tolist(), 2) for y in heads))])  # noqa: B905
        return x + torch.cat(results, 1).reshape(x.shape[0], -1) @ self.b


def assert_alike_on(ours, theirs, *all_offsets):
    for offsets in all_offsets:
        inputs, results = (randn(offsets[-1], WIDTH, grad=True), torch.tensor(offsets, device=DEVICE)), []
        for model in (ours, theirs):
            y = model(*inputs)
            results.append([y, *torch.autograd.grad(y.square().sum(), [inputs[0], model.a, model.b])])
        assert_agree(*results)


def test_one_trace_serves_any_number_of_segments():
    ours, theirs = twins(Tower(lambda attend, segments: [attend(*each) for each in segments]))
    assert_alike_on(ours, theirs, [0, 2, 7], [0, 5], [0, 1, 4, 6, 9])
    assert (fused_steps(ours), ours._traces.count) == ("norm 3 | 1", 1), reason(ours)


UNEVEN = {
    "counted": lambda attend, segments: [attend(*each, 1 / len(segments)) for each in segments],
    "numbered": lambda attend, segments: [attend(*each, 1 / (1 + index)) for index, each in enumerate(segments)],
    "reversed": lambda attend, segments: [attend(*each) for each in reversed(segments)],
    "joined in reverse": lambda attend, segments: [attend(*each) for each in segments][::-1],
    "the first one's keys": lambda attend, segments: [attend(q, *segments[0][1:]) for q, _, _ in segments],
    "changed": lambda attend, segments: [attend(2 * q, k, v) for q, k, v in segments],
}


@pytest.mark.parametrize("name", UNEVEN)
def test_segments_that_are_not_all_attended_alike_are_left_to_the_forward(name):
    ours, theirs = twins(Tower(UNEVEN[name]))
    assert_alike_on(ours, theirs, [0, 2, 7, 8])
    assert fused_steps(ours) is None
