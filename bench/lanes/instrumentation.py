"""Makes a compiled kernel sign its global loads and stores with the hardware's thread id.

The signatures are added to the finished PTX. Every layout and address is therefore the compiler's own, and `cp.async`,
whose data never enters a register, is seen like any other load. TMA has no thread to sign.
"""

import dataclasses
import hashlib
import re

from triton.runtime.cache import get_cache_manager

from triton_tiles.runtime.compiler import Variant
from triton_tiles.runtime.plan import Launch

SIGNATURE_BYTES = 2

_ANY_ACCESS = re.compile(r"\b(?:ld|st|cp\.async\.c[ag]\.shared)(?:\.[\w:]+)*?\.global\b[^;]*;")
_GUARD = r"(?:@(?P<guard>!?%p\d+)\s+)?"
_ADDRESS = r"\[\s*(?P<address>%rd\d+)\s*(?:\+\s*(?P<offset>\d+)\s*)?\]"
_PLAIN = re.compile(rf"{_GUARD}(?:ld|st)\.global\S*?(?:\.v(?P<count>\d))?\.[bfsu](?P<bits>\d+)\s[^;]*?{_ADDRESS}[^;]*;")
_ASYNCHRONOUS = re.compile(
    rf"{_GUARD}cp\.async\.c[ag]\.shared\.global\S*\s+\[[^\]]*\],\s*{_ADDRESS},"
    r"\s*(?P<bytes>\w+)(?:,\s*(?P<read>%r\d+|\w+))?\s*;"
)


def sign_accesses(ptx: str, shadow: int) -> str:
    """Before each access, store the thread id in every two bytes that lie `shadow` bytes past those accessed."""

    def signed(access: re.Match[str]) -> str:
        parts = access.groupdict()
        size = int(parts["bytes"], 0) if "bytes" in parts else int(parts["count"] or 1) * int(parts["bits"]) // 8
        if size < SIGNATURE_BYTES:
            raise ValueError(f"an access of one byte has no room for a thread id: {access[0]}")
        lines = [".reg .b32 thread;", ".reg .pred live;", "mov.u32 thread, %tid.x;"]
        # A masked cp.async still runs, but reads no bytes.
        test = f"live, {parts.get('read') or size}, 0"
        lines.append(f"setp.ne.and.u32 {test}, {parts['guard']};" if parts["guard"] else f"setp.ne.u32 {test};")
        start = shadow + int(parts["offset"] or 0)
        lines += [
            f"@live st.global.u16 [{parts['address']} + {offset}], thread;"
            for offset in range(start, start + size, SIGNATURE_BYTES)
        ]
        return "\n\t".join(["{", *lines, "}", access[0]])

    expected = len(_ANY_ACCESS.findall(ptx))
    ptx, plain = _PLAIN.subn(signed, ptx)
    ptx, asynchronous = _ASYNCHRONOUS.subn(signed, ptx)
    if plain + asynchronous != expected:
        raise ValueError(f"only {plain + asynchronous} of the kernel's {expected} global accesses have a known form")
    return ptx


def signing(launch: Launch, arch: str, shadow: int) -> Launch:
    """The same launch, but compiled from its signed PTX."""
    ptx = sign_accesses(Variant.of(launch).compile(arch).asm["ptx"], shadow)
    # Triton's cache knows an override by its path alone, so the path must tell contents apart.
    path = get_cache_manager(hashlib.sha256(ptx.encode()).hexdigest()).put(ptx, "signed.ptx", binary=False)
    return dataclasses.replace(launch, options=(*launch.options, ("ir_override", path)))
