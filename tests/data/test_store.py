import pickle
import tarfile

import datasets
import pytest
import torch
from PIL import Image
from support import random_regions, write_lines

from modeling_uniter import RegionStore, extract_regions, load_extractor, save_regions
from modeling_uniter.data.store_writer import StoreWriter
from modeling_uniter.training.inputs import open_regions


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos" / "trip").mkdir(parents=True)
    for name, colour in (("a.png", "red"), ("trip/B.JPG", "blue"), ("trip/café.webp", "green")):
        Image.new("RGB", (40, 30), colour).save(tmp_path / "photos" / name)
    (tmp_path / "photos" / "notes.txt").write_text("not a photo")
    return tmp_path / "photos"


def test_regions_come_back_whole(tmp_path):
    written = {
        "a": random_regions(2, scores=torch.rand(2), objects=["cat", "é"]),
        "b": random_regions(5, 1, class_probs=None),
    }
    store = pickle.loads(pickle.dumps(save_regions(written, tmp_path)))
    assert list(store) == ["a", "b"] and "c" not in store
    for key, regions in written.items():
        for name, value in vars(regions).items():
            stored = getattr(store[key], name)
            assert torch.equal(stored, value) if torch.is_tensor(value) else stored == value, name
    assert list(datasets.load_from_disk(tmp_path)["num_regions"]) == [2, 5]


def test_extracting_again_adds_and_refreshes(uniter, photos, tmp_path):
    command = ("extract", photos, "--output-dir", tmp_path / "store", "--extractor", "pixels")
    (photos / "broken.jpg").write_bytes(b"\xff\xd8 nothing")
    first = uniter(*command)
    assert (first["extracted"], first["skipped"]) == (3, ["broken.jpg"])
    for name in ("a.png", "new.png"):
        Image.new("RGB", (20, 20), "white").save(photos / name)
    second = uniter(*command)
    assert (second["extracted"], second["unchanged"], second["photos"]) == (2, 2, 4)
    assert (RegionStore(tmp_path / "store")["a.png"].features == 1).all()
    assert "cells=2" in uniter(*command, "--cells", 2, fails=True)


def test_an_archive_gives_the_same_store_as_its_folder(photos, tmp_path):
    with tarfile.open(tmp_path / "photos.tar.gz", "w:gz") as archive:
        archive.add(photos, ".")
    packed = extract_regions(tmp_path / "photos.tar.gz", tmp_path / "packed", "pixels")
    assert sorted(packed) == ["a.png", "trip/B.JPG", "trip/café.webp"]
    for key in packed:
        assert torch.equal(packed[key].features, load_extractor("pixels")(photos / key).features)


def test_given_boxes(photos, tmp_path):
    rows = [{"image": "a.png", "box": box} for box in ([0, 0, 9, 9], [5, 5, 40, 30], [0, 0, 9, 9])]
    store = extract_regions(photos, tmp_path / "store", "pixels", boxes=write_lines(tmp_path / "boxes.jsonl", rows))
    assert store["a.png"].boxes.tolist() == [[0, 0, 9, 9], [5, 5, 40, 30]]
    assert store.extractor == load_extractor("pixels").settings
    with pytest.raises(ValueError, match=r"row 1 \(a.png\).*outside its 40×30"):
        extract_regions(photos, tmp_path / "other", "pixels", boxes=[{"image": "a.png", "box": [0, 0, 90, 9]}])


def test_faults_are_named(tmp_path):
    save_regions({"a": random_regions()}, tmp_path / "one")
    save_regions({"a": random_regions()}, tmp_path / "two")
    with pytest.raises(ValueError, match="'a' is in both"):
        open_regions([tmp_path / "one", tmp_path / "two"])
    with pytest.raises(ValueError, match="feature_size 3"):
        save_regions({"b": random_regions(width=3)}, tmp_path / "one")
    with StoreWriter(tmp_path / "one", None, None), pytest.raises(ValueError, match="Another process"):
        save_regions({"b": random_regions()}, tmp_path / "one")
    assert list(RegionStore(tmp_path / "one")) == ["a"]
    (shard,) = (tmp_path / "two").glob("*.arrow")
    shard.write_bytes(shard.read_bytes()[:-20])
    with pytest.raises(ValueError, match="truncated"):
        RegionStore(tmp_path / "two")
