"""An index follows its photos and its project."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
from support import read_json

import modeling_uniter as mu
from modeling_uniter.processing.extractors import PixelsExtractor

ROWS = [{"image": f"{number}.png", "text": "a red circle", "number": number} for number in range(3)]


@pytest.fixture(autouse=True)
def _project(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for start, folder in ((0, "photos"), (3, "others")):
        os.mkdir(folder)
        for number in range(3):
            shutil.copy(scenes.photos / f"{start + number:05}.png", f"{folder}/{number}.png")


@pytest.fixture
def build(searchable):
    return lambda **options: mu.build_index(searchable, "index", **options)


def found(index="index", **query):
    return sorted(hit["image"] for hit in mu.SearchIndex(index).search(**(query or {"text": "a circle"})))


def as_format_1():
    Path("index/regions/photo_sources.json").unlink()
    manifest = read_json("index/index.json") | {"sources": [os.path.abspath("photos")]}
    del manifest["checksums"], manifest["model_relative"]
    Path("index/index.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("split", [None, "test"])
def test_a_deleted_photo_leaves_the_hits_and_then_the_index(build, split, caplog):
    options = {"images": "photos", "data": [row | {"split": "test"} for row in ROWS], "split": split}
    build(**options)
    os.remove("photos/1.png")
    assert found() == found(image="0.png") == ["0.png", "2.png"] and "Left out 1 deleted" in caplog.text
    for removed in (1, 0):
        index = build(**options)
        assert (index.report["removed"], index.num_photos, index.num_texts) == (removed, 2, 2)
    assert list(mu.RegionStore("index/regions")) == ["0.png", "2.png"]


def test_hits_are_filled_up_past_many_deleted_photos(build, scenes):
    for number in range(3, 40):
        shutil.copy(scenes.photos / f"{number:05}.png", f"photos/{number}.png")
    hits = [hit["image"] for hit in build(images="photos").search("a circle", top_k=40, rerank=False)]
    for key in hits[:30]:
        os.remove(f"photos/{key}")
    assert found(text="a circle", top_k=3, rerank=False) == sorted(hits[30:33])


def test_a_photo_that_left_its_archive_leaves_the_index(build):
    for count in (3, 2):
        with tarfile.open("photos.tar", "w") as archive:
            for number in range(count):
                archive.add(f"photos/{number}.png", f"{number}.png")
        assert build(images="photos.tar").num_photos == count
    assert len(found(text="a circle", html="hits.html")) == Path("hits.html").read_text().count("<img") == 2


def test_a_folder_that_is_gone_keeps_its_photos_and_is_followed_to_its_new_place(build):
    build(images="photos", data=ROWS)
    os.rename("photos", "moved")
    os.mkdir("photos")
    assert build(images=shutil.move("others/0.png", "new.png")).num_photos == 4
    os.remove("moved/2.png")
    hits = build(images="moved").search("a circle")
    assert {hit["image"]: hit.get("number") for hit in hits} == {"0.png": 0, "1.png": 1, "new.png": None}


@pytest.mark.parametrize("kind", ["images", "regions"])
def test_a_namesake_is_refused_and_an_edit_is_not(build, kind):
    def given(folder):
        extractor = mu.load_extractor("pixels", cells=2)
        return {kind: folder if kind == "images" else mu.extract_regions(folder, f"{folder}-store", extractor)}

    build(**given("photos"), data=ROWS)
    with pytest.raises(ValueError, match=r"photo '0\.png' from .*photos.*others.* has another"):
        build(**given("others"))
    before = mu.RegionStore("index/regions")["0.png"].features
    shutil.copy("others/0.png", "photos/0.png")
    assert build(**given("photos")).num_texts == 3
    assert not mu.RegionStore("index/regions")["0.png"].features.equal(before)


def test_an_index_of_format_1_learns_where_its_photos_are(build):
    build(images="photos")
    as_format_1()
    os.remove("photos/1.png")
    with pytest.raises(ValueError, match="has another"):
        build(images="others")
    shutil.copy("others/0.png", "photos/0.png")
    shutil.copy("others/2.png", "photos/2.png")
    assert build(images="photos").report["removed"] == 1


def test_a_subfolders_table_names_the_photos_of_the_subfolder(build):
    shutil.move("others", "photos")
    build(images="photos")
    hits = build(images="photos/others", data=ROWS[:1]).search("a circle")
    assert len(hits) == 6 and [hit["image"] for hit in hits if "text" in hit] == ["others/0.png"]


def test_a_damaged_photo_is_named_and_stops_nothing(build):
    Path("photos/1.png").write_bytes(b"damaged")
    Path("photos/3.cr2").write_bytes(b"raw")
    index = build(images="photos", data=ROWS)
    assert index.report == {
        "extracted": 2,
        "moved": 0,
        "removed": 0,
        "skipped": ["1.png"],
        "passed_over": 1,
        "unreadable_folders": [],
    }
    assert (index.num_photos, index.num_texts) == (2, 2)


def test_a_table_of_paths_needs_no_folder(build):
    rows = [{"image": "photos/0.png"}, {"image": os.path.abspath("others/0.png")}]
    shutil.move("photos/0.png", "whole.png")
    Path("photos/0.png").write_bytes(b"damaged")
    assert build(data=rows).num_photos == 1
    shutil.move("whole.png", "photos/0.png")
    assert len(build(data=rows).search("a circle", html="hits.html")) == 2
    assert Path("hits.html").read_text().count("<img") == 2


def test_a_renamed_project_still_finds_its_adapter_and_the_base(searchable, train):
    shutil.copytree(searchable, "old/base")
    train("retrieval", "old/adapter", model="old/base", lora=True, max_steps=1, linear_steps=2)
    hits = mu.build_index("old/adapter", "old/index", images="photos").search("a circle")
    os.rename("old", "new")
    assert mu.SearchIndex("new/index").search("a circle") == hits


def test_a_renamed_project_still_finds_its_model_and_photos(searchable):
    shutil.copytree(searchable, "old/model")
    shutil.move("photos", "old")
    hits = mu.build_index("old/model", "old/index", images="old/photos").search("a circle")
    os.rename("old", "new")
    assert mu.SearchIndex("new/index").search("a circle", html="hits.html") == hits
    assert Path("hits.html").read_text().count("<img") == 3
    os.rename("new/model", "model")
    with pytest.raises(FileNotFoundError, match="Give its new place"):
        mu.SearchIndex("new/index")


@pytest.fixture
def extractions(monkeypatch):
    calls, plain = [], PixelsExtractor.find
    monkeypatch.setattr(PixelsExtractor, "find", lambda self, image: calls.append(1) or plain(self, image))
    return calls


@pytest.mark.parametrize("folder", ["photos", "elsewhere"])
def test_renamed_photos_are_not_extracted_again_and_keep_their_rows(build, extractions, folder):
    before = build(images="photos", data=ROWS).search("a circle")
    os.makedirs(f"{folder}/sub")
    for number in range(3):
        os.rename(f"photos/{number}.png", f"{folder}/sub/new {number}.png")
    index = build(images=folder)
    assert len(extractions) == 3 and (index.report["moved"], index.report["removed"]) == (3, 0)
    assert index.search("a circle") == [hit | {"image": f"sub/new {hit['image']}"} for hit in before]
    assert found(image="sub/new 0.png") == [f"sub/new {number}.png" for number in range(3)]
    assert build(images=folder, data=[ROWS[0] | {"image": "sub/new 0.png"}]).num_texts == 3


def test_two_photos_that_swap_names_swap_their_regions(build, extractions):
    first = build(images="photos").store["0.png"].features
    for old, new in (("0", "x"), ("1", "0"), ("x", "1")):
        os.rename(f"photos/{old}.png", f"photos/{new}.png")
    assert build(images="photos").store["1.png"].features.equal(first) and len(extractions) == 3


def test_copies_are_extracted_once_and_are_one_hit(build, extractions):
    for number in range(40):
        shutil.copy("photos/1.png", f"photos/copy {number:02}.png")
    index = build(images="photos")
    hits = {hit["image"]: hit["copies"] for hit in index.search("a circle", top_k=3)}
    assert len(extractions) == 3 and hits == {
        "0.png": [],
        "1.png": [f"copy {n:02}.png" for n in range(40)],
        "2.png": [],
    }
    os.remove("photos/1.png")
    assert found() == ["0.png", "2.png", "copy 00.png"]


def test_indexes_of_shards_unite_and_still_show_their_photos(searchable, build):
    for number in range(3):
        shutil.copy(f"others/{number}.png", f"photos/more {number}.png")
    parts = [mu.build_index(searchable, f"parts/{n}", images="photos", shard=f"{n}/2").num_photos for n in (1, 2)]
    hits = build(regions="parts", data=ROWS).search("a circle", html="hits.html")
    assert sum(parts) == len(hits) == Path("hits.html").read_text().count("<img") == 6 > max(parts)
    build(images="photos")
    os.remove("photos/0.png")
    assert "0.png" not in found()
