"""Files as people save them give the clean file's rows."""

import bz2
import csv
import gzip
import json
import lzma
import random
import zipfile

import datasets
import numpy as np
import pandas as pd
import pytest

from modeling_uniter import Collator, load_examples
from modeling_uniter.data.table_files import delimited_rows, read_list, text_lines
from modeling_uniter.data.tables import Table, as_list, listed

FRAME = pd.DataFrame({"id": [7, 8], "image": ["a.jpg", "b.jpg"], "text": ["NA", "l’été, là"], "answers": ["2", "x"]})
ROWS = [("a.jpg", "NA", ["2"]), ("b.jpg", "l’été, là", ["x"])]
CSV = FRAME.to_csv(index=False)


def cells(source, **options):
    return [(row["image"], row["text"], row["answers"]) for row in load_examples("vqa", source, **options)]


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
def test_json_as_pandas_writes_it(tmp_path, orient):
    for indent in (None, 2):
        assert cells(saved(tmp_path / "t.json", FRAME.to_json(orient=orient, indent=indent))) == ROWS


@pytest.mark.parametrize(("ending", "pack"), [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress)])
def test_packed_tables(tmp_path, ending, pack):
    for name, text in (("csv", CSV), ("jsonl", FRAME.to_json(orient="records", lines=True)), ("json", FRAME.to_json())):
        assert cells(saved(tmp_path / f"t.{name}.{ending}", pack(text.encode()))) == ROWS
    with pytest.raises(ValueError, match="cut short"):
        cells(saved(tmp_path / f"t.csv.{ending}", pack(CSV.encode())[:-9]))


def test_a_zip_must_hold_one_table(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        for name, text in (("data/", ""), ("data/t.csv", CSV), ("__MACOSX/data/._t.csv", "x")):
            archive.writestr(name, text)
    assert cells(tmp_path / "t.zip") == ROWS
    with zipfile.ZipFile(tmp_path / "t.zip", "a") as archive:
        archive.writestr("other.csv", CSV)
    with pytest.raises(ValueError, match="must hold one file"):
        cells(tmp_path / "t.zip")


def test_a_workbook_with_notes_a_title_and_numbers(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        pd.DataFrame(["Made in May"]).to_excel(book, sheet_name="Notes", header=False, index=False)
        FRAME.assign(answers=[2, "x"]).to_excel(book, sheet_name="Data", startrow=2, startcol=1)
        book.sheets["Data"]["A1"] = "Our questions"
    assert cells(path) == ROWS
    assert [(row["id"], row["row"]) for row in load_examples("vqa", path)] == [(7, 4), (8, 5)]
    assert read_list(path, ["answers"]) == ["2", "x"]
    with pytest.raises(ValueError, match="several sheets"):
        read_list(path, ["label"])
    with pytest.raises(ValueError, match="not a readable workbook"):
        cells(saved(path, CSV))


def test_a_list_takes_as_many_title_lines_as_a_table(tmp_path):
    assert read_list(saved(tmp_path / "l.csv", "Our colours\n" * 20 + "label\nred\n"), ["label"]) == ["red"]


def test_a_list_may_start_below_a_sheets_first_row(tmp_path):
    pd.DataFrame(["red", "blue"]).to_excel(tmp_path / "l.xlsx", header=False, index=False, startrow=1)
    assert read_list(tmp_path / "l.xlsx", ["label"]) == ["red", "blue"]


def test_a_workbooks_sheets_are_its_splits(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        FRAME[:1].to_excel(book, sheet_name="Training")
        FRAME[1:].to_excel(book, sheet_name="Test")
    assert (cells(path, split="train"), cells(path, split="all")) == (ROWS[:1], ROWS)
    assert cells(path) == ROWS[:1]
    with pd.ExcelWriter(path) as book:
        FRAME[:1].to_excel(book, sheet_name="Validation")
        FRAME[1:].to_excel(book, sheet_name="Test")
    with pytest.raises(ValueError, match="splits Validation, Test"):
        cells(path)


def test_an_opendocument_sheet(tmp_path):
    def row(values):
        cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
        return f"<table:table-row>{''.join(map(cell.format, values))}</table:table-row>"

    table = f'<table:table table:name="S">{"".join(map(row, [FRAME.columns, *FRAME.values]))}</table:table>'
    with zipfile.ZipFile(tmp_path / "t.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f"<office:spreadsheet>{table}</office:spreadsheet>")
    assert cells(tmp_path / "t.ods") == ROWS


@pytest.mark.parametrize(("encoding", "row"), [("cp1252", 3), ("utf-16", 1)])
def test_another_encoding_is_asked_for_and_read(tmp_path, encoding, row):
    path = saved(tmp_path / "t.txt", CSV.encode(encoding))
    with pytest.raises(ValueError, match=f"t.txt, row {row}: .*--encoding"):
        cells(path)
    assert cells(path, encoding=encoding) == ROWS
    with pytest.raises(ValueError, match=r"--encoding.*klingon"):
        cells(path, encoding="klingon")


def test_files_joined_end_to_end(tmp_path):
    for name, write in (("t.csv", pd.DataFrame.to_csv), ("t.jsonl", lambda f: f.to_json(orient="records", lines=True))):
        assert cells(saved(tmp_path / name, f"\ufeff{write(FRAME[:1])}\ufeff{write(FRAME[1:])}")) == ROWS
    assert list(text_lines(saved(tmp_path / "t", "a\r\n\nb"))) == [(1, "a"), (2, ""), (3, "b")]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_stray_quotes_never_join_rows(tmp_path, delimiter):
    rng = random.Random(0)
    for _ in range(60):
        texts = rng.choices(['"an open one', 'a 12"', '"STOP" it says', 'the "big" one', "plain"], k=5)
        rows = [[f"{number}.png", text, "red"] for number, text in enumerate(texts)]
        path = saved(tmp_path / "t.csv", "".join(delimiter.join(row) + "\n" for row in rows))
        assert list(delimited_rows(path, delimiter)) == list(enumerate(rows, 1))


def test_quoted_cells_keep_their_lines_beside_a_stray_quote(tmp_path):
    text = 'image,text,answers\na.png,"one, two\nthree, four",x\nb.png,"open,y\nc.png,"five, ""six""",z\n'
    texts = [text for _, text, _ in cells(saved(tmp_path / "t.csv", text))]
    assert texts == ["one, two\nthree, four", '"open', 'five, "six"']


@pytest.mark.parametrize(
    ("text", "message"),
    [('1,"a sign,red\n2,b,blue\n3,a 12",green\n', "row 2: a quotation mark joins 3 lines"), ('1,"a si', "cut short")],
)
def test_quotes_that_could_be_either_are_refused_by_line(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        cells(saved(tmp_path / "t.csv", "image,text,answers\n" + text))


def test_json_under_the_other_ending(tmp_path):
    assert cells(saved(tmp_path / "t.jsonl", FRAME.to_json(orient="records", indent=2))) == ROWS
    assert cells(saved(tmp_path / "t.json", FRAME.to_json(orient="records", lines=True))) == ROWS


def test_answers_between_separators(tmp_path):
    path = saved(tmp_path / "t.csv", 'image,text,answers\na,q,red|blue\nb,q,"red, blue"\n')
    with pytest.raises(ValueError, match=r"row 3: .*--list-separator"):
        cells(path)
    assert [answers for *_, answers in cells(path, list_separator="|")] == [["red", "blue"], ["red, blue"]]


def test_a_list_of_numpy_scalars():
    assert as_list(str(list(np.array(["red", "it's (a) b"])))) == ["red", "it's (a) b"]
    assert as_list("[np.int64(3), np.float32(-1.5e-07), np.float64(2.0)]") == [3, -1.5e-07, 2.0]


def test_items_between_separators():
    assert [listed(cell, None) for cell in ("a|b, c", "a; b;", "1,000", "a")] == [
        ["a", "b, c"],
        ["a", "b"],
        "1,000",
        "a",
    ]
    assert (listed("a, b|c", ","), listed("a|b", "none")) == (["a", "b|c"], "a|b")
    with pytest.raises(ValueError, match=r"one item, or the list \['red', 'blue'\].*--list-separator"):
        listed("red, blue", None)


def test_a_datasets_order_of_classes_survives_selecting():
    features = datasets.Features({"image": datasets.Value("string"), "kind": datasets.ClassLabel(names=["ok", "flag"])})
    dataset = datasets.Dataset.from_dict({"image": ["a", "b"], "kind": [1, 0]}, features)
    examples = load_examples("classification", dataset, columns={"label": "kind"})
    assert examples.select([0]).class_names("label") == ["ok", "flag"]


@pytest.mark.parametrize("depth", [600, 5000])
def test_deep_nesting_is_refused_briefly(tmp_path, depth):
    path = saved(tmp_path / "t.jsonl", f'{{"image": "a", "more": {"[" * depth}{"]" * depth}}}')
    with pytest.raises(ValueError, match=r"t.jsonl, row 1: .{,20}nested.{,50}$"):
        list(Table(path).rows())


def test_a_huge_text_is_cut_before_it_is_tokenised(tmp_path, processor):
    with (tmp_path / "t.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([("image", "text"), ("a", "red circle " * 1_000_000)])
    examples = load_examples("vqa", tmp_path / "t.csv")
    assert 512 < len(Collator(processor, None).tokens(examples)[0]) < 100_000


def test_a_generator_and_a_file_of_splits(tmp_path):
    records = FRAME.to_dict("records")
    assert cells(row for row in records) == ROWS
    assert (
        cells(saved(tmp_path / "t.json", json.dumps({"train": records[:1], "dev": records[1:]})), split="val")
        == ROWS[1:]
    )
