"""The suite's result in Markdown, for the terminal and for the docs."""

from statistics import geometric_mean

from bench.report import escape, markdown, number
from bench.steps.cases import CASES, COMPILED, OURS, OURS_LOGITS, PEERS, TRAINING, Case
from bench.steps.kernels import ATTENTION, PRODUCTS, REST
from bench.steps.networks import LORA, LORA_ON_INT4
from bench.steps.results import Entry, StepsResult

LONGEST_NAME = 160


def tables(result: StepsResult) -> str:
    """Each case's figures, then the ratios by group, then what failed."""
    rows = [_row(case, name, entries) for case, entries in result.cases.items() for name in entries]
    parts = [_table(rows), _table(_summary(result)), _int4_against_bf16(result)]
    if result.jobs > 1 and any("first step, s" in row for row in rows):
        parts.append(f"Up to {result.jobs} first steps ran at once and shared the cores.")
    faults = [
        escape(f"{case}, {name}: {entry.failure or entry.wrong}"[: 2 * LONGEST_NAME])
        for case, entries in result.cases.items()
        for name, entry in entries.items()
        if entry.failure or entry.wrong
    ]
    return "\n\n".join(filter(None, [*parts, "\n".join(f"- {fault}" for fault in faults)]))


def kernel_lists(result: StepsResult) -> str:
    """For each profiled step, the time of each kind of kernel, and each kernel outside products and attention."""
    sections = []
    for case, entries in result.cases.items():
        for name, entry in entries.items():
            if entry.kernels and entry.ms:
                kinds = ", ".join(f"{kind} {number(_busy(entry, kind))}" for kind in (PRODUCTS, ATTENTION, REST))
                rows = [
                    {"kernel": each["name"][:LONGEST_NAME], "calls": f"{each['calls']:g}", "ms": f"{each['ms']:.3f}"}
                    for each in entry.kernels
                    if each["kind"] == REST
                ]
                busy = f"Busy for {number(_busy(entry))} ms of {number(entry.ms)}: {kinds}."
                sections += [f"## {case}, {name}", busy, _table(rows)]
    return "\n\n".join(sections)


def _busy(entry: Entry, kind: str | None = None) -> float:
    return sum(kernel["ms"] for kernel in entry.kernels if kind in (None, kernel["kind"]))


def _ratio(entries: dict[str, Entry], ours: str, peer: str) -> float | None:
    mine, theirs = entries.get(ours), entries.get(peer)
    both_count = mine and theirs and mine.counts and theirs.counts
    return theirs.ms / mine.ms if both_count else None  # type: ignore[operator, union-attr]


def _row(case: str, name: str, entries: dict[str, Entry]) -> dict[str, str]:
    entry = entries[name]
    row = {"case": case if name == next(iter(entries)) else "", "contender": name}
    if entry.ms is None:
        return row | {"ms": "failed" if entry.failure else ""}
    row["ms"] = number(entry.ms) + " (wrong)" * bool(entry.wrong) + " (failed)" * bool(entry.failure)
    row["spread"] = f"{(max(entry.samples) - min(entry.samples)) / entry.ms:.1%}"
    row["time / ours"] = f"{ratio:.2f}" if name != OURS and (ratio := _ratio(entries, OURS, name)) else ""
    figures = {
        "peak GiB": entry.peak_gib,
        "first step, s": entry.first_step,
        "GPU busy, ms": _busy(entry),
        "outside products and attention, ms": _busy(entry, REST),
    }
    return row | {heading: number(figure) for heading, figure in figures.items() if figure}


def _summary(result: StepsResult) -> list[dict[str, str]]:
    groups: dict[str, list[dict[str, Entry]]] = {}
    for case, entries in result.cases.items():
        if not CASES[case].network.quantize:  # it has no peers
            groups.setdefault(CASES[case].group, []).append(entries)
    rows = []
    for group, cases in groups.items():
        for ours in (OURS, OURS_LOGITS):
            row = {}
            for peer in PEERS:
                if ratios := [ratio for entries in cases if (ratio := _ratio(entries, ours, peer))]:
                    count = f"{len(ratios)} of {len(cases)}"
                    row[f"vs {peer}: mean, worst, cases"] = f"{geometric_mean(ratios):.3f}, {min(ratios):.3f}, {count}"
            pairs = [(each[ours].peak_gib, each[COMPILED].peak_gib) for each in cases if _ratio(each, ours, COMPILED)]
            if shares := [mine / theirs for mine, theirs in pairs if mine and theirs]:
                row["memory / compiled: mean, worst"] = f"{geometric_mean(shares):.3f}, {max(shares):.3f}"
            rows += [{"group": group, "contender": ours} | row] if row else []
    return rows


def _int4_against_bf16(result: StepsResult) -> str:
    bf16, int4 = (result.cases.get(Case(each, TRAINING).name, {}).get(OURS, Entry()) for each in (LORA, LORA_ON_INT4))
    if not (speed := _ratio({"int4": int4, "bf16": bf16}, "int4", "bf16")):
        return ""
    memory = f", in {int4.peak_gib / bf16.peak_gib:.2f} of the memory" if int4.peak_gib and bf16.peak_gib else ""
    return f"Our LoRA step on int4 runs at {speed:.2f} of its speed on bf16{memory}."


def _table(rows: list[dict[str, str]]) -> str:
    headings = list(dict.fromkeys(heading for row in sorted(rows, key=len, reverse=True) for heading in row))
    return markdown(headings, [[row.get(heading, "") for heading in headings] for row in rows]) if rows else ""
