import json

import pytest

import uniter_command


@pytest.mark.parametrize("command", uniter_command.COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as stop:
        uniter_command.main([command, "--help"])
    assert stop.value.code == 0 and f"uniter {command}" in capsys.readouterr().out


def test_the_demo_prints_recall_beside_chance(uniter):
    result = uniter("demo", "--max-steps", 5)
    assert result["image_r10"]["chance"] == 100 * 10 / result["held_out_scenes"]
    assert 0 < result["image_r10"]["model"] <= 100


def test_one_photo_and_sentence(uniter, pretrained, scenes):
    (caption,) = [line for line in scenes.table("pretrain").read_text().splitlines() if "00001.png" in line]
    text = json.loads(caption)["text"]
    own, other = (
        uniter("predict", pretrained, "--image", scenes.photos / name, "--text", text)["match_probability"]
        for name in ("00001.png", "00002.png")
    )
    assert own > other


def test_mistakes_get_a_message(uniter, pretrained, scenes, tmp_path):
    table = scenes.table("pretrain")
    for message, command in {
        "does not exist": ("extract", tmp_path / "none", "--output-dir", tmp_path / "s", "--extractor", "pixels"),
        "is not a region store": ("evaluate", pretrained, "--data", table, "--regions", tmp_path),
        "Give --images PHOTOS or --regions STORE": ("evaluate", pretrained, "--data", table),
        "needs --text": ("predict", pretrained, "--image", scenes.photos / "00001.png"),
        "has no setting margin": ("train", "vqa", "--train", table, "--margin", 1, "--output-dir", tmp_path / "o"),
        "neither a file nor": ("train", "vqa", "--train", table, "--recipe", "huge", "--output-dir", tmp_path / "o"),
    }.items():
        assert message in uniter(*command, fails=True)


def test_no_command_writes_over_its_input(uniter, pretrained, scenes, tmp_path):
    other, table = scenes.table("pretrain"), tmp_path / "table.jsonl"
    table.write_bytes(other.read_bytes())
    for command in (
        ("predict", pretrained, "--data", other, table, "--regions", scenes.store),
        ("filter", table, "--evaluation", other),
        ("filter", other, "--evaluation", table),
    ):
        assert "would replace the input" in uniter(*command, "--output", table, fails=True)
    assert table.read_bytes() == other.read_bytes()
