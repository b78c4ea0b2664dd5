"""Makes stand-ins for all that a traced `forward` reads from outside: modules, configurations, globals and closures.

Each read becomes a guard. Whatever could change anything, or give another answer unnoticed, is refused.
"""

import builtins
import dis
import enum
import functools
import inspect
import math
import operator
import sys
import weakref
from collections import OrderedDict, defaultdict
from contextlib import nullcontext
from contextvars import ContextVar
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd import Function

from ..integrations.deferring_forward import DeferringForward
from ..ops.common.torch_private import GLOBAL_HOOKS, MODULE_HOOKS, PATCHER_OF_MODULE_INIT
from .attributes import Attributes
from .containers import WatchedDict, WatchedList, WatchedVariable
from .graph import mapped
from .guards import Conditions, Getter, item_getter
from .stand_ins import StandIn, Watched, class_of, look_into, real, refuse
from .tape import apply

CONSTANTS = (type(None), type(...), bool, int, float, str, torch.dtype, torch.device, torch.memory_format)

_PURE_BUILTINS = "abs all any bool dict divmod enumerate float getattr hasattr int iter len list map max min next pow"
_PURE = {id(getattr(builtins, x)) for x in f"{_PURE_BUILTINS} range reversed round set slice str sum tuple zip".split()}
_PURE |= {id(x) for x in (Tensor, torch.finfo, nullcontext, functools.partial, operator.index, *vars(math).values())}
_PURE |= {id(torch.no_grad), id(torch.autocast)}  # the recorder notes the modes of each call
# The recorder sees every call of these modules' functions that involves a tensor.
_TORCH = {f"torch{x}" for x in ("", "._C", "._C._nn", "._C._special", "._tensor", ".functional", ".nn.functional")}
_TORCH |= {"torch._C._fft", "torch._C._linalg"}
_WITH_SHARED_STATE = (type, FunctionType, ModuleType)
_CACHED = type(functools.cache(bool))
_STATELESS = {"torch.nn.modules.module", "torch.nn.modules.activation"}
_CLASS, _CODE, _CONTENTS = map(operator.attrgetter, ("__class__", "__code__", "cell_contents"))
_DEFAULTS, _KEYWORD_DEFAULTS = map(operator.attrgetter, ("__defaults__", "__kwdefaults__"))


class Recorder(Protocol):
    def parameter(self, getter: Getter, subject: Any) -> Any:
        """A stand-in for the tensor that `getter(subject)` gives."""

    def call_torch(self, function: Any, /, *args: Any, **kwargs: Any) -> Any: ...

    def call_python(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Most often, a call of the function as the watcher has `rebuilt` it."""

    def stand_in_for(self, value: Any) -> Any:
        """For an object whose calls are recorded whole, or else None."""


class Watcher:
    """Makes the stand-ins of one trace. Guards hold the `root` weakly, as it holds them."""

    def __init__(self, root: nn.Module, recorder: Recorder) -> None:
        self.conditions = Conditions()
        self.attributes = Attributes(self)
        self.variables: dict[ContextVar[Any], list[Any]] = defaultdict(list)
        self._recorder, self._root = recorder, root
        self._functions: dict[FunctionType, FunctionType] = {}
        self._stand_ins: dict[int, tuple[Any, Any]] = {}
        self._builtins = {
            id(callable): lambda x: any("__call__" in vars(kind) for kind in class_of(x).__mro__),
            id(id): lambda x: id(real(x)) if type(x) is Watched else refuse("calls id"),
            id(isinstance): _isinstance,
            id(super): self._super,
            id(type): lambda x: self.watch(class_of(x)),
            id(vars): lambda x: x.__dict__,
            id(inspect.signature): _signature,
        }

    def watch(self, value: Any) -> Any:
        kind: Any = type(value)
        if _is_constant(kind) or id(value) in _PURE:
            return value
        if issubclass(kind, type) and issubclass(value, BaseException):
            return value
        if issubclass(kind, Tensor):  # in a tuple
            return self._recorder.parameter(item_getter(0), (value,))
        if id(value) not in self._stand_ins:
            self._stand_ins[id(value)] = value, self._stand_in(value)
        return self._stand_ins[id(value)][1]

    def classes_seen(self) -> set[type]:
        return {type(value) for value, stand_in in self._stand_ins.values() if type(stand_in) is Watched}

    def objects_seen(self) -> list[Any]:
        """Those with attributes of their own, such as a configuration. Not classes, functions or Python's modules."""
        watched = [value for value, stand_in in self._stand_ins.values() if type(stand_in) is Watched]
        return [x for x in watched if type(x).__dictoffset__ and not issubclass(type(x), _WITH_SHARED_STATE)]

    def read(self, getter: Getter, subject: Any) -> Any:
        if issubclass(type(getter(subject)), Tensor):
            return self._recorder.parameter(getter, subject)
        return self.watch(self.conditions.same(getter, subject))

    def attribute(self, owner: Any, name: str) -> Any:
        return self.attributes.get(owner, name)

    def special(self, owner: Any, name: str, *args: Any) -> Any:
        """Call a method such as `__len__`."""
        if type(getattr(type(owner), name, None)) is not FunctionType:
            look_into(self.watch(owner))
        return self.attributes.method(owner, name)(*args)

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(callee)
        if _is_torchs(callee):
            return self._call_torch(callee, args, kwargs)
        if kind is FunctionType:
            return self._recorder.call_python(callee, *args, **kwargs)
        if kind is _CACHED and callee.__name__.startswith("is_") and _are_constants(args, kwargs):  # of a version, say
            return self.conditions.equal(operator.call, functools.partial(callee, *args, **kwargs))
        if kind in (MethodType, BuiltinFunctionType) and _is_apply(callee):
            return self._recorder.call_python(apply, self.watch(callee.__self__), *args, **kwargs)
        if kind is MethodType:
            return self.watch(callee.__func__)(self.watch(callee.__self__), *args, **kwargs)
        if kind is functools.partial:
            keywords = {**self.watch(callee.keywords), **kwargs}
            return self.watch(callee.func)(*self.watch(callee.args), *args, **keywords)
        if kind is BuiltinFunctionType and callee.__name__ == "__getitem__" and isinstance(callee.__self__, dict):
            return self.read(callee, *args)  # of a subclass, through `super`
        if kind is type and not (args or kwargs) and self._makes_an_activation(callee):
            return self.watch(callee())
        if type(method := self.attributes.member(kind, "__call__")) is not FunctionType:
            refuse(f"calls {getattr(callee, '__name__', kind.__name__)}")
        if method is not nn.Module.__call__:
            return self.watch(method)(self.watch(callee), *args, **kwargs)
        if not self.only_calls_forward(callee):
            if type(vars(callee).get("forward")) is DeferringForward:
                refuse("calls the head of the fused loss", "Put any layers before it in a child, which fuses by itself")
            refuse(f"calls a {kind.__name__} that has a hook, or whose forward has been replaced", "Remove that")
        return (self._recorder.stand_in_for(callee) or self.attributes.method(callee, "forward"))(*args, **kwargs)

    def only_calls_forward(self, module: nn.Module) -> bool:
        """Whether a call of the module is one of its class's `forward`, and no more."""
        own, everywhere = vars(module), vars(torch.nn.modules.module)
        hooks = [self.conditions.same(item_getter(name), own) for name in MODULE_HOOKS]
        hooks += [self.conditions.same(item_getter(name), everywhere) for name in GLOBAL_HOOKS]
        is_replaced = any(self.conditions.contains(own, name) for name in ("forward", "_compiled_call_impl"))
        return all(map(self.conditions.is_empty, hooks)) and not is_replaced

    def _makes_an_activation(self, kind: type) -> bool:
        """Whether the class makes a module that is the same each time."""
        makers = [self.attributes.member(kind, name) for name in ("__new__", "__init__")]
        is_torchs = getattr(makers[1], "__globals__", {}).get("__name__") in (*_STATELESS, PATCHER_OF_MODULE_INIT)
        return is_torchs and makers[0] is object.__new__ and not issubclass(kind, nn.PReLU)

    def _stand_in(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._builtins:
            return self._builtins[id(value)]
        if kind is tuple:
            return tuple(map(self.watch, value))
        if kind is list:
            length = 0 if self.conditions.is_empty(value) else self.conditions.equal(len, value)
            return WatchedList([self.read(item_getter(i), value) for i in range(length)])
        if kind in (dict, OrderedDict):
            return WatchedDict(self, value, kind)
        if kind is ContextVar:
            return WatchedVariable(self, value, kind)
        if value is self._root:
            self.conditions.equal(_CLASS, weakref.proxy(value))
        elif kind.__module__ != "builtins":
            self.conditions.equal(type, value)
        stand_in = None if issubclass(kind, nn.Module) else self._recorder.stand_in_for(value)
        return Watched(self, value, kind) if stand_in is None else stand_in

    def _call_torch(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_question = function.__name__.startswith(("is_", "get_", "are_"))
        if is_question and _are_constants(args, kwargs):  # about a global setting
            return self.conditions.equal(operator.call, functools.partial(function, *args, **kwargs))
        return self._recorder.call_torch(function, *args, **kwargs)

    def _super(self, *args: Any) -> Watched:
        caller = sys._getframe(1)
        kind, owner = args or (caller.f_locals["__class__"], caller.f_locals[caller.f_code.co_varnames[0]])
        return Watched(self, super(real(kind), real(owner)), super)

    def rebuilt(self, function: FunctionType) -> Any:
        """The same code, with watched globals, closure and defaults."""
        fusing, original = getattr(function, "_stands_for", (None, None))  # `functools.wraps` copies the attribute
        if fusing is function:
            return self.attribute(original, "forward")
        if function not in self._functions:
            if obstacle := _obstacle_in(code := self.conditions.same(_CODE, function)):
                refuse(f"calls {function.__name__}, which {obstacle}")
            cells = tuple(CellType(self.read(_CONTENTS, cell)) for cell in function.__closure__ or ())
            rebuilt = FunctionType(code, _Globals(self, function.__globals__), function.__name__, None, cells)
            if function.__defaults__:
                rebuilt.__defaults__ = self.read(_DEFAULTS, function)
            if function.__kwdefaults__:
                rebuilt.__kwdefaults__ = {**self.read(_KEYWORD_DEFAULTS, function)}
            self._functions[function] = rebuilt
        return self._functions[function]


def _is_constant(kind: type) -> bool:
    """Not with methods of the user's, as an enum may have: they could read anything."""
    if not issubclass(kind, (*CONSTANTS, enum.Enum, torch.Size)):
        return False
    own = [x for base in kind.__mro__ if base.__module__ != "enum" for x in vars(base).items()]
    return not any(isinstance(member, FunctionType | property) and not name.startswith("_") for name, member in own)


def _is_apply(method: Any) -> bool:
    """Of an `autograd.Function` that has none of its own."""
    kind = method.__self__
    if not (isinstance(kind, type) and issubclass(kind, Function) and method == kind.apply):
        return False
    return inspect.getattr_static(kind, "apply") is inspect.getattr_static(Function, "apply")


def _are_constants(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return all(type(x) in CONSTANTS for x in (*args, *kwargs.values()))


def _isinstance(x: Any, classes: Any) -> bool:
    classes = mapped(real, classes)
    if type(x) is Watched or not issubclass(type(x), StandIn):
        return isinstance(real(x), classes)
    return issubclass(class_of(x), classes)


def _signature(function: Any) -> inspect.Signature:
    is_bound = type(function) is MethodType
    return inspect.signature(MethodType(real(function.__func__), object()) if is_bound else real(function))


def _is_torchs(function: Any) -> bool:
    if type(function) is FunctionType:  # `functools.wraps` would lend a patch the `__module__`
        return function.__globals__.get("__name__") in _TORCH
    if type(function) is BuiltinFunctionType:
        return function.__module__ in _TORCH
    return "__objclass__" in vars(type(function)) and function.__objclass__ is torch._C.TensorBase


@functools.lru_cache(1024)
def _obstacle_in(code: CodeType) -> str | None:
    """What the code does that no stand-in would notice."""
    for x in dis.get_instructions(code):
        if x.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") or (
            x.opname == "STORE_DEREF" and x.argval in code.co_freevars
        ):
            return "sets a variable outside itself"
        if x.opname in ("MATCH_MAPPING", "MATCH_SEQUENCE"):  # they ask for the true type
            return "matches a mapping or a sequence"
    return next(filter(None, (_obstacle_in(x) for x in code.co_consts if isinstance(x, CodeType))), None)


class _Globals(dict[str, Any]):
    def __init__(self, watcher: Watcher, names: dict[str, Any]) -> None:
        super().__init__(__builtins__={"__import__": self._import})
        self._watcher, self._names = watcher, names
        self["__name__"] = names.get("__name__", "")

    def _import(self, name: str, _globals: Any = None, _locals: Any = None, names: Any = (), level: int = 0) -> Any:
        """Only of a module that has been loaded, and so runs no code."""
        if level or name not in sys.modules:
            refuse(f"imports {name or 'a module'}", "Import it once, at the top of the file")
        return self._watcher.watch(sys.modules[name if names else name.partition(".")[0]])

    def __missing__(self, name: str) -> Any:
        if self._watcher.conditions.has(self._names, name):
            return self._watcher.read(item_getter(name), self._names)
        return self._watcher.watch(vars(builtins)[name])
