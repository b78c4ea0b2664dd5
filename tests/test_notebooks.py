"""Every notebook runs from top to bottom, and is stored with the outputs that it gives."""

import base64
import io
import re

import pytest

pytest.importorskip("nbclient")

import nbformat
from PIL import Image

from notebooks import outputs

LARGEST_BYTES = 300_000
REMEDY = "Run `make notebook-outputs` and commit the result."

every_notebook = pytest.mark.parametrize("path", outputs.NOTEBOOKS, ids=lambda path: path.stem)


def read(path):
    return nbformat.read(path, as_version=4)


@every_notebook
def test_runs_and_gives_the_stored_outputs(path):
    fresh = outputs.run(path)
    assert any(cell.get("outputs") for cell in fresh.cells)
    if stale := list(outputs.differences(read(path), fresh)):
        pytest.fail("\n\n".join([f"{path.name} is stale. {REMEDY}", *stale]), pytrace=False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "path", [path for path in outputs.NOTEBOOKS if b"torch.cuda" in path.read_bytes()], ids=lambda path: path.stem
)
def test_runs_on_a_gpu(path):
    outputs.run(path, gpu=True)


@every_notebook
def test_is_stored_small_and_says_nothing_of_the_run(path):
    assert path.stat().st_size < LARGEST_BYTES, REMEDY
    notebook = read(path)
    assert set(notebook.metadata) == {"kernelspec", "language_info", "written_with"}, REMEDY
    for cell in notebook.cells:
        assert set(cell.metadata) <= {"tags"}, REMEDY
        assert cell.get("execution_count") is None, REMEDY
        for output in cell.get("outputs", ()):
            assert output.get("name") != "stderr", REMEDY
            text = output.get("text") or output.data["text/plain"]
            assert not re.search(r"/(tmp|home|root|Users)/|site-packages|Warning| at 0x", text)


def test_the_lane_picture_is_current():
    fresh = outputs.lane_picture()
    with Image.open(outputs.LANE_PICTURE) as stored:
        if stored.info["Software"] != outputs.versions()["matplotlib"]:
            pytest.skip("it was drawn by another version of matplotlib")
    assert outputs.look_alike(outputs.LANE_PICTURE.read_bytes(), fresh), REMEDY


def png(colour):
    Image.new("RGB", (8, 8), colour).save(file := io.BytesIO(), "png")
    return base64.b64encode(file.getvalue()).decode()


def example(text="largest error 1.0e-07\n4 warps", colour="white", registers=168, **versions):
    new_output, new_cell = nbformat.v4.new_output, nbformat.v4.new_code_cell
    compiled = new_output("stream", text=f"{registers} registers")
    cells = [
        new_cell(outputs=[new_output("stream", text=text)]),
        new_cell(outputs=[new_output("display_data", {"image/png": png(colour)})]),
        new_cell(outputs=[compiled], metadata={"tags": ["varies-with-triton"]}),
    ]
    return nbformat.v4.new_notebook(cells=cells, metadata={"written_with": outputs.versions() | versions})


@pytest.mark.parametrize(
    ("change", "is_stale"),
    [
        ({}, False),
        ({"text": "largest error 1.0e-07\n8 warps"}, True),
        ({"text": "largest error 1.0e-07\n8 warps", "triton": "0", "matplotlib": "0"}, True),
        ({"text": "largest error 2.4e-06\n4 warps"}, False),
        ({"colour": "red"}, True),
        ({"colour": "#fafafa"}, False),
        ({"colour": "red", "matplotlib": "0"}, False),
        ({"registers": 170}, True),
        ({"registers": 170, "torch": "0"}, True),
        ({"registers": 170, "triton": "0"}, False),
    ],
    ids=str,
)
def test_what_counts_as_stale(change, is_stale):
    assert any(outputs.differences(example(), example(**change))) == is_stale


@pytest.mark.parametrize("index", range(3))
def test_a_missing_output_is_stale_under_any_version(index):
    stored, fresh = example(), example(triton="0", matplotlib="0")
    stored.cells[index].outputs = []
    assert any(outputs.differences(stored, fresh))
