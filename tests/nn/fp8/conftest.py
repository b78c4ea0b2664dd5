import pytest

from triton_tiles.nn import precision


@pytest.fixture
def any_width(monkeypatch):
    """Layers of one block are in fp8, since the interpreter would take minutes over those that gain."""
    monkeypatch.setattr(precision, "LEAST_WIDTH", 128)
    monkeypatch.setattr(precision, "LEAST_EXPERT_WIDTH", 128)
