"""Which of a checkpoint's weights make up each of a model's parameters, and how they are put together."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from ...nn.quantized_parameter import PermutedParameter
from ...ops.quantized.repacking import are_alike, concatenated, stacked
from ...ops.quantized.storage import BLOCK_STEP
from ...ops.quantized.tensor import Quantized
from .reading import StoredWeight

# Quantisers that know only linear layers save each expert apart, even where the model's own checkpoints do not.
_EACH_EXPERT = [
    WeightConverter(
        ["experts.*.gate_proj.weight", "experts.*.up_proj.weight"],
        "experts.gate_up_proj",
        [MergeModulelist(0), Concatenate(1)],
    ),
    WeightConverter("experts.*.down_proj.weight", "experts.down_proj", [MergeModulelist(0)]),
]


class Route(NamedTuple):
    """`keys` are the checkpoint's, by the converter's pattern that each matched. Without a converter there is one."""

    targets: list[str]
    converter: Any
    keys: dict[str | None, list[str]]

    @property
    def all_keys(self) -> list[str]:
        return [key for keys in self.keys.values() for key in keys]

    @property
    def gives_rows_for_outputs(self) -> bool:
        """Whatever way the parameter lies."""
        return any(self.converter is each for each in _EACH_EXPERT)


def find_routes(model: Any, keys: Iterable[str], conversions: Sequence[Any]) -> list[Route]:
    """As transformers would route these keys. Those that lead to no tensor of the model are left out."""
    state, prefix = model.state_dict(), model.base_model_prefix
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    routes: dict[str, Route] = {}
    for key in sorted(keys, key=dot_natural_key):
        for tried in ((renamings, converters), ([], []), (renamings, _EACH_EXPERT)):
            target, pattern = rename_source_key(key, *tried, prefix, state)
            if target in state:
                converter = next((each for each in tried[1] if pattern in each.source_patterns), None)
                patterns = converter.target_patterns if converter else [target]
                targets = [target.replace(patterns[0], each) for each in patterns]
                routes.setdefault(target, Route(targets, converter, {})).keys.setdefault(pattern, []).append(key)
                break
    return list(routes.values())


def quantized_weight(
    route: Route, sources: Mapping[str, StoredWeight], device: Any, shape: Sequence[int], is_transposed: bool
) -> Quantized | None:
    """With a row for each output. None if the parts cannot be put together as they are. `shape` is the parameter's."""
    if len(route.targets) > 1 or not all(key in sources for key in route.all_keys):
        return None
    operations = route.converter.operations if route.converter else []
    if all(isinstance(each, Transpose) for each in operations):
        source = sources[route.all_keys[0]]
        weight = source.read(device)
        if source.is_packed:
            return weight
        if operations and not (operations[0].check_dims and weight.shape == shape):
            is_transposed = not is_transposed
        return _transposed_fp8(weight) if is_transposed else weight
    steps = [(type(each), getattr(each, "dim", None)) for each in operations]
    stacks_experts = steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])
    if not (stacks_experts or steps == [(Concatenate, 0)]) or (is_transposed and not route.gives_rows_for_outputs):
        return None
    matrices: list[Quantized] = []
    for keys in _keys_of_each_matrix(route):
        parts = [sources[key].read(device) for key in keys]
        if not are_alike([*matrices[:1], *parts]) or any(isinstance(x, PermutedParameter) for x in parts):
            return None
        matrices.append(concatenated(parts))
    return stacked(matrices) if stacks_experts else matrices[0]


def dense_weights(route: Route, model: Any, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
    """By target. transformers' own operations put them together."""
    if route.converter is None:
        return {route.targets[0]: read(route.all_keys[0])}
    converter = copy.deepcopy(route.converter)
    for keys in _keys_of_each_matrix(route):
        for pattern, key in zip(converter.source_patterns, keys, strict=True):
            converter.add_tensor(route.targets[0], key, pattern, read(key))
    results = converter.convert(route.targets[0], model=model, config=model.config)
    return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}


def _keys_of_each_matrix(route: Route) -> list[tuple[str, ...]]:
    keys = [route.keys.get(pattern, []) for pattern in route.converter.source_patterns]
    if len({len(each) for each in keys}) > 1:
        counts = ", ".join(f"{len(x)} of {y}" for x, y in zip(keys, route.converter.source_patterns, strict=True))
        raise ValueError(f"the checkpoint lacks a part of {route.targets[0]}: it has {counts}")
    return list(zip(*keys, strict=True))


def _transposed_fp8(weight: Quantized) -> Quantized | None:
    if weight.block[0] % BLOCK_STEP and weight.block[0] < weight.shape[-2]:
        return None
    return Quantized(weight.data.mT.contiguous(), weight.scales.mT.contiguous(), "fp8", weight.block[::-1])
