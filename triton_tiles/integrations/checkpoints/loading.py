"""Loads a model's quantised weights, one module at a time, once transformers has loaded its other tensors."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.accelerate import get_device
from transformers.modeling_utils import load_state_dict

from ...nn.quantization import Choice, hold, quantized, weights_of
from ...nn.selection import excluded_modules
from ...ops.quantized.repacking import coarsened
from ...ops.quantized.tensor import Quantized
from ..quantizable import needing_parameters, quantizable
from .reading import quantized_sources
from .routes import Route, dense_weights, find_routes, quantized_weight
from .schemes import QuantSettings

_BYTES = {"fp8": 1.0, "int4": 0.55, "mxfp4": 0.55}  # for each element, with its share of a scale
_OF_ACTIVATIONS = re.compile(r"(input|output|activation|\.[qkv]|\.kv)_(scale|zero_point)$")


class Loader:
    """The `settings` are those of a quantised checkpoint. A 16-bit one is quantised as the `choice` says."""

    def __init__(
        self,
        model: Any,
        files: Sequence[str],
        conversions: Sequence[Any],
        settings: QuantSettings | None,
        choice: Choice | None,
        exclude: Sequence[str],
    ) -> None:
        self._model, self._settings, self._choice = model, settings, choice
        self._tensors = {key: x for path in files for key, x in load_state_dict(path).items()}  # mapped, and not read
        self._sources = quantized_sources(self._tensors, settings) if settings else {}
        parts = {key for source in self._sources.values() for key in source.keys}
        routes = find_routes(model, self._tensors.keys() - parts | self._sources.keys(), conversions)
        self._excluded = excluded_modules(model, exclude)
        if choice:
            self._holders = set(quantizable(model, self._excluded).values())
            self._routes = [route for route in routes if any(map(self._is_held, route.targets))]
        else:
            self._holders = set(filter(weights_of, model.modules())) - needing_parameters(model) - self._excluded
            self._routes = [route for route in routes if not self._sources.keys().isdisjoint(route.all_keys)]
        self.targets = {target for route in self._routes for target in route.targets}
        self._check(routes)
        present = {target for route in routes for target in route.targets}
        for target, source in list(model.all_tied_weights_keys.items()):
            if {target, source} <= present and {target, source} & self.targets:
                del model.all_tied_weights_keys[target]  # as transformers unties two weights that differ
        self._dequantized: list[str] = []

    def _check(self, routes: Sequence[Route]) -> None:
        if self._settings and self._settings.schemes and not self._sources:
            raise ValueError(
                f"the checkpoint has no quantised weight, though its config says {self._settings.method}; if its "
                "weights are plain, take quantization_config out of config.json"
            )
        for key in (key for route in routes for key in route.all_keys if key not in self._sources):
            if self._tensors[key].dtype.itemsize == 1 and self._tensors[key].is_floating_point():
                raise ValueError(f"{key} is in {self._tensors[key].dtype}, but the config gives no way to scale it")

    def _owner(self, target: str) -> tuple[Any, str]:
        owner, _, name = target.rpartition(".")
        return self._model.get_submodule(owner), name

    def _is_held(self, target: str) -> bool:
        module, name = self._owner(target)
        return module in self._holders and name in weights_of(module).names  # type: ignore[union-attr]

    def element_size(self, target: str) -> float | None:
        """In bytes, if the weight will be quantised. `device_map="auto"` asks."""
        if target not in self.targets or not self._is_held(target):
            return None
        formats = [self._choice.format] if self._choice else [x.format for x in self._settings.schemes]  # type: ignore[union-attr]
        return max(_BYTES[format] for format in formats)

    def unexpected(self, keys: set[str]) -> set[str]:
        """Of the keys that transformers had no place for, those that have none here either."""
        prefix = f"{self._model.base_model_prefix}."
        owners = tuple({target.rpartition(".")[0].removeprefix(prefix) + "." for target in self.targets})
        inside = {key for key in keys if key.removeprefix(prefix).startswith(owners)}
        # AutoGPTQ gives every layer a bias, of zeros if it had none.
        biases = {key for key in inside if key.endswith(".bias") and self._tensors.get(key, torch.ones(())).any()}
        return {key for key in keys - inside if not _OF_ACTIVATIONS.search(key)} | biases

    def load(self, device_map: Mapping[str, Any]) -> None:
        pending: dict[nn.Module, dict[str, Quantized]] = defaultdict(dict)
        for route in self._routes:
            device = get_device(device_map, route.targets[0])
            if device == "disk":
                raise ValueError(f"device_map puts {route.targets[0]} on the disk, where quantised weights cannot be")
            for target, weight in self._weights(route, device).items():
                module, name = self._owner(target)
                if not isinstance(weight, Quantized):
                    self._place(target, weight, device)
                    continue
                pending[module][name] = weight
                if len(pending[module]) == len(weights_of(module).names):  # type: ignore[union-attr]
                    hold(module, pending.pop(module))
        names = {module: name for name, module in self._model.named_modules()}
        for module, weights in pending.items():  # experts of which only one projection could stay quantised
            for name, weight in weights.items():
                dense = weight.mT if weights_of(module).is_transposed else weight  # type: ignore[union-attr]
                self._place(f"{names[module]}.{name}", dense.dequantize(), weight.device)
        if self._dequantized and self._settings:
            warnings.warn(
                f"{len(self._dequantized)} quantised weights, such as {self._dequantized[0]}, were dequantised as they "
                "loaded. Their values are the same, but they cannot run quantised in this model",
                stacklevel=2,
            )

    def _weights(self, route: Route, device: Any) -> Mapping[str, Quantized | Tensor]:
        """By target: quantised with a row for each output, or dense as the parameter lies."""
        target = route.targets[0]
        module, parameter = self._owner(target)[0], self._model.get_parameter_or_buffer(target)
        is_transposed = bool((weights := weights_of(module)) and weights.is_transposed)
        if route.gives_rows_for_outputs and not getattr(module, "is_concatenated", True):
            raise ValueError(f"{type(module).__name__} interleaves its gates, so it cannot load each expert apart")
        if self._settings and self._is_held(target):
            weight = quantized_weight(route, self._sources, device, parameter.shape, is_transposed)
            if weight is not None:
                _check_shape(target, weight.mT if is_transposed else weight, parameter)
                for block in self._settings.blocks if type(weight) is Quantized else ():
                    weight = coarsened(weight, block)
                return {target: weight._replace(dtype=parameter.dtype)}
        dense = dense_weights(route, self._model, lambda key: self._dense(key, device))
        only = self._sources.get(route.all_keys[0]) if route.converter is None else None
        if is_transposed and (route.gives_rows_for_outputs or (only and only.is_packed)):
            dense[target] = dense[target].mT
        return {name: self._as_chosen(name, x, device) for name, x in dense.items()}

    def _dense(self, key: str, device: Any) -> Tensor:
        return self._sources[key].read(device).dequantize(torch.float32) if key in self._sources else self._tensors[key]

    def _as_chosen(self, target: str, weight: Tensor, device: Any) -> Quantized | Tensor:
        _check_shape(target, weight, parameter := self._model.get_parameter_or_buffer(target))
        if not (self._choice and self._is_held(target)):
            return weight
        is_transposed = weights_of(self._owner(target)[0]).is_transposed  # type: ignore[union-attr]
        return quantized(weight.mT if is_transposed else weight, self._choice, device, parameter.dtype)

    def _place(self, target: str, weight: Tensor, device: Any) -> None:
        """Into the parameter itself, which another module may share by now."""
        parameter = self._model.get_parameter(target)
        plan = self._model._get_dtype_plan(parameter.dtype)
        dtype = next(
            (x for pattern, x in plan.items() if re.search(pattern.replace("*", ".*"), target)), parameter.dtype
        )
        loaded = weight.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        torch.utils.swap_tensors(parameter, nn.Parameter(loaded, parameter.requires_grad))
        if self._owner(target)[0] not in self._excluded:
            self._dequantized.append(target)


def _check_shape(target: str, weight: Quantized | Tensor, parameter: Tensor) -> None:
    if weight.shape != parameter.shape:
        raise ValueError(
            f"the checkpoint's {target} is {tuple(weight.shape)}, but the model's {tuple(parameter.shape)}"
        )


def check_complete(model: Any, missing: set[str]) -> None:
    """transformers would draw new values, and only log it. That is meant for a head that the checkpoint never had."""
    if type(model).__name__ not in (model.config.architectures or [type(model).__name__]):
        base = "" if model.base_model is model else f"{model.base_model_prefix}."
        missing = {key for key in missing if key.startswith(base) and "pooler." not in key}
    if missing:
        names = ", ".join(sorted(missing)[:4]) + ", ..." * (len(missing) > 4)
        raise ValueError(f"the checkpoint lacks {len(missing)} of the weights of {type(model).__name__}: {names}")
