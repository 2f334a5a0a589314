import pytest
from support import read_lines

from modeling_uniter import UserError, draw_scenes
from modeling_uniter.sentences import scenes as drawing


def test_no_picture_is_in_two_splits(tmp_path, monkeypatch):
    """Without jitter, many scenes would be drawn twice."""
    monkeypatch.setattr(drawing, "paint", lambda scene, rng, paint=drawing.paint: paint(scene, type(rng)(0)))
    draw_scenes(tmp_path, 150)
    for table in tmp_path.glob("*.jsonl"):
        splits = {}
        for row in read_lines(table):
            for key in row.get("images") or [row["image"]]:
                assert splits.setdefault((tmp_path / "photos" / key).read_bytes(), row["split"]) == row["split"]
        assert len(splits) == 150


def test_only_an_earlier_drawing_is_replaced(tmp_path):
    draw_scenes(tmp_path, 12)
    (tmp_path / "photos" / "mine.png").write_text("mine")
    draw_scenes(tmp_path, 10, seed=1)
    assert len(list(tmp_path.glob("photos/*"))) == 11
    (tmp_path / "vqa.jsonl").write_text("edited")
    with pytest.raises(UserError, match="has changed"):
        draw_scenes(tmp_path, 10)
    assert (tmp_path / "vqa.jsonl").read_text() == "edited"
