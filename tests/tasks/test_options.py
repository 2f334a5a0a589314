"""An option means the same as a flag, in a recipe file and as a keyword."""

import json
from pathlib import Path

import numpy as np
import pytest

from modeling_uniter import UserError
from modeling_uniter.tasks.registry import get_task
from modeling_uniter.training.arguments import checked_options, read_recipe


def recipe(tmp_path, content, name="recipe.yaml", task="pretrain"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_recipe(task, tmp_path / name)


@pytest.mark.parametrize(
    ("name", "written", "meant"),
    [
        ("lora", '"false"', False),
        ("lora", "No", False),
        ("bf16", "on", True),
        ("seed", "0100", 100),
        ("max_steps", "1e3", 1000),
        ("max_steps", "10_000", 10_000),
        ("learning_rate", "1e-4", 1e-4),
        ("save_strategy", "no", "no"),
        ("run_name", "2024", "2024"),
        ("run_name", "2024-05-01", "2024-05-01"),
        ("swap", "Either", "either"),
        ("linear_steps", "2e2", 200),
        ("objectives", "ITM = 2, mrc-kl", {"itm": 2.0, "mrc_kl": 1.0}),
        ("objectives", "{itm: 2, mlm: 0}", {"itm": 2.0}),
        ("objectives", "[itm, mlm]", {"itm": 1.0, "mlm": 1.0}),
    ],
)
def test_a_value_means_what_it_looks_like(tmp_path, name, written, meant):
    in_a_file = recipe(tmp_path, f"{name}: {written}")[name]
    as_text = checked_options({name.replace("_", "-"): written.strip('"')}, "train_model", "pretrain")[name]
    assert json.dumps(in_a_file) == json.dumps(as_text) == json.dumps(meant)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\nseed: 2", "duplicate key"),
        ("max_steps: 1\nmax-steps: 2", "given twice"),
        ("max_steps: true", "not a switch"),
        ("word_mask_rate: True", "not a switch"),
        ("objectives: {itm: true}", "objectives"),
        ("objectives: itm=1,itm=2", "given twice"),
        ("objectives: itn", "no objective 'itn'"),
        ("max_steps: 1.5", "max_steps"),
        ("learning_rate: .nan", "finite"),
        ("learning_rate: 0,001", "learning_rate"),
        ("lora: maybe", "lora"),
        ("word_mask_rate: 15", "less than or equal to 1"),
        ("lerning_rate: 1", "Did you mean `learning_rate`"),
        ("margin: 1", "has no setting margin"),
        ("- seed", "must map option names"),
        ("seed: !!python/object/apply:os.getpid []", "not valid"),
        ("a: &a [*a]", "stands for over"),
        ("[" * 600, "not valid"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_is_named(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        recipe(tmp_path, content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("recipe.json", json.dumps({"run_name": "été 😀", "objectives": {"itm": 1}}, indent="\t")),
        ("recipe.json", json.dumps({"run_name": "été 😀", "objectives": {"itm": 1}}, separators=(",", ":"))),
        ("recipe.YML", "---\r\nrun_name: été 😀  # mine\r\nobjectives:\r\n  itm: 1\r\n"),
    ],
)
def test_a_file_as_an_editor_saves_it(tmp_path, name, text, encoding):
    options = recipe(tmp_path, text.encode(encoding), name)
    assert (options["run_name"], options["objectives"]) == ("été 😀", {"itm": 1})


def test_a_key_twice_in_json(tmp_path):
    with pytest.raises(UserError, match='duplicate key "itm"'):
        recipe(tmp_path, '{"objectives": {"itm": 1, "itm": 2}}', "recipe.json")


def test_options_keep_the_json_that_recognises_a_run():
    given = {"save_steps": 500, "eval_steps": "500", "hidden_dropout_prob": 0, "seed": np.int64(3), "model": Path("m")}
    assert json.dumps(list(checked_options(given, "train_model", "vqa").values())) == '[500, 500.0, 0.0, 3, "m"]'


def test_the_laptop_recipes_without_what_the_paper_lacks():
    additions = {"anchored_start", "linear_steps", "hard_negative_rate", "vqa_shortcut"}
    for task in ("pretrain", "retrieval", "vqa"):
        laptop = read_recipe(task, None)
        assert get_task(task).without_additions(laptop).keys() == laptop.keys() - additions != laptop.keys()
    plain = get_task("pretrain").without_additions(read_recipe("pretrain", None))
    assert list(plain["objectives"]) == ["itm", "mlm", "mrfr", "mrc_kl"]
