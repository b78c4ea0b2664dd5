"""Estimates the time of a configuration of the Hopper kernel, by putting a price on each count of its workload."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from ...runtime.device import Device
from .problem import Problem
from .sm90.config import HopperConfig
from .sm90.counts import (
    Dequantizing,
    Fetching,
    Multiplying,
    Overheads,
    SharedMemory,
    Storing,
    Traffic,
    Waiting,
    Workload,
)
from .sm90.workload import workload

_SHARP = 16  # the order of a norm that is nearly the maximum


class Power(NamedTuple):
    """A busy card lowers its clock. These shares of the average multiprocessor's work are added to the time."""

    multiplying: float
    fetching: float
    shared_memory: float


class Factors(NamedTuple):
    shared_port: float  # how much longer a fetch takes where `is_crowded`
    grouped_fetch: float  # and where `is_grouped`
    exposed_store: float  # the share of a ping-pong's store that delays the other consumer
    port_byte: float  # microseconds for which one of a ping-pong's `moved_bytes` keeps the other's fetches waiting
    overlap: float  # the order of the norm in which the programs' time and the memory's blend


class FittedCosts(NamedTuple):
    """Microseconds for one of each count, and some ratios. `python -m bench.cost_model` fits them to timings."""

    multiplying: Multiplying
    dequantizing: Dequantizing
    fetching: Fetching
    shared_memory: SharedMemory
    waiting: Waiting
    storing: Storing
    traffic: Traffic
    overheads: Overheads
    power: Power
    factors: Factors


FITTED = FittedCosts(
    Multiplying(
        area=0.532,
        promoted_area=0.00707,
        lone_promoted_area=0.0998,
        scaled_area=0.13,
        lone_scaled_area=0.239,
    ),
    Dequantizing(
        int4=0.899,
        mxfp4=1.51,
        fp8=1.96,
        int4_for_warp_mma=0.948,
        mxfp4_for_warp_mma=1.26,
        unstaged_scales=0.366,
        lone_rows=0.692,
        area=0.394,
    ),
    Fetching(at_128=0.716, at_64=0.852, at_32=0.9, at_16=1.35, paired=0.556, multicast=0.745, multicast_at_16=0.802),
    SharedMemory(written=0.26, read=0.405),
    Waiting(barriers=0.125, latency=0.924, held_latency=1.09),
    Storing(
        tiles=0.15,
        bytes=0.758,
        transposed_bytes=0.92,
        partial_sums=0.941,
        staged_bytes=0.0987,
        staged_transposed_bytes=0.829,
        unstaged_bytes=1.33,
        unstaged_transposed_bytes=3.0,
        operations=0.0518,
        transposed_operations=0.112,
        reductions_along_rows=0.693,
        reductions_down_columns=3.56,
    ),
    Traffic(read=0.238, read_again=0.0591, written=0.232, written_at_16=0.105),
    Overheads(
        launches=1.73,
        late_starts=0.377,
        late_reductions=0.646,
        clusters=0.243,
        tables=3.23,
        ragged_turns=0.165,
        stalls=0.635,
        fixups=0.155,
        fixup_area=2.32,
        reductions=0.405,
        parts=0.177,
        partial_megabytes=0.371,
        copies=0.598,
        copied_megabytes=0.779,
    ),
    Power(multiplying=0.141, fetching=0.226, shared_memory=0.0381),
    Factors(shared_port=0.188, grouped_fetch=0.218, exposed_store=0.197, port_byte=0.477, overlap=3.47),
)


def estimate(device: Device, problem: Problem, config: HopperConfig, costs: FittedCosts = FITTED) -> float:
    """Microseconds, for all of the configuration's launches."""
    if not config.tail:
        return microseconds(workload(device, problem, config), costs)
    start, tail = config.tail
    time = estimate(device, problem.rows(0, start), config._replace(tail=None), costs)
    return time + estimate(device, problem.rows(start, problem.mnk[0] - start), tail, costs)


def microseconds(work: Workload, costs: FittedCosts) -> float:
    """It is only arithmetic, so that the fit can pass an array for each count."""
    factors = costs.factors
    multiplying = _priced(work.multiplying, costs.multiplying)
    fetching = _priced(work.fetching, costs.fetching) * (1 + factors.shared_port * work.is_crowded)
    fetching *= 1 + factors.grouped_fetch * work.is_grouped
    limits = multiplying, fetching, _priced(work.shared_memory, costs.shared_memory)
    dequantizing, waits = _priced(work.dequantizing, costs.dequantizing), map(operator.mul, work.waiting, costs.waiting)
    main_loops = work.steps * _norm(_SHARP, *limits, dequantizing, *waits)

    store = _priced(work.storing, costs.storing)
    in_turn = main_loops + work.tiles * store
    port = work.steps * fetching + (work.tiles - 1) * work.storing.moved_bytes * factors.port_byte
    overlapped = _norm(_SHARP, main_loops, port, in_turn / 2) + store * (1 + factors.exposed_store * (work.tiles - 1))
    programs = work.is_ping_pong * overlapped + (1 - work.is_ping_pong) * in_turn
    programs += work.mean_steps * _priced(limits, costs.power)

    # A last wave of few programs cannot use the memory's bandwidth, however short of it the earlier waves were.
    memory, (of_programs, of_memory) = _priced(work.traffic, costs.traffic), work.last_wave
    earlier = _norm(factors.overlap, programs * (1 - of_programs), memory * (1 - of_memory))
    last = _norm(factors.overlap, programs * of_programs, memory * of_memory)
    return _priced(work.overheads, costs.overheads) + earlier + last


def _priced(counts: Sequence[float], prices: Sequence[float]) -> float:
    return sum(map(operator.mul, counts, prices))


def _norm(order: float, *times: float) -> float:
    return sum(time**order for time in times) ** (1 / order)
