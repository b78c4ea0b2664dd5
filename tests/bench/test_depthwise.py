"""The benchmark's contenders compute what it says they do, and its check can fail."""

from dataclasses import replace

import pytest

from bench.accuracy import WrongResultError
from bench.suites.depthwise import Layer, race
from tests.support import HAS_GPU

pytestmark = pytest.mark.skipif(HAS_GPU, reason="the benchmark checks itself on a GPU")


@pytest.mark.parametrize("kind", ["forward", "dgrad", "wgrad", "fused"])
@pytest.mark.parametrize("layer", [Layer((6, 4, 8, 8), 3, 2, True), Layer((2, 3, 8), 4)], ids=lambda layer: layer.name)
def test_contenders_agree(layer, kind):
    case = race(kind, layer)
    assert len(case.check("cpu")) == 1
    with pytest.raises(WrongResultError):
        replace(case, ours=lambda *inputs: -case.ours(*inputs)).check("cpu")
