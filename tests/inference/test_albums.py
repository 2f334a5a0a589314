"""`predict` with no table: one question of every photo, or of one."""

import csv
import os
import shutil
import tarfile
import tempfile

import pytest
from PIL import Image
from pyarrow import parquet
from support import read_json, read_lines

import modeling_uniter as mu
from modeling_uniter.inference import answering, predicting
from modeling_uniter.processing.extractor_base import PixelsExtractor

TEXT = "a red circle"
NAMES = [" first.png", "a/00001.png", "b/00001.png", *(f"c{n}.png" for n in range(9))]


@pytest.fixture(scope="module")
def model(pretrained):
    return mu.load_model(pretrained)


@pytest.fixture
def album(scenes, tmp_path):
    for number, name in enumerate(NAMES):
        (tmp_path / "album" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(scenes.photos / f"{number:05}.png", tmp_path / "album" / name)
    return tmp_path / "album"


def stored_answers(model, scenes, field="match_probability"):
    rows = [{"image": f"{number:05}.png", "text": TEXT} for number in range(len(NAMES))]
    found = mu.predict(model, rows, regions=scenes.store)
    return {name: pytest.approx(record[field], abs=1e-4) for name, record in zip(NAMES, found, strict=True)}


@pytest.mark.parametrize(("part", "few"), [(1024, 8), (5, 8), (2, 0)])
def test_every_photo_gets_its_own_answer_or_its_error(model, scenes, album, monkeypatch, part, few):
    monkeypatch.setattr(predicting, "PHOTOS_AT_ONCE", part)
    monkeypatch.setattr(answering, "FEW_PHOTOS", few)
    damaged = [" 0.png", " 1.png", " 2.png", "c55.png"]
    for name in damaged:
        (album / name).write_bytes(b"<html>")
    records = mu.predict(model, images=album, text=TEXT)
    assert [(one["id"], one["image"]) for one in records] == list(enumerate(sorted([*NAMES, *damaged])))
    assert all(one["path"] == str(album.resolve() / one["image"]) for one in records)
    assert [one["image"] for one in records if one["image"] in one.get("error", "")] == damaged
    answers = {one["image"]: one["match_probability"] for one in records if "error" not in one}
    assert answers == stored_answers(model, scenes)


def test_one_part_is_answered_before_the_next_is_read(model, album, monkeypatch, tmp_path):
    monkeypatch.setattr(predicting, "PHOTOS_AT_ONCE", 4)
    monkeypatch.setattr(answering, "FEW_PHOTOS", 0)
    found, find, written = [], PixelsExtractor.find, []
    monkeypatch.setattr(PixelsExtractor, "find", lambda self, image: found.append(1) or find(self, image))
    monkeypatch.setattr(
        predicting, "write_records", lambda records, path: path.touch() or written.extend(len(found) for _ in records)
    )
    kept = mu.predict(model, images=album, text=TEXT, output=tmp_path / "out.jsonl", keep=False)
    assert written == [4] * 4 + [8] * 4 + [12] * 4 and kept == [{"id": n} for n in range(12)]


def test_an_index_is_not_extracted_again_and_its_lost_photos_are_left_out(
    uniter, searchable, scenes, album, tmp_path, monkeypatch
):
    expected, index = stored_answers(searchable, scenes), tmp_path / "index"
    mu.build_index(searchable, index, images=album)
    monkeypatch.setattr(PixelsExtractor, "find", None)
    monkeypatch.setattr(predicting, "PHOTOS_AT_ONCE", 1)
    (album / "c0.png").unlink()
    shutil.copy(album / "c2.png", album / "c1.png")
    del expected["c0.png"]
    printed = uniter("predict", searchable, "--images", index, "--text", TEXT, "--output", tmp_path / "rain.csv")
    with (tmp_path / "rain.csv").open() as file:
        lines = {line["image"]: line for line in csv.DictReader(file)}
    assert {name: float(line["match_probability"]) for name, line in lines.items()} == expected
    assert printed["predictions"] == len(expected) and lines.pop("c1.png")["path"] == ""
    assert all(line["path"] == str(album.resolve() / name) for name, line in lines.items())
    labelled = uniter("predict", searchable, "--images", index, "--labels", "red", "blue")
    assert {one["image"] for one in labelled if one["label"] in ("red", "blue")} == expected.keys()
    (row,) = mu.predict(searchable, [{"image": "c3.png", "text": TEXT}], images=index)
    assert row["match_probability"] == expected["c3.png"]


def test_archives_stores_and_any_name_in_every_format(train, scenes, album, tmp_path):
    vqa = mu.load_model(train("vqa", tmp_path / "vqa")["output_dir"])
    with tarfile.open(tmp_path / "more.tar", "w") as tar:
        tar.add(album / "c0.png", "packed.png")
    odd = (album / "c0.png").rename(album / os.fsdecode(b"caf\xe9.png"))
    for suffix in ("json", "jsonl", "csv", "parquet"):
        records = mu.predict(vqa, images=[album, tmp_path / "more.tar"], text="what", output=tmp_path / f"o.{suffix}")
    assert read_json(tmp_path / "o.json") == read_lines(tmp_path / "o.jsonl") == records
    assert parquet.read_table(tmp_path / "o.parquet")["answer"].to_pylist() == [one["answer"] for one in records]
    assert [(one["image"], one["path"]) for one in records[-2:]] == [("caf%E9.png", str(odd)), ("packed.png", None)]
    assert mu.predict(vqa, image=odd, text="what")[0]["score"] == pytest.approx(records[-1]["score"], abs=1e-5)
    store = mu.RegionStore(scenes.store)
    first = mu.predict(vqa, regions=scenes.store, text="what")[0]
    assert os.path.samefile(first["path"], scenes.photos / first["image"])
    assert mu.predict(vqa, regions={"a": store["00000.png"]}, text="what")[0]["path"] is None


def test_one_photo_in_any_form_needs_no_store(model, scenes, monkeypatch):
    path, expected = scenes.photos / "00001.png", stored_answers(model, scenes)["a/00001.png"]
    monkeypatch.setattr(tempfile, "TemporaryDirectory", None)
    for photo in (path, str(path), path.read_bytes(), Image.open(path), mu.RegionStore(scenes.store)[path.name]):
        assert mu.predict(model, image=photo, text=TEXT)[0]["match_probability"] == expected
    for place in ({"regions": scenes.store}, {"images": scenes.photos}):
        assert mu.predict(model, image=path.name, text=TEXT, **place)[0]["match_probability"] == expected


def test_mistakes_get_a_message(model, album, scenes):
    for message, options in {
        "Give a table as --data": {"text": TEXT},
        "needs --text": {"images": album},
        "`text` is empty": {"images": album, "text": " "},
        "takes no --choices": {"images": album, "text": TEXT, "choices": ["a", "b"]},
        "Give --labels or --text": {"images": album, "text": TEXT, "labels": "a,b"},
        "in place of --data": {"data": scenes.table("pretrain"), "images": album, "text": TEXT},
        "go with --data": {"images": album, "text": TEXT, "split": "test"},
        "needs one --image": {"image": [album / "c0.png"] * 2, "text": TEXT},
        "vqa.jsonl cannot be read": {"image": scenes.table("vqa"), "text": TEXT},
    }.items():
        with pytest.raises(mu.UserError, match=message):
            mu.predict(model, **options)
