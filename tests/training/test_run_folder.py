"""What a run may replace in its folder, and when it is the same run."""

import json
import shutil

import pytest
from loopback_hub import serving_this_process
from safetensors.torch import load_file, save_file
from support import read_json

from modeling_uniter.runtime.errors import UserError
from modeling_uniter.training.run_folder import OtherRun

SAVING = {"save_strategy": "steps", "save_steps": 1}


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    return lambda: all((folder / name).read_text() == "mine" for name in names)


def states(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


@pytest.mark.parametrize(
    "name",
    [
        "uniter_model.py",
        "results.json",
        "config.json",
        "curves.png",
        "trainer_state.json",
        "run.json",
        "checkpoint-2/notes",
    ],
)
def test_a_users_file_is_refused_before_training(train, tmp_path, monkeypatch, name):
    is_unchanged = plant(tmp_path, name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("transformers.Trainer.train", lambda *_, **__: pytest.fail("It trains."))
    with pytest.raises(UserError, match=name.partition("/")[0]):
        train("vqa", ".", overwrite=True)
    assert is_unchanged()


def test_overwriting_and_rotating_delete_only_what_a_run_wrote(train, tmp_path):
    train("vqa", tmp_path, **SAVING)
    assert states(tmp_path) == ["checkpoint-2", "checkpoint-3"]
    shutil.copytree(tmp_path / "checkpoint-3", tmp_path / "checkpoint-300")
    theirs = ("checkpoint-best/model.safetensors", "model_backup.safetensors", "adapter_notes.txt", "README.md")
    is_unchanged = plant(tmp_path, *theirs)
    train("vqa", tmp_path, **SAVING, lora=True, overwrite=True, max_steps=2, save_total_limit=1)
    assert is_unchanged() and states(tmp_path) == ["checkpoint-2", "checkpoint-300", "checkpoint-best"]
    assert (tmp_path / "adapter_model.safetensors").exists() and not (tmp_path / "model.safetensors").exists()
    train("vqa", tmp_path, **SAVING, lora=True, max_steps=3, resume_from_checkpoint=True)
    assert is_unchanged() and read_json(tmp_path / "results.json")["steps"] == 3


def test_no_model_that_a_run_reads_or_would_still_need_is_replaced(train, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "base" / "adapter"
    train("vqa", base, **SAVING)
    train("vqa", adapter, model=base, lora=True)
    before = {file: file.read_bytes() for file in base.rglob("*.safetensors")}
    for options in ({"model": base}, {"model": base / "checkpoint-3"}, {"model": adapter}, {"teacher": base}):
        with pytest.raises(UserError, match="would replace the input"):
            train("vqa", base, overwrite=True, **options)
    assert {file: file.read_bytes() for file in before} == before
    with pytest.raises(UserError, match="Lower the learning rate"):
        train("vqa", base, learning_rate=1e30, overwrite=True)
    assert (base / "model.safetensors").read_bytes() == before[base / "model.safetensors"]


def test_a_run_is_known_by_the_content_of_its_inputs(train, scenes, tmp_path):
    def run(project):
        inputs = {
            "model": "start",
            "teacher": "teacher",
            "answers": "answers.txt",
            "train": "t.jsonl",
            "regions": "store",
        }
        return train("vqa", project / "run", **{option: project / name for option, name in inputs.items()})

    def shift_head(model):
        weights = load_file(model / "model.safetensors")
        weights["vqa_output.3.bias"] += 1
        save_file(weights, model / "model.safetensors")

    project = tmp_path / "project"
    train("vqa", project / "start")
    shutil.copytree(project / "start", project / "teacher")
    shutil.copytree(scenes.store, project / "store")
    shutil.copy(scenes.table("vqa"), project / "t.jsonl")
    (project / "answers.txt").write_text("red\nblue\n")
    result = run(project)
    project = project.rename(tmp_path / "moved")
    assert run(project) == result

    shift_head(project / "start")
    shift_head(project / "teacher")
    (project / "answers.txt").write_text("red\nblue\ngreen\n")
    with pytest.raises(OtherRun, match="--overwrite") as refusal:
        run(project)
    assert refusal.value.changed == ["the answer list", "the starting model", "the teacher"]


def test_a_newer_run_is_refused_with_advice(train, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": "uniter-run", "format_version": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        train("vqa", tmp_path)


def test_the_demo_leaves_a_users_model(train, uniter, tmp_path):
    train("vqa", tmp_path / "model")
    assert "no demo trained" in uniter("demo", "--output-dir", tmp_path, fails=True)


def test_a_finished_run_is_published_where_it_is_told(train, tmp_path):
    hub_options = {"push_to_hub": True, "hub_model_id": "me/vqa"}
    with serving_this_process(tmp_path) as hub:
        train("vqa", tmp_path / "run")
        train("vqa", tmp_path / "run", **hub_options, hub_revision="dev")
        assert "model.safetensors" in hub.branches["models/me/vqa", "dev"].keys() - hub.repos["models/me/vqa"].keys()
        for folder in ("run", "new"):
            with pytest.raises(UserError, match="exists and is public"):
                train("vqa", tmp_path / folder, **hub_options, hub_private_repo=True)
    assert not list(tmp_path.glob("new/*"))
