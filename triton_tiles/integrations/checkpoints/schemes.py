"""Reads a `quantization_config`, and refuses by name the variants that have no kernel here."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from ...ops.quantized.storage import BLOCK_STEP
from ..import_hook import NAME

WHOLE = -1  # a block's side that is the matrix's own
COMPRESSED_TENSORS = "compressed-tensors"


class Scheme(NamedTuple):
    """`targets` are regular expressions for the modules that it is meant for, as far as the config gives them."""

    format: str
    block: tuple[int, ...]
    targets: Sequence[str] = ()


class QuantSettings(NamedTuple):
    """`zero_offset` says whether GPTQ took its 1 from each "nibble" of the zero points, or from the whole "word".

    `blocks` are those that we held the weights in, if we saved them. Other readers may have needed smaller ones.
    """

    method: str
    schemes: Sequence[Scheme]
    zero_offset: str | None = None
    blocks: Sequence[Sequence[int]] = ()


def settings_of(config: Mapping[str, Any]) -> QuantSettings:
    method = "bitsandbytes" if config.get("load_in_4bit") or config.get("load_in_8bit") else config.get("quant_method")
    method = _text(method)
    if method not in _METHODS:
        _refuse(f"the quant_method {method!r}", f"it must be one of {', '.join(map(repr, _METHODS))}")
    settings = _METHODS[method](config)
    for _, (rows, columns), _ in settings.schemes:
        if not all(isinstance(side, int) and (side > 0 or side == WHOLE) for side in (rows, columns)):
            _refuse(f"{method} in blocks of {rows, columns}", "their sides must be positive integers")
        if columns != WHOLE and columns % BLOCK_STEP:
            _refuse(
                f"{method} with a group_size of {columns}", f"it must be a multiple of {BLOCK_STEP}, or a whole row"
            )
    return settings._replace(blocks=config.get(NAME, {}).get("blocks", ()))


def _fp8(config: Mapping[str, Any]) -> QuantSettings:
    for key, spellings in (("fmt", ("e4m3", "float8_e4m3fn")), ("expert_dtype", ("fp8",))):
        if config.get(key) and _text(config[key]) not in spellings:
            _refuse(f"fp8 with the {key} {config[key]!r}", f"it must be {spellings[0]!r}")
    if config.get("weight_block_size"):
        return QuantSettings("fp8", [Scheme("fp8", _pair(config["weight_block_size"]))])
    return QuantSettings("fp8", [Scheme("fp8", (1, WHOLE)), Scheme("fp8", (WHOLE, WHOLE))])


def _mxfp4(config: Mapping[str, Any]) -> QuantSettings:
    return QuantSettings("mxfp4", [Scheme("mxfp4", (1, 32))])


def _awq(config: Mapping[str, Any]) -> QuantSettings:
    for key in ("version", "format"):
        if _text(config.get(key) or "gemm") != "gemm":
            _refuse(f"AWQ in the {key} {config[key]!r}", "it must be 'gemm'")
    if _text(config.get("backend")) == "llm-awq":
        _refuse("AWQ with the backend 'llm-awq'", "it must be packed as AutoAWQ packs it")
    return QuantSettings("awq", [_four_bits("AWQ", config.get("bits", config.get("w_bit", 4)), config)])


def _gptq(config: Mapping[str, Any]) -> QuantSettings:
    version = _text(config.get("checkpoint_format") or config.get("format") or "gptq")
    if config.get("is_marlin_format"):
        version = "marlin"
    if version not in ("gptq", "gptq_v2"):
        _refuse(f"GPTQ in the checkpoint_format {version!r}", "it must be 'gptq' or 'gptq_v2'")
    overrides = [{**config, **each} for each in (config.get("dynamic") or {}).values() if isinstance(each, Mapping)]
    schemes = [_four_bits("GPTQ", each.get("bits", 4), each) for each in (config, *overrides)]
    by_gptqmodel = "gptqmodel" in _text((config.get("meta") or {}).get("quantizer"))
    return QuantSettings("gptq", schemes, None if version == "gptq_v2" else "word" if by_gptqmodel else "nibble")


def _four_bits(method: str, bits: Any, config: Mapping[str, Any]) -> Scheme:
    if bits != 4:
        _refuse(f"{method} with {bits} bits", "it must have 4")
    return Scheme("int4", (1, config.get("group_size", config.get("q_group_size", 128))))


def _compressed_tensors(config: Mapping[str, Any]) -> QuantSettings:
    if (sparsity := _text((config.get("sparsity_config") or {}).get("format", "dense"))) != "dense":
        _refuse(f"compressed-tensors with the sparsity format {sparsity!r}", "it must be 'dense'")
    if (config.get("transform_config") or {}).get("config_groups"):
        _refuse("compressed-tensors with a transform_config", "its rotations would be left out")
    schemes = []
    for name, group in (config.get("config_groups") or {}).items():
        if not isinstance(group, Mapping):
            _refuse(f"compressed-tensors with the preset scheme {name!r}", "config_groups must spell it out")
        if group.get("weights"):
            schemes.append(_scheme(group, _text(group.get("format") or config.get("format"))))
    return QuantSettings(COMPRESSED_TENSORS, schemes)


def _scheme(group: Mapping[str, Any], packing: str) -> Scheme:
    weights = group["weights"]
    kind, size = f"{_text(weights.get('type', 'int'))}{weights.get('num_bits', 8)}", weights.get("group_size")
    strategy = _text(weights.get("strategy") or ("tensor" if size is None else "group" if size > 0 else "channel"))
    if kind == "float4" and (strategy == "tensor_group" or "nvfp4" in packing):
        kind = "NVFP4"
    format = {"int4": "int4", "float8": "fp8", "float4": "mxfp4"}.get(kind)
    if format is None:
        _refuse(f"compressed-tensors with weights in {kind}", "they must be in int4, fp8 or MXFP4")
    if (
        "marlin" in packing
        or packing == "dense"
        or (format == "int4" and packing in ("int-quantized", "naive-quantized"))
    ):
        _refuse(f"compressed-tensors in the format {packing!r}", "int4 must be 'pack-quantized', and none 'dense'")
    blocks = {
        "tensor": (WHOLE, WHOLE),
        "channel": (1, WHOLE),
        "group": (1, size),
        "block": weights.get("block_structure"),
    }
    if strategy not in blocks:
        _refuse(f"compressed-tensors with the strategy {strategy!r}", f"it must be one of {', '.join(blocks)}")
    targets = [target.removeprefix("re:") for target in group.get("targets", ()) if target.startswith("re:")]
    return Scheme(format, _pair(blocks[strategy]), targets)


def _pair(block: Any) -> tuple[int, ...]:
    sides = [int(side) for side in block.split("x")] if isinstance(block, str) else block
    if not isinstance(sides, Sequence) or len(sides) != 2:
        _refuse(f"the block {block!r}", "it must have two sides")
    return tuple(sides)


def _text(value: Any) -> str:
    """Of a string, or of a member of an enum."""
    return str(getattr(value, "value", value)).lower()


def _refuse(variant: str, reason: str) -> NoReturn:
    raise ValueError(f"{variant} is not supported: {reason}")


_METHODS = {"fp8": _fp8, COMPRESSED_TENSORS: _compressed_tensors, "mxfp4": _mxfp4, "awq": _awq, "gptq": _gptq}
