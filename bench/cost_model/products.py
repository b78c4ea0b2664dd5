"""The products that the cost model is fitted to: the suites' kinds of case, at shapes that no suite has."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import cycle, islice
from unittest import mock

import torch
from torch import Tensor

import triton_tiles as tt
from bench.operands import as_epilogue, label, normal
from bench.race import Race
from bench.suites import fused, gemm, grouped, heads, quantized
from bench.timing import Inputs
from triton_tiles.ops.common import launch_cache
from triton_tiles.ops.common.op import Call, job_of
from triton_tiles.ops.product import op
from triton_tiles.plans.job import Job
from triton_tiles.plans.product.plan import main_problem
from triton_tiles.plans.product.problem import Problem
from triton_tiles.runtime.device import Device

SEED = 1  # no suite draws its shapes with it
PLAIN = "plain"

Shape = tuple[int, ...]  # a linear layer's tokens, N and K, after the number of experts if it has any
Draws = Iterator[tuple[Shape, str]]


def _swiglu_gradients(acc: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    sigmoid = gate.sigmoid()
    return acc * up * sigmoid * (1 + gate * (1 - sigmoid)), acc * gate * sigmoid


def _swiglu_backward_race(shape: Shape) -> Race:
    """The heaviest epilogue of a decoder: it loads two tensors, and stores two."""
    m, _, k = shape

    def inputs(device: str) -> Inputs:
        return *gemm.dgrad(shape, torch.bfloat16, device), normal(device, m, k), normal(device, m, k)

    return Race(
        label(*shape),
        inputs=inputs,
        ours=lambda dy, w, *saved: tt.matmul(dy, w, epilogue=as_epilogue(_swiglu_gradients), args=saved),
        reference=lambda dy, w, *saved: _swiglu_gradients(dy @ w, *saved),
        peers={},
    )


def _int4_swiglu_race(shape: Shape) -> Race:
    m, n, k = shape

    def ours(x: Tensor, dense: Tensor, data: Tensor, scales: Tensor) -> Tensor:
        halves = zip(data.chunk(2), scales.chunk(2), strict=True)
        pair = tuple(tt.Quantized(*half, "int4", quantized.BLOCKS["int4"]) for half in halves)
        return tt.linear(x, pair, epilogue=tt.epilogues.swiglu)

    def reference(x: Tensor, dense: Tensor, *_: Tensor) -> Tensor:
        gate, up = (x @ dense.mT).chunk(2, -1)
        return gate * gate.sigmoid() * up

    return replace(quantized.weight_only_race((m, 2 * n, k), "int4"), ours=ours, reference=reference)


def _grouped_race(shape: Shape, name: str) -> Race:
    experts, tokens, n, k = shape
    return grouped.product_race(grouped.Model("", "", experts, 1, n, k), tokens, "down", name)


_LAYOUTS = [layout.__name__ for layout in gemm.LAYOUTS]
KINDS: dict[str, Callable[..., Race]] = {
    **{layout.__name__: partial(gemm.product, operands=layout) for layout in gemm.LAYOUTS},
    **{fusion.name: partial(fused.race, fusion, backward=False) for fusion in fused.FUSIONS},
    "rotary": partial(heads.race, size=128, normalizes=False, backward=False),
    "swiglu backward": _swiglu_backward_race,
    **{format: partial(quantized.weight_only_race, format=format) for format in quantized.BLOCKS},
    "int4 swiglu": _int4_swiglu_race,
    "fp8 operands": partial(gemm.fp8_product, fast=False),
    "fp8 operands, fast": partial(gemm.fp8_product, fast=True),
    "int8": gemm.int8_product,
    "block fp8": quantized.block_fp8_race,
    **{f"grouped {name}": partial(_grouped_race, name=name) for name in _LAYOUTS},
}


class _NotLaunchedError(Exception):
    pass


@dataclass(frozen=True)
class Product:
    """One of the `KINDS` at a shape. A fit is judged on each of the `FAMILIES` by itself."""

    shape: Shape
    kind: str
    device: Device
    family: str = PLAIN

    @cached_property
    def race(self) -> Race:
        return KINDS[self.kind](self.shape)

    def call(self, inputs: Inputs) -> Call:
        """What the public function hands to the op, so that the job is the one that a user's call makes."""
        with (
            mock.patch.object(launch_cache, "signature", return_value=(None, [])),  # or it would hand on descriptions
            mock.patch.object(op.gemm, "executable", side_effect=_NotLaunchedError) as executable,
        ):
            try:
                tt.explain(self.race.ours, *inputs)
            except _NotLaunchedError:
                return executable.call_args.args[0]
        raise ValueError(f"{self.kind} launches no product")

    @cached_property
    def job(self) -> Job:
        return job_of(self.call(self.race.inputs("meta")), None)._replace(device=self.device)

    @cached_property
    def problem(self) -> Problem:
        problem = main_problem(self.job)
        assert problem is not None
        return problem


def _size(draw: random.Random, least: int, most: int, step: int = 1) -> int:
    """Even in the logarithm."""
    return step * round(least * (most / least) ** draw.random() / step)


def _weight(draw: random.Random, step: int = 128, least: int = 1024, most: int = 12288) -> tuple[int, int]:
    return _size(draw, least, most, step), _size(draw, least, most, step)


def _plain(draw: random.Random, count: int) -> Draws:
    """Mid-sized, except that one in five has up to 256 tokens, and one in five has 8,192 to 16,384."""
    for (m, n, k), layout, size in zip(gemm.mid_sized_shapes(count, SEED), cycle(_LAYOUTS), cycle("mmsml")):
        m = {"s": round(2 ** draw.uniform(0, 8)), "m": m, "l": 1024 * draw.randint(8, 16)}[size]
        yield (m, n, k), "forward" if size == "s" else layout


def _few_tokens(draw: random.Random, count: int) -> Draws:
    for kind, step in islice(zip(cycle(["forward", "dgrad", "forward"]), cycle([128, 8])), count):
        yield (_size(draw, 50, 130), *_weight(draw, step)), kind


def _small_gradients(draw: random.Random, count: int) -> Draws:
    """Of small weights, except that one in three is of a large one and few tokens."""
    for is_small, step in islice(zip(cycle([True, True, False]), cycle([128, 8])), count):
        if is_small:
            yield (_size(draw, 512, 16384), *_weight(draw, step, 256, 2048)), "wgrad"
        else:
            yield (_size(draw, 50, 300), *_weight(draw, step, most=8192)), "wgrad"


def _layers(kinds: Sequence[str], fewest: int, most: int, draw: random.Random, count: int) -> Draws:
    """With widths as models have them."""
    for kind in islice(cycle(kinds), count):
        yield (_size(draw, fewest, most), *_weight(draw, most=8192)), kind


def _quantised(kinds: Sequence[str], fewest: int, most: int, draw: random.Random, count: int) -> Draws:
    """Up to the weights of the largest models, which are those that people quantise."""
    for kind, step in islice(zip(cycle(kinds), cycle([512, 256, 512, 128, 512])), count):
        narrow = _size(draw, 1024, 8192, step)
        n, k = draw.sample([narrow, _size(draw, narrow // 2, 4 * narrow, step)], 2)
        yield (_size(draw, fewest, most), n, k), kind


def _grouped(draw: random.Random, count: int) -> Draws:
    for layout in islice(cycle(_LAYOUTS), count):
        experts = draw.choice([8, 16, 32, 64])
        yield (experts, experts * _size(draw, 4, 1024), *_weight(draw, least=512, most=3072)), f"grouped {layout}"


FAMILIES: dict[str, Callable[[random.Random, int], Draws]] = {
    PLAIN: _plain,
    "few-tokens": _few_tokens,
    "decoding": partial(_layers, ["forward"], 1, 64),
    "small-gradients": _small_gradients,
    "activations": partial(_layers, ["bias+gelu", "swiglu", "rotary"], 300, 8192),
    "loading-epilogues": partial(_layers, ["residual+squares", "swiglu backward", "bias+silu+residual"], 300, 8192),
    "quantised": partial(_quantised, list(quantized.BLOCKS), 17, 1024),
    "quantised-decoding": partial(_quantised, [*quantized.BLOCKS, "int4 swiglu"], 1, 16),
    "eight-bit": partial(_layers, ["fp8 operands", "fp8 operands, fast", "int8"], 64, 8192),
    "block-fp8": partial(_layers, ["block fp8"], 32, 8192),
    "grouped": _grouped,
}


def products(count: int, device: Device, families: Sequence[str] = tuple(FAMILIES)) -> list[Product]:
    """So many of each family. They take turns, so that a run that is cut short has some of each."""
    each = [
        [Product(shape, kind, device, family) for shape, kind in FAMILIES[family](random.Random(_seed(family)), count)]
        for family in dict.fromkeys(families)
    ]
    return [product for turn in zip(*each, strict=True) for product in turn]


def _seed(family: str) -> int | str:
    return SEED if family == PLAIN else family
