import csv
import json
import unicodedata

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import random_regions, write_lines

from modeling_uniter import load_examples

ROWS = [("007", "dir/a.jpg", "NA"), ("8", "b.jpg", 'a "red", café; 🙂')]
CLEAN = 'id,image,text\n007,dir/a.jpg,NA\n8,b.jpg,"a ""red"", café; 🙂"\n'


def cells(source, **options):
    return [(row["id"], row["image"], row["text"]) for row in load_examples("pretrain", source, **options)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        unicodedata.normalize("NFD", CLEAN),
        "My captions, 2026\n\n" + CLEAN.replace("\n8", "\n,,\n\n8"),
        CLEAN.replace("id,image,text", "ID, Image ,TEXT").replace("dir/", "dir\\"),
        'sep=;\nid;image;text;\n007;dir/a.jpg;NA;\n8;b.jpg;"a ""red"", café; 🙂";\n',
        'id\timage\ttext\n007\tdir/a.jpg\tNA\n8\tb.jpg\ta "red", café; 🙂',
    ],
)
def test_delimited_files_as_people_save_them(tmp_path, content):
    (tmp_path / "table.csv").write_bytes(content.encode())
    assert cells(tmp_path / "table.csv") == ROWS


def test_every_kind_of_table(tmp_path):
    records = [dict(zip(("id", "image", "caption"), row, strict=True)) for row in ROWS]
    dataset = datasets.Dataset.from_list(records)
    dataset.to_parquet(tmp_path / "t.parquet")
    datasets.DatasetDict(train=dataset.select([0]), val=dataset).save_to_disk(tmp_path / "saved")
    (tmp_path / "t.json").write_text(json.dumps(records))
    files = [write_lines(tmp_path / "t.jsonl", records), tmp_path / "t.json", tmp_path / "t.parquet"]
    for source in [records, dataset, dataset.to_pandas(), *files]:
        assert cells(source, columns={"text": "caption"}) == ROWS
    assert cells(tmp_path / "saved", columns={"text": "caption"}, split="validation") == ROWS


texts = st.text(st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from('\n\t,;"|'), min_size=1).map(
    "x{}y".format
)


@given(st.lists(texts, min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_text_survives_a_csv_file(tmp_path_factory, captions, delimiter):
    path = tmp_path_factory.mktemp("csv") / "table.csv"
    with path.open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream, delimiter=delimiter).writerows([("image", "text"), *(("a.jpg", text) for text in captions)])
    assert [text for *_, text in cells(path)] == [unicodedata.normalize("NFC", text) for text in captions]


def test_whole_ids_stay_whole_when_written_as_floats():
    assert repr(cells([{"id": 8.0, "image": "a", "text": "x"}])[0][0]) == "8"


def test_a_list_of_captions_is_one_example_each():
    assert cells([{"image": "a", "text": ["one", "two"]}]) == [(0, "a", "one"), (1, "a", "two")]
    assert cells([{"image": "a", "text": "['one', 'two']"}]) == [(0, "a", "one"), (1, "a", "two")]
    assert cells([{"image": "a", "text": "(1944, 1945)"}]) == [(0, "a", "(1944, 1945)")]


@pytest.mark.parametrize(
    ("task", "content", "message"),
    [
        ("pretrain", "image,caption\na.jpg,x", "no column `text`.*--column text=NAME"),
        ("pretrain", "image,text\n", "is empty"),
        ("pretrain", "image,text\na.jpg,x\na.jpg,", "row 3: `text` is empty"),
        ("pretrain", "image,text\na.jpg,x,y", "row 2: more cells"),
        ("pretrain", "image,text\na.jpg,x\nA.png,y", "row 3: .* no image 'A.png'.*Did you mean 'a.jpg'"),
        ("entailment", "image,text,label\na.jpg,x,maybe", "row 2: .*'maybe'.*contradiction"),
        ("referring", "image,text,box\na.jpg,x,9 9 2 2", "row 2: .*not a width and height"),
        ("referring", "image,text,box,width,height\na.jpg,x,1 1 2 2,50,", "row 2: .*both `width` and `height`"),
        ("multiple-choice", "image;text;choices;label\na.jpg;x;['p','q'];2", "row 2: .*from 0 to 1"),
        ("nlvr2", "images;text;label\n['a.jpg'];x;true", "row 2: .*exactly two"),
    ],
)
def test_faults_name_file_row_and_remedy(tmp_path, task, content, message):
    (tmp_path / "table.csv").write_text(content)
    with pytest.raises(ValueError, match=f"table.csv.*{message}"):
        load_examples(task, tmp_path / "table.csv", {"a.jpg": random_regions()})


def test_setting_aside_and_shuffling_go_by_photo(scenes):
    examples = load_examples("vqa", scenes.table("vqa"), scenes.store, split="all")
    kept, aside = examples.split_by_photo(0.1)
    assert (len(aside.keys), len(kept) + len(aside)) == (40, len(examples))
    assert set(kept.keys.to_pylist()).isdisjoint(aside.keys.to_pylist())
    assert all(old != new for old, new in zip(examples.keys, examples.with_shuffled_photos().keys, strict=True))
