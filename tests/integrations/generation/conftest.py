"""Without a GPU, a step is called where its graph would be replayed."""

import pytest

import triton_tiles.nn  # noqa: F401 - which the integrations import in turn
from tests.support import HAS_GPU
from triton_tiles.integrations.generation import obstacles, step, storage
from triton_tiles.ops.common import replay


@pytest.fixture(autouse=True)
def captures(monkeypatch):
    """The functions that are captured. The cache grows every third token, and no other prompts are prepared."""
    found, captured = [], step.captured

    def capturing(function, device):
        found.append(function)
        return captured(function, device) if HAS_GPU else function

    monkeypatch.setattr(step, "captured", capturing)
    monkeypatch.setattr(obstacles, "DEVICE_TYPES", {"cuda", "cpu"})
    monkeypatch.setattr(storage, "LEAST_GROWTH", 3)
    monkeypatch.setattr(replay, "OCTAVES", [16])
    monkeypatch.setattr(step, "_REHEARSED_LENGTHS", ())
    return found
