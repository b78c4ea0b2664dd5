"""What the tests share: the device, the tolerance, and operands in awkward places."""

import contextlib
import math
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
HAS_HOPPER = HAS_GPU and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)
DEVICE = "cuda" if HAS_GPU else "cpu"
BOTH_KERNELS = pytest.mark.parametrize(
    ("dtype", "kernel"), [(torch.bfloat16, "hopper_gemm"), (torch.float64, "portable_gemm")]
)


def assert_accurate(ours, exact, torchs=None, *, roundings=1):
    """Against `exact`, computed in fp64, our worst error is at most twice torch's own plus one rounding.

    `torchs` is torch's result in our dtype; without it, `exact` rounded once stands in. NaN and Inf must sit where
    torch has them. Integer and bool results must be equal.
    """
    torchs = exact.to(ours.dtype) if torchs is None else torchs
    assert (ours.shape, ours.dtype) == (torchs.shape, torchs.dtype)
    if not ours.is_floating_point():
        assert torch.equal(ours, torchs)
        return
    kind = torch.finfo(ours.dtype)
    ours, exact, torchs = (tensor.detach().double() for tensor in (ours, exact, torchs))
    finite = torchs.isfinite()
    assert torch.equal(ours.isfinite(), finite), f"{(ours.isfinite() != finite).sum()} NaN or Inf are misplaced"
    torch.testing.assert_close(ours[~finite], torchs[~finite], rtol=0, atol=0, equal_nan=True)
    finite &= exact.isfinite()
    if not finite.any():
        return
    ours, exact, torchs = ours[finite], exact[finite], torchs[finite]
    # An fp64 reference is no better than the result that it judges, so it cannot measure torch's error.
    rounding = max(kind.eps, 2.0**-46) * max(exact.abs().max().item(), kind.tiny)
    error, allowed = (ours - exact).abs().max().item(), 2 * (torchs - exact).abs().max().item() + roundings * rounding
    assert error <= allowed, f"the error is {error:.3g}, and {allowed:.3g} is allowed"


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def widened(value):
    """Floating tensors in fp64, as new leaves; anything else as it is."""
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().double().requires_grad_(value.requires_grad)
    return value


def assert_matches(ours, reference, *inputs, roundings=1):
    """Two functions agree on `inputs`: in every result, and in the gradient of every input that requires one."""
    wide = [widened(value) for value in inputs]
    runs = [as_tuple(ours(*inputs)), as_tuple(reference(*wide)), as_tuple(reference(*inputs))]
    for found, exact, torchs in zip(*runs, strict=True):
        assert_accurate(found, exact, torchs, roundings=roundings)

    seeds = {index: quarters(*result.shape).to(result) for index, result in enumerate(runs[2]) if result.requires_grad}
    if not seeds:
        return
    gradients = [
        torch.autograd.grad(
            [results[index] for index in seeds],
            [value for value in values if getattr(value, "requires_grad", False)],
            [seed.to(results[index].dtype) for index, seed in seeds.items()],
            materialize_grads=True,
        )
        for results, values in zip(runs, (inputs, wide, inputs), strict=True)
    ]
    for found, exact, torchs in zip(*gradients, strict=True):
        assert_accurate(found, exact, torchs, roundings=roundings)


def randn(*shape, dtype=torch.float32, grad=False, device=DEVICE):
    """Drawn on the CPU, so that every machine tests the same values."""
    return torch.randn(shape, dtype=dtype).to(device).requires_grad_(grad)


def quarters(*shape, dtype=torch.float32, grad=False, device=DEVICE):
    """Multiples of 1/4 in [-1, 1]. Their products add up exactly in any order, so no error hides behind rounding."""
    return (torch.randint(-4, 5, shape).to(device, dtype) / 4).requires_grad_(grad)


def laid_out(layout, tensor):
    """The same values in a matrix, or a batch of them, that is row-major ("n") or column-major ("t")."""
    return tensor.contiguous() if layout == "n" else tensor.mT.contiguous().mT


def surrounded(tensor, margin=8, fill=math.nan):
    """The same values in the middle of a larger tensor that holds `fill`, which is the result's `_base`."""
    frame = tensor.new_full([size + 2 * margin for size in tensor.shape], fill)
    inside = frame[tuple(slice(margin, margin + size) for size in tensor.shape)]
    return inside.copy_(tensor.detach())


def kernels_of(plans):
    """The names of the kernels that some plans launch, in order."""
    return [launch.kernel.__name__ for plan in plans for launch in plan.launches]


@contextlib.contextmanager
def recording(rehearsals=False):
    """Yields a list of every plan that the process runs meanwhile. On a GPU, a model's first call is rehearsed."""
    from triton_tiles.runtime.execution import observing

    plans = []
    with observing(lambda executable: plans.append(executable.plan), rehearsals):
        yield plans


def without_launch_cache():
    """Every call inside is planned anew, as if it were the first, and leaves nothing behind."""
    from triton_tiles.ops.common import launch_cache

    return mock.patch.multiple(launch_cache, find=lambda key: None, keep=lambda key, entry: entry)


@contextlib.contextmanager
def planning_for(arch):
    """Calls on CPU tensors are planned for a GPU and launch nothing. Yields their plans; results hold garbage."""
    from triton_tiles.ops.common import op as fused
    from triton_tiles.runtime import device, execution

    with (
        mock.patch.object(fused, "describe_device", return_value=device.TARGETS[arch]),
        without_launch_cache(),
        mock.patch.object(execution, "interpret"),
        recording() as plans,
    ):
        yield plans


@contextlib.contextmanager
def configured(config, poisons=True):
    """Every product uses this configuration, and finds NaN in its results and workspaces, so a gap shows."""
    from triton_tiles.plans.product import backends, plan
    from triton_tiles.runtime import instructions, launcher

    def poisoned(allocate, *args, **kwargs):
        buffer = allocate(*args, **kwargs)
        return buffer.fill_(math.nan if buffer.is_floating_point() else 113) if poisons else buffer

    with (
        mock.patch.object(plan, "choose", lambda device, problem, _: backends.choose(device, problem, config)),
        without_launch_cache(),
        mock.patch.object(torch, "empty_strided", partial(poisoned, torch.empty_strided)),
        mock.patch.object(instructions, "POOLED_BYTES", 0),
        mock.patch.object(launcher, "_allocate", partial(poisoned, launcher._allocate)),
    ):
        yield


@contextlib.contextmanager
def launching(kernel):
    """On a Hopper GPU, the products inside must run on `kernel`. Anywhere else there is only the portable one."""
    with recording() as plans:
        yield
    products = {name for name in kernels_of(plans) if name.endswith("_gemm")}
    assert products == {kernel if HAS_HOPPER else "portable_gemm"}


def run_script(script, *arguments):
    """In a fresh process, which must succeed. Returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    process = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr[-4000:]
    return process.stdout
