import csv
import runpy
import sys

import pytest
from support import ROOT, hub_model, read_lines

from modeling_uniter import load_model
from modeling_uniter.training.recipes import read_recipe


def run_example(monkeypatch, script, *arguments):
    monkeypatch.setattr(sys, "argv", [script, *map(str, arguments), "--max_steps", "2", "--save_strategy", "no"])
    runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")


def test_every_example_is_run():
    tests = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/*/test_*.py"))
    assert all(path.name in tests for path in ROOT.glob("examples/*.py"))


@pytest.mark.parametrize("task", ["vqa", "retrieval", "vcr-pretrain"])
def test_fine_tuning(task, scenes, pretrained, tmp_path, monkeypatch):
    arguments = (task, pretrained, scenes.table(task), scenes.store, "--output_dir", tmp_path)
    run_example(monkeypatch, "run_fine_tuning.py", *arguments)
    assert load_model(tmp_path)[0].task == task


def test_pretraining_with_the_stock_trainer(scenes, tmp_path, monkeypatch):
    arguments = (scenes.bert, scenes.table("pretrain"), scenes.store, "--output_dir", tmp_path)
    run_example(monkeypatch, "run_pretraining.py", *arguments)
    assert load_model(tmp_path)[0].task == "pretrain"


def test_lora_on_a_csv(scenes, pretrained, tmp_path, monkeypatch):
    with (tmp_path / "mine.csv").open("w", newline="") as stream:
        rows = [(row["image"], row["text"], row["label"]) for row in read_lines(scenes.table("classification"))[:80]]
        csv.writer(stream).writerows([("image", "text", "label"), *rows])
    run_example(
        monkeypatch,
        "run_lora_on_csv.py",
        pretrained,
        tmp_path / "mine.csv",
        scenes.photos,
        "--output_dir",
        tmp_path / "o",
    )
    assert (tmp_path / "o/adapter_model.safetensors").exists() and load_model(tmp_path / "o")[0].config.num_labels == 4


def test_searching_the_sample_photos(monkeypatch, capsys):
    hub_model("google/siglip2-base-patch16-224")
    monkeypatch.setattr(sys, "argv", ["run_search.py"])
    runpy.run_path(str(ROOT / "examples" / "run_search.py"))
    best = [line.partition(": ")[2].partition(",")[0] for line in capsys.readouterr().out.splitlines()]
    assert best == ["china.jpg", "flower.jpg", "portrait.jpg", "portrait_mirrored.jpg"]


def test_the_papers_corpora_are_a_valid_recipe():
    recipe = read_recipe("pretrain", ROOT / "examples/paper_corpora.yaml")
    assert [corpus["ratio"] for corpus in recipe["corpora"]] == [2, 3, 3, 2] and recipe["max_steps"] == 200_000
    assert all(corpus["table"].endswith("_clean.jsonl") for corpus in recipe["corpora"])
