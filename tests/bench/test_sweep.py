"""The sweep passes a sample of families, and notices one that differs."""

import pytest

pytest.importorskip("transformers")

from bench import sweep


def test_a_sample_of_families(capsys):
    assert not sweep.main(["qwen3_5_text", "gemma4_text"])
    hybrid, gemma, total = capsys.readouterr().out.splitlines()
    assert "agrees" in hybrid
    assert "agrees" in gemma
    assert total == "2 of 2 families lose 75% of their calls or more."


def test_another_process_counts_alike(capsys):
    for jobs in ("1", "2"):
        assert not sweep.main(["--count", "--jobs", jobs, "gpt2"])
    here, _, there, _ = capsys.readouterr().out.splitlines()
    assert here == there


def test_a_model_that_convert_changes_fails(capsys, monkeypatch):
    monkeypatch.setattr(sweep.tt.nn, "convert", lambda model: model.lm_head.weight.detach().mul_(1.01))
    assert sweep.main(["llama"])
    assert "loses   0% of" in (printed := capsys.readouterr().out)
    assert "DIFFERS" in printed
