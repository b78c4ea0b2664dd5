"""`triton-tiles explain`."""

import re

import pytest

from triton_tiles.cli import _CARDS, main
from triton_tiles.runtime.device import TARGETS


@pytest.fixture
def explain(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")

    def run(arguments):
        assert main(["explain", *arguments.split()]) == 0
        return capsys.readouterr().out

    return run


def test_names_the_kernel_its_tile_and_its_waves(explain):
    text = explain("4096 4096 4096")
    rows, columns = map(int, re.search(r"Hopper kernel, (\d+)x(\d+)", text).groups())
    assert f"Waves: {4096**2 / (rows * columns) / 132:.2f}," in text
    assert re.search(r"rank this first of \d+", text)
    assert "Workspace: 0 bytes" in text
    assert "Pad" not in text


def test_the_workspace_holds_each_part_of_k_in_fp32(explain):
    text = explain("512 512 65536")
    parts = int(re.search(r"sum of (\d+) parts of K", text)[1])
    assert f"Workspace: {parts * 512 * 512 * 4:,} bytes" in text


def test_padding_follows_the_layout_and_the_type(explain):
    text = explain("100 64 33 --dtype fp32 --layout column column --card sm_80")
    assert "portable kernel" in text
    assert re.findall("Alignment: (.*)", text) == [
        "A has a pitch of 400 bytes. Pad M to 128 for whole cache lines.",
        "B has a pitch of 132 bytes. Pad K to 36 for whole vectors, or to 64 for whole cache lines.",
    ]


@pytest.mark.parametrize("arguments", ["1 64 64 --layout column column", "64 1 64"])
def test_a_vector_needs_no_padding(explain, arguments):
    assert "no matrix needs padding" in explain(f"{arguments} --card sm_80")


def test_every_target_is_offered():
    assert tuple(TARGETS) == _CARDS


def test_a_picture_never_overwrites_a_file(explain, tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    explain("64 64 64 --picture lanes.png")
    assert (tmp_path / "lanes.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "lanes.png").write_text("mine")
    with pytest.raises(SystemExit):
        explain("64 64 64 --picture lanes.png")
    assert "exists already" in capsys.readouterr().err
    assert (tmp_path / "lanes.png").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("0 1 1", "argument M: must be a whole number"),
        ("1 1 999999999999", "argument K: must be a whole number"),
        ("8 8 8 --card H1000", "argument --card: invalid choice"),
        ("8 8 8 --picture missing/lanes.png", "no folder 'missing'"),
        ("8 8 8 --card sm_80 --dtype fp8", "needs sm_89"),
        ("8 8 8 --picture lanes.svg", "must end in .png"),
    ],
)
def test_bad_input_is_named(explain, capsys, arguments, cause):
    with pytest.raises(SystemExit, match="2"):
        explain(arguments)
    assert cause in capsys.readouterr().err
