"""After a model's first call, no prompt's length needs another kernel."""

import pytest
import torch

from tests.integrations.generation.helpers import generate, outcome, prompts
from tests.nn.families import twins
from tests.support import HAS_GPU, recording
from triton_tiles.integrations.generation import step
from triton_tiles.integrations.generation.argmax import Argmax
from triton_tiles.ops.common import launch_cache, op, replay, token_axes
from triton_tiles.runtime import execution
from triton_tiles.runtime.compiler import Variant
from triton_tiles.runtime.device import TARGETS

WIDE = {"hidden_size": 1024, "intermediate_size": 1024, "num_attention_heads": 8, "head_dim": 128}
LENGTHS = (1, 2, 3, 8, 16, 17, 33, 128, 129, 700, 2100)
REHEARSED_LENGTHS = step._REHEARSED_LENGTHS  # which other tests do without

pytestmark = pytest.mark.skipif(HAS_GPU, reason="plans for CPU tensors; the generation suite counts real compiles")


@pytest.fixture
def prepared(monkeypatch):
    """The kernels that are compiled ahead. Calls are planned for Hopper, and launch nothing."""
    found = set()

    def noting(lists):
        found.update(Variant.of(x) for each in lists for call, _ in each._steps for x in call.plan.launches)

    monkeypatch.setattr(replay, "compile_kernels_of", noting)
    monkeypatch.setattr(replay, "OCTAVES", token_axes.OCTAVES)
    monkeypatch.setattr(step, "_REHEARSED_LENGTHS", REHEARSED_LENGTHS)
    monkeypatch.setattr(replay, "PREPARED_DEVICES", {"cpu"})
    monkeypatch.setattr(op, "describe_device", lambda *_: TARGETS["sm_90"])
    monkeypatch.setattr(execution, "interpret", lambda *_: None)
    monkeypatch.setattr(Argmax, "of", lambda self, logits: logits[:, -1].argmax(-1))  # garbage is no token
    launch_cache._entries.clear()
    yield found
    launch_cache._entries.clear()


@pytest.mark.triton_version
@pytest.mark.parametrize(("family", "batch"), [("qwen2", 1), ("llama", 3)])
def test_the_first_call_prepares_all_lengths_with_few_kernels(family, batch, prepared):
    def kernels(lengths):
        with recording(rehearsals=True) as plans:
            for length in lengths:
                generate(model, max_new_tokens=2, **prompts(batch, length))
        return {Variant.of(x) for plan in plans for x in plan.launches}

    model, _ = twins(family, dtype=torch.bfloat16, max_position_embeddings=4096, **WIDE)
    known = kernels([40]) | prepared
    assert outcome(model) == "replayed"
    assert [each.name for each in kernels(LENGTHS) - known] == []
    assert len(known) <= 48
