"""`evaluate` and `predict` feed a model as it was trained, and answer every row that they can."""

import json
import logging
import shutil

import pytest
from child_processes import launch
from support import read_json, read_lines, write_lines

import modeling_uniter as mu

ROWS = [
    {"image": f"0000{n}.png", "caption": f"a {word} circle", "label": word}
    for n, word in enumerate(["red", "blue"] * 2)
]


def answers(model, rows, scenes):
    return [record["probabilities"] for record in mu.predict(model, rows, regions=scenes.store)]


def without(name):
    return [{key: cell for key, cell in row.items() if key != name} for row in ROWS]


@pytest.fixture
def fed(scenes):
    """An untrained classifier that remembers these rows."""

    def start(rows=ROWS, selection=None, **options):
        examples = mu.load_examples("classification", rows, scenes.store, **options)
        model, processor = mu.start_model(examples, scenes.bert)
        model.config.training_inputs["selection"] = selection
        return model.eval(), processor

    return start


def test_training_takes_a_caption_says_so_and_the_checkpoint_needs_it(train, scenes, tmp_path, caplog):
    caplog.set_level(logging.INFO, "modeling_uniter")
    train("classification", tmp_path, train=[row | {"shop": "x"} for row in ROWS], train_split=None, max_steps=1)
    assert "using the columns image, caption (as text), label; ignoring shop" in caplog.text
    renamed = [{"image": row["image"], "text": row["caption"]} for row in ROWS]
    assert answers(tmp_path, ROWS, scenes) == answers(tmp_path, renamed, scenes)
    with pytest.raises(ValueError, match=r"row 1: there is no text.*`caption`"):
        mu.predict(tmp_path, without("caption"), regions=scenes.store)


def test_a_text_that_could_be_two_columns_or_an_unknown_one(caplog):
    rows = [row | {"title": "x"} for row in ROWS]
    with pytest.raises(ValueError, match="`caption` or `title` could be it"):
        mu.load_examples("classification", rows)
    assert mu.load_examples("classification", rows, columns={"text": ""})[0]["text"] is None
    assert "only its photos" not in caplog.text
    mu.load_examples("classification", [row | {"blurb": "x"} for row in without("caption")])
    assert "only its photos are used. If one of blurb" in caplog.text


def test_a_model_of_photos_alone_is_given_no_text(fed, scenes):
    model, texts = fed(without("caption")), [row | {"text": "blue"} for row in ROWS]
    assert answers(model, texts, scenes) == answers(model, ROWS, scenes)


def test_the_choice_of_regions_is_remembered(fed, scenes):
    with pytest.raises(ValueError, match="trained with --extra-regions"):
        mu.evaluate_model(fed(extra_regions=scenes.store), ROWS, regions=scenes.store)
    model = fed(selection={"conf_th": -1, "min_bb": 10, "max_bb": 100, "num_bb": 2})
    remembered, two, three = (mu.predict(model, ROWS, regions=scenes.store, max_regions=n) for n in (None, 2, 3))
    assert remembered == two != three


def test_a_damaged_photo_costs_only_its_own_rows(fed, scenes, tmp_path):
    for row in ROWS:
        shutil.copy(scenes.photos / row["image"], tmp_path)
    (tmp_path / "00001.png").write_bytes(b"<html>")
    model, others = fed(), [ROWS[0], *ROWS[2:]]
    records = mu.predict(model, ROWS, images=tmp_path, output=tmp_path / "out.jsonl")
    assert [record["id"] for record in records] == [0, 1, 2, 3] and read_lines(tmp_path / "out.jsonl") == records
    assert "00001.png" in records.pop(1)["error"]
    clean = mu.predict(model, others, regions=scenes.store)
    assert [record["probabilities"] for record in records] == [record["probabilities"] for record in clean]
    expected = mu.evaluate_model(model, others, regions=scenes.store) | {"skipped": ["00001.png"]}
    assert mu.evaluate_model(model, ROWS, images=tmp_path) == expected


def test_the_processes_of_a_launch_divide_the_photos(fed, scenes, tmp_path):
    for part in (model := fed()):
        part.save_pretrained(tmp_path / "model")
    table = write_lines(tmp_path / "t.jsonl", ROWS)
    main, other = launch(["predict", tmp_path / "model", "--data", table, "--images", scenes.photos], tmp_path / "log")
    records, _ = json.loads(main.succeed()), other.succeed()
    for record, alone in zip(records, mu.predict(model, ROWS, regions=scenes.store), strict=True):
        assert record["probabilities"] == pytest.approx(alone["probabilities"], abs=1e-5)
    assert " 2/2 " in main.output("err")
    (album := tmp_path / "album").mkdir()
    for row in ROWS:
        shutil.copy(scenes.photos / row["image"], album)
    (album / "0.png").write_bytes(b"<html>")
    main, other = launch(["predict", tmp_path / "model", "--images", album, "--text", "red"], tmp_path / "log")
    (damaged, *records), _ = json.loads(main.succeed()), other.succeed()
    assert "error" in damaged
    for record, alone in zip(records, mu.predict(model, images=album, text="red")[1:], strict=True):
        assert record["probabilities"] == pytest.approx(alone["probabilities"], abs=1e-5)


def test_evaluation_scores_the_validation_rows_and_prediction_answers_all(fed, scenes):
    model = fed()
    rows = [row | {"split": "train", "label": "green"} for row in ROWS] + [row | {"split": "val"} for row in ROWS]
    assert mu.evaluate_model(model, rows, regions=scenes.store) == mu.evaluate_model(model, ROWS, regions=scenes.store)
    assert len(mu.predict(model, rows, regions=scenes.store)) == 8


def test_a_submission_keeps_the_question_ids(scenes, tmp_path):
    rows = [{"question_id": 70 - n, "image": "00000.png", "text": "what", "answers": "red"} for n in range(2)]
    model = mu.start_model(mu.load_examples("vqa", rows, scenes.store), scenes.bert, min_answer_count=1)
    mu.predict(model, rows, regions=scenes.store, output=tmp_path / "out.json")
    assert [record["question_id"] for record in read_json(tmp_path / "out.json")] == [70, 69]
