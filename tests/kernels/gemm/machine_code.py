"""Checks on the wgmmas in a kernel's SASS, where ptxas goes wrong with no warning."""

import re
import subprocess
import tempfile

import triton

_LINE = re.compile(r"^(?:(\.L_x_\d+):|\s+/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;)", re.MULTILINE)
_WGMMA = re.compile(r"[HQI]GMMA\.64x(\d+)x\S+ R(\d+), (?:R(\d+),)?")
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\d)")
_BRANCH = re.compile(r"(@\S+ )?BRA\S* (.*)`\((\.L_x_\d+)\)")
_MOST_GROUPS = 4  # in flight that are told apart; no kernel waits for an older one alone


def instructions(cubin):
    """With the labels among them."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.run([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], capture_output=True, check=True)
    return [label or " ".join(text.split()) for label, text in _LINE.findall(listing.stdout.decode())]


def races_with_wgmma(code):
    """The instructions that, on some path, touch a running wgmma's accumulator or overwrite its first operand."""
    labels = {line: index for index, line in enumerate(code) if line.startswith(".L")}
    found, seen = set(), set()
    # From every label, since an indirect branch may lead to any. The last group is not committed yet.
    paths = [(index, (frozenset(),)) for index in (0, *labels.values())]
    while paths:
        index, groups = state = paths.pop()
        if state in seen or index == len(code):
            continue
        seen.add(state)
        line = code[index]
        if wgmma := _WGMMA.search(line):
            columns, sums, a = (int(x) if x else None for x in wgmma.groups())
            used = {("sums", sums + i) for i in range(columns // 2)} | {("a", a + i) for i in range(4 * bool(a))}
            groups = (*groups[:-1], groups[-1] | used, *[frozenset()] * ("gsb0" in line))
            if len(groups) > _MOST_GROUPS:
                groups = (groups[0] | groups[1], *groups[2:])
        elif wait := _WAIT.search(line):
            groups = groups[-1 - int(wait[1]) :]
        else:
            touched = {("sums", int(x)) for x in re.findall(r"\bR(\d+)", line)}
            touched |= {("a", int(x)) for x in re.findall(r"^(?:@\S+ )?\S+ R(\d+)", line)}
            found |= {index for group in groups if group & touched}
        if branch := _BRANCH.match(line):
            paths.append((labels[branch[3]], groups))
        if line != "EXIT" and not (branch and not branch[1] and not branch[2]):
            paths.append((index + 1, groups))
    return [code[index] for index in sorted(found)]
