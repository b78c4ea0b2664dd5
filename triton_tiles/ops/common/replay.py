"""Records a function that only calls ops and takes views, and from then on runs its launches in one call.

A recording serves a range of batch sizes and lengths. Once lengths are seen to vary, the neighbouring ranges are
recorded and their kernels compiled, so that training does not stall later.
"""

import contextlib
import contextvars
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from operator import is_
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...plans.strided import Strided
from ...runtime.execution import NO_SIZES, LaunchList, Sizes
from ...runtime.precompile import compile_kernels_of
from ...runtime.sizes import Monomial, Symbols
from ...tuning import tuner
from . import launch_cache
from .described import LaunchListBuilder, NeedsData, describe
from .token_axes import MOST_TOKENS_PLANNED_EXACTLY, OCTAVES, most_tokens, ranges_near, symbolic_layout, top_of_octave
from .torch_private import PLAIN_TYPES, can_skip_dispatcher, guard_on, is_plain_eager, sm_carve_out, tf32_is_allowed

RANGES_PREPARED = 8  # on either side: from a quarter of the tokens to four times as many
PREPARED_DEVICES = {"cuda"}  # any other has nothing to compile
_CALLS_KEPT, _PASSES_KEPT = 4, 128

Function = Callable[[list[Any]], list[Any]]  # from tensors to tensors and constants
_Input = tuple[Strided, torch.device]

_by_octaves = contextvars.ContextVar("by_octaves", default=False)
_constants = contextvars.ContextVar[Collection[int]]("constants", default=())


@contextlib.contextmanager
def preparing_all_lengths() -> Iterator[None]:
    """For a caller whose lengths may be any. A range is an octave, and a pass's first call compiles for all of them."""
    token = _by_octaves.set(True)
    try:
        yield
    finally:
        _by_octaves.reset(token)


@contextlib.contextmanager
def holding_constant(storages: Collection[int]) -> Iterator[None]:
    """Promise that no work that is queued inside, or may overlap with it, writes the storages at these addresses.

    A product may then load such weights while the kernels before it still run.
    """
    token = _constants.set(storages)
    try:
        yield
    finally:
        _constants.reset(token)


def _constant_places(tensors: Sequence[Any]) -> tuple[int, ...]:
    if not (storages := _constants.get()):
        return ()
    plain = [(place, x) for place, x in enumerate(tensors) if type(x) in PLAIN_TYPES]
    return tuple(place for place, x in plain if x.untyped_storage().data_ptr() in storages)


def replay(
    purpose: Hashable,
    function: Function,
    tensors: list[Any],
    leading: tuple[int, ...] = (),
    with_tokens: Mapping[int, int] = MappingProxyType({}),
) -> list[Any]:
    """`function(tensors)`. The list may hold None, and is used up.

    `purpose` must decide the function, which may hold no tensor and no size that depends on the tokens. `leading` is
    the tokens, or the batch size and the length, and `with_tokens` has the places of the tensors with such axes,
    each with the axis that is likeliest to hold the length.
    """
    if tuner.open_blocks or not is_plain_eager():
        return function(tensors)
    settings = leading, _constant_places(tensors), sm_carve_out(), tf32_is_allowed(), _by_octaves.get()
    calls = launch_cache.find((replay, purpose)) or ()
    for call in calls:
        if call.settings == settings and call.is_like(tensors):
            break
    else:
        if not can_skip_dispatcher(x for x in tensors if x is not None):
            return function(tensors)
        call = _KnownCall(tensors, settings, *_launches_for(purpose, function, tensors, settings, with_tokens))
        launch_cache.keep((replay, purpose), (call, *calls[: _CALLS_KEPT - 1]))
    return call.launches.run(tensors, call.sizes) if call.launches else function(tensors)


def record(function: Function, tensors: Sequence[Tensor]) -> LaunchList | None:
    """The function's launches for tensors just like these, unless it needs torch to compute or copy something."""
    return _Pass(function, [_input(slot, x) for slot, x in enumerate(tensors)]).record(1, 1, 0).launches


class _KnownCall:
    """A recent call, with a quick way to tell whether another is like it in all but its addresses and values."""

    def __init__(self, tensors: list[Any], settings: Any, launches: LaunchList | None, sizes: Sizes) -> None:
        self.settings, self.launches, self.sizes, self._count = settings, launches, sizes, len(tensors)
        first = {id(None): len(tensors)}  # torch's guard takes each tensor only once
        places = [first.setdefault(id(x), place) for place, x in enumerate(tensors)]
        self._distinct = [place for place, same in enumerate(places) if same == place]
        self._repeats = [place for place, same in enumerate(places) if same != place]
        self._originals = [places[place] for place in self._repeats]
        distinct = [tensors[place] for place in self._distinct]
        self._guard, self._alignments = guard_on(distinct), _alignments(distinct)

    def is_like(self, tensors: list[Any]) -> bool:
        if len(tensors) != self._count:
            return False
        if self._repeats:
            at = [*tensors, None].__getitem__
            if not all(map(is_, map(at, self._repeats), map(at, self._originals))):
                return False
            tensors = [*map(at, self._distinct)]
        return self._guard(*tensors) and _alignments(tensors) == self._alignments


def _alignments(tensors: Sequence[Tensor]) -> list[int]:
    return [address & 15 for address in map(Tensor.data_ptr, tensors)]


class _Recording(NamedTuple):
    symbols: Symbols
    launches: LaunchList | None  # None if the function needs torch to compute or copy something


class _Pass:
    """A function and its recordings, by the top of their range of tokens. Its `inputs` have monomials for those."""

    def __init__(self, function: Function, inputs: Sequence[_Input | None], settings: Any = None) -> None:
        self._function, self._inputs, self.settings = function, inputs, settings
        self.device = next(x[1] for x in inputs if x)
        self.recordings: dict[int, list[_Recording]] = {}
        self.latest = 1, 0  # the batch size and the range of its latest call

    def record(self, batch: int, length: int, most: int) -> _Recording:
        symbols, builder = Symbols(batch, length, most), LaunchListBuilder(self.device, len(self._inputs))

        def sized(sizes: Sequence[Any]) -> tuple[int, ...]:
            return tuple(symbols.size(x) if type(x) is Monomial else x for x in sizes)

        def described(x: Strided, device: torch.device) -> Any:
            return builder.input(x._replace(shape=sized(x.shape), strides=sized(x.strides)), device)

        try:
            recording = _Recording(symbols, builder.finish(self._function([x and described(*x) for x in self._inputs])))
        except NeedsData:
            recording = _Recording(symbols, None)
        self.recordings.setdefault(most, []).append(recording)
        return recording


_by_last_use: OrderedDict[_Pass, None] = OrderedDict()
_recording = threading.RLock()


def _launches_for(
    purpose: Hashable, function: Function, tensors: list[Any], settings: Any, with_tokens: Mapping[int, int]
) -> tuple[LaunchList | None, Sizes]:
    leading, constants, *global_settings = settings
    batch, length = (1, 1, *leading)[-2:]
    by_octaves, tokens = _by_octaves.get(), batch * length
    is_symbolic = len(leading) <= 2 and length > 1 and (by_octaves or tokens > MOST_TOKENS_PLANNED_EXACTLY)
    symbolic = {place: (batch, length, axis) for place, axis in with_tokens.items() if is_symbolic}
    inputs = tuple(
        None if x is None else _input(place, x, symbolic.get(place), place in constants)
        for place, x in enumerate(tensors)
    )
    key = purpose, inputs, *global_settings
    most = (top_of_octave if by_octaves else most_tokens)(tokens) if is_symbolic else 0
    with _recording:
        known = launch_cache.find(key) or launch_cache.keep(key, _Pass(function, inputs, global_settings))
        if is_symbolic and not by_octaves:
            _note_use(known, batch, most)
        elif is_symbolic and not known.recordings:
            _prepare_octaves(known, min(batch, 2))
        for symbols, launches in known.recordings.get(most, ()):
            if (values := symbols.evaluate(batch, length)) is not None:
                return launches, Sizes(symbols, batch, length, values) if is_symbolic else NO_SIZES
        symbols, launches = known.record(batch, length, most)
        return launches, Sizes(symbols, batch, length) if is_symbolic else NO_SIZES


def _input(slot: int, x: Tensor, leading: tuple[int, int, int] | None = None, is_constant: bool = False) -> _Input:
    described = describe(slot, x)._replace(is_constant=is_constant)
    if not leading:
        return described, x.device
    shape, strides = symbolic_layout(x.shape, x.stride(), *leading)
    return described._replace(shape=shape, strides=strides), x.device  # type: ignore[arg-type]


def _note_use(used: _Pass, batch: int, most: int) -> None:
    """When a pass first leaves its ranges, so will those that ran after it in the step before."""
    if used.device.type in PREPARED_DEVICES and used in _by_last_use and most not in used.recordings:
        passes = list(_by_last_use)
        _prepare([x for x in passes[passes.index(used) :] if _goes_with(x, used)], most)
    used.latest = batch, most
    _by_last_use[used] = None
    _by_last_use.move_to_end(used)
    if len(_by_last_use) > _PASSES_KEPT:
        _by_last_use.popitem(last=False)


def _goes_with(other: _Pass, used: _Pass) -> bool:
    return (other.latest[1], other.device, other.settings) == (used.latest[1], used.device, used.settings)


def _prepare(passes: Sequence[_Pass], tokens: int) -> None:
    """Record the ranges near a number of tokens, and compile their kernels side by side."""
    lists = []
    for each in passes:
        batch = each.latest[0]
        for most in ranges_near(tokens, RANGES_PREPARED):
            length = most // batch
            if most not in each.recordings and length > 1 and most_tokens(batch * length) == most:
                with contextlib.suppress(Exception):  # nobody has asked for this size. Whoever does gets the error.
                    lists.append(each.record(batch, length, most).launches)
    compile_kernels_of([launches for launches in lists if launches])


def _prepare_octaves(new: _Pass, batch: int) -> None:
    """Record both ends of each, between which a plan may change. Any batch over 1 stands for all such."""
    lists = []
    for most in OCTAVES if new.device.type in PREPARED_DEVICES else ():
        for length in (most // batch, 2 if most == OCTAVES[0] else most // batch // 2 + 1):
            if all(symbols.evaluate(batch, length) is None for symbols, _ in new.recordings.get(most, ())):
                with contextlib.suppress(Exception):  # as in `_prepare`
                    lists.append(new.record(batch, length, most).launches)
    compile_kernels_of([launches for launches in lists if launches])
