"""Which photo a key stands for, as folders are edited, moved, copied and unplugged."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
from PIL import Image
from support import read_json

from modeling_uniter import RegionStore, load_extractor
from modeling_uniter.data.extraction import extract_photos
from modeling_uniter.data.photos import PhotoSources, open_photos


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def paint(*greys, folder="photos", name="{}.png"):
    for number, grey in enumerate(greys):
        (path := Path(folder, name.format(number))).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), grey).save(path)


def extract(photos, store="store", **options):
    return extract_photos(photos, store, load_extractor("pixels", cells=1, patch_size=1), **options)


def greys(store="store"):
    return {key: round((float(photo.features.mean()) + 1) * 127.5) for key, photo in RegionStore(store).items()}


def as_format_1(store="store"):
    for name in ("photo_sources.parquet", ".uniter-outputs"):
        Path(store, name).unlink()
    manifest = read_json(Path(store, "manifest.json"))
    del manifest["checksums"]
    Path(store, "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("then", [lambda: None, as_format_1, lambda: shutil.rmtree("y2023")])
def test_another_photo_of_the_same_name_is_refused_before_any_work(then):
    paint(10, folder="y2023")
    paint(20, 30, folder="y2024")
    extract("y2023")
    then()
    with pytest.raises(ValueError, match=r"photo '0\.png' from .*y2024 has another"):
        extract("y2024")
    assert greys() == {"0.png": 10}


def test_the_common_parent_keeps_both_and_each_is_still_refreshed():
    paint(10, folder="photos/y2023")
    paint(20, folder="photos/y2024")
    extract("photos/y2023")
    assert extract("photos").extracted == 1
    paint(11, folder="photos/y2023")
    paint(21, folder="photos/y2024")
    extract("photos/y2024"), extract("photos")
    assert greys() == {"0.png": 11, "y2024/0.png": 21}


@pytest.mark.parametrize(
    "runs", [["photos", "photos/trip"], [["photos", "photos/trip"]], ["photos", "photos/trip/0.png"]]
)
def test_a_folder_and_its_subfolder_count_once(runs):
    paint(10, folder="photos/trip")
    for photos in runs:
        extract(photos)
    assert greys() == {"trip/0.png": 10}


@pytest.mark.parametrize("move", [os.rename, shutil.copytree])
def test_an_edited_photo_is_refreshed_in_a_project_that_has_moved(move):
    paint(10, folder="old/photos")
    extract("old/photos", "old/store")
    move("old", "new")
    paint(20, folder="new/photos")
    extract("new/photos", "new/store")
    assert greys("new/store") == {"0.png": 20}


@pytest.mark.parametrize("then", [lambda: None, as_format_1])
def test_a_folder_of_photos_is_recognised_by_those_that_are_unchanged(then):
    paint(10, 20, 30)
    extract("photos")
    then()
    os.rename("photos", "renamed")
    for edits in ([11], [12, 22, 32]):
        paint(*edits, folder="renamed")
        assert extract("renamed").extracted == len(edits)
    assert greys() == {"0.png": 12, "1.png": 22, "2.png": 32}


def test_an_edited_copy_does_not_replace_a_photo_that_is_still_there():
    paint(10, 20, 30)
    extract("photos")
    assert extract(shutil.copytree("photos", "copy")).unchanged == 3
    paint(11, folder="copy")
    with pytest.raises(ValueError, match="has another of that name"):
        extract("copy")
    paint(12)
    assert extract("photos").extracted == 1


def test_other_boxes_refresh_a_photo():
    paint(10)
    for corner in (4, 6):
        extract("photos", boxes=[{"image": "0.png", "box": [0, 0, corner, corner]}])
        as_format_1()
    assert RegionStore("store")["0.png"].boxes.tolist() == [[0, 0, 6, 6]]


def listed(source):
    with open_photos(source) as photos:
        return list(photos)


def test_housekeeping_is_left_out_of_folders_and_archives():
    for folder in ("@eaDir/a.png", "trip/#recycle", "$Recycle.Bin/S-1", "@Recently-Snapshot", "My Previews.lrdata"):
        paint(10, folder=f"photos/{folder}")
    paint(20, folder="photos/recycled")
    assert listed("photos") == listed(shutil.make_archive("all", "zip", "photos")) == ["recycled/0.png"]
    assert listed("photos/trip/#recycle") == ["0.png"]


def test_a_folder_is_visited_once_and_under_its_own_name():
    for folder in ("photos/b", "photos/c", "outside"):
        paint(10, folder=folder)
    links = {"a": "c", "b/up": "..", "b/other": "../c", "c/other": "../b", "x": "../outside", "y": "../outside"}
    for link, target in links.items():
        os.symlink(target, f"photos/{link}")
    assert listed("photos") == ["b/0.png", "c/0.png", "x/0.png"]


def test_names_that_are_not_utf8_stay_apart():
    for grey, name in ((10, b"b\xe4r.png"), (20, b"b\xf8r.png"), (30, "bär.png".encode())):
        paint(grey, folder=os.fsdecode(b"\xe9t\xe9"), name=os.fsdecode(name))
    for source in (os.fsdecode(b"\xe9t\xe9"), shutil.make_archive("all", "tar", os.fsdecode(b"\xe9t\xe9"))):
        assert extract(source).skipped == [] and greys() == {"b%E4r.png": 10, "b%F8r.png": 20, "bär.png": 30}


@pytest.mark.parametrize("damage", [b"x" * 512, bytes(512)])
def test_a_tar_is_read_to_its_end_or_refused(damage):
    paint(10, 20, 30)
    for name, numbers in (("first.tar", (0, 1)), ("second.tar", (2,))):
        with tarfile.open(name, "w", format=tarfile.GNU_FORMAT) as archive:
            for number in numbers:
                archive.add(f"photos/{number}.png", f"{number}.png")
    whole = Path("first.tar").read_bytes() + Path("second.tar").read_bytes()
    Path("both.tar").write_bytes(whole)
    assert listed("both.tar") == ["0.png", "1.png", "2.png"]
    Path("both.tar").write_bytes(whole[:1024] + damage + whole[1536:])
    with pytest.raises(ValueError, match=r"both\.tar is not.*damaged at byte"):
        listed("both.tar")


def test_a_store_that_lost_track_of_its_files_finds_them_again(caplog):
    paint(10, 20)
    extract("photos")
    Path("store/photo_sources.parquet").write_bytes(b"damaged")
    assert extract("photos").unchanged == 2 and "lost track" in caplog.text
    assert list(PhotoSources(Path("store")).files) == ["0.png", "1.png"]


def test_format_1s_keys_find_files_that_are_spelled_otherwise():
    paint(10, 20, folder="photos/cafe\u0301", name="e\u0301{}.png")
    extract("photos")
    as_format_1()
    source = {"path": "/moved", "relative": "../photos", "keys": list(greys())}
    Path("store/photo_sources.json").write_text(json.dumps({"sources": [source]}))
    os.remove("photos/cafe\u0301/e\u03011.png")
    sources = PhotoSources(Path("store"))
    assert sources.missing(sources.files) == ({"café/é1.png"}, set())


def test_what_counts_as_deleted():
    def deleted():
        sources = PhotoSources(Path("store"))
        return sorted(sources.missing(sources.files)[0])

    paint(10, 20, 30)
    paint(40, folder="drive")
    paint(50, 60, folder="photos/cafe\u0301", name="e\u0301{}.png")  # keys spell the accents in one character
    os.symlink(Path("drive").absolute(), "photos/linked")
    extract("photos")
    os.rename("drive", "unplugged")
    assert deleted() == ["linked/0.png"]
    os.rename("unplugged", "drive")
    os.remove("photos/1.png")
    os.remove("photos/cafe\u0301/e\u03011.png")
    assert deleted() == ["1.png", "café/é1.png"]
    os.rename("photos", "elsewhere")
    assert deleted() == []
    os.mkdir("photos")
    assert deleted() == []
    paint(70, folder="favourites", name="new.png")
    shutil.copy("elsewhere/0.png", "favourites")
    extract("favourites")
    assert deleted() == [] and len(greys()) == 7
