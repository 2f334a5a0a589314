import copy
import csv
import json
import signal
from types import SimpleNamespace

import pytest
import torch
from child_processes import flags, launch
from support import hub_model, read_json, read_lines, write_lines
from synthetic_backbones import SAVERS
from transformers import Trainer

import modeling_uniter as mu
import uniter_command
from modeling_uniter.processing.backbone import Backbone


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    torch.manual_seed(0)
    folder = mu.draw_probe_scenes(tmp_path_factory.mktemp("drawn"), 200)
    backbone = SAVERS["fine-tuned vit"](folder / "vit")

    def command(probe, output, backbone=backbone, **options):
        data = {"images": folder / "photos", "train": folder / f"{probe}.jsonl", "backbone": backbone}
        data |= {"train_split": "train", "validation_split": "validation", "backbone_size": 128, "disable_tqdm": True}
        return ["probe", probe, *flags(data | {"output_dir": output} | options)]

    return SimpleNamespace(folder=folder, backbone=str(backbone), command=command)


@pytest.mark.parametrize(
    ("probe", "options", "floors"),
    [
        ("objects", {"max_steps": 100}, {"accuracy": 80}),  # chance is 33
        ("attributes", {"max_steps": 200}, {"map_color": 90, "map_size": 75}),  # 25 and 50
        (
            "parts",
            {"max_steps": 200, "head_width": 32, "learning_rate": 0.01, "batch_size": 4},
            {"miou": 35, "foreground_miou": 75},
        ),
        ("instances", {"max_steps": 200, "head_width": 32}, {"box_map": 15, "mask_map": 15}),
    ],
)
def test_each_probe_learns_its_scenes(drawn, uniter, tmp_path, probe, options, floors):
    groups = {"groups": drawn.folder / "groups.json"} if probe == "attributes" else {}
    name = hub_model("facebook/dinov2-small") + ":6"
    scores = uniter(*drawn.command(probe, tmp_path, name, backbone_size=112, **options, **groups))
    assert all(scores[name][metric] > floor for metric, floor in floors.items()), scores
    assert read_json(tmp_path / "report.json")[probe]["scores"] == scores
    pictures = {"objects": 0, "attributes": 1}.get(probe, 1 + 2 * 4)
    assert (tmp_path / "report.html").read_text("utf-8").count("<img") == pictures


def test_training_leaves_the_backbone_unchanged_and_computes_features_once(drawn, uniter, tmp_path, monkeypatch):
    calls, plain = [], Backbone.__call__

    def watched(backbone, image):
        calls.append((backbone.model, copy.deepcopy(backbone.model) if not calls else None))
        return plain(backbone, image)

    monkeypatch.setattr(Backbone, "__call__", watched)
    command = drawn.command("objects", tmp_path, max_steps=5)
    first = uniter(*command)
    torch.testing.assert_close(*(model.state_dict() for model in calls[0]), atol=0, rtol=0)
    assert "differ in max_steps" in uniter(*command, "--max-steps", 50, fails=True)
    assert uniter(*command) == first != uniter(*command, "--max-steps", 50, "--overwrite")
    assert len(calls) == 200


@pytest.mark.parametrize("probe", ["objects", "parts"])
def test_a_stopped_probe_resumes_to_the_same_scores(drawn, uniter, tmp_path, monkeypatch, probe):
    whole, plain, steps = uniter(*drawn.command(probe, tmp_path / "whole", max_steps=8)), Trainer.training_step, []

    def interrupted(trainer, *arguments):
        steps.append(trainer.state.global_step)
        if len(steps) == 5:
            signal.raise_signal(signal.SIGINT)
        return plain(trainer, *arguments)

    monkeypatch.setattr(Trainer, "training_step", interrupted)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    command = drawn.command(probe, tmp_path / "broken", max_steps=8)
    assert uniter_command.main(list(map(str, command))) == 130
    assert uniter(*command) == whole and steps == list(range(8))


def test_two_processes_probe_together(drawn, tmp_path):
    first, second = launch(
        drawn.command("objects", tmp_path / "out", max_steps=200, learning_rate=0.02), tmp_path / "log"
    )
    assert json.loads(first.succeed())[drawn.backbone]["accuracy"] > 55 and not second.succeed()


def test_a_uniter_checkpoint_takes_the_box_probes_before_and_after_fine_tuning(drawn, train, uniter, tmp_path):
    train("pretrain", tmp_path / "before")
    train("vqa", tmp_path / "after", model=tmp_path / "before", lora=True)
    command = drawn.command("objects", tmp_path / "out", tmp_path / "before", max_steps=100, learning_rate=0.02)
    scores = uniter(*command, "--backbone", tmp_path / "after", f"{tmp_path / 'after'}:0")
    assert len(scores) == 3 and all(own["accuracy"] > 65 for own in scores.values()), scores
    assert "has no patches" in uniter(*drawn.command("parts", tmp_path / "out", tmp_path / "before"), fails=True)


def test_a_spreadsheet_gives_the_same_scores_and_its_names_stay_text(drawn, uniter, tmp_path):
    rows = [row | {"label": f"<b>${row['label']}"} for row in read_lines(drawn.folder / "instances.jsonl")[50:110]]
    with (tmp_path / "t.csv").open("w", newline="") as stream:
        header = [["Shapes"], [name.title() for name in rows[0]], []]
        cells = ([int(row["image"][:5]), *list(row.values())[1:]] for row in rows)
        csv.writer(stream, delimiter=";").writerows([*header, *cells])
    tables = {"a": write_lines(tmp_path / "t.jsonl", rows), "b": tmp_path / "t.csv"}
    first, second = (
        uniter(*drawn.command("parts", tmp_path / name, train=table, max_steps=2, recipe="paper", head_width=8))
        for name, table in tables.items()
    )
    page = (tmp_path / "b" / "report.html").read_text("utf-8")
    assert first == second and "&lt;b&gt;$circle" in page and "<b>$" not in page


@pytest.mark.parametrize(
    ("probe", "change", "message"),
    [
        ("objects", {"box": [0, 0, 300, 9]}, "row 2: Box .* lies outside"),
        ("objects", {"image": "nowhere.png"}, "row 2: there is no photo"),
        ("attributes", {"positive_attributes": "red, small"}, "row 2: .*a list"),
        ("instances", {"mask": None}, "row 2: give both"),
        ("instances", {"mask": {"size": [2, 2], "counts": [1, 3]}}, "row 2: The mask does not fit"),
        ("parts", {"mask": [[0, 0, 900, 0, 9, 9]]}, "row 2: The mask does not fit"),
        ("parts", {"mask": {"size": [128, 128], "counts": [5]}}, "row 2: .*do not cover"),
    ],
)
def test_bad_rows_are_refused_before_any_feature(drawn, tmp_path, probe, change, message):
    rows = read_lines(drawn.folder / f"{probe}.jsonl")[:30]
    rows[1] |= change
    with pytest.raises(ValueError, match=message):
        mu.run_probe(
            probe,
            drawn.backbone,
            images=drawn.folder / "photos",
            train=rows,
            validation_fraction=0.2,
            output_dir=tmp_path,
        )
    assert not list(tmp_path.iterdir())
