"""Checks on what runs asynchronously in a kernel's SASS, where ptxas goes wrong with no warning."""

import re
import subprocess
import tempfile

import triton

_LINE = re.compile(r"^(?:(\.L_x_\d+):|\s+/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;.*\s*/\* (0x\w+))", re.MULTILINE)
_WGMMA = re.compile(r"[HQI]GMMA\.64x(\d+)x\S+ R(\d+), (?:R(\d+),)?")
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\d)")
_BRANCH = re.compile(r"(@\S+ )?BRA\S* (.*)`\((\.L_x_\d+)\)")
_MOST_GROUPS = 4  # in flight that are told apart; no kernel waits for an older one alone


def _listing(cubin):
    """Each label or instruction, with the upper 64 bits of its encoding."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", "-hex", file.name], text=True)
    return [(label or " ".join(text.split()), int(bits or "0", 0)) for label, text, bits in _LINE.findall(listing)]


def instructions(cubin):
    """With the labels among them."""
    return [line for line, _ in _listing(cubin)]


def _successors(code, labels, index):
    branch = _BRANCH.match(code[index])
    goes_on = code[index] != "EXIT" and not (branch and not branch[1] and not branch[2])
    return ([labels[branch[3]]] if branch else []) + [index + 1] * goes_on


def spills_along_k(code):
    """The accesses to local memory in the innermost loops that multiply, or that load by TMA."""
    labels = {line: index for index, line in enumerate(code) if line.startswith(".L")}
    branches = [(branch, index) for index, line in enumerate(code) if (branch := _BRANCH.match(line))]
    spans = [set(range(labels[branch[3]], index)) for branch, index in branches if branch[1] or branch[2]]
    loops = [span for span in spans if any(re.search("GMMA|UTMALDG", code[index]) for index in span)]
    innermost = [loop for loop in loops if not any(other < loop for other in loops)]
    assert innermost
    return [code[index] for loop in innermost for index in loop if re.search(r"\b(LDL|STL)", code[index])]


def arrivals_during_shared_loads(cubin):
    """The arrivals at an mbarrier that, on some path, follow a load from shared memory that nothing has waited for.

    An instruction's encoding names the scoreboard of its result, and those that it waits for. These loads end in order.
    """
    code, bits = zip(*_listing(cubin), strict=True)
    labels = {line: index for index, line in enumerate(code) if line.startswith(".L")}
    found, seen, paths = set(), set(), [(index, None) for index in (0, *labels.values())]
    while paths:
        index, scoreboard = state = paths.pop()
        if state in seen or index == len(code):
            continue
        seen.add(state)
        awaited = bits[index] >> 52 & 0x3F
        if scoreboard is not None and awaited >> scoreboard & 1:
            scoreboard = None
        if re.match(r"(@!?P\d )?LDS", code[index]):
            scoreboard = bits[index] >> 46 & 7
        elif scoreboard is not None and "SYNCS.ARRIVE" in code[index]:
            found.add(index)
        paths += [(later, scoreboard) for later in _successors(code, labels, index)]
    return [code[index] for index in sorted(found)]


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
        paths += [(later, groups) for later in _successors(code, labels, index)]
    return [code[index] for index in sorted(found)]
