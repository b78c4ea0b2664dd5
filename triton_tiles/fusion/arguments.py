"""Stand-ins for a call's arguments, and for what the `forward` reads out of them, such as a cache's parts.

What is read becomes one more argument, which each call reads anew before the block runs. So nothing may be read out of
an object once the block may have changed it, other than by setting an item or an attribute.
"""

import operator
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .guards import Getter, first_places, is_plain_tensor
from .signature import Read, Reads, Shapes, axis_of_heads, described, fake_size, symbolic_shape, with_values
from .stand_ins import StandIn, class_of, look_into, maker, real, refuse
from .tape import Marker, TapeValue

_DICTS = (dict, OrderedDict)
_KEYS = (int, str)


class Opaque(StandIn):
    """A value that the `forward` may only pass on."""

    def __getattribute__(self, name: str) -> Any:
        return maker(self).watcher.watch(class_of(self)) if name == "__class__" else look_into(self)


class Readable(Opaque):
    """One whose plain attributes and items can be read too. Those can be set, and a cache can be updated."""

    def __getattribute__(self, name: str) -> Any:
        tracer, kind = maker(self), class_of(self)
        if name == "update" and is_cache(kind):
            return partial(tracer.update_cache, self)
        if name == "get_seq_length" and is_cache(kind):
            return partial(_cached_length, self)
        if name == "get" and _is_dict(self):
            return lambda key, default=None: self[key] if key in self else default  # noqa: SIM401
        if _is_plain_attribute(tracer.inputs[real(self)], name):
            return tracer.arguments.read_part(self, name, operator.attrgetter(name))
        if is_cache(kind) and name != "__class__":
            refuse(f"uses the {name} of a {kind.__name__}", "In training, pass use_cache=False")
        return Opaque.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        tracer, kind = maker(self), class_of(self)
        is_plain = kind.__setattr__ is object.__setattr__ and _is_plain_attribute(tracer.inputs[real(self)], name)
        if not is_plain or issubclass(kind, tuple | dict) or is_cache(kind):
            StandIn.__setattr__(self, name, value)
        tracer.set_item(tracer.arguments.read(self, vars), name, value)

    def __getitem__(self, key: Any) -> Any:
        items = self if _is_sequence(self) and type(key) is int else _as_dict(self, key)
        return maker(self).arguments.read_part(items, key, operator.itemgetter(key))

    def __contains__(self, key: Any) -> bool:
        arguments, items = maker(self).arguments, _as_dict(self, key)
        return arguments.read(items, operator.methodcaller("__contains__", key)) or key in arguments.stored_in(items)

    def __setitem__(self, key: Any, value: Any) -> None:
        maker(self).set_item(_as_dict(self, key), key, value)

    def __iter__(self) -> Iterator[Any]:
        return iter(maker(self).arguments.read(self, tuple)) if _is_sequence(self) else look_into(self)

    def __bool__(self) -> bool:
        if not (_is_sequence(self) or _is_dict(self) or is_cache(class_of(self))):
            look_into(self)
        arguments = maker(self).arguments
        items = self.data if issubclass(class_of(self), UserDict) else self
        return arguments.read(self, bool, is_of_its_parts=True) or bool(arguments.stored_in(items))


def is_cache(kind: type) -> bool:
    return hasattr(kind, "get_seq_length") and hasattr(kind, "update")


def _is_plain_attribute(x: Any, name: str) -> bool:
    """Whether reading it runs no one's code."""
    kind = type(x)
    if issubclass(kind, tuple):
        return name in getattr(kind, "_fields", ())
    is_own = kind.__getattribute__ is object.__getattribute__ and name in getattr(x, "__dict__", ())
    return is_own and not hasattr(type(getattr(kind, name, None)), "__set__")


def _is_sequence(x: Readable) -> bool:
    kind = class_of(x)
    return kind is list or (issubclass(kind, tuple) and kind.__getitem__ is tuple.__getitem__)


def _is_dict(x: Readable) -> bool:
    if not issubclass(kind := class_of(x), UserDict):
        return kind in _DICTS
    member = maker(x).watcher.attributes.member
    names = ("__getitem__", "__setitem__", "__contains__", "__missing__", "get")
    return all(member(kind, name) is member(UserDict, name) for name in names)


def _as_dict(x: Readable, key: Any) -> Readable:
    if not (_is_dict(x) and type(key) in _KEYS):
        look_into(x)
    return x if class_of(x) in _DICTS else _as_dict(x.data, key)


def _cached_length(cache: Readable, *args: Any) -> StandIn:
    """It changes from call to call, so the `forward` may ask for it, as long as it makes no use of it."""
    is_constant = all(type(x) is int for x in args)
    if not (is_constant and maker(cache).arguments.read(cache, lambda x: type(x.get_seq_length(*args)) is int)):
        look_into(cache)
    return StandIn(None, None, int)


class Arguments:
    """One trace's `values`, with their `stand_ins` and the symbolic `shapes` of the tensors among them."""

    def __init__(self, tracer: Any, shapes: Shapes, sizes: list[int]) -> None:
        self._tracer, self._sizes = tracer, sizes
        self.values: list[Any] = []
        self.stand_ins: list[Any] = []
        self.shapes = shapes
        self._reads: list[Read] = []
        self._holders: dict[TapeValue, set[TapeValue]] = {}  # of each value, itself included
        self.changed: set[TapeValue] = set()
        self._gave_tensors: set[TapeValue] = set()
        self._stored: defaultdict[int, dict[Any, Any]] = defaultdict(dict)  # by the id of a real dictionary

    def add(self, values: Sequence[Any], shapes: Shapes) -> Iterator[Any]:
        """Their stand-ins. An object that comes twice has one."""
        start, remaining = len(self.values), iter(shapes)
        self.values += values
        self.stand_ins += [self._stand_in(x, next(remaining) if is_plain_tensor(x) else None) for x in values]
        return iter([self.stand_ins[place] for place in first_places(self.values)[start:]])

    def read(self, holder: Readable, getter: Getter, is_of_its_parts: bool = False) -> Any:
        result = real(holder)
        self._check_unchanged(holder, is_of_its_parts)
        try:
            found = getter(self._tracer.inputs[result])
        except LookupError:
            refuse(f"reads an item that its {class_of(holder).__name__} lacks", "Ask with `in` first")
        values: list[Any] = []
        place = [*map(id, self.stand_ins)].index(id(holder))
        self._reads.append(Read(place, getter, described((found,), values, [])))
        shapes = tuple(self._symbolic(x) for x in values if is_plain_tensor(x))
        self.shapes += shapes
        self._gave_tensors |= self._holders[result] if shapes else set()
        stand_ins = list(self.add(values, shapes))
        for each in stand_ins:
            if type(each) is Readable:
                self._holders[real(each)] |= self._holders[result]
        return with_values(found, iter(stand_ins))

    def read_part(self, holder: Readable, key: Any, getter: Getter) -> Any:
        """An item or an attribute, which is what the `forward` has set it to, if it has."""
        if key not in (stored := self.stored_in(holder)):
            return self.read(holder, getter)
        self._check_unchanged(holder, is_of_its_parts=False)
        return stored[key]

    def stored_in(self, holder: Readable) -> dict[Any, Any]:
        """The items of a dictionary, or the attributes of another object, that the `forward` has set."""
        x = self._tracer.inputs[real(holder)]
        return self._stored[id(x if type(x) in _DICTS else getattr(x, "__dict__", x))]

    def _check_unchanged(self, holder: Readable, is_of_its_parts: bool) -> None:
        result = real(holder)
        parts = {x for x, holders in self._holders.items() if is_of_its_parts and result in holders}
        if self.changed & (self._holders[result] | parts):
            refuse(f"reads a {class_of(holder).__name__} that it may have changed", "Read it first")

    def note_passed(self, result: TapeValue) -> None:
        """To a call that may change it."""
        self.changed.add(result)

    def check_update(self, cache: Readable) -> None:
        """An update may overwrite a tensor, and a branch may read that later than the `forward` did."""
        if real(cache) in self._gave_tensors:
            refuse("updates a cache whose tensors it has read", "Read them in the block's caller")

    def reads(self) -> Reads | None:
        return Reads(self._reads, first_places(self.values)) if self._reads else None

    def _symbolic(self, x: Tensor) -> tuple[int, ...]:
        """A head's size divides a weight's, as a mask's length seldom does."""
        widths = self._tracer.widths
        has_features = x.is_floating_point() and x.ndim > 0 and any(n % max(x.shape[-1], 1) == 0 for n in widths)
        shape = symbolic_shape(x, self._sizes, has_features, fixes_ones=False, heads=axis_of_heads(x, widths))
        self._tracer.tape.symbols.extend_to(len(self._sizes))
        return shape

    def _stand_in(self, x: Any, shape: Sequence[int] | None) -> StandIn:
        tracer = self._tracer
        if shape is None:
            result = tracer.add_input(Marker.ARGUMENT, x)
            self._holders[result] = {result}
            return Readable(tracer, result, type(x))
        shape = [fake_size(size, tracer.tape.symbols.primes) for size in shape]
        fake = partial(torch.empty, shape, dtype=x.dtype, device=x.device)
        return tracer.tensor(tracer.add_input(Marker.ARGUMENT, x, (shape, x.dtype, x.device), fake), type(x))
