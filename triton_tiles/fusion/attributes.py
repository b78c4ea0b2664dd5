"""Python's lookup of an attribute, step by step. So no property runs on a real object, and guards read dictionaries."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn
from torch.autograd import Function

from .guards import item_getter
from .stand_ins import refuse

_IS_IMMUTABLE = 1 << 8  # among a class's flags
_APPLY = inspect.getattr_static(Function, "apply")
_REGISTERED = ("_parameters", "_buffers", "_modules")


class Attributes:
    """Takes real objects, and gives the `watcher`'s stand-ins."""

    def __init__(self, watcher: Any) -> None:
        self._watcher, self._conditions = watcher, watcher.conditions
        self._members: dict[type, Mapping[str, Any]] = {}
        self._lacked: dict[type, set[str]] = {}  # the names that were looked for in a class, and not found

    def get(self, owner: Any, name: str) -> Any:
        if (kind := type(owner)) is super:
            return self._of_super(owner, name)
        if name == "apply" and issubclass(kind, type) and self.member(owner, name) is _APPLY:
            return self._watcher.watch(owner.apply)
        try:
            if type(kind.__getattribute__) is FunctionType:
                return self.method(owner, "__getattribute__")(name)
            return self._looked_up(owner, name)
        except AttributeError:
            if issubclass(kind, ModuleType) and "__getattr__" in vars(owner):
                return self._watcher.read(item_getter("__getattr__"), vars(owner))(name)
            if not hasattr(kind, "__getattr__"):
                raise
        if self.member(kind, "__getattr__") is nn.Module.__getattr__:
            return self.registered(owner, name)
        return self.method(owner, "__getattr__")(name)

    def method(self, owner: Any, name: str) -> Any:
        """As the owner's class has it."""
        return self._bound(self._home(type(owner).__mro__, name), name, owner, type(owner))

    def member(self, kind: type, name: str) -> Any:
        """The real one, or None."""
        home = self._home(kind.__mro__, name)
        return None if home is None else self._conditions.same(item_getter(name), home)

    def registered(self, module: nn.Module, name: str) -> Any:
        """A parameter, a buffer or a child. A module takes a name out of one of these as it puts it in another."""
        groups = [group for group in _REGISTERED if name in vars(module)[group]] or _REGISTERED
        for group in groups:
            if self._conditions.has(items := self._conditions.same(item_getter(group), vars(module)), name):
                return self._watcher.read(item_getter(name), items)
        raise AttributeError(name)

    def _looked_up(self, owner: Any, name: str) -> Any:
        kind = type(owner)
        if name == "__class__":
            return self._watcher.watch(kind)
        home = self._home(kind.__mro__, name)
        if home is None or not hasattr(type(home[name]), "__set__"):
            if issubclass(kind, type):
                if (own := self._home(owner.__mro__, name)) is not None:
                    return self._bound(own, name, None, owner)
            elif kind.__dictoffset__ and self._conditions.has(items := _dict_of(owner), name):
                return self._watcher.read(item_getter(name), items)
        return self._bound(home, name, owner, kind)

    def _of_super(self, parent: Any, name: str) -> Any:
        owner, order = parent.__self__, parent.__self_class__.__mro__
        home = self._home(order[order.index(parent.__thisclass__) + 1 :], name)
        if home is not None and home[name] is object.__getattribute__:
            return functools.partial(self._looked_up, owner)
        return self._bound(home, name, owner, type(owner))

    def _home(self, classes: Sequence[type], name: str) -> Mapping[str, Any] | None:
        """The members of the first class that has the name."""
        for kind in classes:
            if kind not in self._members:
                self._members[kind], self._lacked[kind] = vars(kind), set()
                if not kind.__flags__ & _IS_IMMUTABLE:
                    self._conditions.equal(self._members[kind].keys().isdisjoint, self._lacked[kind])
            if name in self._members[kind]:
                return self._members[kind]
            self._lacked[kind].add(name)
        return None

    def _bound(self, home: Mapping[str, Any] | None, name: str, owner: Any, kind: type) -> Any:
        """A class's member, as the `owner` gives it or, with no owner, as the class does."""
        if home is None:
            raise AttributeError(name)
        watch, member = self._watcher.watch, home[name]
        if (get := getattr(type(member), "__get__", None)) is None:
            return self._watcher.read(item_getter(name), home)
        if "__objclass__" not in vars(type(member)) or owner is None:  # what a C class defines cannot be replaced
            self._conditions.same(item_getter(name), home)
        if type(member) is staticmethod:
            return watch(member.__func__)
        if type(member) is classmethod:
            return MethodType(watch(member.__func__), watch(kind))
        if owner is None:
            return watch(member)
        if type(member) is FunctionType:
            return MethodType(watch(member), watch(owner))
        if get is property.__get__:
            return watch(member.fget)(watch(owner))
        if type(member) is functools.cached_property:
            refuse(f"has yet to compute {name}")
        if type(get) is FunctionType:
            return watch(get)(watch(member), watch(owner), watch(kind))
        if not hasattr(type(member), "__set__") or name == "__dict__":
            return watch(member.__get__(owner))
        if type(member.__get__(owner)) is str:  # such as a class's name, which may be made anew for each read
            return self._conditions.equal(member.__get__, owner)
        return self._watcher.read(member.__get__, owner)


def _dict_of(owner: Any) -> dict[str, Any]:
    return object.__getattribute__(owner, "__dict__")
