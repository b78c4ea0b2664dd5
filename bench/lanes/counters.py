"""Do predicted sectors and bank conflicts equal Nsight Compute's counters? Run as a module, this is ncu's child."""

import csv
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from bench.lanes.comparison import Figures
from bench.lanes.copies import MAPS
from triton_tiles.inspection.tile_copy import run

# Other traffic through the same banks can only add to a counter, so the least of a few launches is compared.
REPEATS = 3

# A counter's step of the copy, and its figure in the model.
COUNTERS = {
    "l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum": ("global_load", "requests"),
    "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum": ("global_load", "sectors"),
    "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_st.sum": ("shared_store", "wavefronts"),
    "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_st.sum": ("shared_store", "conflicts"),
    "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_ld.sum": ("shared_load", "wavefronts"),
    "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_ld.sum": ("shared_load", "conflicts"),
    "l1tex__t_requests_pipe_lsu_mem_global_op_st.sum": ("global_store", "requests"),
    "l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum": ("global_store", "sectors"),
}


def parse(output: str) -> list[dict[str, float | None]]:
    """Each launch's counters, from `ncu --csv`: one quoted row for each, among lines of other kinds."""
    launches: dict[str, dict[str, float | None]] = {}
    for row in csv.DictReader(line for line in output.splitlines() if line.startswith('"')):
        value = row["Metric Value"].replace(",", "")
        launches.setdefault(row["ID"], {})[row["Metric Name"]] = None if value in ("", "n/a") else float(value)
    return list(launches.values())


def compare(launches: list[dict[str, float | None]]) -> dict[str, Figures]:
    if len(launches) != REPEATS * len(MAPS):
        raise RuntimeError(f"ncu reported {len(launches)} launches, not {REPEATS * len(MAPS)}")
    verdicts = {}
    for index, (name, case) in enumerate(MAPS.items()):
        costs, figures = case.copy.predict(case.source("cpu")), {}
        for counter, (step, figure) in COUNTERS.items():
            raw = [launch.get(counter) for launch in launches[index * REPEATS : (index + 1) * REPEATS]]
            observed = min((value for value in raw if value is not None), default=None)
            figures[counter] = {"predicted": getattr(getattr(costs, step), figure), "observed": observed, "raw": raw}
        wrong = [counter for counter, each in figures.items() if each["predicted"] != each["observed"]]
        verdicts[name] = {"passed": not wrong, "mismatches": wrong, **figures}
    return verdicts


def check_counters(timeout: float) -> dict[str, Figures]:
    if not (ncu := shutil.which("ncu")):
        raise RuntimeError("Nsight Compute's ncu is not on the PATH")
    options = ["--clock-control", "none", "--csv", "--print-units", "base", "--kernel-name", "tile_copy"]
    command = [ncu, *options, "--metrics", ",".join(COUNTERS), sys.executable, "-m", "bench.lanes.counters"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=timeout)
    try:
        done.check_returncode()
        return compare(parse(done.stdout))
    except Exception as error:
        error.add_note(f"ncu's output:\n{done.stdout}\n{done.stderr}")
        raise


def launch_all() -> None:
    for case in MAPS.values():
        x = case.source("cuda")
        for _ in range(REPEATS):
            run(case.counted_launch(x), [x, x.new_empty(x.shape)])
    torch.cuda.synchronize()


if __name__ == "__main__":
    launch_all()
