"""The Hopper kernel's operands as panels: their descriptors, and how many bytes of them a stage takes."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ...kernels.gemm.pipeline import Link, Multicast, Panel
from ...runtime.plan import Descriptor, Int, ParameterName, map_leaves
from ..strided import Strided, ceil_div
from .problem import Problem
from .sm90_config import TRIMMED_BLOCK, WIDTH_STEP, HopperConfig

_Terms = Sequence[Sequence[Any]]  # each term's operands, which are (*batch, M or N, K) or absent


def sides(problem: Problem, config: HopperConfig) -> tuple[_Terms, _Terms]:
    """The operands along the tile's rows, and those along its columns."""
    a = [[problem.a], *([term.a] for term in problem.later)]
    b = [[b and b.transposed() for b in bs] for bs in (problem.bs, *(term.bs for term in problem.later))]
    return (b, a) if config.swapped else (a, b)


def is_k_major(terms: _Terms) -> bool:
    return all(operand.suits_tma for operand in terms[0])


def trimmed_width(problem: Problem, config: HopperConfig) -> Int | None:
    """The columns in use, where the kernel takes them at run time. Other operands' rows would lose their alignment."""
    return Int(config.columns, WIDTH_STEP) if config.inline_ptx and config.swapped and problem.a.suits_tma else None


def k_ends(problem: Problem, depth: int) -> list[int]:
    """Where each term ends along K. The next one starts with a new step."""
    return list(itertools.accumulate(ceil_div(k, depth) * depth for k in problem.depths))


def make_panels(problem: Problem, config: HopperConfig) -> tuple[Panel, Int, tuple[Panel, ...]]:
    """The panel of A, how much the pipeline loads, and the panels of B.

    In inline PTX that amount is a stage's bytes, and otherwise the quarters of A's rows.
    """
    (down, across), depth, rows = sides(problem, config), config.tile(problem)[2], config.rows
    ends, quarters = k_ends(problem, depth), 4
    if is_k_major(down) and not config.swapped:
        quarters = min(ceil_div(4 * problem.a.shape[-2], rows), 4)
    a = make_panel(down, ends, 0, rows, depth, rows * (quarters % 4) // 4)
    if config.inline_ptx:
        stage_bytes = (rows * quarters // 4 + config.columns) * config.step_bytes(problem)
        return a, Int(stage_bytes), (_whole_panel(problem, config, across, ends),)
    if len(across[0]) > 1 and len(config.panel_widths) > 1:
        raise ValueError(f"a pair of weights shares one panel, so it cannot have {config.columns} columns")
    spans = zip(itertools.accumulate(config.panel_widths, initial=0), config.panel_widths, strict=False)
    return a, Int(quarters), tuple(make_panel(across, ends, start, width, depth) for start, width in spans)


def make_panel(terms: _Terms, ends: list[int], start: int, width: int, depth: int, rows_moved: int = 0) -> Panel:
    """A panel of each term's operands, which share the `width`."""
    share, k_major = width // len(terms[0]), is_k_major(terms)

    def described(x: Strided) -> Descriptor:
        descriptor = x.descriptor(share, depth) if k_major else x.transposed().descriptor(depth, share)
        return replace(descriptor, rounds_to_tf32=x.dtype == torch.float32, rows_moved=rows_moved or None)

    first, *later = (tuple(described(x or next(filter(None, term))) for x in term) for term in terms)
    links = zip(ends, later, (tuple(x is None for x in term) for term in terms[1:]), strict=False)
    return Panel(first, k_major, start, width, tuple(Link(Int(k, 16), blocks, absent) for k, blocks, absent in links))


def _whole_panel(problem: Problem, config: HopperConfig, terms: _Terms, ends: list[int]) -> Panel:
    """One panel as wide as the tile. A block is a power of two, so it may take several."""
    is_one_box = is_k_major(terms) and len(terms[0]) == 1
    block = TRIMMED_BLOCK if is_one_box else config.panel_widths[-1]
    panel = make_panel(terms, ends, 0, block, config.tile(problem)[2], config.columns * is_one_box)
    if config.multicast:
        panel = map_leaves(lambda x: Multicast(x, ParameterName()) if isinstance(x, Descriptor) else x, panel)
    return panel._replace(width=config.compiled_columns, trimmed_width=trimmed_width(problem, config))
