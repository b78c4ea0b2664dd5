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
    Multiplying(area=0.494, promoted_area=0.00285, lone_promoted_area=0.0861, scaled_area=0.11, lone_scaled_area=0.201),
    Dequantizing(
        int4=0.875,
        mxfp4=1.47,
        fp8=1.83,
        int4_for_warp_mma=0.803,
        mxfp4_for_warp_mma=1.2,
        unstaged_scales=0.341,
        lone_rows=0.534,
        lone_rows_for_warp_mma=0.0312,
        area=0.364,
    ),
    Fetching(
        at_128=0.645,
        at_64=0.791,
        at_32=0.862,
        at_16=1.2,
        paired=0.561,
        multicast=0.654,
        multicast_at_32=0.751,
        multicast_at_16=0.81,
        multicast_to_4=0.524,
    ),
    Requesting(at_128=0.763, at_64=0.901, at_32=0.984, at_16=1.56, missed=0.634, streamed=0.103),
    SharedMemory(written=0.122, read=0.456),
    Waiting(barriers=0.107, latency=0.84, held_latency=1.01, misses=0.793),
    Storing(
        tiles=0.202,
        bytes=0.611,
        transposed_bytes=0.808,
        narrow_bytes=0.123,
        partial_sums=0.981,
        staged_bytes=0.107,
        staged_transposed_bytes=0.844,
        unstaged_bytes=1.12,
        unstaged_transposed_bytes=0.146,
        operations=0.0537,
        transposed_operations=0.0908,
        reductions_along_rows=0.495,
        reductions_down_columns=3.63,
    ),
    Traffic(read=0.232, read_again=0.0586, written=0.248, written_at_16=0.107),
    Overheads(
        launches=1.91,
        late_starts=0.219,
        late_reductions=0.00808,
        clusters=0.168,
        tables=2.72,
        ragged_turns=0.115,
        stalls=1.01,
        fixups=0.0677,
        fixup_area=2.0,
        reductions=0.639,
        parts=0.0587,
        partial_megabytes=0.441,
        copies=0.594,
        copied_megabytes=0.793,
    ),
    Power(multiplying=0.252, fetching=0.211, shared_memory=0.0621),
    Factors(shared_port=0.131, grouped_fetch=0.317, exposed_store=0.182, port_byte=0.455, overlap=2.94),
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
