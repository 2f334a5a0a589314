"""Each file here is written from its set's published layout."""

import json
import runpy

import pytest
from support import ROOT, read_lines, shared

import modeling_uniter as mu

VALSE = {"dataset": "SWiG", "linguistic_phenomena": "actions", "image_file": "a.jpg", "caption": "yes", "foil": "no"}
WINOGROUND = {"id": 0, "image_0": "ex_0_img_0", "image_1": "ex_0_img_1", "caption_0": "a on b", "caption_1": "b on a"}
GQA = {"imageId": "n25", "question": "Which room?", "answer": "bedroom", "types": {"structural": "query"}}
POPE = {"question_id": 1, "image": "a.jpg", "text": "Is there a cat in the image?", "label": "no"}
# The task, the file's name and its lines, and then the rows that it gives.
CASES = {
    "sugarcrepe": (
        ("foils", "swap_obj.json", [{"0": {"filename": "a.jpg", "caption": "yes", "negative_caption": "no"}}]),
        [{"id": "swap_obj-0", "image": "a.jpg", "text": "yes", "foil": "no", "kind": "swap_obj"}],
    ),
    "valse": (
        ("foils", "actant-swap.json", [{f"t_{n}": VALSE | {"mturk": {"caption": n, "foil": 0}} for n in (1, 2)}]),
        [{"id": "t_2", "image": "a.jpg", "text": "yes", "foil": "no", "kind": "actant-swap", "dataset": "SWiG"}],
    ),
    "winoground": (
        ("foils", "examples.jsonl", [WINOGROUND | {"collapsed_tag": "Object"}]),
        [
            {"id": f"0-{n}", "image": f"ex_0_img_{n}.png", "text": text, "foil": foil, "pair": 0, "kind": "Object"}
            for n, (text, foil) in enumerate([("a on b", "b on a"), ("b on a", "a on b")])
        ],
    ),
    "vsr": (
        ("classification", "test.jsonl", [{"image": "a.jpg", "caption": "a in b", "label": 0, "relation": "in"}]),
        [{"image": "a.jpg", "text": "a in b", "label": "false", "kind": "in"}],
    ),
    "gqa": (
        ("vqa", "val_balanced_questions.json", [{"0515": GQA}]),
        [{"id": "0515", "image": "n25.jpg", "text": "Which room?", "answers": ["bedroom"], "answer_type": "query"}],
    ),
    "pope": (
        ("vqa", "coco_pope_random.json", [POPE]),
        [{"id": "random-1", "image": "a.jpg", "text": POPE["text"], "answers": ["no"], "kind": "random"}],
    ),
}


@pytest.fixture
def convert(tmp_path, monkeypatch):
    def run(script, file):
        monkeypatch.syspath_prepend(ROOT / "datasets_scripts")
        monkeypatch.setattr("sys.argv", [script, str(file), "--output", str(tmp_path / "out.jsonl")])
        runpy.run_path(str(ROOT / f"datasets_scripts/{script}.py"), run_name="__main__")
        return read_lines(tmp_path / "out.jsonl")

    return run


@pytest.mark.parametrize("script", CASES)
def test_the_published_layout_gives_a_table_and_another_is_refused(convert, tmp_path, script):
    (task, name, lines), rows = CASES[script]
    (tmp_path / name).write_text("\n".join(map(json.dumps, lines)))
    assert convert(script, tmp_path / name) == rows and mu.load_examples(task, rows).targets_missing_at is None
    (tmp_path / name).write_text('{"other": {"a": 1}}')
    with pytest.raises(SystemExit, match="not in the published layout"):
        convert(script, tmp_path / name)


def test_vsrs_own_records(convert):
    rows = convert("vsr", shared("data/coco/vsr.jsonl"))
    assert (len(rows), sum(row["label"] == "true" for row in rows)) == (222, 107)
