import json
import shutil
from functools import partial
from itertools import product

import datasets
import numpy as np
import pandas
import pytest
import transformers
from PIL import Image
from support import read_lines
from transformers import pipeline
from transformers.pipelines.pt_utils import KeyDataset

import modeling_uniter as mu
from modeling_uniter.inference import answering
from modeling_uniter.inference.pipelines import read_call
from modeling_uniter.processing.extractor_base import PixelsExtractor
from modeling_uniter.tasks.registry import TASKS

QUESTIONS = ["what colour is the circle", "what colour is the red square"]
# What the best entry of a result must share with the record of `predict`.
AGREEMENT = {
    "pretrain": {"score": "match_probability"},
    "vcr-pretrain": {"score": "match_probability"},
    "retrieval": {},
    "vqa": {"answer": "answer", "score": "score"},
    "entailment": {"label": "label"},
    "nlvr2": {},
    "multiple-choice": {"label": "choice", "index": "label"},
    "vcr": {"index": "label"},
    "referring": {"box": "box", "score": "score", "region": "region"},
    "classification": {"label": "label"},
    "foils": {},
}


@pytest.fixture(scope="module")
def vqa(train, pretrained, tmp_path_factory):
    return train("vqa", tmp_path_factory.mktemp("vqa"), model=pretrained)["output_dir"]


@pytest.fixture
def ask(vqa):
    return pipeline("visual-question-answering", model=vqa)


def scores(results):
    return [entry["score"] for result in results for entry in result]


@pytest.mark.parametrize("task", TASKS)
def test_every_task_agrees_with_predict(task, train, scenes, tmp_path):
    train(task, tmp_path)
    rows = read_lines(scenes.table(task))[::7][:5]
    records = mu.predict(tmp_path, rows, regions=scenes.store)
    results = pipeline(f"uniter-{task}", model=tmp_path)(rows, regions=scenes.store, batch_size=3)
    for result, record in zip(results, records, strict=True):
        assert scores([result]) == sorted(scores([result]), reverse=True) and 0 <= result[0]["score"] <= 1
        for ours, theirs in AGREEMENT[task].items():
            assert result[0][ours] == pytest.approx(record[theirs], abs=1e-5)
        if task == "nlvr2":
            assert result[0]["label"] == str(record["label"])
        if task == "retrieval":
            assert result[0]["score"] == pytest.approx(1 / (1 + np.exp(-record["score"])), abs=1e-5)
        if task == "vcr":
            assert result[0]["rationales"][0]["index"] == record["rationale_label"]


def test_every_form_of_a_photo_gives_the_same_answers(ask, scenes):
    path, store = scenes.photos / "00001.png", mu.RegionStore(scenes.store)
    expected = ask(image=str(path), question=QUESTIONS[0])
    assert len(expected) == 5 and set(expected[0]) == {"answer", "score"}
    for photo in (path, Image.open(path), np.asarray(Image.open(path)), path.read_bytes(), store["00001.png"]):
        assert ask(photo, QUESTIONS[0]) == ask({"image": photo, "question": QUESTIONS[0]}) == expected
    assert (
        ask(regions=store["00001.png"], text=QUESTIONS[0]) == ask("00001.png", QUESTIONS[0], regions=store) == expected
    )
    assert ask(path, QUESTIONS[0], top_k=1) == expected[:1]


def test_lists_and_datasets(ask, scenes):
    paths = [str(scenes.photos / name) for name in ("00001.png", "00002.png")]
    expected = pytest.approx(scores(map(ask, paths, QUESTIONS)), abs=1e-5)
    table = datasets.Dataset.from_dict({"image": paths, "question": QUESTIONS, "answers": [None, "red"]})
    assert scores(ask(image=paths, question=QUESTIONS)) == expected
    assert scores(ask(np.stack([np.asarray(Image.open(path)) for path in paths]), QUESTIONS)) == expected
    for rows in (table, table.cast_column("image", datasets.Image()), table.to_iterable_dataset(), iter(table)):
        assert scores(ask(rows)) == expected
    assert scores(ask(table.cast_column("image", datasets.Image(decode=False)), batch_size=1)) == expected
    assert scores(ask(table["image"], question=QUESTIONS[0])) == scores(ask(paths, QUESTIONS[0]))
    assert ask([]) == []


def test_columns_side_by_side(ask, scenes):
    paths = [str(scenes.photos / name) for name in ("00001.png", "00002.png")]
    table = datasets.Dataset.from_dict({"image": paths, "question": QUESTIONS}).cast_column("image", datasets.Image())
    frame = pandas.DataFrame({"image": paths, "question": QUESTIONS})
    forms = [
        table.__getitem__,
        partial(KeyDataset, table),
        table.to_iterable_dataset().__getitem__,
        frame.__getitem__,
        lambda name: list(table[name]),
        lambda name: iter(table[name]),
        lambda name: np.array(frame[name].tolist()),
    ]
    expected = scores(ask(paths, QUESTIONS))
    for photos, questions in product(forms, forms):
        assert scores(ask(image=photos("image"), question=questions("question"))) == expected
    for form in forms:
        assert scores(ask(images=form("image"), text=form("question"))) == expected
        assert scores(ask(table.select_columns("image"), question=form("question"))) == expected
        assert scores(ask(paths[0], form("question"))) == scores(ask(paths[0], QUESTIONS))
        with pytest.raises(ValueError, match="Give as many of each"):
            list(ask(image=form("image"), question=[*QUESTIONS, "what"]))


def test_a_column_of_lists_holds_one_for_each_example():
    table = datasets.Dataset.from_dict({"images": [["a", "b"], ["c", "d"]], "choices": [["x", "y"], ["z"]]})
    for form in (table.__getitem__, partial(KeyDataset, table), table.to_pandas().__getitem__):
        rows, _ = read_call({"image": 1, "choices": 1}, {}, None, None, {name: form(name) for name in table.features})
        assert [[*row["image"], *row["choices"]] for row in rows] == [list("abxy"), list("cdz")]


@pytest.mark.parametrize("place", [0, 2])
def test_a_damaged_photo_among_many_is_named(ask, scenes, tmp_path, place):
    paths = [str(scenes.photos / "00001.png")] * 4
    (cut := tmp_path / "cut.png").write_bytes((scenes.photos / "00001.png").read_bytes()[:150])
    paths[place] = str(cut)
    table = datasets.Dataset.from_dict({"image": paths})
    for photos in (paths, list(map(Image.open, paths)), table.cast_column("image", datasets.Image(decode=False))):
        with pytest.raises(ValueError, match=rf"example {place + 1}: .*cut\.png cannot be read"):
            list(ask(photos, "what"))
    decoded = table.cast_column("image", datasets.Image())
    for photos in (decoded, decoded["image"], KeyDataset(decoded, "image")):
        with pytest.raises(ValueError, match=f"Example {place + 1} cannot be read"):
            list(ask(photos, "what"))


def test_a_photo_is_extracted_once_until_it_changes(ask, pretrained, scenes, tmp_path, monkeypatch):
    answering._recent.clear()
    found, find = [], PixelsExtractor.find
    monkeypatch.setattr(PixelsExtractor, "find", lambda self, image: found.append(image) or find(self, image))
    path = tmp_path / "photo.png"
    path.write_bytes((scenes.photos / "00001.png").read_bytes())
    before = ask(path, QUESTIONS * 10)[0]
    ask(path, QUESTIONS[1])
    mu.predict(pretrained, image=path, text="a circle")
    mu.predict(pretrained, [{"image": str(path), "text": "a circle"}])
    assert len(found) == 1
    ask([{"image": Image.open(path), "question": question} for question in QUESTIONS])
    assert len(found) == 2
    path.write_bytes((scenes.photos / "00002.png").read_bytes())
    assert ask(path, QUESTIONS[0]) != before and len(found) == 3
    assert len(answering.recent_regions(mu.load_extractor("pixels", cells=3), path)) == 9


@pytest.mark.parametrize("name", ["uniter-pretrain", "uniter-retrieval"])
@pytest.mark.parametrize("checkpoint", ["pretrained", "searchable"])
def test_zero_shot_classification_finds_a_scenes_own_caption(name, checkpoint, scenes, request):
    rows = read_lines(scenes.table("pretrain"))[:20]
    classify = pipeline(name, model=request.getfixturevalue(checkpoint), hypothesis_template="{}", top_k=None)
    labels = [row["text"] for row in rows]
    results = classify([scenes.photos / row["image"] for row in rows], candidate_labels=labels)
    assert sum(scores(results[:1])) == pytest.approx(1)
    assert (
        sum(label in [entry["label"] for entry in result[:3]] for label, result in zip(labels, results, strict=True))
        > 12
    )


def test_rows_with_their_own_labels_or_a_text_keep_their_order(searchable, scenes):
    match = pipeline("uniter-retrieval", model=searchable)
    asked = [{"candidate_labels": "red, blue"}] * 2 + [{"text": "a circle"}, {"candidate_labels": ["green"]}]
    rows = [{"image": scenes.photos / f"{number:05}.png"} | its for number, its in enumerate(asked * 2)]
    together, alone = match(rows), list(map(match, rows))
    assert scores(together) == pytest.approx(scores(alone), abs=1e-5)
    assert [sorted(entry["label"] for entry in result) for result in together[1:4]] == [
        ["blue", "red"],
        ["match"],
        ["green"],
    ]
    with pytest.raises(ValueError, match="Example 2: give `image` with either"):
        match([rows[0], rows[1] | rows[2]])


def test_fill_mask_reads_the_photo(pretrained, scenes):
    fill, rows = pipeline("uniter-fill-mask", model=pretrained), read_lines(scenes.table("pretrain"))[:30]
    right = 0
    for row in rows:
        words = row["text"].split()
        best = fill(scenes.photos / row["image"], " ".join([words[0], "[MASK]", *words[2:]]))[0]
        right += best["token_str"] == words[1] and best["sequence"] == row["text"]
    assert right > 12  # the other colour in the text leaves five
    assert [len(mask) for mask in fill(scenes.photos / "00001.png", "a [MASK] [MASK]", top_k=2)] == [2, 2]
    with pytest.raises(ValueError, match=r"Example 2: the text has no \[MASK\]"):
        fill(scenes.photos / "00001.png", ["a [MASK]", "a circle"])


def test_grounding_among_given_boxes_and_reasoning_on_two_photos(train, scenes, tmp_path):
    photo, boxes = scenes.photos / "00001.png", [[0, 0, 20, 30], [10, 5, 64, 64]]
    ground = pipeline("uniter-referring", model=train("referring", tmp_path / "r")["output_dir"])
    assert sorted(entry["box"] for entry in ground(photo, "the red circle", boxes=boxes)) == boxes
    reason = pipeline("uniter-nlvr2", model=train("nlvr2", tmp_path / "n")["output_dir"])
    one = reason(images=[photo, scenes.photos / "00002.png"], text="something is red")
    assert {entry["label"] for entry in one} == {"True", "False"}
    assert reason([[photo, scenes.photos / "00002.png"]], "something is red") == [one]
    with pytest.raises(ValueError, match="takes two photos"):
        reason(photo, "something is red")


def test_a_loaded_model_and_a_saved_pipeline(ask, vqa, scenes, tmp_path):
    ask.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForVisualQuestionAnswering.from_pretrained(vqa)
    for model in (loaded, tmp_path):
        again = pipeline("uniter-vqa", model=model)
        assert again(scenes.photos / "00001.png", QUESTIONS) == ask(scenes.photos / "00001.png", QUESTIONS)


def test_the_short_name_a_subfolder_and_the_device(ask, vqa, pretrained, scenes, tmp_path, monkeypatch):
    shutil.copytree(pretrained, tmp_path / "root")
    shutil.copytree(vqa, tmp_path / "root/x")
    inner = pipeline("vqa", model=tmp_path / "root", model_kwargs={"subfolder": "x"}, device="cpu")
    expected = ask(scenes.photos / "00001.png", QUESTIONS)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)  # where the extractor would go by itself
    assert inner(scenes.photos / "00001.png", QUESTIONS) == expected


def test_a_classifier_gets_its_text_as_in_training(train, scenes, tmp_path):
    rows = [{"image": f"{n:05}.png", "caption": "a red circle", "label": "ab"[n % 2]} for n in range(8)]
    train("classification", tmp_path, train=rows, train_split=None, columns={"text": "caption"})
    classify = pipeline("uniter-classification", model=tmp_path)
    assert classify(rows[0], regions=scenes.store) == classify("00000.png", "a red circle", regions=scenes.store)
    with pytest.raises(ValueError, match=r"Example 1: there is no text.*`caption`"):
        classify(scenes.photos / "00000.png")
    config = json.loads((tmp_path / "config.json").read_text())
    config["training_inputs"]["extra_regions"] = True
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="--extra-regions"):
        pipeline("uniter-classification", model=tmp_path)


def test_mistakes_get_a_message(ask, pretrained, scenes):
    photo = scenes.photos / "00001.png"
    for message, work in {
        "was trained for pretrain, not vqa": lambda: pipeline("visual-question-answering", model=pretrained),
        "needs `text`": lambda: ask(photo),
        "takes no `qestion`": lambda: ask(photo, qestion="what"),
        "3 of `image` but 2 of `text`": lambda: ask([photo] * 3, QUESTIONS),
        "row 2: `text` is empty": lambda: ask(photo, ["what", " "]),
        "has no image 'nine.png'": lambda: ask("nine.png", "what", regions=scenes.store),
        "extractor": lambda: ask(mu.load_extractor("pixels", cells=3)(photo), "what"),
        "shares": lambda: ask(photo, "what", boxes=[[0.1, 0.1, 0.9, 0.9]]),
        "vqa.jsonl cannot be read": lambda: ask(scenes.table("vqa"), "what"),
        "at least 1": lambda: ask(photo, "what", top_k=0),
    }.items():
        with pytest.raises(ValueError, match=message):
            work()
