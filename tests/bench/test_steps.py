"""The steps suite's LoRA on int4, with a tiny Llama."""

import pytest

from bench.steps import contenders, report
from bench.steps.cases import CASES, OURS, PARTS, TRAINING, Case, entries_of
from bench.steps.networks import LORA, LORA_ON_INT4
from bench.steps.process import Setup, Steps
from bench.steps.results import Entry, StepsResult
from tests.support import DEVICE

pytest.importorskip("transformers")
pytest.importorskip("peft")

BF16, INT4 = Case(LORA, TRAINING), Case(LORA_ON_INT4, TRAINING)


def test_the_step_holds_its_frozen_weights_once_and_only_in_int4():
    workload = contenders.build(LORA_ON_INT4, DEVICE, tiny=True)
    models = workload.model, contenders.step_of(OURS, INT4, workload).model
    packed = [{x.data_ptr() for name, x in model.named_buffers() if name.endswith("_packed")} for model in models]
    assert len(packed[0] | packed[1]) == len(packed[1]) == 7
    assert not any("base_layer" in name for model in models for name, _ in model.named_parameters())


def test_the_step_is_checked_against_the_dequantised_model(tmp_path):
    steps = Steps(Setup(INT4.name, (OURS,), DEVICE, tiny=True, caches=tmp_path, locks=None))
    loss, gradients = steps.check(INT4.name, [OURS])[OURS]
    assert max(loss["ours"], gradients["ours"], gradients["torch"]) < 0.03


def test_a_part_is_stored_beside_the_dense_models_once_all_of_it_has_passed(tmp_path):
    cases = {INT4.name: {OURS: Entry([50.0])}}
    assert StepsResult({}, 1, False, cases, "int4").save(tmp_path).name == "steps-int4.partial.json"
    cases[BF16.name] = {OURS: Entry([45.0])}
    assert StepsResult({}, 1, False, cases, "int4").save(tmp_path).name == "steps-int4.json"
    assert {case for part in (None, *PARTS) for case in entries_of(part)} == set(CASES)


def test_the_report_compares_int4_with_bf16_where_both_ran():
    cases = {INT4.name: {OURS: Entry([50.0], peak_gib=6.0)}}
    assert "on bf16" not in report.tables(StepsResult({}, 1, False, cases))
    cases[BF16.name] = {OURS: Entry([45.0], peak_gib=8.0)}
    assert "0.90 of its speed on bf16, in 0.75 of the memory." in report.tables(StepsResult({}, 1, False, cases))
