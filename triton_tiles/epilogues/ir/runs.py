"""Reductions over runs of neighbouring columns or rows, written in the three that a program has: sum, amax and amin."""

import math

import numpy as np
import torch

from .primitives import computed_in
from .program import Builder, Output, Program


def reduce_runs(builder: Builder, reduction: str, value: int, length: int) -> int:
    """Any of the store stage's reductions, over each run of `length` columns."""
    dtype = builder.node_of(value).dtype
    if reduction == "mean" and length > 1:
        total = builder.reduce_runs("group_sum", value, length)
        return builder.emit("div", dtype, total, builder.const(length, dtype))
    if reduction == "logsumexp" and length > 1:
        shift = _as_shift(builder, builder.reduce_runs("group_amax", builder.emit("detach", dtype, value), length))
        terms = builder.emit("exp", dtype, builder.emit("sub", dtype, value, repeated(builder, shift, length)))
        total = builder.reduce_runs("group_sum", terms, length)
        return builder.emit("add", dtype, builder.emit("log", dtype, total), shift)
    return builder.reduce_runs(f"group_{reduction}", value, length)


def reduce_rows(builder: Builder, reduction: str, value: int, rows: int) -> int:
    """The same over each block of `rows` rows. The last may be short, so a mean counts them."""
    dtype = builder.node_of(value).dtype

    def over_rows(op: str, terms: int) -> int:
        return builder.emit(f"block_{op}", dtype, terms, parameters=(rows, 1))

    if reduction == "mean":
        return builder.emit("div", dtype, over_rows("sum", value), over_rows("sum", builder.const(1, dtype)))
    if reduction == "logsumexp":
        shift = _as_shift(builder, over_rows("amax", builder.emit("detach", dtype, value)))
        total = over_rows("sum", builder.emit("exp", dtype, builder.emit("sub", dtype, value, shift)))
        return builder.emit("add", dtype, builder.emit("log", dtype, total), shift)
    return over_rows(reduction, value)


def _as_shift(builder: Builder, peak: int) -> int:
    """What to subtract before `exp`. An infinite peak would make NaN of itself."""
    dtype = builder.node_of(peak).dtype
    is_infinite = builder.emit("eq", torch.bool, builder.emit("abs", dtype, peak), builder.const(math.inf, dtype))
    return builder.emit("where", dtype, is_infinite, builder.const(0, dtype), peak)


def with_uniform_results(program: Program) -> Program:
    """Reduce again a result for each block that reads an argument, which for all a program knows varies by row."""
    if all(output.block[0] == 1 or program.is_uniform(output.value, 0) for output in program.outputs):
        return program
    builder = Builder(program.inputs, program.input_widths)

    def uniform(output: Output) -> Output:
        dtype = builder.node_of(output.value).dtype
        wide = builder.cast(output.value, computed_in(dtype) if dtype.is_floating_point else torch.int64)
        return output._replace(value=builder.cast(reduce_rows(builder, "amax", wide, output.block[0]), dtype))

    outputs = builder.inline(program, range(len(program.inputs)))
    return builder.finish(uniform(output) if output.block[0] > 1 else output for output in outputs)


def first_extreme_of_runs(builder: Builder, reduction: str, value: int, length: int) -> tuple[int, int]:
    """The "max" or "min" of each run, and the index of the first element that has it. That one gets the gradient."""
    dtype = builder.node_of(value).dtype
    plain = builder.emit("detach", dtype, value) if dtype.is_floating_point else value
    extreme = repeated(builder, builder.reduce_runs(f"group_a{reduction}", plain, length), length)
    is_nan, is_equal = builder.emit("ne", torch.bool, plain, plain), builder.emit("eq", torch.bool, plain, extreme)
    found = builder.emit("bitwise_or", torch.bool, is_nan, is_equal)
    places = builder.gather([builder.index([], length)], (np.arange(builder.widths[value]) % length).tolist())
    candidates = builder.emit("where", torch.int64, found, places, builder.const(length, torch.int64))
    index = builder.reduce_runs("group_amin", candidates, length)
    is_first = builder.emit("eq", torch.bool, places, repeated(builder, index, length))
    chosen = builder.emit("where", dtype, is_first, value, builder.const(-0.0, dtype))
    return builder.reduce_runs("group_sum", chosen, length), index


def repeated(builder: Builder, value: int, length: int) -> int:
    """The result of each run, in every column of that run."""
    width = builder.widths[value]
    return value if width == 1 else builder.gather([value], (np.arange(width * length) // length).tolist())
