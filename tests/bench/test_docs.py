import pytest

from bench import docs
from bench.results import RESULTS, Result, Row
from bench.suite import Measurement

ENVIRONMENT = {"card": "Card", "torch": "2", "triton": "3", "commit": "<b>", "date": "2000-01-01"}


def test_the_page_shows_the_committed_results():
    assert docs.PAGE.read_text(encoding="utf-8") == docs.render(docs.PAGE, RESULTS), "run python -m bench.docs"


def test_tables_come_from_complete_results_and_leave_the_prose(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"Before\n{docs.BEGIN}\nstale\n{docs.END}\nAfter\n")
    row = Row("a|b", Measurement(12.5, {"slow": 1500.0, "fast": 25.0}, {"bare": 10.0}, noise=0.012))
    Result("whole", "About.", "µs", ENVIRONMENT, 1, [row]).save(tmp_path)
    Result("part", "About.", "µs", ENVIRONMENT, 2, [row]).save(tmp_path)
    Result("64x64x64-autotuned", "About.", "µs", ENVIRONMENT, 1, [row]).save(tmp_path)
    docs.update(page, tmp_path)

    text = page.read_text(encoding="utf-8")
    assert text.startswith("Before\n")
    assert text.endswith("\nAfter\n")
    assert "| case | ours, µs | slow, µs | fast, µs | ratio | vs bare | noise |" in text
    assert r"| a\|b | 12.5 | 1500 | 25.0 | 2.00 | 0.80 | 1.2% |" in text
    assert not any(word in text for word in ("stale", "### part", "64x64x64", "<b>"))
    assert (tmp_path / "whole.png").exists()
    assert docs.render(page, tmp_path) == text


def test_a_result_under_the_older_triton_is_summarised_after_its_suite(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"{docs.BEGIN}\n{docs.END}\n")
    (older := tmp_path / docs.OLDER_TRITON).mkdir()
    for folder, ours in ((tmp_path, 1.0), (older, 4.0)):
        Result("whole", "About.", "µs", ENVIRONMENT, 1, [Row("a", Measurement(ours, {"peer": 2.0}))]).save(folder)
    text = docs.render(page, tmp_path)
    assert text.count("### whole") == 1
    assert text.index("Geometric mean 2.000") < text.index("Geometric mean 0.500")


def test_a_page_without_markers_is_left_alone(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Prose")
    with pytest.raises(ValueError, match="needs the line"):
        docs.update(page, tmp_path)
    assert page.read_text() == "Prose"
