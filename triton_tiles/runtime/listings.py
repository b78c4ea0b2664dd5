"""Reads a compiled kernel's listings: register layouts from its TTGIR, memory instructions from its SASS."""

import json
import re
from collections import Counter
from typing import Any, NamedTuple

_ROLES = {
    "tt.load": "load",
    "amdg.buffer_load": "load",
    "ttg.async_copy_global_to_local": "load",
    "tt.dot": "accumulator",
    "ttng.warp_group_dot": "accumulator",
    "tt.store": "store",
    "amdg.buffer_store": "store",
    "tt.elementwise_inline_asm": "assembly",
}
_OPERATION = re.compile(rf"^\s*(?:%\S+ = )?({'|'.join(map(re.escape, _ROLES))}) (.*)", re.MULTILINE)
_ALIAS = re.compile(r"^(#\w+) = (#\w+\.\w+<.*>)$", re.MULTILINE)
_TENSOR = re.compile(r"tensor<((?:\d+x)+)(?:!tt\.ptr<)?(\w+)>?, (#\w+\.\w+<\{.*?\}>|#\w+)>")
_FIELD = re.compile(r"(\w+) = (\[[\d\[\], ]*\]|\d+)")
_MEMORY_INSTRUCTION = re.compile(r"\b(LDG|STG|LDSM|STSM|LDS|STS)((?:\.\w+)*) ")
_BITS = re.compile(r"\.[US]?(8|16|64|128)\b")


class Placement(NamedTuple):
    """A tile in registers, as the operand or result of a "load", "accumulator", "store" or "assembly"."""

    role: str
    shape: tuple[int, ...]
    dtype: str
    encoding: str

    @property
    def kind(self) -> str:
        """The kind of layout, such as "blocked" or "nvidia_mma"."""
        return self.encoding.partition("<")[0].rpartition(".")[2]

    @property
    def fields(self) -> dict[str, Any]:
        return {name: json.loads(value) for name, value in _FIELD.findall(self.encoding)}


def placements(compiled: Any) -> list[Placement]:
    """The kernel's distinct placements, in the order of their first use."""
    ttgir = compiled.asm["ttgir"]
    aliases = dict(_ALIAS.findall(ttgir))
    found = []
    for operation, rest in _OPERATION.findall(ttgir):
        role = "accumulator" if "wgmma." in rest else _ROLES[operation]  # in inline PTX
        for sizes, dtype, encoding in _TENSOR.findall(rest)[-1:]:
            shape = tuple(map(int, sizes.split("x")[:-1]))
            found.append(Placement(role, shape, dtype, aliases.get(encoding, encoding)))
    return list(dict.fromkeys(found))


def memory_instructions(compiled: Any) -> dict[str, int]:
    """Count the SASS's memory instructions, by names such as "LDG.128" (the bits a lane moves), "LDSM" or "STSM"."""

    def name(opcode: str, suffixes: str) -> str:
        bits = _BITS.search(suffixes)
        return opcode if opcode.endswith("SM") else f"{opcode}.{bits[1] if bits else 32}"

    return dict(Counter(name(*found) for found in _MEMORY_INSTRUCTION.findall(compiled.asm["sass"])))
