"""Labels and answer lists as users save them, and the files that predictions go to."""

import csv
import gzip
import json

import datasets
import pandas as pd
import pytest
from hypothesis import given, strategies
from support import write_lines

import modeling_uniter as mu
from modeling_uniter.data.table_files import write_records
from modeling_uniter.inference.answering import class_names
from modeling_uniter.tasks.registry import get_task
from modeling_uniter.tasks.vqa import answer_accuracy, read_answer_list

ANSWERS = ["red", "café", "2", "red, white"]


def configured(scenes, task, rows, **settings):
    return get_task(task).configure(mu.load_examples(task, rows, scenes.store), settings, None)


def labelled(labels):
    return [{"image": f"{index:05d}.png", "label": label} for index, label in enumerate(labels)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "red\r\n\r\n café \r\n2\r\nred, white"),
        ("a.txt", "\ufeffAnswer\nred\ncafe\u0301\n2\nred, white\n\n"),
        ("a.csv", 'answer\nred\ncafé\n2\n"red, white"\n'),
        ("a.csv", ',Answer,count\n0,red,9\n1,café,8\n,,\n2,2,7\n3,"red, white",1\n'),
        ("a.csv", "answer;count\nred;9\ncafé;8\n2;7\nred, white;1\n"),
        ("a.csv", ',0\n0,red\n1,café\n2,2\n3,"red, white"\n'),
        ("a.csv", "My answers\n\nanswer\tcount\nred\t9\ncafé\t8\n2\t7\nred, white\t1\n"),
        ("a.tsv", "label\tanswer\n0\tred\n1\tcafé\n2\t2\n3\tred, white\n"),
        ("a.json", json.dumps(["red", "café", 2, "red, white"])),
        ("a.JSON", json.dumps({"2": 2, "red, white": 3, "red": 0, "café": 1})),
        ("a.json", json.dumps(dict(enumerate(ANSWERS)))),
        ("a.json", json.dumps(ANSWERS, indent=2)),
        ("a.json", json.dumps({"answers": ANSWERS, "version": 1})),
        ("a.json", json.dumps([{"id": place, "Answer": answer} for place, answer in enumerate(ANSWERS)])),
        ("a.jsonl", "\n".join(map(json.dumps, ANSWERS))),
        ("a.csv", 'My answers\nanswer\nred\ncafé\n2\n"red, white"\n'),
        ("a.csv", "answer\nred\ncafé\n2\nred, white\n"),
        ("a.csv", 'sep=,\nred\ncafé\n2\n"red, white"\n'),
        ("a.json.gz", json.dumps(ANSWERS)),
    ],
)
def test_answer_lists_as_they_are_saved(tmp_path, name, text):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    assert read_answer_list(tmp_path / name) == ANSWERS
    if "answer" not in text.lower():
        assert class_names(tmp_path / name) == class_names([str(tmp_path / name)]) == ANSWERS


@given(strategies.lists(strategies.text("ab,;| '", min_size=1).map(str.strip), min_size=2, unique=True))
def test_in_json_a_string_is_one_item(tmp_path_factory, items):
    file = tmp_path_factory.getbasetemp() / "items.json"
    for document in (items, {item: place for place, item in enumerate(items)}):
        file.write_text(json.dumps(document))
        assert read_answer_list(file) == items
    items = list(filter(None, items))
    file.write_text(json.dumps([{"image": "a.png", "text": "b", "answers": item} for item in items]))
    assert mu.load_examples("vqa", file).values("answers") == [[item] for item in items]


def test_labels_and_choices_in_json(scenes, tmp_path):
    names = ["red, white", "red, white, blue", "salt; pepper"]
    for labels, kind in ((names, "single"), ([*names, names[:2]], "multi")):
        fields = configured(scenes, "classification", write_lines(tmp_path / "t.jsonl", labelled(labels)))
        assert list(fields["label2id"]) == names and fields["problem_type"].startswith(kind)
    table = write_lines(tmp_path / "t.jsonl", [{"image": "a.png", "text": "b", "choices": "red|blue"}])
    assert mu.load_examples("multiple-choice", table).values("choices") == [["red", "blue"]]


def test_labels_as_names_or_files(tmp_path):
    assert class_names("cat, dog") == class_names(["cat, dog"]) == class_names(["cat", "dog"]) == ["cat", "dog"]
    (file := tmp_path / "labels.txt").write_text("box\nlabel\nclass\ncafé", "cp1252")
    assert class_names(file, "cp1252") == ["box", "label", "class", "café"]
    pd.DataFrame({"id": [1, 2], "Class": ["a, b", "c"]}).to_parquet(tmp_path / "l.parquet")
    assert class_names([tmp_path / "l.parquet", "d"]) == ["a, b", "c", "d"]
    for mistyped in ("lables.txt", "my, lables.csv", "lists/lables", ["cat", "lables.json"]):
        with pytest.raises((mu.UserError, FileNotFoundError), match=r"no file .*lables"):
            class_names(mistyped)
    causes = {"box\nlabel\ntag\n": "row 2: `label` could be", "cat;1\ndog;2\n": "several columns"}
    causes |= {"My pets\n\ncat\ndog\n": "could be a title", "label\n": "no labels"}
    for text, cause in causes.items():
        (file := tmp_path / "labels.csv").write_text(text)
        with pytest.raises(mu.UserError, match=cause):
            class_names(file)


def test_answer_lists_that_need_a_word_from_the_user(tmp_path):
    (file := tmp_path / "a.txt").write_text("\n".join(ANSWERS), "cp1252")
    assert read_answer_list(file, "cp1252") == ANSWERS
    with pytest.raises(mu.UserError, match="--encoding"):
        read_answer_list(file)
    (file := tmp_path / "a.csv").write_text("red,9\nblue,8\n")
    with pytest.raises(mu.UserError, match="header `answer`"):
        read_answer_list(file)
    with pytest.raises(mu.UserError, match="'red' twice"):
        read_answer_list(["red", "red"])


def test_a_list_in_title_case_scores_as_the_clean_one(scenes):
    rows = [{"image": "00001.png", "text": "what", "answers": ["red"] * 10}]
    names = configured(scenes, "vqa", rows, answers=["Red", "Unseen"])["id2label"]
    assert names == {0: "red", 1: "Unseen"} and answer_accuracy(names[0], rows[0]["answers"]) == 1


@pytest.mark.parametrize(
    "cell", ["red|red|blue", "red; red; blue", "[np.str_('red'), np.str_('red'), np.str_('blue')]"]
)
def test_several_answers_in_one_cell(scenes, cell):
    examples = mu.load_examples("vqa", [{"image": "00001.png", "text": "what", "answers": cell}], scenes.store)
    assert examples.values("answers") == [["red", "red", "blue"]]


@pytest.mark.parametrize("mark", ["|", ";", ", "])
def test_several_labels_in_one_cell_are_not_taken_for_a_class(scenes, mark):
    rows = labelled(map(mark.join, [("cat", "dog"), ("cat", "bird"), ("dog", "bird")]))
    with pytest.raises(mu.UserError, match=r"row 1: .*\['cat', 'dog'\] \(--problem-type multi.* or one class name"):
        configured(scenes, "classification", rows)
    names = configured(scenes, "classification", rows, problem_type="multi_label_classification")["label2id"]
    assert list(names) == ["bird", "cat", "dog"]


def test_a_class_name_may_hold_a_comma(scenes):
    names = ["goldfish, Carassius auratus", "tench, Tinca tinca"]
    assert list(configured(scenes, "classification", labelled(names))["label2id"]) == names


def test_class_labels_keep_the_datasets_order(scenes):
    table = datasets.Dataset.from_list(labelled([1, 0, 1])).cast_column(
        "label", datasets.ClassLabel(names=["ok", "flag", "a|b"])
    )
    model, processor = mu.start_model(examples := mu.load_examples("classification", table, scenes.store), scenes.bert)
    assert model.config.id2label == {0: "ok", 1: "flag", 2: "a|b"}
    assert mu.get_collator("classification", processor, model.config)(examples[:])["labels"].tolist() == [1, 0, 1]


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_text_stays_text_in_one_cell(tmp_path, name):
    cells = ["a\r=1+1", "a\n=1+1", 'a,"b"\t=1', "=1+1", "-1.5"]
    write_records([{"id": cell} for cell in cells], tmp_path / name)
    with (tmp_path / name).open(newline="") as file:
        rows = list(csv.reader(file, delimiter="\t" if name.endswith("tsv") else ","))
    assert rows == [["id"], *([cell] for cell in cells[:3]), ["'=1+1"], ["-1.5"]]


@pytest.mark.parametrize("task", ["vqa", "entailment", "nlvr2", "vcr", "referring", "classification"])
def test_a_submission_keeps_a_row_without_a_prediction(task, scenes, tmp_path):
    entry, examples = get_task(task), mu.load_examples(task, scenes.table(task), scenes.store).select(range(2))
    model, processor = mu.start_model(examples, scenes.bert, **({"answers": ANSWERS} if task == "vqa" else {}))
    records = entry.predict(model, mu.get_collator(task, processor, model.config), examples, 512)
    entry.write([records[0] | {"id": "q-1"}, {"id": "q-2", "error": "damaged"}], examples, path := tmp_path / "out")
    assert all(word in path.read_text() for word in ("q-1", "q-2", "damaged"))
