import io
import json
import re
import sys

import pytest
import torch
from support import write_lines

import uniter_command
from modeling_uniter.cli.parser import Parser, run_command
from modeling_uniter.processing.graphs import chosen_runtime
from modeling_uniter.tasks.registry import TASKS


@pytest.mark.parametrize("command", uniter_command.COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as stop:
        uniter_command.main([command, "--help"])
    assert stop.value.code == 0 and f"uniter {command}" in capsys.readouterr().out


@pytest.mark.parametrize(
    "command", ["extract", "describe", "train", "evaluate", "predict", "explain", "index", "serve"]
)
def test_a_command_that_extracts_or_encodes_takes_the_runtime(command, capsys):
    assert "--runtime" in listed_flags(capsys, command, "--help-all" if command == "train" else "--help")


def test_the_runtime_holds_while_the_command_runs(uniter, monkeypatch):
    monkeypatch.setenv("UNITER_RUNTIME", "auto")
    monkeypatch.setattr("modeling_uniter.training.run.train_model", lambda task, output_dir: chosen_runtime())
    assert uniter("train", "vqa", "--output-dir", "out", "--runtime", "Torch") == "torch"


def listed_flags(capsys, *arguments):
    with pytest.raises(SystemExit):
        uniter_command.main(arguments)
    return set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.M)) - {"--help-all"}


@pytest.mark.parametrize("command", [*(("train", task) for task in TASKS), ("train",), ("probe",)], ids=" ".join)
def test_help_shows_what_matters_and_help_all_the_rest(command, capsys):
    main, every = (listed_flags(capsys, *command, option) for option in ("--help", "--help-all"))
    assert {"--train", "--output-dir", "--learning-rate"} < main < every and len(main) <= 20 and "--adam-beta2" in every
    assert ("--answers" in main) == ("vqa" in command)
    assert ("--answers" in every) == (command in [("train", "vqa"), ("train",)])


def test_flags_are_read_as_a_recipe_is(uniter, monkeypatch):
    monkeypatch.setattr("modeling_uniter.training.run.train_model", lambda **options: options)
    flags = "--max-steps 1e3 --seed 0100 --learning_rate 1e-4 --bf16 false --anchored-start --column text="
    assert uniter("train", "vqa", "--output-dir", "out", *flags.split()) == {
        **{"task": "vqa", "output_dir": "out", "max_steps": 1000, "seed": 100, "learning_rate": 1e-4, "bf16": False},
        **{"anchored_start": True, "columns": {"text": ""}},
    }


def test_a_fault_of_ours_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr("modeling_uniter.training.run.train_model", lambda **options: int("ours"))
    with pytest.raises(ValueError, match="ours"):
        uniter_command.main(["train", "vqa", "--output-dir", "out"])


def test_any_script_is_readable_in_the_result(pretrained, scenes, tmp_path, monkeypatch):
    table = write_lines(tmp_path / "table.jsonl", [{"id": "红色 लाल", "image": "00001.png", "text": "red"}])
    monkeypatch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    uniter_command.main(["predict", str(pretrained), "--data", str(table), "--regions", str(scenes.store)])
    assert '"红色 लाल"' in pipe.buffer.getvalue().decode()


@pytest.mark.parametrize(("processes", "on_cpu"), [("1", False), ("2", True)])
def test_a_launch_on_apple_silicon_joins_on_the_cpu(monkeypatch, processes, on_cpu):
    monkeypatch.setenv("WORLD_SIZE", processes)
    for backend in (torch.accelerator, torch.backends.mps):
        monkeypatch.setattr(backend, "is_available", lambda: True)
    asked = []
    monkeypatch.setattr("accelerate.PartialState", lambda cpu: asked.append(cpu))
    run_command(Parser("evaluate", lambda parser: dict), [])
    assert asked == [on_cpu]


def test_the_demo_prints_recall_beside_chance(uniter):
    result = uniter("demo", "--max-steps", 5)
    assert result["image_r10"]["chance"] == 100 * 10 / result["held_out_scenes"]
    assert 0 < result["image_r10"]["model"] <= 100


def test_one_photo_and_sentence(uniter, pretrained, scenes):
    (caption,) = [line for line in scenes.table("pretrain").read_text().splitlines() if "00001.png" in line]
    text = json.loads(caption)["text"]
    own, other = (
        uniter("predict", pretrained, "--image", scenes.photos / name, "--text", text)["match_probability"]
        for name in ("00001.png", "00002.png")
    )
    assert own > other


def test_mistakes_get_a_message(uniter, pretrained, scenes, tmp_path):
    table = scenes.table("pretrain")
    for message, command in {
        "does not exist": ("extract", tmp_path / "none", "--output-dir", tmp_path / "s", "--extractor", "pixels"),
        "is not a region store": ("evaluate", pretrained, "--data", table, "--regions", tmp_path),
        "Give --images PHOTOS or --regions STORE": ("evaluate", pretrained, "--data", table),
        "needs --text": ("predict", pretrained, "--image", scenes.photos / "00001.png"),
        "has no setting margin": ("train", "vqa", "--train", table, "--margin", 1, "--output-dir", tmp_path / "o"),
        "neither a file nor": ("train", "vqa", "--train", table, "--recipe", "huge", "--output-dir", tmp_path / "o"),
    }.items():
        assert message in uniter(*command, fails=True)


def test_no_command_writes_over_its_input(uniter, pretrained, scenes, tmp_path):
    other, table = scenes.table("pretrain"), tmp_path / "table.jsonl"
    table.write_bytes(other.read_bytes())
    for command in (
        ("predict", pretrained, "--data", other, table, "--regions", scenes.store),
        ("filter", table, "--evaluation", other),
        ("filter", other, "--evaluation", table),
    ):
        assert "would replace the input" in uniter(*command, "--output", table, fails=True)
    assert table.read_bytes() == other.read_bytes()
