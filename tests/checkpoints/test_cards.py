import html
import re
import shutil

import pytest
from huggingface_hub import ModelCard
from hypothesis import given, strategies
from loopback_hub import card_errors
from markdown_it import MarkdownIt
from PIL import Image
from support import ROOT, random_regions, read_json, read_lines, write_lines

import modeling_uniter as mu
from modeling_uniter.checkpoints.cards import Card, Origin, code, derive_card, table, write_card
from modeling_uniter.checkpoints.starter import TEXT_MODEL
from modeling_uniter.tasks.registry import TASKS

LOWEST_TRANSFORMERS = re.search(r"transformers>=([\d.]+)", (ROOT / "setup.cfg").read_text())[1]


def run_snippet(folder):
    exec(re.search("```python(.*?)```", (folder / "README.md").read_text("utf-8"), re.S)[1], names := {})
    return names


@pytest.mark.parametrize("task", TASKS)
def test_every_tasks_card_tells_of_its_run_and_its_snippet_runs(task, train, scenes, tmp_path, capsys):
    held_out = [row for row in read_lines(scenes.table(task)) if row["split"] == "validation"]
    rows = write_lines(tmp_path / "held out.jsonl", held_out[:6])
    result = train(task, tmp_path / "model", validation=rows, learning_rate=3e-4)
    card = ModelCard.load(tmp_path / "model" / "README.md")
    assert {(r.dataset_name, r.metric_type, r.metric_value) for r in card.data.eval_results} <= {
        ("held out.jsonl", name, round(value, 4)) for name, value in result.items() if not isinstance(value, str)
    }
    for words in (f"`{task}`", "`bert`", f"`{task}.jsonl`", "`pixels`", "`0.0003`", "3 updates", "chen2020uniter"):
        assert words in card.text
    assert not card_errors(card.content) and f"`transformers>={LOWEST_TRANSFORMERS}`" in card.text
    assert Image.open(tmp_path / "model" / "curves.png").width > 300
    capsys.readouterr()
    assert run_snippet(tmp_path / "model")["logits"].isfinite().all() and capsys.readouterr().out.strip()


def test_the_snippet_runs_without_an_extractor_and_for_an_adapter(train, tmp_path):
    rows = [{"images": ["a", "b"], "text": "red", "label": True, "split": "train"}]
    train("nlvr2", tmp_path, train=rows, regions={"a": random_regions(), "b": random_regions(seed=1)}, lora=True)
    assert run_snippet(tmp_path)["logits"].shape == (1, 2)
    assert ModelCard.load(tmp_path / "README.md").data.eval_results is None


def test_the_card_has_the_results_of_the_state_that_was_kept(scenes, pretrained, tmp_path):
    examples, held_out = mu.load_examples("vqa", scenes.table("vqa"), scenes.store).split_by_photo(0.1)
    model, processor = mu.start_model(examples, pretrained)
    best = {"metric_for_best_model": "accuracy", "greater_is_better": False, "load_best_model_at_end": True}
    schedule = {"max_steps": 30, "eval_strategy": "steps", "eval_steps": 10, "save_steps": 10, "learning_rate": 2e-3}
    arguments = mu.UniterTrainingArguments(tmp_path, batch_size=32, **best, **schedule)
    trainer = mu.UniterTrainer(model, arguments, None, examples, held_out, processor)
    trainer.train()
    trainer.save_model()
    (result,) = (r for r in ModelCard.load(tmp_path / "README.md").data.eval_results if r.metric_type == "accuracy")
    assert trainer.state.best_global_step < 30 and result.metric_value == round(trainer.evaluate()["eval_accuracy"], 4)


def test_a_users_readme_stays(train, tmp_path):
    (tmp_path / "README.md").write_text("My notes")
    train("vqa", tmp_path)
    assert (tmp_path / "README.md").read_text() == "My notes" and read_json(tmp_path / "config.json")["task"] == "vqa"


@given(strategies.text("`|<>[]()*_!\\&#\n ab", min_size=1).filter(str.strip))
def test_a_name_in_a_card_stays_text(name):
    page = MarkdownIt().enable("table").render(table(["Data", "Value"], [[code(name), "1"]]))
    assert [html.unescape(cell) for cell in re.findall("<td>(.*)</td>", page)] == [
        f"<code>{' '.join(name.split())}</code>",
        "1",
    ]


@pytest.fixture
def carded(tmp_path):
    folder = shutil.copytree(ROOT / "tests/formats/v1/vqa", tmp_path / "vqa")
    results = {"猫.csv": {"accuracy": 50.0}, "犬.csv": {"accuracy": 60.0, "auroc": float("nan")}}
    write_card(folder, Origin(base_model="/gone/base", results=results), str(folder), license="CC BY 4.0")
    return folder / "README.md"


def test_any_names_and_figures_give_metadata_that_the_hub_accepts(carded):
    card = ModelCard.load(carded)
    assert not card_errors(card.content) and (card.data.license, card.data.base_model) == ("cc-by-4.0", None)
    assert [(r.dataset_name, r.metric_value) for r in card.data.eval_results] == [("猫.csv", 50), ("犬.csv", 60)]


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_derived_card_is_true_of_its_files_and_keeps_edits(carded, is_edited, tmp_path):
    if is_edited:
        text = carded.read_text("utf-8").replace("Measured on", "By hand.\n\nMeasured on").replace('"red"', '"teal"')
        carded.write_text(text, "utf-8-sig", newline="\r\n")
    export = shutil.copytree(ROOT / "tests/formats/v1/export", tmp_path / "export")
    derive_card(carded.parent, export, "me/export", "Rounded.", keeps_results=False)
    card = ModelCard.load(export / "README.md")
    assert (card.data.library_name, card.data.eval_results) == ("onnx", None)
    assert "Rounded." in card.text and "InferenceSession" in card.text and str(tmp_path) not in card.text
    for words in ("By hand.", '"teal"', "| 50 |", "measured before that"):
        assert (words in card.text) == is_edited


@given(strategies.lists(strategies.sampled_from(["## Use\n", "## Mine\n", "---\n", "a: 1\n", "# b\n", "text\n", "\n"])))
def test_no_line_of_a_card_is_lost(lines):
    def said(text):
        return [line for line in text.splitlines() if line not in ("", "---")]

    assert said(Card("".join(lines)).text()) == said("".join(lines))


def test_a_card_claims_only_the_objectives_that_were_trained(train, tmp_path):
    train("pretrain", tmp_path, objectives="itm=1,mrc_kl=1")  # the store has no classes
    text = (tmp_path / "README.md").read_text("utf-8")
    assert "whether a sentence fits" in text and "masked" not in text and "mrc_kl" not in text


def test_a_card_passes_on_the_licence_and_credits_of_its_base(train, pretrained, tmp_path):
    base = shutil.copytree(pretrained, tmp_path / "0")
    write_card(base, Origin(licence="Photos: Somebody."), str(base), license="cc-by-nc-4.0")
    for generation in (1, 2):
        train("vqa", tmp_path / str(generation), model=tmp_path / str(generation - 1), max_steps=1)
    card = ModelCard.load(tmp_path / "2" / "README.md")
    assert card.data.license == "cc-by-nc-4.0"
    assert card.text.count("Photos: Somebody.") == card.text.count("The weights derive") == 1
    write_card(base, Origin(base_model=TEXT_MODEL), str(base))
    assert ModelCard.load(base / "README.md").data.license == "apache-2.0"


def test_a_card_owns_up_to_overlap_and_to_no_training(scenes, tmp_path):
    examples = mu.load_examples("vqa", read_lines(scenes.table("vqa"))[:8], scenes.store)
    model, processor = mu.start_model(examples, scenes.bert)
    arguments = mu.UniterTrainingArguments(tmp_path)
    trainer = mu.UniterTrainer(model, arguments, None, examples, examples.select([0]), processor, allow_overlap=True)
    trainer.evaluate()
    trainer.save_model()
    text = (tmp_path / "README.md").read_text("utf-8")
    assert "of which 1 were also trained on" in text and "not been trained" in text and "learning_rate" not in text
