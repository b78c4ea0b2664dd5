"""The `triton-tiles` command."""

import argparse
import os
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

_TYPES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "fp64": "float64",
    "fp8": "float8_e4m3fn",
    "int8": "int8",
}
_CARDS = ("sm_80", "sm_90", "sm_100", "gfx942")  # the runtime's TARGETS, which it would take torch to import
_LARGEST_SIZE = 2**28  # so that the bytes of any matrix can be counted in 64 bits


def _microseconds(contenders: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Sustained and interleaved, because a power-limited card runs a short burst at clocks that it cannot hold."""
    from triton.testing import do_bench_cudagraph

    rounds = [{name: do_bench_cudagraph(call, rep=20) for name, call in contenders.items()} for _ in range(3)]
    return {name: 1e3 * statistics.median(times[name] for times in rounds) for name in contenders}


def demo() -> int:
    """A linear layer, bare and with an epilogue, checked against torch in fp64 and, on a GPU, timed beside torch."""
    import torch
    import torch.nn.functional as F
    from rich.console import Console
    from rich.table import Table

    import triton_tiles as tt

    @tt.epilogue
    def gelu_and_residual(acc: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        return F.gelu(acc) + residual

    on_gpu = torch.cuda.is_available()
    m, n, k = (16384, 3072, 768) if on_gpu else (100, 96, 80)
    torch.manual_seed(0)
    drawn = torch.randn(m, k), torch.randn(n, k) / k**0.5, torch.randn(n), torch.randn(m, n)
    tensors = [tensor.to("cuda" if on_gpu else "cpu", torch.bfloat16) for tensor in drawn]
    layers: dict[str, tuple[Callable[..., torch.Tensor], Callable[..., torch.Tensor]]] = {
        "linear": (lambda x, w, b, r: tt.linear(x, w, b), lambda x, w, b, r: F.linear(x, w, b)),
        "linear, GELU, residual": (
            lambda x, w, b, r: tt.linear(x, w, b, epilogue=gelu_and_residual, args=(r,)),
            lambda x, w, b, r: gelu_and_residual(F.linear(x, w, b), r),
        ),
    }

    console = Console(highlight=False)
    place = torch.cuda.get_device_name() if on_gpu else "the CPU, in Triton's interpreter"
    console.print(f"M×N×K = {m}×{n}×{k} in bf16, on {place}. Errors are against fp64.")
    table = Table("Layer", "Our error", "torch's error", "Check", *(["Ours", "torch", "Speed-up"] if on_gpu else []))
    passed = []
    for name, (ours, torchs) in layers.items():
        truth = torchs(*(tensor.double() for tensor in tensors))
        errors = [float((layer(*tensors) - truth).norm() / truth.norm()) for layer in (ours, torchs)]
        passed.append(errors[0] <= 2 * errors[1])
        row = [name, *(f"{error:.1e}" for error in errors), "passed" if passed[-1] else "FAILED"]
        if on_gpu:
            times = _microseconds({"ours": partial(ours, *tensors), "torch": partial(torchs, *tensors)})
            row += [f"{times['ours']:.0f} µs", f"{times['torch']:.0f} µs", f"{times['torch'] / times['ours']:.2f}×"]
        table.add_row(*row)
    console.print(table)
    if not on_gpu:
        console.print("The interpreter runs the real kernel, slowly. With a GPU, this also times it beside torch.")
    return 0 if all(passed) else 1


def _explain(options: argparse.Namespace) -> int:
    import torch
    from rich.console import Console

    from .inspection.product import ProductExplanation

    if options.picture and not find_spec("matplotlib"):
        raise ValueError("--picture needs matplotlib: pip install matplotlib")
    dtype = getattr(torch, _TYPES[options.dtype])
    product = ProductExplanation(options.M, options.N, options.K, dtype, options.layout, options.card)
    Console().print(product.explanation)
    print(*product.notes(), sep="\n")
    if options.picture:
        if (model := product.accumulator()) is None:
            raise ValueError(f"--picture: no lane model shows this product's accumulator on {options.card}")
        png = model.draw()._repr_png_()
        with options.picture.open("xb") as file:
            file.write(png)
        print(f"Picture: the first accumulator above, saved as {options.picture}.")
    return 0


def _size(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _LARGEST_SIZE):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {_LARGEST_SIZE:,}, not {text!r}")
    return int(text)


def _png(text: str) -> Path:
    if (path := Path(text)).suffix.lower() != ".png":
        raise argparse.ArgumentTypeError(f"must end in .png, not {text!r}")
    if os.path.lexists(path):
        raise argparse.ArgumentTypeError(f"{text!r} exists already, and is never overwritten")
    if not os.path.isdir(path.parent):
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r}")
    return path


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="triton-tiles", description="Tiled Triton kernels for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="check a linear layer against torch, and on a GPU time it")
    explain = commands.add_parser("explain", help="show the plan for an M×K matrix times a K×N one; needs no GPU")
    add = explain.add_argument
    for name in "MNK":
        add(name, type=_size)
    add("--dtype", choices=_TYPES, default="bf16", help="of the operands (default: bf16)")
    layouts = "of A and of B (default: row column, as in x @ W.T)"
    add("--layout", nargs=2, choices=("row", "column"), default=("row", "column"), help=layouts)
    add("--card", choices=_CARDS, default="sm_90", help="an A100, an H100 (the default), a B200 or an MI300X")
    add("--picture", type=_png, metavar="FILE.png", help="draw which thread holds each accumulator, in a new file")
    options = parser.parse_args(arguments)
    if options.command == "demo":
        return demo()
    try:
        return _explain(options)
    except (OSError, TypeError, ValueError) as error:
        explain.error(str(error))
