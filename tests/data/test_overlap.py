import shutil

import pytest
from PIL import Image, ImageEnhance
from support import read_lines, shared, write_lines

from modeling_uniter import remove_overlap


def test_ids_urls_and_pictures(uniter, scenes, tmp_path):
    rows = [
        {"image": "same.png"},
        {"image": "COCO_val2014_000000000139.jpg"},
        {"image": "vg/7.jpg", "coco_id": 139},
        {"image": "sbu.png", "url": "http://static.flickr.com/2723/4385058960_b0f291553e.jpg"},
        {"image": "other_size.png", "url": "https://farm9.staticflickr.com/8035/8024364858_9c41dc1666.jpg"},
        {"image": "copy.jpg"},
        {"image": "139.png", "text": "kept, é"},
        {"image": "139.png", "text": "kept too"},
    ]
    held_out = [
        {"image": "same.png", "flickr_id": "4385058960"},
        {"images": ["000000000139.jpg", "x.png"], "url": ["http://farm1.staticflickr.com/8035/8024364858_9c_z.jpg"]},
    ]
    (photos := tmp_path / "photos").mkdir()
    for index, name in enumerate(["same.png", "000000000139.jpg", "x.png", "139.png"]):
        shutil.copy(scenes.photos / f"{index:05d}.png", photos / name)
    ImageEnhance.Brightness(Image.open(photos / "x.png").resize((150, 150))).enhance(0.8).save(photos / "copy.jpg")
    tables = [write_lines(tmp_path / f"eval{place}.jsonl", [row]) for place, row in enumerate(held_out)]
    command = (
        "filter",
        write_lines(tmp_path / "t.jsonl", rows),
        "--evaluation",
        *tables,
        "--output",
        tmp_path / "o.jsonl",
    )

    assert uniter(*command)["photos_removed"] == {"id": 3, "url": 2, "near_duplicate": None}
    result = uniter(*command, "--images", photos)
    assert result["photos_removed"] == {"id": 3, "url": 2, "near_duplicate": 1}
    assert (result["rows_kept"], result["rows_removed"], result["photos_kept"]) == (2, 6, 1)
    assert read_lines(tmp_path / "o.jsonl") == rows[-2:]


def test_real_photos_are_found_at_another_size_under_another_name(tmp_path):
    large = shared("data/coco_fullsize")
    shutil.unpack_archive(large / "images.tar", tmp_path / "large", filter="data")
    names = sorted(path.name for path in (tmp_path / "large").iterdir())[:60]
    for index, name in enumerate(names):
        (tmp_path / "large" / name).rename(tmp_path / "large" / f"{index}.jpg")
    result = remove_overlap(
        [{"image": f"{index}.jpg"} for index in range(60)],
        [{"image": name} for name in names[:40]],
        tmp_path / "kept.jsonl",
        images=tmp_path / "large",
        evaluation_images=sorted(shared("data/coco").glob("*.tar")),
    )
    assert result["photos_removed"] == {"id": 0, "url": 0, "near_duplicate": 40}
    assert read_lines(tmp_path / "kept.jsonl") == [{"image": f"{index}.jpg"} for index in range(40, 60)]


def test_a_table_without_photos_is_refused(tmp_path):
    with pytest.raises(ValueError, match="row 1: `image` must name a photo"):
        remove_overlap([{"file": "a.jpg"}], [{"image": "a.jpg"}], tmp_path / "kept.jsonl")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("ours", "theirs", "removed"),
    [
        ({"image": "train2017/000000000042.jpg"}, {"image": 42}, True),
        ({"image": 42}, {"image": "x/photo_42.jpg"}, True),
        ({"image": "photos/a.jpg"}, {"image": "A.JPG"}, True),
        ({"image": "a.jpg"}, {"image": r"C:\photos\a.jpg"}, True),
        ({"image": "train/a.jpg"}, {"image": "test/a.jpg"}, False),
        ({"image": "a.jpg", "coco_id": -1, "url": "N/A"}, {"image": "b.jpg", "coco_id": -1, "url": "N/A"}, False),
        ({"image": "a.jpg", "flickr_id": "null"}, {"image": "b.jpg", "flickr_id": "null"}, False),
        ({"image": "1.jpg", "url": "a.example/1"}, {"image": "1.jpg", "url": "b.example/1"}, False),
        ({"image": "42.jpg", "coco_id": 7}, {"image": 42, "coco_id": 42}, False),
        ({"image": "vg_000000000042.npz"}, {"image": "coco_val2014_000000000042.npz"}, False),
        ({"image": "coco_train2014_000000000042.npz"}, {"image": "visual_grounding_coco_gt_000000000042.npz"}, True),
        ({"image": "a.jpg", "flickr_id": 1000092795}, {"image": "flickr30k_001000092795.npz"}, True),
        ({"image": "flickr30k_001000092795.npz"}, {"image": "1000092795.jpg"}, True),
    ],
)
def test_what_counts_as_one_photo(tmp_path, ours, theirs, removed):
    assert remove_overlap([ours], [theirs], tmp_path / "kept.jsonl")["rows_removed"] == removed


def test_every_split_but_train_is_removed(tmp_path):
    rows = [{"image": f"{split}.jpg", "split": split} for split in ("train", "val", "testA", "testB")]
    for split, kept in ((None, [0]), ("val,testB", [0, 2])):
        remove_overlap(rows, rows, tmp_path / "kept.jsonl", evaluation_split=split)
        assert read_lines(tmp_path / "kept.jsonl") == [rows[place] for place in kept]


def test_pictures_decide_between_namesakes(scenes, tmp_path):
    for name, number in (("ours/x/a.png", 0), ("ours/y/a.png", 1), ("ours/b.png", 2), ("t/a.png", 1), ("t/b.png", 3)):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(scenes.photos / f"0000{number}.png", tmp_path / name)
    ours, theirs = (
        [{"image": name} for name in names] for names in (["x/a.png", "y/a.png", "b.png"], ["a.png", "b.png"])
    )
    with pytest.raises(ValueError, match=r"'a.png' could be several photos"):
        remove_overlap(ours, theirs, tmp_path / "kept.jsonl")
    remove_overlap(ours, theirs, tmp_path / "kept.jsonl", images=tmp_path / "ours", evaluation_images=tmp_path / "t")
    assert read_lines(tmp_path / "kept.jsonl") == ours[::2]
