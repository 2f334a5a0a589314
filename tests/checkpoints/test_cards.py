import html
import re

import pytest
from huggingface_hub import ModelCard
from hypothesis import given, strategies
from markdown_it import MarkdownIt
from PIL import Image
from support import random_regions, read_json, read_lines, write_lines

import modeling_uniter as mu
from modeling_uniter.checkpoints.card_text import code, table
from modeling_uniter.tasks.registry import TASKS


def run_snippet(folder):
    exec(re.search("```python(.*?)```", (folder / "README.md").read_text("utf-8"), re.S)[1], names := {})
    return names


@pytest.mark.parametrize("task", TASKS)
def test_every_tasks_card_tells_of_its_run_and_its_snippet_runs(task, train, scenes, tmp_path, capsys):
    rows = write_lines(tmp_path / "held out.jsonl", read_lines(scenes.table(task))[:6])
    result = train(task, tmp_path / "model", validation=rows, learning_rate=3e-4)
    card = ModelCard.load(tmp_path / "model" / "README.md")
    assert {(r.dataset_name, r.metric_type, r.metric_value) for r in card.data.eval_results} <= {
        ("held out.jsonl", name, round(value, 4)) for name, value in result.items() if not isinstance(value, str)
    }
    for words in (f"`{task}`", "`bert`", f"`{task}.jsonl`", "`pixels`", "`0.0003`", "3 updates", "chen2020uniter"):
        assert words in card.text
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
    schedule = {"max_steps": 60, "eval_strategy": "steps", "eval_steps": 20, "save_steps": 20, "learning_rate": 2e-3}
    arguments = mu.UniterTrainingArguments(tmp_path, batch_size=32, **best, **schedule)
    trainer = mu.UniterTrainer(model, arguments, None, examples, held_out, processor)
    trainer.train()
    trainer.save_model()
    (result,) = ModelCard.load(tmp_path / "README.md").data.eval_results
    assert trainer.state.best_global_step < 60 and result.metric_value == round(trainer.evaluate()["eval_accuracy"], 4)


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
