import ast
import csv
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest
from peft import LoraConfig, get_peft_model
from sklearn.datasets import load_sample_images
from support import ROOT, hub_model, read_json, read_lines
from torch.testing import assert_close
from transformers import AutoModelForVisualQuestionAnswering

import modeling_uniter as mu
from modeling_uniter.training.arguments import read_recipe

EXAMPLES = {"run_pretraining.py": "pretrain", "run_vqa.py": "vqa", "run_retrieval.py": "retrieval"}
EXAMPLES |= {"run_classification.py": "classification"}
QUICK = ("--max_steps", 2, "--save_strategy", "no")


@pytest.fixture
def run_example(monkeypatch):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        return runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")

    return run


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    """Ten drawn scenes, with the regions that the starter reads."""
    list(map(hub_model, ("google/siglip2-base-patch16-224", "facebook/detr-resnet-50")))
    folder = mu.draw_scenes(tmp_path_factory.mktemp("few"), 10)
    mu.extract_regions(folder / "photos", folder / "store", mu.load_extractor())
    return SimpleNamespace(photos=folder / "photos", store=folder / "store", table=lambda t: folder / f"{t}.jsonl")


def test_every_example_is_run_and_has_a_help(run_example, capsys):
    for path in ROOT.glob("examples/**/run_*.py"):
        assert any(path.name in test.read_text("utf-8") for test in ROOT.glob("tests/*/test_*.py"))
    for path in ROOT.glob("examples/*.py"):
        with pytest.raises(SystemExit, match="0"):
            run_example(path.name, "--help")
        assert path.name in capsys.readouterr().out


@pytest.mark.parametrize(("script", "task"), EXAMPLES.items())
def test_from_the_starter_to_a_checkpoint_with_a_card(script, task, run_example, few, tmp_path):
    data = ("--dataset", few.table(task), "--regions", few.store, "--validation_fraction", 0.25)
    run_example(script, *data, "--output_dir", tmp_path, "--batch_size", 2, *QUICK)
    config = mu.load_model(tmp_path)[0].config
    assert config.task == task and config.is_grounded and "`loss`" in (tmp_path / "README.md").read_text("utf-8")


def test_from_a_text_model_and_photos_to_a_submission(run_example, few, scenes, tmp_path):
    start = ("--model_name_or_path", scenes.bert, "--extractor", "pixels", "--images", few.photos)
    data = ("--dataset", few.table("vqa"), "--test_dataset", few.table("vqa"))
    run_example("run_vqa.py", *start, *data, "--output_dir", tmp_path, *QUICK)
    assert len(read_json(tmp_path / "answers.json")) == len(read_lines(few.table("vqa")))


def test_from_a_checkpoint_and_a_csv_to_an_adapter(run_example, scenes, pretrained, tmp_path):
    with (tmp_path / "mine.csv").open("w", newline="") as stream:
        rows = [(row["image"], row["text"], row["label"]) for row in read_lines(scenes.table("classification"))[:80]]
        csv.writer(stream).writerows([("image", "text", "kind"), *rows])
    data = ("--dataset", tmp_path / "mine.csv", "--label_column", "kind", "--images", scenes.photos)
    start = ("--model_name_or_path", pretrained, "--lora_rank", 2)
    run_example("run_classification.py", *data, *start, "--output_dir", out := tmp_path / "out", *QUICK)
    assert (out / "adapter_model.safetensors").exists() and mu.load_model(out)[0].config.num_labels == 4


def test_any_task_from_a_store(run_example, scenes, pretrained, tmp_path):
    arguments = ("nlvr2", pretrained, scenes.table("nlvr2"), scenes.store, "--output_dir", tmp_path)
    run_example("run_fine_tuning.py", *arguments, *QUICK)
    assert mu.load_model(tmp_path)[0].task == "nlvr2"


def test_under_the_stock_trainer_the_starter_knows_labels_by_their_names(run_example, tmp_path, monkeypatch, capsys):
    names, files = ["temple", "flower"], load_sample_images().filenames
    rows = {"image": [{"bytes": Path(file).read_bytes(), "path": None} for file in files] * 3, "label": names * 3}
    datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image()).to_parquet(tmp_path / "data/train.parquet")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    hub_model("google/siglip2-base-patch16-224")
    made = run_example("run_with_stock_trainer.py", mu.starter(), tmp_path / "data", out := tmp_path / "out", *QUICK)
    before = next(line for line in capsys.readouterr().out.splitlines() if "eval_accuracy" in line)
    assert float(ast.literal_eval(before)["eval_loss"]) < 0.05
    inputs, (reloaded, _) = made["processor"](images=files, text=["", ""]), mu.load_model(out)
    assert_close(logits := reloaded(**inputs).logits, made["model"].eval()(**inputs).logits, atol=1e-3, rtol=0)
    assert [reloaded.config.id2label[place] for place in logits.argmax(1).tolist()] == names


def test_under_peft_the_starter_keeps_the_answers_that_it_knew(few, tmp_path):
    whole, processor = mu.load_model(mu.starter("vqa"))
    answers = dict(enumerate(["no", "a flux capacitor", "yes"]))
    model = AutoModelForVisualQuestionAnswering.from_pretrained(
        mu.starter("vqa"), id2label=answers, ignore_mismatched_sizes=True
    )
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", target_modules="all-linear")).eval()
    inputs = processor(text="is there a dog", regions=mu.RegionStore(few.store)["00000.png"])
    logits, known = model(**inputs).logits[0], [whole.config.label2id[answer] for answer in ("no", "yes")]
    assert_close(logits[::2].diff(), whole(**inputs).logits[0, known].diff(), atol=1e-3, rtol=0)
    assert logits.argmax() != 1


def test_searching_the_sample_photos(run_example, capsys):
    hub_model("google/siglip2-base-patch16-224")
    run_example("run_search.py")
    best = [line.partition(": ")[2].partition(",")[0] for line in capsys.readouterr().out.splitlines()]
    assert best == ["china.jpg", "flower.jpg", "portrait.jpg", "portrait_mirrored.jpg"]


def test_the_papers_corpora_are_a_valid_recipe():
    recipe = read_recipe("pretrain", ROOT / "examples/paper_corpora.yaml")
    assert [corpus["ratio"] for corpus in recipe["corpora"]] == [2, 3, 3, 2] and recipe["max_steps"] == 200_000
    assert all(corpus["table"].endswith("_clean.jsonl") for corpus in recipe["corpora"])
