"""Gives a program results and inputs in e4m3 with a scale for each block, as an fp8 product's operands are stored."""

import functools

import torch

from .program import Builder, Output, Program

E4M3_MAX = torch.finfo(torch.float8_e4m3fn).max
LEAST_SCALE = 2.0**-60  # so that the product of two scales is a normal fp32 number

# For each orientation: whether a block runs down the rows, whether it runs along them, and whether the data and the
# scales are transposed. An activation's scales for one step of a product's K lie side by side.
_ORIENTATIONS = {
    "rows": (False, True, False, True),
    "columns": (True, False, True, False),
    "blocks": (True, True, False, False),
    "transposed_blocks": (True, True, True, True),
}


@functools.lru_cache(4096)
def with_fp8_results(program: Program, output: int, orientations: tuple[str, ...], block: int = 128) -> Program:
    """With result number `output` replaced by e4m3 data and fp32 scales for each of the `orientations`.

    All results keep the axes of the (M, N) value, and data times scale restores it. A last block may be short.

    | Orientation         | Block  | Contiguous in the data | Scales                          |
    | "rows"              | 1 by B | N                      | (M, N / B), with M contiguous   |
    | "columns"           | B by 1 | M                      | (M / B, N)                      |
    | "blocks"            | B by B | N                      | (M / B, N / B)                  |
    | "transposed_blocks" | B by B | M                      | the same, with M / B contiguous |
    """
    replaced = program.outputs[output]
    if replaced.reduction or program.widths[replaced.value] != max(program.group, 1):
        raise ValueError(f"result {output} is reduced or narrower than its group, and only a full one is cast to fp8")
    builder = Builder(program.inputs, program.input_widths)
    outputs = builder.inline(program, range(len(program.inputs)))
    value, results = builder.cast(outputs[output].value, torch.float32), []
    for orientation in orientations:
        has_rows, has_columns, transposes_data, transposes_scales = _ORIENTATIONS[orientation]
        shape = (block if has_rows else 1, block if has_columns else 1)
        scale = _scale(builder, value, shape)
        data = builder.emit("div", torch.float32, value, scale)
        results.append(Output(data, torch.float8_e4m3fn, transposed=transposes_data))
        results.append(Output(scale, torch.float32, block=shape, transposed=transposes_scales))
    return builder.finish([*outputs[:output], *results, *outputs[output:][1:]])


@functools.lru_cache(4096)
def with_fp8_input(program: Program, index: int, block: int = 128) -> Program:
    """With input `index` replaced by the two results of the orientation "rows". It has no groups of columns."""
    if program.group:
        raise ValueError(f"a program over groups of {program.group} columns cannot take an input with block scales")
    builder = Builder([*program.inputs[:index], torch.float32, torch.float32, *program.inputs[index:][1:]])
    scale = builder.emit("block_input", torch.float32, index + 1, parameters=(1, block))
    restored = builder.emit("mul", torch.float32, index, scale)
    return builder.finish(builder.inline(program, [*range(index), restored, *range(index + 2, len(builder.inputs))]))


def _scale(builder: Builder, value: int, block: tuple[int, int]) -> int:
    """The least power of two that brings a block within e4m3's range."""
    dtype = torch.float32
    magnitude = builder.emit("abs", dtype, builder.emit("detach", dtype, value))
    largest = builder.emit("block_amax", dtype, magnitude, parameters=block)
    ratio = builder.emit("mul", dtype, largest, builder.const(1 / E4M3_MAX, dtype))
    floored = builder.emit("maximum", dtype, ratio, builder.const(LEAST_SCALE, dtype))
    return builder.emit("next_power_of_2", dtype, floored)
