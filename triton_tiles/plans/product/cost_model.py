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
    Requesting,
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
    requesting: Requesting
    shared_memory: SharedMemory
    waiting: Waiting
    storing: Storing
    traffic: Traffic
    overheads: Overheads
    power: Power
    factors: Factors


FITTED = FittedCosts(
    Multiplying(area=0.494, promoted_area=0.00416, lone_promoted_area=0.0877, scaled_area=0.1, lone_scaled_area=0.185),
    Dequantizing(
        int4=0.8,
        mxfp4=1.46,
        fp8=1.81,
        int4_for_warp_mma=0.793,
        mxfp4_for_warp_mma=1.19,
        unstaged_scales=0.348,
        lone_rows=0.532,
        lone_rows_for_warp_mma=0.0339,
        area=0.377,
    ),
    Fetching(
        at_128=0.643,
        at_64=0.79,
        at_32=0.861,
        at_16=1.2,
        paired=0.561,
        multicast=0.652,
        multicast_at_32=0.749,
        multicast_at_16=0.809,
        multicast_to_4=0.521,
    ),
    Requesting(at_128=0.77, at_64=0.902, at_32=0.985, at_16=1.57, missed=0.618, streamed=0.0833),
    SharedMemory(written=0.118, read=0.457),
    Waiting(barriers=0.107, latency=0.836, held_latency=0.938, misses=0.785),
    Storing(
        tiles=0.197,
        bytes=0.62,
        transposed_bytes=0.813,
        narrow_bytes=0.122,
        partial_sums=0.994,
        staged_bytes=0.105,
        staged_transposed_bytes=0.832,
        unstaged_bytes=1.1,
        unstaged_transposed_bytes=0.217,
        operations=0.0578,
        transposed_operations=0.0963,
        reductions_along_rows=0.544,
        reductions_down_columns=3.67,
    ),
    Traffic(read=0.232, read_again=0.0618, written=0.247, written_at_16=0.106),
    Overheads(
        launches=1.93,
        late_starts=0.219,
        late_reductions=0.0168,
        clusters=0.17,
        tables=2.78,
        ragged_turns=0.117,
        stalls=1.01,
        fixups=0.0674,
        fixup_area=1.95,
        reductions=0.631,
        parts=0.0578,
        partial_megabytes=0.438,
        copies=0.595,
        copied_megabytes=0.791,
    ),
    Power(multiplying=0.238, fetching=0.214, shared_memory=0.0571),
    Factors(shared_port=0.133, grouped_fetch=0.32, exposed_store=0.189, port_byte=0.454, overlap=2.95),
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
    requesting = _priced(work.requesting, costs.requesting)
    dequantizing, waits = _priced(work.dequantizing, costs.dequantizing), map(operator.mul, work.waiting, costs.waiting)
    main_loops = work.steps * _norm(_SHARP, *limits, requesting, dequantizing, *waits)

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
