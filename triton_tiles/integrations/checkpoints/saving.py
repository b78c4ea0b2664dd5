"""transformers' `save_pretrained` for a model with quantised modules. All that is recorded is read from those."""

import inspect
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import _add_variant, remove_tied_weights_from_state_dict
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ...nn.quantized_layer import quantized_modules
from ...nn.subclasses import is_pretrained
from ...ops.common.distributed import any_distributed
from ...ops.quantized.repacking import rows_of
from ...ops.quantized.tensor import Quantized
from ..experts import is_experts
from ..import_hook import NAME
from .records import has_record, record
from .takeover import foreign_modules
from .writing import Checkpoint, Entry, as_compressed_tensors, as_fp8, as_gpt_oss


def save_pretrained(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if not quantized_modules(model) or getattr(model, "_hf_peft_config_loaded", False):  # then it saves only adapters
        with _without_earlier_records(model):
            return original(model, *args, **kwargs)
    if getattr(model.config, "distributed_config", None) is not None:
        raise ValueError("a model that was quantised after it was split between ranks cannot be saved")
    call = inspect.signature(original).bind(model, *args, **kwargs)
    call.apply_defaults()
    options = call.arguments
    if not model.should_save_on_this_rank(options["is_main_process"]):
        return original(model, *args, **kwargs)
    state = _whole_state(model, model.state_dict() if options["state_dict"] is None else options["state_dict"])
    folder, variant = Path(options["save_directory"]), options["variant"]
    with _as_if_never_loaded(model), _without_earlier_records(model):
        options["state_dict"], config = _checkpoint(model, state, options["save_original_format"])
        options["save_original_format"] = False
        _check_other_variants(folder, variant, config)
        shards = split_torch_state_dict_into_shards(options["state_dict"], max_shard_size=options["max_shard_size"])
        model.config.quantization_config = config
        try:
            result = original(*call.args, **call.kwargs)
        finally:
            del model.config.quantization_config
    # transformers leaves an earlier single file beside the new shards, and would load that with the new config.
    single, index = _first_files(folder, variant)
    new, earlier = (index, single) if shards.is_sharded else (single, index)
    if new.exists():
        earlier.unlink(missing_ok=True)
    record(model.config, config)
    return result


def _check_other_variants(folder: Path, variant: str | None, config: Mapping[str, Any]) -> None:
    """All the variants in a folder share its config."""
    if variant and (folder / CONFIG_NAME).exists() and any(path.exists() for path in _first_files(folder, None)):  # noqa: SIM102
        if json.loads((folder / CONFIG_NAME).read_text()).get("quantization_config") != config:
            raise ValueError(
                f"the weights in {folder} could not be loaded with this variant's config: use a new folder"
            )


def _first_files(folder: Path, variant: str | None) -> list[Path]:
    """Those that loading starts from: the single file, and the index of shards."""
    return [folder / _add_variant(name, variant) for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)]


def _whole_state(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """It refuses what could not be loaded again."""
    if wrapped := next(
        (name for name, x in model.named_modules() if {"base_layer", "original_module"} & x._modules.keys()), None
    ):
        raise ValueError(
            f"{wrapped} holds an adapter of PEFT's, so the folder could not be loaded again. Save the adapter with the "
            "PeftModel's save_pretrained, and the base after unload()"
        )
    if foreign := foreign_modules(model):
        raise ValueError(f"{next(iter(foreign))} is quantised by another library, and other layers by convert")
    if any_distributed(list(state.values())):
        raise ValueError("the model is sharded: gather its state dict, and pass that as `state_dict`")
    if empty := [key for key, x in state.items() if isinstance(x, Tensor) and x.is_meta]:
        if not hasattr(model, "hf_device_map"):
            raise ValueError(f"{empty[0]} is on the meta device, so it has no values to save")
        state = {**state, **{key: load_offloaded_parameter(model, key) for key in empty}}
    ignored = model._keys_to_ignore_on_save or ()
    return remove_tied_weights_from_state_dict({key: x for key, x in state.items() if key not in ignored}, model)


def _checkpoint(model: Any, state: dict[str, Tensor], as_published: bool) -> Checkpoint:
    modules, weights = quantized_modules(model), {}
    for owner, module in modules.items():
        for name in module._held:
            if lacking := [key for key in module._stored_names(name) if f"{owner}.{key}" not in state]:
                raise ValueError(f"state_dict lacks {owner}.{lacking[0]}, so the folder could not be loaded again")
            tensors = {key: state.pop(f"{owner}.{key}").cpu() for key in module._stored_names(name)}
            weights[f"{owner}.{name}"] = module._stored(name, tensors)
    experts = {module for module in model.modules() if is_experts(module)}
    # Under a quantizer, transformers finds 16-bit experts only by their own names.
    published = _as_published(model, weights) if as_published and experts <= {*modules.values()} else None
    if published:
        state = revert_weight_conversion(model, state)
    entries, names_of = [], _other_names(model)
    for key, (name, weight) in (published or {key: (key, x) for key, x in weights.items()}).items():
        owner, saved = name.rpartition(".")[0], key.removesuffix(".weight")
        is_linear = isinstance(modules[owner], nn.Linear)
        kind = "linear" if is_linear else "expert" if weight.ndim < weights[name].ndim else "other"
        names = {saved, *names_of(owner)} if is_linear else {re.sub(r"\.\d+(?=\.\w+$)", ".*", saved)}
        entries.append(Entry(key, weight, kind, names))
    blocks = sorted({weight.block for weight in weights.values()})
    tensors, config = _in_best_format(model, entries, blocks)
    tensors = {key: x.clone(memory_format=torch.contiguous_format) for key, x in tensors.items()}  # none may share
    return Checkpoint(state | tensors, config | {NAME: {"blocks": [list(block) for block in blocks]}})


def _in_best_format(model: Any, entries: list[Entry], blocks: list[tuple[int, ...]]) -> Checkpoint:
    modules = quantized_modules(model)
    quantized = set(modules.values())
    layers = {name: x for name, x in model.named_modules() if isinstance(x, nn.Linear) or is_experts(x)}
    if model.config.model_type == "gpt_oss" and quantized == set(filter(is_experts, layers.values())):  # noqa: SIM102
        if checkpoint := as_gpt_oss(entries):
            return checkpoint
    # For these, transformers' quantizers build modules of their own, which expect other keys.
    is_rebuilt = any(type(module).__name__ in MODULES_TO_PATCH_FOR_QUANTIZATION for module in model.modules())
    if len(blocks) == 1 and blocks[0][0] > 1 and not is_rebuilt:
        names_of = _other_names(model)
        unquantized = {each for name, x in layers.items() if x not in quantized for each in names_of(name)}
        is_clear = all(should_convert_module(name, list(unquantized)) for name in modules)
        if is_clear and (checkpoint := as_fp8(entries, blocks[0], unquantized)):
            return checkpoint
    return as_compressed_tensors(entries, others_can_read=not (is_rebuilt or _initializes_packed(model)))


def _initializes_packed(model: Any) -> bool:
    """Whether `_init_weights` asks for a quantised layer's weight, as T5's does: compressed-tensors has none."""
    kinds = {type(owner) for owner in filter(is_pretrained, model.modules())}
    try:
        source = "".join(inspect.getsource(kind._init_weights) for kind in kinds)
    except OSError:
        return False
    quantized = {name.rpartition(".")[2] for name in quantized_modules(model)}
    return not quantized.isdisjoint(re.findall(r"\.(\w+)\.weight", source))


def _as_published(model: Any, weights: Mapping[str, Quantized]) -> dict[str, tuple[str, Quantized]] | None:
    """By each key of the family's own checkpoints, the name of the weight that it is from, and its part of that.

    transformers' conversions run on stand-ins whose rows hold their own numbers. None if they do more than to rename
    weights and to take experts apart.
    """
    names, stand_ins = list(weights), {}
    for index, (name, weight) in enumerate(weights.items()):
        rows = torch.arange(weight.shape[:-1].numel(), dtype=torch.int32, device="cpu").view(weight.shape[:-1])
        stand_ins[name] = torch.stack([torch.full_like(rows, index), rows], -1)
    try:
        results = revert_weight_conversion(model, stand_ins)
    except (AttributeError, IndexError, RuntimeError, ValueError):  # a conversion that needs the weight's columns
        return None
    found = {}
    for key, result in results.items():
        name, start = names[int(result.flatten()[0])], int(result.flatten()[1])
        weight, stand_in = weights[name], stand_ins[name]
        if torch.equal(result, stand_in):
            found[key] = name, weight
        elif weight.ndim == 3 and torch.equal(result, stand_in.flatten(0, 1)[start : start + len(result)]):
            found[key] = name, rows_of(weight, start, start + len(result))
        else:
            return None
    return found


def _other_names(model: Any) -> Callable[[str], set[str]]:
    """What a module may be called in a model that loads this checkpoint: with another head, or as its text model."""
    base, text_config = f"{model.base_model_prefix}.", model.config.get_text_config()
    parts = [(name, x.config) for name, x in model.named_modules() if is_pretrained(x) and x.config is not model.config]
    text_models = [f"{name}." for name, config in parts if config is text_config]

    def names_of(name: str) -> set[str]:
        inner = [name.removeprefix(prefix) for prefix in text_models if name.startswith(prefix)]
        return {name, name.removeprefix(base), base + name.removeprefix(base), *inner, *(f"model.{x}" for x in inner)}

    return names_of


@contextmanager
def _as_if_never_loaded(model: Any) -> Iterator[None]:
    """transformers would save its quantizer's state dict, and undo conversions that were another format's."""
    noted = {name: vars(model).pop(name) for name in ("hf_quantizer", "_weight_conversions") if name in vars(model)}
    try:
        yield
    finally:
        vars(model).update(noted)


@contextmanager
def _without_earlier_records(model: Any) -> Iterator[None]:
    """They describe other folders, perhaps of another model that shares a config."""
    configs = {id(x.config): x.config for x in filter(is_pretrained, model.modules()) if has_record(x.config)}
    records = [(config, vars(config).pop("quantization_config")) for config in configs.values()]
    try:
        yield
    finally:
        for config, earlier in records:
            config.quantization_config = earlier
