"""Stores the notebooks with their outputs, draws the README's picture, and says what is stale.

Run it with `make notebook-outputs`. A cell whose output depends on a library's version has a tag such as
`varies-with-triton`, and is compared only under the version that wrote it.
"""

import base64
import difflib
import io
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import nbclient
import nbformat
import numpy as np
from matplotlib import ft2font, style
from nbformat import NotebookNode
from PIL import Image

from triton_tiles import lanes

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
LANE_PICTURE = ROOT / "docs" / "images" / "lanes.png"

_CI_TRITON = "3.6"
_WIDEST_PICTURE = 800
_COLOURS = 96  # with 32, pale cells take another warp's colour
_TAG = "varies-with-"
_CELL_FILE = re.compile(r'File "[^"]*ipykernel_\d+[^"]*"')
_ROUNDING_ERROR = re.compile(r"(?<=^largest error )\S+|(?<=^largest difference )\S+", re.MULTILINE)


def versions() -> dict[str, str]:
    """The installed versions of the libraries that an output may depend on."""
    found = {name: version(name).partition("+")[0] for name in ("torch", "transformers", "triton")}
    return found | {"matplotlib": f"{version('matplotlib')}, FreeType {ft2font.__freetype_version__}"}


def run(path: Path, gpu: bool = False) -> NotebookNode:
    """The notebook with fresh outputs, in the form in which it is stored."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as profile:
        environment = os.environ | {
            # The kernel is another process, and must import this checkout even where the package is not installed.
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "COLUMNS": "120",
            "IPYTHONDIR": profile,
            "MATPLOTLIBRC": os.devnull,
        }
        if not gpu:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        resources = {"metadata": {"path": path.parent}}
        nbclient.NotebookClient(notebook, timeout=300, record_timing=False, resources=resources).execute(
            env=environment
        )
    notebook.metadata = {
        "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
        "language_info": {"name": "python"},
        "written_with": versions(),
    }
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata.tags} if cell.metadata.get("tags") else {}
        if cell.cell_type == "code":
            cell.execution_count, cell.outputs = None, _tidy(cell.outputs)
    return notebook


def _tidy(outputs: list[NotebookNode]) -> list[NotebookNode]:
    """The outputs without warnings, counters and paths, and with small pictures."""
    kept: list[NotebookNode] = []
    for output in outputs:
        if output.output_type != "stream":
            output.metadata = {}
            if "execution_count" in output:
                output.execution_count = None
            # An explanation's HTML says what its text says, and holds a megabyte of folded pictures.
            output.data.pop("text/html", None)
            if "image/png" in output.data:
                output.data["image/png"] = base64.b64encode(_shrink(_png(output))).decode()
            kept.append(output)
        elif output.name == "stdout":
            if kept and kept[-1].output_type == "stream":  # where the kernel cuts a stream depends on timing
                output.text = kept.pop().text + output.text
            output.text = _CELL_FILE.sub('File "<cell>"', output.text)
            kept.append(output)
    return kept


def _png(output: NotebookNode) -> bytes:
    return base64.b64decode(output.data["image/png"])


def _open(png: bytes) -> Image.Image:
    return Image.open(io.BytesIO(png)).convert("RGB")


def _shrink(png: bytes) -> bytes:
    image, small = _open(png), io.BytesIO()
    if image.width > _WIDEST_PICTURE:
        image = image.resize((_WIDEST_PICTURE, image.height * _WIDEST_PICTURE // image.width), Image.Resampling.BOX)
    image.quantize(_COLOURS, Image.Quantize.FASTOCTREE).save(small, "png", optimize=True)
    return small.getvalue()


def lane_picture() -> bytes:
    """The README's picture."""
    png = io.BytesIO()
    with style.context("default"):
        picture = lanes.MmaAccumulator(shape=(16, 32), warps_per_cta=(1, 4)).draw()
        picture.savefig(png, format="png", bbox_inches="tight", metadata={"Software": versions()["matplotlib"]})
    return png.getvalue()


def look_alike(first: bytes, second: bytes) -> bool:
    """Whether two pictures are equal but for rounding and the choice of a palette."""
    a, b = (np.asarray(_open(png), int) for png in (first, second))
    return a.shape == b.shape and bool((abs(a - b).max(-1) > 64).mean() < 1e-3)


def differences(stored: NotebookNode, fresh: NotebookNode) -> Iterator[str]:
    """A description of each stored output that the fresh run does not repeat."""
    written_with = stored.metadata.get("written_with", {})
    changed = {name for name, now in fresh.metadata["written_with"].items() if written_with.get(name, now) != now}
    for old, new in zip(stored.cells, fresh.cells, strict=True):
        if old.cell_type != "code":
            continue
        exempt = any(_TAG + name in old.metadata.get("tags", ()) for name in changed)
        if exempt and old.outputs:
            continue
        if diff := list(difflib.unified_diff(_lines(old), _lines(new), "stored", "fresh", lineterm="", n=1)):
            yield "\n".join([f"cell {old.id}:", *diff])
        elif "matplotlib" not in changed:
            for before, after in zip(old.outputs, new.outputs, strict=True):
                if "image/png" in before.get("data", ()) and not look_alike(_png(before), _png(after)):
                    yield f"cell {old.id}: the picture differs"


def _lines(cell: NotebookNode) -> list[str]:
    """The cell's outputs as text, without the rounding errors, which depend on the CPU."""
    lines = []
    for output in cell.outputs:
        for kind, text in sorted(output.get("data", {"stream": output.get("text", "")}).items()):
            lines.append(f"[{kind}]")
            if kind != "image/png":
                lines += _ROUNDING_ERROR.sub("…", text).splitlines()
    return lines


def main(paths: list[Path]) -> None:
    if not version("triton").startswith(f"{_CI_TRITON}."):
        sys.exit(
            f"CI compares the outputs under Triton {_CI_TRITON}, and this is {version('triton')}. "
            "Run `make notebook-outputs VENV=.venv/notebooks`."
        )
    for path in paths:
        nbformat.write(nbformat.from_dict(run(path)), path)
        print(f"{path.name}: {path.stat().st_size // 1000} KB")
    LANE_PICTURE.write_bytes(lane_picture())


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]] or NOTEBOOKS)
