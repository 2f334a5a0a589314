"""Joining a table's names to photos."""

import shutil

import pytest
from PIL import Image
from support import write_lines

import modeling_uniter as mu
from modeling_uniter.data.keys import find_key, find_keys
from modeling_uniter.data.store import CappedSource

KEYS = ["00001.png", "trip/Beach.JPG", "trip/day/sun.jpg", "x/twin.jpg", "y/twin.jpg", "case.jpg", "CASE.jpg"]


@pytest.mark.parametrize(
    ("key", "names"),
    [
        ("00001.png", [1, "photos/00001.png", "/home/me/00001.png", r"C:\Users\me\photos\00001.png", "00001.PNG"]),
        ("trip/Beach.JPG", ["beach.jpg", "Beach", "https://a.example/trip/Beach.JPG", r"D:\TRIP\beach.jpg"]),
        ("trip/day/sun.jpg", ["day/sun.jpg", "../all/trip/day/sun.jpg"]),
        ("y/twin.jpg", ["all/y/twin.jpg"]),
        ("CASE.jpg", ["all/CASE.jpg"]),
    ],
)
def test_a_name_finds_the_only_photo_that_fits(key, names):
    assert {find_key(name, KEYS, "the store") for name in names} == {key}


@pytest.mark.parametrize("name", ["twin.jpg", "Case.jpg", "other/sun.jpg", "un.jpg", "00001.jpg", "2"])
def test_a_name_that_fits_several_or_none_is_refused(name):
    with pytest.raises(ValueError, match=f"^the store has no image '{name}'"):
        find_key(name, KEYS, "the store")


def test_names_in_different_folders_do_not_become_one_photo():
    assert set(find_keys(["00001.png", "a/00001.png", "/b/a/00001.PNG"], KEYS, str).to_pylist()) == {"00001.png"}
    with pytest.raises(ValueError, match="has no image '2023/00001"):
        find_keys(["2023/00001.png", "2024/00001.png"], KEYS, str)


@pytest.fixture
def features(scenes, tmp_path):
    def read(table, **options):
        extractor = mu.load_extractor("pixels", cells=2)
        examples = mu.load_examples("pretrain", table, tmp_path / "store", extractor=extractor, **options)
        return [regions.features.tolist() for regions in examples.read_photos(examples.photos[:, 0])]

    store = mu.RegionStore(scenes.store)
    return read, [store[f"0000{number}.png"].features.tolist() for number in range(3)]


def test_paths_that_exist_need_no_folder_of_photos(scenes, features, tmp_path, monkeypatch):
    (tmp_path / "project/data").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    shutil.copy(scenes.photos / "00000.png", "here.png")
    shutil.copy(scenes.photos / "00001.png", "data/beside.png")
    rows = [{"image": name, "text": "x"} for name in ("here.png", "beside.png", str(scenes.photos / "00002.png"))]
    read, expected = features
    table = write_lines(tmp_path / "project/data/t.jsonl", rows)
    assert read(table) == expected
    shutil.copy(scenes.photos / "00002.png", "beside.png")
    with pytest.raises(ValueError, match=r"'beside.png' could be"):
        read(table)
    with pytest.raises(ValueError, match=r"row 1: there is no file 'gone.png'.*--images"):
        read([{"image": "gone.png", "text": "x"}])


def test_a_users_store_keeps_a_photo_from_its_namesake(scenes, features, tmp_path):
    for number, year in enumerate(["2023", "2024"]):
        (tmp_path / year).mkdir()
        shutil.copy(scenes.photos / f"0000{number}.png", tmp_path / year / "a.png")
    (read, expected), rows = features, [{"image": "a.png", "text": "x"}]
    assert read(rows, images=tmp_path / "2023") == expected[:1]
    with pytest.raises(ValueError, match=r"a\.png"):
        read(rows, images=tmp_path / "2024")


def test_a_path_that_exists_beats_its_namesake_among_the_photos(scenes, features, tmp_path):
    other = shutil.copy(scenes.photos / "00002.png", tmp_path / "00001.png")
    rows = [{"image": name, "text": "x"} for name in (r"C:\photos\00000.PNG", 1, str(other))]
    read, expected = features
    assert read(rows, images=scenes.photos) == expected


@pytest.fixture
def namesakes(scenes, tmp_path, monkeypatch):
    """Two folders number their photos alike, and only `train` is in the store."""
    for number, name in enumerate(["train/0.png", "train/1.png", "others/0.png"]):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(scenes.photos / f"0000{number}.png", tmp_path / "data" / name)
    monkeypatch.chdir(tmp_path)
    return mu.extract_regions("data/train", "store", mu.load_extractor("pixels", cells=2))


def named(name):
    return [{"image": "1.png", "text": "x"}, {"image": str(name), "text": "y"}]


@pytest.mark.parametrize(
    "name", ["data/others/0.png", "{}/data/others/0.png", "others/0.png", "test/0.png", r"D:\sets\Val2017\0.png"]
)
def test_a_row_does_not_get_the_regions_of_its_namesake(name, namesakes, tmp_path):
    name = name.format(tmp_path)
    for store in (namesakes, CappedSource(namesakes, 2)):
        with pytest.raises(ValueError, match=r"row 2: store has no image .* Its '0.png', from .*train, is another"):
            mu.load_examples("pretrain", named(name), store)
    with pytest.raises(ValueError, match="is another photo"):
        find_key(name, namesakes, "the store")


def test_a_table_means_the_photos_beside_it(namesakes, tmp_path):
    with pytest.raises(ValueError, match=r"others.0.png shows something else"):
        mu.load_examples("pretrain", write_lines(tmp_path / "data/others/t.jsonl", named("0.png")), namesakes)
    Image.new("RGB", (64, 64), "teal").save("data/train/0.png")  # edited in place
    assert len(mu.load_examples("pretrain", write_lines(tmp_path / "data/train/t.jsonl", named("0.png")), namesakes))


def test_a_guess_stands_where_nothing_speaks_against_it(namesakes, tmp_path):
    Image.open("data/train/0.png").resize((128, 128)).save("data/others/0.png")
    shutil.copytree("data/train", "test")
    for name in ("data/train/0.png", "data/others/0.png", "test/0.png", "images/0.png", "/gone/training/0.png"):
        assert mu.load_examples("pretrain", named(name), namesakes).values("image") == ["1.png", "0.png"]


def test_photos_of_another_year_are_not_guessed_among_those_given(scenes, features, tmp_path):
    (tmp_path / "2023").mkdir()
    shutil.copy(scenes.photos / "00000.png", tmp_path / "2023" / "a.png")
    (read, expected), images = features, tmp_path / "2023"
    assert read([{"image": "old/2023/a.png", "text": "x"}], images=images) == expected[:1]
    with pytest.raises(ValueError, match="this one is in 2024"):
        read([{"image": "old/2024/a.png", "text": "x"}], images=images)
