"""Runs that earlier releases began. Those of 0.1.0 ignored their tables' `split`, and have no record of their files."""

import shutil
from pathlib import Path

import pytest
from support import ROOT, read_json

import modeling_uniter as mu
from modeling_uniter.training.run_folder import OtherRun


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/formats/v1_runs", tmp_path / "project"))
    shutil.copytree(ROOT / "tests/formats/v1/bert", "bert")
    expected = read_json("expected.json")
    del expected["calls"]["pretrain"]["centred_boxes"]
    return expected


@pytest.mark.parametrize("task", ["nlvr2", "vqa"])
def test_a_run_ends_as_it_would_have(stored, task):
    """One validates on a share of the photos. The other validates on its training rows, and keeps its best state."""
    result, wanted = mu.train_model(output_dir=f"unfinished-{task}", **stored["calls"][task]), stored["results"][task]
    assert (result["accuracy"], result["train_loss"]) == pytest.approx(
        (wanted["accuracy"], wanted["train_loss"]), rel=1e-4
    )
    assert mu.train_model(output_dir=f"unfinished-{task}", **stored["calls"][task]) == result


def test_a_run_with_a_shortlist_goes_on(stored, caplog):
    caplog.set_level("INFO", "modeling_uniter")
    result = mu.train_model(output_dir="unfinished-pretrain", **stored["calls"]["pretrain"])
    assert "Resuming from" in caplog.text and result["steps"] == 6
    assert "linear_path" in read_json("unfinished-pretrain/config.json")["additions"]


@pytest.mark.parametrize(("version", "name"), [("v2", "unfinished-retrieval"), ("v3", "stopped-nlvr2")])
def test_a_later_run_goes_on_with_its_best_weights(stored, version, name, caplog):
    """The first kept some of its photos out of its first updates, and out of its state's digest."""
    shutil.copytree(ROOT / "tests/formats" / version / "runs", ".", dirs_exist_ok=True)
    earlier = read_json(f"{name}/checkpoint-10/trainer_state.json")
    caplog.set_level("INFO", "modeling_uniter")
    result = mu.train_model(output_dir=name, **read_json("call.json"))
    assert "Resuming from" in caplog.text and result["steps"] == 12
    assert read_json(f"{name}/trainer_state.json")["best_metric"] >= earlier["best_metric"]


def test_a_run_keeps_its_split_when_it_is_made_longer_or_goes_on_elsewhere(stored):
    call = stored["calls"]["nlvr2"] | {"max_steps": 3}
    began = read_json("unfinished-nlvr2/checkpoint-2/resume.json")["data"]
    for folder, state in (("elsewhere", "unfinished-nlvr2/checkpoint-2"), ("unfinished-nlvr2", True)):
        mu.train_model(output_dir=folder, **call | {"save_strategy": "steps"}, resume_from_checkpoint=state)
        assert read_json(f"{folder}/checkpoint-3/resume.json")["data"] == began


def test_a_finished_run_is_recognised_and_can_be_replaced(stored):
    call = stored["calls"]["nlvr2"] | {"output_dir": "finished-nlvr2"}
    assert mu.train_model(**call, load_best_model_at_end=False) == stored["results"]["nlvr2"]
    with pytest.raises(OtherRun, match="--learning-rate"):
        mu.train_model(**call | {"learning_rate": 0.1})
    with pytest.raises(OtherRun, match="the starting model"):
        mu.train_model(**call | {"model": ROOT / "tests/formats/v1/model"})
    Path("finished-nlvr2/notes.py").write_text("mine")
    result = mu.train_model(**call, overwrite=True)
    assert "best_step" in result and mu.train_model(**call) == result and Path("finished-nlvr2/notes.py").exists()


def test_another_run_replaces_an_unfinished_ones_states_but_no_file_beside_them(stored):
    call = stored["calls"]["nlvr2"] | {"output_dir": "unfinished-nlvr2", "max_steps": 1, "overwrite": True}
    Path("unfinished-nlvr2/results.json").write_text("mine")
    with pytest.raises(ValueError, match=r"results\.json already exists"):
        mu.train_model(**call)
    Path("unfinished-nlvr2/results.json").unlink()
    assert "best_step" in mu.train_model(**call) and not list(Path("unfinished-nlvr2").glob("checkpoint-*"))


def test_a_model_that_its_trainer_saved_without_a_run_is_replaced_only_when_asked(stored):
    for name in ("run.json", "results.json", "trainer_state.json"):
        Path("finished-nlvr2", name).unlink()
    call = stored["calls"]["nlvr2"] | {"output_dir": "finished-nlvr2", "max_steps": 1}
    with pytest.raises(ValueError, match="already holds a model"):
        mu.train_model(**call)
    assert mu.train_model(**call, overwrite=True)["steps"] == 1
