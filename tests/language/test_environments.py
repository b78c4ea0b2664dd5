"""The library under TRITON_INTERPRET=1, and through the compiler's ordinary way in. Neither needs a GPU."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.language import kernels
from triton_tiles import layouts

ROOT = Path(__file__).parents[2]


@pytest.mark.triton_version
def test_everything_works_under_triton_interpret():
    """The variable is read when Triton is imported, so it takes a new process."""
    tests = ["tests/language", "--ignore", __file__, "tests/test_docs.py::test_samples_run[kernel-authoring.md]"]
    environment = {**os.environ, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "TRITON_INTERPRET=1" not in run.stdout
    assert int(run.stdout.split(" passed")[0].split()[-1]) >= 38


def test_the_documented_kernel_is_under_40_lines():
    page = (ROOT / "docs" / "kernel-authoring.md").read_text()
    sample = page.split("```python\n")[1].split("```")[0]
    assert "@triton.jit" in sample
    assert len(sample.splitlines()) < 40


@pytest.fixture
def compile_launch(monkeypatch):
    """Compiles what `kernel[grid](*arguments)` would launch on an H100."""
    card = SimpleNamespace(
        get_current_device=lambda: "no device",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", card)
    return lambda kernel, *arguments: kernel.warmup(*arguments, grid=(1,))


@pytest.mark.triton_version
def test_ordinary_launches_compile(compile_launch):
    x, y = torch.empty(64, dtype=torch.int32), torch.empty(37, 21)
    interleaved = layouts.RowMajorInterleaved(4)
    for launch in [
        (kernels.move_block, y, y, y, (5, 9), (9, 1), (1, -3), (-2, 1), (4, 8), (1, 0), "nan", True),
        (kernels.running_sums, y, y, 40),
        (kernels.walk, x, x, x, x, (36, 42), 200, (0, 32), 5, (8, 16), 0, interleaved, "first"),
        (kernels.walk, x, x, x, x, (36, 42), 200, (32, 1), 5, (8, 16), 1, layouts.PitchLinear(), "last"),
        (kernels.steer_masks, x, x, 3, 13, 1),
        (kernels.gather_rows, x, x, x, 5, 10, 1),
        (kernels.load_neighbour, x, x, (5, 9), 9, (0, 1), 1, 1, -2),
        (kernels.load_pairs, x, x, 16, 2),
        (kernels.record_mask, x, "start, none"),
        (kernels.list_tiles, x, 1, 1, 65, 3),
        (kernels.outer_product, y, y, 37, 21, kernels.outer_product_stage(y, y, 0.5, y)),
    ]:
        assert "st.global" in compile_launch(*launch).asm["ptx"]


@pytest.mark.parametrize(
    "mistake",
    [
        "has 2 axes",
        "padding_option must be",
        "needs a floating-point type",
        "not mask or other",
        "one offset for each axis",
        "the same length",
        "residue must be",
        "overhang must be",
        "more axes than the extent",
        "whose tile is ()",
        "five matrix layouts",
    ],
)
def test_mistakes_are_named(mistake, compile_launch):
    with pytest.raises(triton.CompilationError) as caught:
        compile_launch(kernels.misuse, torch.empty(64, dtype=torch.int32), mistake)
    error, messages = caught.value, []
    while error:  # the errors quote the kernel's source too, which holds every one of these words
        messages.append(str(getattr(error, "error_message", error)))
        error = error.__cause__
    assert any(mistake in message for message in messages), messages
