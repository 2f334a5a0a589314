import json
import pickle
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from support import ROOT, random_regions, read_json, write_lines

from modeling_uniter import Regions, RegionStore, extract_regions, load_extractor, save_regions
from modeling_uniter.data import extraction, shards
from modeling_uniter.data.extraction import StoreWriter
from modeling_uniter.inference.opening import open_regions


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
    assert (first["extracted"], first["skipped"], first["passed_over"]) == (3, ["broken.jpg"], 1)
    for name in ("a.png", "new.png"):
        Image.new("RGB", (20, 20), "white").save(photos / name)
    second = uniter(*command)
    assert [second[name] for name in ("extracted", "reused", "unchanged", "photos")] == [1, 1, 2, 4]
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


def test_boxes_in_shares_of_the_photo_are_refused(tmp_path):
    regions = {"a.jpg": Regions(torch.ones(1, 12), [[0.1, 0.2, 0.5, 0.9]], (640, 480))}
    for route in (open_regions, lambda regions: save_regions(regions, tmp_path)):
        with pytest.raises(ValueError, match=r"a\.jpg.*0–1.*pixels"):
            route(regions)


def hashes(source):
    return dict(zip(source, source.photo_hashes(np.arange(len(source))).tolist(), strict=True))


def test_copies_of_a_photo_have_one_hash_in_every_store_and_whatever_their_boxes(photos, tmp_path):
    (others := tmp_path / "others").mkdir()
    shutil.copy(photos / "a.png", others / "copy.png")
    found = extract_regions(photos, tmp_path / "found", "pixels")
    given = extract_regions(others, tmp_path / "given", "pixels", boxes=[{"image": "copy.png", "box": [0, 0, 9, 9]}])
    united = hashes(open_regions([given, found]))
    assert united == hashes(given) | hashes(found)
    assert united["copy.png"] == united["a.png"] and len(set(united.values())) == 3


def test_regions_without_a_file_are_known_by_their_values(tmp_path):
    one, other = (replace(random_regions(seed=seed), features=torch.randn(4, 8)) for seed in (0, 1))
    regions = {"a": one, "copy": one, "b": other}
    with StoreWriter(tmp_path / "imported", None, None) as writer:  # one fingerprint for a whole database
        for key, photo in regions.items():
            writer.add(key, photo, "0" * 32, photo="0" * 32)
    wanted = hashes(open_regions(regions))
    assert wanted["a"] == wanted["copy"] != wanted["b"]
    assert hashes(save_regions(regions, tmp_path / "saved")) == hashes(RegionStore(tmp_path / "imported")) == wanted


def many_regions(count=40):
    return {f"{n}.jpg": random_regions(seed=n, objects=[f"thing {n}"] * 4) for n in range(count)}


def overwrite(path, start, content):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(content)


def test_damage_anywhere_in_a_shard_is_refused_or_harmless(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "BLOCK_BYTES", 256)
    monkeypatch.setattr(shards, "SMALL_SHARD_BYTES", 0)
    monkeypatch.setattr(extraction, "BATCH_ROWS", 4)
    written = many_regions(8)
    (path,) = (shard.path for shard in save_regions(written, tmp_path).shards)
    whole, refused = path.read_bytes(), 0
    for start in range(0, len(whole) - 16, 61):
        overwrite(path, start, bytes(16))
        try:
            store = RegionStore(tmp_path)
            assert list(store) == list(written)
            for key, photo in store.items():
                assert (photo.objects, photo.size) == (written[key].objects, written[key].size)
                for name in ("features", "boxes", "class_probs"):
                    assert torch.equal(getattr(photo, name), getattr(written[key], name))
        except ValueError as error:
            refused += 1
            assert f"{path} is missing, truncated or damaged" in str(error)
        overwrite(path, 0, whole)
    assert refused > len(whole) / 61 / 2


@pytest.mark.parametrize("is_large", [False, True])
def test_a_large_shard_is_checked_only_where_it_is_read(tmp_path, monkeypatch, is_large):
    monkeypatch.setattr(shards, "BLOCK_BYTES", 256)
    monkeypatch.setattr(shards, "SMALL_SHARD_BYTES", 0 if is_large else 1 << 20)
    written = many_regions()
    (path,) = (shard.path for shard in save_regions(written, tmp_path).shards)
    overwrite(path, path.read_bytes().index(written["20.jpg"].features.numpy().tobytes()), bytes(64))
    store = RegionStore(tmp_path)
    with pytest.raises(ValueError, match="checksum"):
        store["20.jpg" if is_large else "0.jpg"]
    assert not is_large or torch.equal(store["0.jpg"].features, written["0.jpg"].features)
    with pytest.raises(ValueError, match="checksum"):  # a rewritten shard would get a new checksum
        save_regions({"0.jpg": random_regions()}, tmp_path)


def test_a_store_that_lost_its_state_is_recovered(tmp_path):
    for key in "aba":
        save_regions({key: random_regions()}, tmp_path)
    (tmp_path / "state.json").unlink()
    assert sorted(RegionStore(tmp_path)) == ["a", "b"]
    assert sorted(save_regions({"c": random_regions()}, tmp_path)) == sorted(datasets.load_from_disk(tmp_path)["key"])
    assert len(RegionStore(tmp_path)) == 3


def test_a_store_of_format_1_updates_and_keeps_the_users_files(tmp_path):
    folder = shutil.copytree(ROOT / "tests/formats/v1/store", tmp_path / "store")
    (old_shard,), (first, *others) = folder.glob("*.arrow"), RegionStore(folder).items()
    state = (folder / "state.json").rename(tmp_path / "state.json")
    with pytest.raises(ValueError, match=r"no state\.json"):
        save_regions([first], folder)
    state.rename(folder / "state.json")
    (users := folder / "regions-0123456789ab.arrow").write_text("mine")
    store = save_regions({first[0]: others[0][1]}, folder)
    assert all(torch.equal(store[key].features, photo.features) for key, photo in [(first[0], others[0][1]), *others])
    assert sorted(datasets.load_from_disk(folder)["key"]) == sorted(store)  # its shards have different columns
    assert users.read_text() == "mine" and not old_shard.exists()
    assert list(read_json(folder / "manifest.json")["checksums"]) == [shard.path.name for shard in store.shards]


def test_a_manifest_that_was_edited_does_not_lock_its_store(tmp_path):
    save_regions({"a": random_regions()}, tmp_path)
    (tmp_path / "manifest.json").write_text(json.dumps(read_json(tmp_path / "manifest.json") | {"note": "mine"}))
    assert len(save_regions({"b": random_regions()}, tmp_path)) == 2
    assert read_json(tmp_path / "manifest.json")["note"] == "mine"


def test_a_shard_that_windows_will_not_delete_goes_with_the_next_update(tmp_path, monkeypatch):
    (mapped,) = (shard.path for shard in save_regions(many_regions(2), tmp_path).shards)

    def unlink(path, missing_ok=False):
        raise PermissionError(13, "The file is in use", str(path))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", unlink)
        assert len(save_regions(many_regions(1), tmp_path)) == 2 and mapped.exists()
    assert len(save_regions({"new": random_regions()}, tmp_path)) == 3 and not mapped.exists()


def test_a_table_too_large_for_memory_is_mapped_without_opening_its_file_again(monkeypatch):
    """Windows refuses that for a temporary file."""
    monkeypatch.setattr(shards, "MOST_BYTES_IN_MEMORY", 10)
    monkeypatch.delattr(pa, "memory_map")
    table = pa.table({"number": range(100)})
    found = shards.collect(table.to_batches(7), table.schema)
    assert found == table and found["number"].num_chunks > 1


def test_apple_gpus_get_one_thread(photos, tmp_path, monkeypatch):
    sizes, pool = [], extraction.ThreadPoolExecutor
    monkeypatch.setattr(extraction, "ThreadPoolExecutor", lambda size: sizes.append(size) or pool(size))
    for device in ("mps", "cuda:1"):
        extract_regions(photos, tmp_path / "store", replace(load_extractor("pixels"), device=device))
    assert sizes == [1, extraction.GPU_THREADS]


def test_a_store_without_photos_stands_beside_real_ones(uniter, photos, tmp_path):
    size, cat, dog = {"width": 40, "height": 30}, [0, 0, 9, 9], [5, 5, 41, 30]
    rows = [{"image": key, **size, "boxes": [cat, dog], "names": ["cat", "dog"]} for key in (7, 8)]
    rows += [{"image": "bare", **size, "boxes": [], "names": []}]
    rows += [{"image": "by rows", **size, "box": box, "name": "cat"} for box in (cat, dog, cat)]
    command = ("extract", "--boxes", write_lines(tmp_path / "t.jsonl", rows), "--without-photos", "--output-dir")
    assert uniter(*command, tmp_path / "boxes") == {"store": str(tmp_path / "boxes"), "photos": 4, "boxes": 6}
    store, real = RegionStore(tmp_path / "boxes"), extract_regions(photos, tmp_path / "real", "pixels")
    assert [tuple(photo.features.shape) for photo in store.values()] == [(2, 0), (2, 0), (0, 0), (2, 0)]
    assert (store["7"].objects, store["7"].size, store["7"].class_probs) == (["cat", "dog"], (40, 30), None)
    assert store["7"].boxes.tolist() == store["by rows"].boxes.tolist() == [cat, [5, 5, 40, 30]]
    united = open_regions([store, real])
    assert (store.without_photos, real.without_photos, united.without_photos) == (True, False, False)
    assert (united.extractor, united.feature_size) == (real.extractor, real.feature_size)
    assert len(set(hashes(united).values())) == 7
    assert "both photos and boxes" in uniter(*command, tmp_path / "real", fails=True)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"names": ["cat", "dog"]}, "1 boxes and the names"),
        ({"boxes": [[0.1, 0.1, 0.5, 0.5]]}, "shares"),
        ({"width": 0}, "cannot be 0"),
        ({"width": 50}, "earlier row"),
    ],
)
def test_faulty_boxes_without_photos_are_named_and_nothing_is_written(tmp_path, cells, message):
    row = {"image": "a", "width": 40, "height": 30, "boxes": [[0, 0, 9, 9]], "names": ["cat"]}
    with pytest.raises(ValueError, match=rf"row 2 \(a\).*{message}"):
        extract_regions(output_dir=tmp_path / "store", boxes=[row, row | cells], without_photos=True)
    assert not (tmp_path / "store").exists()
