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
