"""An index follows its photos and its project."""

import json
import os
import random
import shutil
import tarfile
from pathlib import Path

import pytest
from PIL import ExifTags, Image, ImageOps
from support import hub_model, read_json

import modeling_uniter as mu
import uniter_command
from modeling_uniter.data import photos as photo_files
from modeling_uniter.processing.extractor_base import PixelsExtractor
from modeling_uniter.search.index_model import IndexModel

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
    Path("index/regions/photo_sources.parquet").unlink()
    manifest = read_json("index/index.json") | {"sources": [os.path.abspath("photos")]}
    del manifest["checksums"], manifest["model_relative"], manifest["rows"]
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
        assert count == 3 or found() == ["0.png", "1.png"]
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
    moved = [hit | {"path": os.path.abspath(f"new/photos/{hit['image']}")} for hit in hits]
    assert mu.SearchIndex("new/index").search("a circle", html="hits.html") == moved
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
    assert index.search("a circle") == [
        hit | {"image": (key := f"sub/new {hit['image']}"), "path": os.path.abspath(f"{folder}/{key}")}
        for hit in before
    ]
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
    shutil.rmtree("parts")
    os.rename("photos/0.png", "away.png")
    assert "0.png" not in found() and build(images="photos").report["extracted"] == 0
    os.rename("away.png", "photos/back.png")
    assert cells(build(images="photos"))["back.png"] == 0


def cells(index, column="number", **query):
    return {hit["image"]: hit.get(column) for hit in index.search("a circle", top_k=50, rerank=False, **query)}


@pytest.mark.parametrize("seed", range(3))
def test_rows_stay_with_their_photos_whatever_happens_to_the_files(build, scenes, extractions, seed):
    """Files are moved, copied, swapped, deleted and brought back, in a few steps between updates."""
    rng, names = random.Random(seed), [f"{folder}{number}.png" for folder in ("", "sub/") for number in range(4)]
    content = [Path(f"photos/{number}.png").read_bytes() for number in range(3)]
    content += [Path("others/0.png").read_bytes()]  # it has no rows
    files = {f"{number}.png": number for number in range(4)}
    os.mkdir("photos/sub")
    for step in range(8):
        for name in names:
            Path("photos", name).unlink(missing_ok=True)
            if name in files:
                Path("photos", name).write_bytes(content[files[name]])
        index = build(images="photos", data=ROWS if step % 3 == 0 else None)  # the table is never brought up to date
        hits = index.search("a circle", rerank=False)
        shown = {key: hit.get("number", 3) for hit in hits for key in (hit["image"], *hit["copies"])}
        assert shown == files and index.num_texts == len(set(files.values()) - {3})
        assert set(mu.RegionStore("index/regions")) == files.keys()
        files = {name: rng.randrange(4) for name in rng.sample(names, rng.randint(1, 5))}
    assert len(extractions) == 4


def save_dated(source, target, day, edit=lambda image: image):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.DateTimeOriginal: f"2024:06:{day:02} 10:00:00"}
    edit(Image.open(source).copy()).save(target, exif=exif)


def test_an_edit_keeps_its_rows_and_a_new_photo_under_an_old_name_gets_none(build):
    for number in (0, 1):
        save_dated(f"photos/{number}.png", f"photos/{number}.png", 1 + number)
    build(images="photos", data=ROWS)
    shutil.copy("photos/0.png", "photos/backup.png")
    save_dated("photos/0.png", "photos/0.png", 1, ImageOps.mirror)  # an editor keeps the original beside it
    save_dated("others/1.png", "photos/1.png", 9)  # the camera has begun to count again
    os.rename("photos/2.png", "photos/renamed.png")
    shutil.copy("others/2.png", "photos/2.png")
    wanted = {"0.png": 0, "backup.png": 0, "1.png": None, "2.png": None, "renamed.png": 2}
    assert cells(build(images="photos")) == wanted
    ImageOps.flip(Image.open("photos/renamed.png")).save("photos/renamed.png")
    assert cells(build(images="photos")) == wanted


def test_only_pruning_forgets_and_not_what_was_renamed(build, uniter, extractions):
    build(images="photos", data=ROWS)
    os.rename("photos/0.png", "away.png")
    os.rename("photos/1.png", "photos/renamed.png")
    report = uniter("index", "--output-dir", "index", "--prune")
    assert (report["photos"], report["pruned"]) == (1, 1)
    os.rename("away.png", "photos/0.png")
    assert cells(build(images="photos")) == {"0.png": None, "renamed.png": 1, "2.png": 2} and len(extractions) == 4
    os.rename("photos", "unplugged")
    assert "None of the photos" in uniter("index", "--output-dir", "index", "--prune", fails=True)
    assert cells(mu.SearchIndex("index"))["2.png"] == 2


def test_tables_add_their_columns_and_replace_only_those_that_they_fill(build, monkeypatch):
    build(images="photos", data=[{"image": "0.png", "text": text, "place": "Oslo"} for text in ("red", "blue")])
    monkeypatch.delattr(IndexModel, "text_vectors")  # no text is new
    people = [{"image": "0.png", "person": person, "Place": ""} for person in ("Ana", "Bo")]
    for table in (people, people, [[{"image": "0.png", "place": "Rome"}], [{"image": "0.png", "stars": 5}]]):
        index = build(data=table)
    (hit,) = index.search(where=["person=Bo", "text=blue"])
    assert [hit[name] for name in ("text", "person", "place", "stars")] == ["blue", "Bo", "Rome", 5]
    assert sorted((hit["text"], hit["stars"]) for hit in index.search(image="0.png")) == [("blue", 5), ("red", 5)]
    assert not index.search(where="place=Oslo")


def test_a_filter_that_only_photos_without_texts_pass_is_named_for_texts(build):
    index = build(images="photos", data=ROWS[:1])
    assert index.search(image="0.png", where="image=1.png") == [] and not index.why_nothing_passes("image=1.png")
    assert index.why_nothing_passes("image=1.png", of_texts=True) == "Nothing passes the filter image=1.png."


def test_copies_keep_their_own_rows_and_share_the_others(build):
    shutil.copy("photos/0.png", "photos/copy.png")
    build(images="photos", data=[{"image": "0.png", "number": 1, "place": "Oslo"}])
    index = build(data=[{"image": "copy.png", "number": 2}])
    assert [cells(index, "place", where=f"number={n}") for n in (1, 2)] == [{"0.png": "Oslo"}, {"copy.png": "Oslo"}]
    os.remove("photos/0.png")
    assert cells(build(images="photos"), "place", where="number=1") == {"copy.png": "Oslo"}


@pytest.mark.parametrize("kind", ["images", "regions"])
def test_a_row_is_not_given_to_a_namesake(build, kind):
    shutil.rmtree("others")
    os.rename("photos", "train")
    photos = "train" if kind == "images" else mu.extract_regions("train", "store", mu.load_extractor("pixels", cells=2))
    with pytest.raises(ValueError, match=r"test/0\.png.*is another photo"):
        build(**{kind: photos}, data=[{"image": "test/0.png", "text": "mine"}])


def test_an_index_made_from_another_has_its_rows(build, searchable):
    build(images="photos", data=ROWS)
    assert cells(mu.build_index(searchable, "new", regions="index")) == {f"{n}.png": n for n in range(3)}


@pytest.mark.parametrize("kind", ["photos", "texts", "rows"])
@pytest.mark.parametrize("damage", [lambda whole: whole[:100], lambda whole: whole[:-30] + b"x" * 9 + whole[-21:]])
def test_a_damaged_file_is_made_again_with_its_rows(build, extractions, kind, damage):
    before = build(images="photos", data=[*ROWS, ROWS[0] | {"text": "blue", "number": 7}]).search("a circle")
    (path,) = Path("index").glob(f"{kind}-*")
    content = damage(path.read_bytes())
    path.unlink()
    path.write_bytes(content)
    index = build(images="photos")
    assert index.search("a circle") == before and cells(index, where="number=7") == {"0.png": 7}
    assert (index.num_texts, len(extractions)) == (4, 3)


def test_a_copy_without_hidden_files_keeps_no_outdated_shards(build):
    build(images="photos", data=ROWS)
    os.remove("index/.uniter-outputs")
    build(data=[row | {"text": "blue"} for row in ROWS])
    assert {path.name for path in Path("index").glob("*.arrow")} == read_json("index/index.json")["checksums"].keys()


def test_an_update_reads_only_the_files_that_have_changed(build, monkeypatch):
    shutil.make_archive("packed", "zip", ".", "others")
    options = {"images": ["photos", "packed.zip"], "data": [{"image": f"photos/{n}.png", "number": n} for n in (0, 1)]}
    build(**options)
    read = []
    for name in ("_read_file", "_read_member"):
        plain = getattr(photo_files, name)
        monkeypatch.setattr(photo_files, name, lambda *args, plain=plain: read.append(args[0]) or plain(*args))
    assert len(cells(build(**options))) == 6 and not read
    before = os.stat("photos/1.png")
    ImageOps.mirror(Image.open("photos/1.png")).save("photos/1.png")
    os.utime("photos/1.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert build(**options).report["extracted"] == 1 and [path.name for path in read] == ["1.png"]


def test_hits_are_files_to_list_and_to_copy(build, capfdbinary):
    shutil.move("others", os.fsdecode(b"photos/\xe9t\xe9"))
    Image.new("RGB", (64, 64), "red").save("red.png")
    with tarfile.open("packed.tar", "w") as archive:
        archive.add("red.png")
    index = build(images=["photos", "packed.tar"])
    paths = {hit["image"]: hit["path"] for hit in index.search("a circle")}
    assert paths.pop("red.png") is None and os.fsencode(paths["%E9t%E9/0.png"]).endswith(b"/photos/\xe9t\xe9/0.png")
    capfdbinary.readouterr()
    uniter_command.main(["search", "index", "--where", "width=64", "--paths"])
    assert capfdbinary.readouterr().out.splitlines() == [os.fsencode(paths[key]) for key in sorted(paths)]
    os.mkdir("out")
    Path("out/0.png").write_bytes(b"mine")
    for _ in range(2):
        index.search("a circle", copy_to="out")
    wanted = [b"mine", *(Path(path).read_bytes() for path in ["red.png", *paths.values()])]
    assert sorted(path.read_bytes() for path in Path("out").iterdir()) == sorted(wanted)
    assert Path("out/0.png").read_bytes() == b"mine" and Path("out/0 (3).png").exists()
    os.replace("photos/1.png", "photos/0.png")  # and the index has not been told
    assert index.search(where="image=0.png", copy_to="new", paths=True) == [] and not os.listdir("new")


def test_an_index_goes_on_with_its_own_extractor_when_the_starters_is_another():
    list(map(hub_model, ("google/siglip2-base-patch16-224", "facebook/detr-resnet-50")))
    store = mu.extract_regions("photos/0.png", "store", mu.load_extractor("aligned", detector_size=96, cells=1))
    mu.build_index(output_dir="index", regions=store)
    index = mu.build_index(output_dir="index", images="photos/1.png")
    assert index.store.extractor == store.extractor and index.search(like="photos/2.png")[0]["image"] in index.store
