"""Small extensions of Triton's front end, alike in Triton 3.6 to 3.9, in Gluon and in the interpreter."""

import copy
import hashlib
import itertools
import linecache
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.language.core import _aggregate, _unwrap_if_constexpr, base_value

_T = TypeVar("_T")
_serial_numbers = itertools.count()  # each generated function has lines of its own, which go when it goes

# A load or store deals out threads along its contiguous axis, then along the others: from the last since Triton 3.7.
DEALS_FIRST_AXIS_FIRST = tl.constexpr(triton.__version__.startswith("3.6."))


def _builtin(function: _T) -> _T:
    """Let kernels call a Python function while they compile. It gets `_semantic`, except when interpreted."""
    function.__triton_builtin__ = True  # type: ignore[attr-defined]
    return function


def _as_field(value: Any) -> Any:
    if isinstance(value, tl.constexpr) and isinstance(value.value, tuple | list):
        value = value.value
    if isinstance(value, tuple | list):
        return tl.tuple([_as_field(item) for item in value])
    return value if isinstance(value, base_value) else tl.constexpr(value)


@dataclass_transform()
def aggregate(cls: type[_T]) -> type[_T]:
    """A frozen dataclass for kernels, with jit functions as methods. Constants in its fields stay constants."""
    fields = list(cls.__annotations__)

    @_builtin
    def initialise(self: Any, *values: Any, _semantic: Any = None) -> None:
        for name, value in zip(fields, values, strict=True):
            setattr(self, name, value if _semantic is None else _as_field(value))

    members = {name: member for name, member in vars(cls).items() if name not in ("__dict__", "__weakref__")}
    members |= {"__init__": initialise, "__annotations__": dict.fromkeys(fields, object)}
    if triton.knobs.runtime.interpret:  # there, jit functions do not bind as methods
        methods = {name: _as_method(member) for name, member in members.items() if hasattr(member, "fn")}
        return type(cls.__name__, (), members | methods)
    return _aggregate(type(cls.__name__, (), members))


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*args, **kwargs)


@_builtin
def constant(value: Any, dtype: tl.dtype, _semantic: Any = None) -> tl.tensor:
    """A scalar of exactly this type. A bare literal would be rounded to fp32, and Gluon's `full` wants a layout."""
    if _semantic is None:
        return tl.full((), value, dtype)
    return _semantic.scalar_constant(_unwrap_if_constexpr(value), _unwrap_if_constexpr(dtype))


@_builtin
def length(values: Any, _semantic: Any = None) -> Any:
    """`len`, which in Triton 3.6 fails on a tuple with None or a string anywhere inside."""
    return len(values) if _semantic is None else tl.constexpr(len(values))


@_builtin
def as_tuple(value: Any, _semantic: Any = None) -> Any:
    """A tuple or a list as it is, and anything else as a tuple of one."""
    items = _unwrap_if_constexpr(value)
    items = tuple(items) if isinstance(items, tuple | list | tl.tuple) else (items,)
    return items if _semantic is None else _as_field(items)


def rearranging(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that only takes a kernel's values apart and puts them together. A jit function cannot return None."""
    return _builtin(lambda *values, _semantic=None: function(*values))


def replaced(fields: Any, name: str, value: Any) -> Any:
    """A named tuple's `_replace`, also of an aggregate, for use in a `rearranging` function."""
    if isinstance(fields, tuple):
        return fields._replace(**{name: value})  # type: ignore[attr-defined]
    if not isinstance(fields, tl.tuple):
        changed = object.__new__(type(fields))
        vars(changed).update(vars(fields), **{name: value})
        return changed
    names = fields.type.fields
    values = [_as_field(value if field == name else old) for field, old in zip(names, fields.values, strict=True)]
    return tl.tuple(values, tl.tuple_type([each.type for each in values], names))


@_builtin
def select(index: tl.tensor, values: Any, _semantic: Any = None) -> Any:
    """`values[index]` at run time. They may be descriptors, or tuples of any depth that have the same constants."""
    if _semantic is None:
        return values[int(index.handle.data.item())]
    chosen = values[0]
    for number in range(1, len(values)):
        chosen = _where(_semantic.equal(index, _semantic.to_tensor(number)), values[number], chosen, _semantic.builder)
    return chosen


def _where(condition: tl.tensor, chosen: Any, other: Any, builder: Any) -> Any:
    if isinstance(chosen, tl.tuple):
        return tl.tuple([_where(condition, *pair, builder) for pair in zip(chosen, other, strict=True)], chosen.type)
    if not hasattr(chosen, "handle"):
        return chosen
    result = copy.copy(chosen)
    result.handle = builder.create_select(condition.handle, chosen.handle, other.handle)
    return result


def inspecting(question: Callable[[Any], object]) -> Callable[..., Any]:
    """A question about the form of a kernel's value, answered at compile time. A jit function would return a tensor."""
    return _builtin(lambda value, _semantic=None: tl.constexpr(bool(question(value))))


is_none = inspecting(lambda value: (value.value if isinstance(value, tl.constexpr) else value) is None)
is_tensor = inspecting(lambda value: isinstance(value, tl.tensor))
has_layout = inspecting(lambda tensor: hasattr(tensor.type, "layout"))  # as only those of Gluon do
is_tuple = inspecting(lambda value: isinstance(value, tuple | tl.tuple))


@_builtin
def column_numbers(like: tl.tensor, _semantic: Any = None) -> tl.tensor:
    """`arange` over the last axis of a vector or a matrix. In Gluon it has that tensor's layout."""
    size, layout = _unwrap_if_constexpr(like.shape[-1]), getattr(like.type, "layout", None)
    if _semantic is None:
        return tl.arange(0, size)
    if layout is None:
        return _semantic.arange(0, size)
    return _semantic.arange(0, size, layout if len(like.shape) == 1 else gl.SliceLayout(0, layout))


@_builtin
def with_layout_of(value: tl.tensor, like: tl.tensor, _semantic: Any = None) -> tl.tensor:
    """Undo what a reshape and its reverse do in Gluon, which is to give the same layout another name."""
    layout = getattr(like.type, "layout", None)
    return value if layout is None else _semantic.convert_layout(value, layout, True)


@_builtin
def compiling_for_nvidia(_semantic: Any = None) -> Any:
    """Whether PTX may be inlined. Triton's own test asks the driver, which knows nothing of a named target."""
    return _semantic is not None and tl.constexpr(_semantic.builder.options.backend_name == "cuda")


@_builtin
def has_fp8_conversions(_semantic: Any = None) -> Any:
    """Whether the target's PTX converts to fp8, as that of sm_89 and later does."""
    options = _semantic and _semantic.builder.options
    return bool(options) and tl.constexpr(options.backend_name == "cuda" and "fp8e4nv" in options.supported_fp8_dtypes)


@_builtin
def launch_may_overlap(_semantic: Any = None) -> Any:
    """Whether the kernel is compiled for programmatic dependent launch."""
    return _semantic is not None and tl.constexpr(getattr(_semantic.builder.options, "launch_pdl", False))


def _mend_interpreted_loops() -> None:
    """Triton 3.6's interpreter fails on a loop with a run-time bound, with NumPy 2.4 and later."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def mended(tensor: type, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = mended


if triton.knobs.runtime.interpret and triton.__version__.startswith("3.6"):
    _mend_interpreted_loops()


def jit_from_source(source: str, name: str, namespace: dict[str, Any]) -> Any:
    """The jit function `name` that `source` defines. Triton reads source text, so the line cache is given it."""
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    filename = f"<triton_tiles {digest} {next(_serial_numbers)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope = {"__name__": "generated", "triton": triton, "tl": tl, **namespace}
    exec(compile(source, filename, "exec"), scope)
    function = scope[name]
    # Within one kernel, Triton takes functions with the same module, name and argument types for one function.
    # It is renamed only now, because Triton 3.9 keeps a function for good under each name that it is made with.
    function.module = function.__module__ = f"generated_{digest}"
    weakref.finalize(function.fn, linecache.cache.pop, filename, None)
    return function
