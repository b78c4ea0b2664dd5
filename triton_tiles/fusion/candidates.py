"""Which modules `convert` makes blocks of. Whether one fuses is decided when it is called."""

from collections.abc import Iterator

from torch import nn

from ..nn.subclasses import Mixin, is_pretrained
from ..ops.common.arguments import OPERAND_TYPES
from .linear import is_linear

_OWN_CODE = {"torch", "peft", "triton_tiles"}
_KNOWN_SUBCLASSING = {"builtins", "typing", "transformers"}


def may_be_block(module: nn.Module) -> bool:
    """One layer of a model, a part of one that has products, or a leaf with only vectors, as a norm is."""
    return _has_work_to_fuse(module) and _obstacle(module) is None


def why_no_block(module: nn.Module) -> str | None:
    """Why `convert` has made no block of a module that has work to fuse. None for any other."""
    if not _has_work_to_fuse(module):
        return None
    return _obstacle(module) or "its forward has been replaced, it holds an excluded module, or it came after convert"


def _has_work_to_fuse(module: nn.Module) -> bool:
    kind = type(module)
    if isinstance(module, Mixin) or _package(kind) in _OWN_CODE or kind.forward is nn.Module.forward:
        return False
    if is_pretrained(module):  # transformers knows it by its class's full name
        return False
    if isinstance(module, nn.Linear):  # libraries choose what to adapt or quantise by such a class
        return False
    return _has_only_vectors(module) or _has_products(module)


def _has_only_vectors(module: nn.Module) -> bool:
    """As a norm has, or a rotary embedding."""
    return not module._modules and {x.ndim for x in (*module.parameters(), *module.buffers())} - {0} == {1}


def _has_products(module: nn.Module) -> bool:
    """A single matrix of its own is as likely a table or a router's, and leaves little to fuse."""
    parts = list(_parts(module))
    return any(map(_is_layer, parts)) or sum(map(_count_matrices, parts)) > 1


def _count_matrices(module: nn.Module) -> int:
    """Of its own. Experts' biases have two axes too."""
    if _package(type(module)) in _OWN_CODE or isinstance(module, nn.Embedding):
        return 0
    return sum(_is_matrix(x) for name, x in module._parameters.items() if "bias" not in name)


def _is_matrix(x: object) -> bool:
    """Not one that another library has quantised."""
    return type(x) is nn.Parameter and x.ndim == 2 and x.dtype in OPERAND_TYPES


def is_linear_subclass(module: nn.Module) -> bool:
    """One whose product a block may fuse. Attention's `out_proj` is of one of torch's own, and is never called."""
    is_foreign = isinstance(module, nn.Linear) and _package(type(module)) not in _OWN_CODE
    return is_foreign and _is_matrix(module._parameters.get("weight"))


def _is_layer(module: nn.Module) -> bool:
    return is_linear(module) or is_linear_subclass(module)


def _obstacle(module: nn.Module) -> str | None:
    bases, parts = type(module).__mro__, list(_parts(module))
    if any("__init_subclass__" in vars(base) and _package(base) not in _KNOWN_SUBCLASSING for base in bases):
        return "making a subclass of it would run someone's code"  # which may register it
    if any(map(_is_stack, parts)):
        return "it lists several layers"
    # Such a module takes tokens. A later embedding is a table, as of T5's biases or DiT's labels.
    first = next((x for x in parts if x._parameters), None)
    return "it starts with an embedding" if isinstance(first, nn.Embedding) else None


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in () if _is_layer(module) else module.children():
        yield from _parts(child)


def _is_stack(module: nn.Module) -> bool:
    """Whether it lists several layers."""
    layers = [x for x in module.children() if not _is_layer(x) and _has_products(x)]
    return isinstance(module, nn.ModuleList | nn.Sequential) and len(layers) > 1
