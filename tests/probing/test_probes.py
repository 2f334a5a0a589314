import copy
import csv
import json
import os
import random
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from child_processes import flags, launch
from PIL import Image
from safetensors.torch import load_file, save_file
from support import hub_model, read_json, read_lines, write_lines
from synthetic_backbones import SAVERS
from transformers import Trainer, TrainingArguments

import modeling_uniter as mu
import uniter_command
from modeling_uniter.probing.run import head_arguments
from modeling_uniter.processing.backbone import Backbone
from modeling_uniter.runtime.errors import UserError


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    torch.manual_seed(0)
    folder = mu.draw_probe_scenes(tmp_path_factory.mktemp("drawn"), 100)
    backbone = SAVERS["fine-tuned vit"](folder / "vit")

    def command(probe, output, backbone=backbone, **options):
        data = {"images": folder / "photos", "train": folder / f"{probe}.jsonl", "backbone": backbone}
        data |= {"backbone_size": 128, "disable_tqdm": True}
        return ["probe", probe, *flags(data | {"output_dir": output} | options)]

    return SimpleNamespace(folder=folder, backbone=str(backbone), command=command)


@pytest.fixture
def project(drawn, tmp_path, monkeypatch):
    """Runs a probe on a small project in the working folder."""
    mu.draw_probe_scenes(tmp_path / "project/shapes", 20)
    shutil.copytree(drawn.backbone, tmp_path / "project/vit")
    monkeypatch.chdir(tmp_path / "project")

    def run(**options):
        given = {"images": "shapes/photos", "train": "shapes/objects.jsonl", "backbone_size": 128, "max_steps": 4}
        return mu.run_probe("objects", "vit", output_dir="out", **(given | options))["vit"]

    return run


@pytest.fixture
def backbone_calls(monkeypatch):
    """The model of each call, and a copy of it from before the first."""
    calls, plain = [], Backbone.__call__

    def watched(backbone, image):
        calls.append((backbone.model, None if calls else copy.deepcopy(backbone.model)))
        return plain(backbone, image)

    monkeypatch.setattr(Backbone, "__call__", watched)
    return calls


QUICK_ADAM = {"adam_beta1": 0.5, "adam_beta2": 0.9, "warmup_steps": 0.2}


@pytest.mark.parametrize(
    ("probe", "options", "floors"),
    [
        ("objects", {"max_steps": 100, "learning_rate": 0.01}, {"accuracy": 80}),  # chance is 33
        ("attributes", {"max_steps": 100, "learning_rate": 0.01}, {"map_color": 90, "map_size": 75}),  # 25 and 50
        (
            "parts",
            {"max_steps": 100, "head_width": 32, "learning_rate": 0.005} | QUICK_ADAM,
            {"miou": 35, "foreground_miou": 75},
        ),
        (
            "instances",
            {"head": "mask-rcnn", "max_steps": 120, "batch_size": 2, "head_width": 32} | QUICK_ADAM,
            {"box_map": 15, "mask_map": 15},
        ),
        ("instances", {"max_steps": 120, "head_width": 32}, {"box_map": 15, "mask_map": 15}),
    ],
)
def test_each_probe_learns_its_scenes(drawn, uniter, tmp_path, probe, options, floors):
    groups = {"groups": drawn.folder / "groups.json"} if probe == "attributes" else {}
    name = hub_model("facebook/dinov2-small") + ":6"
    scores = uniter(*drawn.command(probe, tmp_path, name, backbone_size=112, save_strategy="no", **options, **groups))
    assert all(scores[name][metric] > floor for metric, floor in floors.items()), scores
    assert read_json(tmp_path / "report.json")[probe]["scores"] == scores
    pictures = {"objects": 0, "attributes": 1}.get(probe, 1 + 2 * 4)
    assert (tmp_path / "report.html").read_text("utf-8").count("<img") == pictures


def test_training_leaves_the_backbone_unchanged_and_computes_features_once(project, backbone_calls):
    first = project()
    torch.testing.assert_close(*(model.state_dict() for model in backbone_calls[0]), atol=0, rtol=0)
    with pytest.raises(UserError, match="differ in learning_rate"):
        project(learning_rate=0)
    assert project(max_steps="4") == first != project(learning_rate=0, overwrite=True)
    assert len(backbone_calls) == 20


def test_a_moved_project_is_the_same_and_other_weights_or_photos_are_not(project, backbone_calls, monkeypatch):
    first = project()
    monkeypatch.chdir(shutil.move(Path.cwd(), Path.cwd().with_name("moved")))
    assert project() == first and len(backbone_calls) == 20
    weights, times = load_file(file := Path("vit/model.safetensors")), file.stat()
    save_file({name: value + torch.randn_like(value) for name, value in weights.items()}, file, {"format": "pt"})
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    project()
    assert len(backbone_calls) == 40
    Image.new("RGB", (128, 128)).save("shapes/photos/00009.png")
    with pytest.raises(UserError, match="differ in the photos"):
        project()


def test_a_folder_of_format_1_goes_on(project):
    shutil.copytree(Path(__file__).with_name("format_1"), "out")
    Path("out/objects/notes").mkdir()
    Path("out/objects/notes/result.json").write_text("{}")
    with pytest.raises(UserError, match=r"differ in max_steps\."):
        project(max_steps=5)
    project()
    assert read_json("out/report.json")["objects"]["scores"].keys() == {"p/vit", "vit"}
    project(max_steps=5, overwrite=True)
    assert read_json("out/report.json")["objects"]["scores"].keys() == {"vit"}
    assert read_json("out/objects/notes/result.json") == {}


def test_a_split_column_is_obeyed_and_a_damaged_photo_costs_only_its_rows(project):
    (photo := Path("shapes/photos/00000.png")).write_bytes(photo.read_bytes()[:100])
    project()
    sample = read_json("out/report.json")["objects"]["sample"]
    assert (sample["train"]["photos"], sample["validation"]["photos"]) == (16, 3)


def test_a_copy_of_a_training_photo_is_not_validated_on(project):
    shutil.copy("shapes/photos/00009.png", "shapes/photos/00000.png")
    with pytest.raises(UserError, match="1 of the 4 validation photos"):
        project()
    assert project(allow_overlap=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_steps": "many"}, "max_steps.* cannot be 'many'"),
        ({"label_smoothing_factor": 0.1}, "no option `label_smoothing_factor`"),
        ({"recipe": "large"}, "'laptop' or 'paper'"),
        ({"batch_size": 0}, "greater than 0"),
        ({"head_width": 8}, "--head-width goes with `instances` and `parts`"),
        ({"groups": {}}, "--groups goes with `attributes`"),
    ],
)
def test_a_wrong_option_is_refused(project, options, message):
    with pytest.raises(UserError, match=message):
        project(**options)


def test_several_gpus_without_a_launch_give_one(monkeypatch):
    monkeypatch.setattr(TrainingArguments, "n_gpu", property(lambda args: 4 if args._n_gpu != 1 else 1))
    assert head_arguments({"batch_size": 8}, None).train_batch_size == 8


def test_drawing_keeps_a_users_file(tmp_path):
    (tmp_path / "groups.json").write_text("{}")
    with pytest.raises(UserError, match="already exists"):
        mu.draw_probe_scenes(tmp_path, 10)
    assert [file.name for file in tmp_path.iterdir()] == ["groups.json"]


def test_a_stopped_probe_resumes_to_the_same_scores(drawn, uniter, tmp_path, monkeypatch):
    whole, plain, steps = uniter(*drawn.command("parts", tmp_path / "whole", max_steps=8)), Trainer.training_step, []

    def interrupted(trainer, *arguments):
        steps.append(trainer.state.global_step)
        if len(steps) == 5:
            signal.raise_signal(signal.SIGINT)
        return plain(trainer, *arguments)

    monkeypatch.setattr(Trainer, "training_step", interrupted)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    command = drawn.command("parts", tmp_path / "broken", max_steps=8)
    assert uniter_command.main(list(map(str, command))) == 130
    assert uniter(*command) == whole and steps == list(range(8))


def test_two_processes_probe_together(drawn, tmp_path):
    options = {"max_steps": 50, "learning_rate": 0.02, "groups": drawn.folder / "groups.json"}
    first, second = launch(drawn.command("attributes", tmp_path / "out", **options), tmp_path / "log")
    assert json.loads(first.succeed())[drawn.backbone]["map_color"] > 80 and not second.succeed()  # chance is 25


def test_a_uniter_checkpoint_takes_the_box_probes_before_and_after_fine_tuning(drawn, train, uniter, tmp_path):
    train("pretrain", tmp_path / "before")
    train("vqa", tmp_path / "after", model=tmp_path / "before", lora=True)
    command = drawn.command("objects", tmp_path / "out", tmp_path / "before", max_steps=100, learning_rate=0.02)
    scores = uniter(*command, "--backbone", tmp_path / "after", f"{tmp_path / 'after'}:0")
    assert len(scores) == 3 and all(own["accuracy"] > 65 for own in scores.values()), scores
    assert "has no patches" in uniter(*drawn.command("parts", tmp_path / "out", tmp_path / "before"), fails=True)


def test_a_spreadsheet_gives_the_same_scores_and_its_names_stay_text(drawn, uniter, tmp_path):
    rows = [row | {"label": f"<b>${row['label']}"} for row in read_lines(drawn.folder / "instances.jsonl")[20:70]]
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
        ("objects", {"box": [0.1, 0.1, 0.5, 0.9]}, "row 2: Box .* shares"),
        ("objects", {"image": "nowhere.png"}, "row 2: .*nowhere.png"),
        ("attributes", {"positive_attributes": "red, small"}, "row 2: .*list-separator"),
        ("instances", {"mask": None}, "row 2: give both"),
        ("instances", {"mask": {"size": [2, 2], "counts": [1, 3]}}, "row 2: The mask does not fit"),
        ("parts", {"mask": [[0, 0, 900, 0, 9, 9]]}, "row 2: The mask does not fit"),
        ("parts", {"mask": {"size": [128, 128], "counts": [5]}}, "row 2: .*do not cover"),
    ],
)
def test_bad_rows_are_refused_before_any_feature(drawn, tmp_path, probe, change, message):
    rows = read_lines(drawn.folder / f"{probe}.jsonl")[:30]
    rows = [{name: row[name] for name in row if name != "split"} for row in rows]
    rows[1] |= change
    with pytest.raises(UserError, match=message):
        mu.run_probe(
            probe,
            drawn.backbone,
            images=drawn.folder / "photos",
            train=rows,
            validation_fraction=0.2,
            output_dir=tmp_path,
        )
    assert not list(tmp_path.iterdir())


def test_several_probes_and_seeds_give_one_table(project, uniter, backbone_calls):
    tables = ["objects=shapes/objects.jsonl", "shapes/instances.jsonl"]
    given = ["--backbone", "vit", "untrained:vit", "--train", *tables, "--images", "shapes/photos"]
    given += ["--backbone-size", 128, "--max-steps", 2, "--head-width", 8, "--output-dir", "out"]
    first = uniter("probe", "objects", "instances", "parts", *given, "--seeds", 0)
    found = uniter("probe", "objects", "instances", "parts", *given, "--seeds", 0, 1)
    assert found["seeds"]["0"] == first["seeds"]["0"] and len(backbone_calls) == 2 * 2 * 20
    values = [run["parts"]["vit"]["foreground_map"] for run in found["seeds"].values()]
    assert found["mean"]["parts"]["vit"]["foreground_map"] == pytest.approx(sum(values) / 2) != values[0]
    assert read_json("out/report.json")["parts"]["scores"] == found["mean"]["parts"]
    header = Path("out/report.tex").read_text().splitlines()[2]
    assert all(probe in header for probe in ("objects", "instances", "parts")) and Path("out/report.png").exists()


def test_validation_labels_do_not_reach_a_head(project):
    """The labels are coin tosses, so a head that is the same scores the rest once those of validation are turned."""
    rng, rows = random.Random(0), read_lines("shapes/objects.jsonl")
    tosses = [rng.random() < 0.5 for _ in rows]

    def accuracy(turn):
        labels = (toss != (turn and row["split"] != "train") for row, toss in zip(rows, tosses, strict=True))
        table = [row | {"label": str(label)} for row, label in zip(rows, labels, strict=True)]
        return project(train=table, overwrite=True, learning_rate=0.01, max_steps=20)["accuracy"]

    assert accuracy(False) + accuracy(True) == pytest.approx(100)
