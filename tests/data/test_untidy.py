"""Every task's table as people save it, and brief fuzzing of the readers."""

import csv
import io
import json
import random
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import random_regions, read_lines, write_lines

import modeling_uniter as mu
from modeling_uniter.data import photos, shards, table_files, tables
from modeling_uniter.data.digests import table_digest
from modeling_uniter.data.tables import as_list
from modeling_uniter.original.databases import tsv_lines, tsv_regions
from modeling_uniter.tasks import collator as collating
from modeling_uniter.tasks.registry import TASKS


def as_csv(rows, delimiter=",", header=str, cell=json.dumps, title="", gap=False):
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=delimiter, lineterminator="\r\n")
    writer.writerow(map(header, rows[0]))
    for row in rows:
        writer.writerow(cell(value) if isinstance(value, list) else value for value in row.values())
        writer.writerows([[""] * len(row), []] if gap else [])
    return ("\ufeff" + title + stream.getvalue()).encode()


def with_photos(rows, rename):
    def renamed(row):
        return {"image": rename(row["image"])} if "image" in row else {"images": list(map(rename, row["images"]))}

    return [row | renamed(row) for row in rows]


def shouted_labels(rows):
    return [
        row | {n: str(row[n]).upper() for n in ("label", "answers") if n in row and place}
        for place, row in enumerate(rows)
    ]


FORMS = {
    "excel": as_csv,
    "semicolons": lambda rows: as_csv(rows, ";"),
    "tabs": lambda rows: as_csv(rows, "\t"),
    "blank rows": lambda rows: as_csv(rows, gap=True),
    "title": lambda rows: as_csv(rows, ";", title="Our data, 2026;;\r\n;;\r\n"),
    "header case": lambda rows: as_csv(rows, header=lambda name: name.replace("_", " ").title()),
    "label case": lambda rows: as_csv(shouted_labels(rows)),
    "python lists": lambda rows: as_csv(rows, cell=repr),
    "numpy lists": lambda rows: as_csv(rows, cell=lambda items: str(np.array(items))),
    "no-break spaces": lambda rows: as_csv(rows, cell=lambda items: json.dumps(items, separators=(",\xa0", ":"))),
    "numeric ids": lambda rows: as_csv(with_photos(rows, lambda key: int(key[-9:-4]))),
    "backslashes": lambda rows: as_csv(with_photos(rows, lambda key: ".\\" + key.replace("/", "\\"))),
}


@pytest.mark.parametrize("task", TASKS)
def test_every_form_of_every_table_gives_the_same_batch(scenes, tmp_path, task):
    rows = with_photos(read_lines(scenes.table(task))[:12], "café 🙂/{}".format)
    rows[1]["text"], rows[2]["text"], rows[3]["text"] = "NA", "null", 'a "red"; circle, é 🙂'
    regions = {f"café 🙂/{key}": photo for key, photo in mu.RegionStore(scenes.store).items()}
    clean = mu.load_examples(task, write_lines(tmp_path / "clean.jsonl", rows), regions)
    model, processor = mu.start_model(clean, scenes.bert)
    collator = mu.get_collator(task, processor, model.config)

    def batch(examples):
        chosen = mu.data.sampling.Batch(np.arange(len(examples)), np.arange(len(examples)))
        inputs = collator.collate(examples, chosen, next(iter(collator.mix(examples))))
        return examples.values("text"), {name: np.asarray(value).tolist() for name, value in inputs.items()}

    assert clean.values("text")[1:3] == ["NA", "null"]
    for name, form in FORMS.items():
        (tmp_path / "table.csv").write_bytes(form(rows))
        assert batch(mu.load_examples(task, tmp_path / "table.csv", regions)) == batch(clean), name


@given(
    st.lists(st.text(st.characters(exclude_categories=["Cs", "Cc"])), max_size=9)
    | st.lists(st.lists(st.integers(-9, 99), min_size=2, max_size=2))
)
def test_a_list_cell_keeps_its_items_however_it_is_spelt(items):
    assert [as_list(spell(items)) for spell in (json.dumps, repr, lambda cell: str(np.array(cell)))] == [items] * 3


def test_a_number_that_two_photos_share_is_refused_and_a_key_beats_a_number():
    regions = dict.fromkeys(["a/007.jpg", "b/7.jpg", "08", "8.jpg"], random_regions())
    with pytest.raises(ValueError, match=r"row 1: .*'a/007.jpg' or 'b/7.jpg'"):
        mu.load_examples("pretrain", [{"image": 7, "text": "x"}], regions)
    assert mu.load_examples("pretrain", [{"image": "08", "text": "x"}], regions)[0]["image"] == "08"


def damaged(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        place = rng.randrange(len(content))
        content[place : place + rng.choice([0, 1, 1, 9])] = rng.choice(
            [b"", b'"', b"\0", b"[", b"\n", b"-1", b"1e999", rng.randbytes(1)]
        )
    return bytes(content[: rng.randrange(len(content))] if rng.random() < 0.1 else content)


def count_refusals(path, read, rounds=60):
    """Damage may go unnoticed, or be refused by name. Any other error fails the test."""
    whole, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(rounds):
        path.unlink()  # it may still be mapped
        path.write_bytes(damaged(whole, rng))
        try:
            read()
        except ValueError as error:
            assert path.parent.name in str(error), error
            refused += 1
    return refused


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json"])
@pytest.mark.parametrize("task", TASKS)
def test_damaged_tables_are_read_or_refused(scenes, tmp_path, task, suffix):
    rows, path, store = read_lines(scenes.table(task))[:3], tmp_path / f"t.{suffix}", mu.RegionStore(scenes.store)
    write_lines(path, rows if suffix == "jsonl" else [rows])
    if suffix == "csv":
        path.write_bytes(as_csv(rows))
    assert count_refusals(path, lambda: mu.load_examples(task, path, store))


odd_cells = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["answer", "bytes", "x"]), inner),
    max_leaves=6,
)


@pytest.mark.parametrize("task", TASKS)
@given(cell=odd_cells)
def test_any_cell_is_read_or_refused_by_row(scenes, task, cell):
    row = json.loads(scenes.table(task).read_text("utf-8").partition("\n")[0])
    for column in TASKS[task].columns:
        try:
            assert len(mu.load_examples(task, [row | {column.name: cell}]))
        except ValueError as error:
            assert "the table, row 1" in str(error)


@pytest.mark.parametrize("pattern", ["*.arrow", "manifest.json", "state.json"])
def test_damaged_stores_are_read_or_refused(tmp_path, pattern):
    mu.save_regions({str(key): random_regions(2, width=2) for key in range(3)}, tmp_path)
    assert count_refusals(next(tmp_path.glob(pattern)), lambda: list(mu.RegionStore(tmp_path).values()), 300)


def test_a_store_cut_anywhere_is_reported_as_truncated(tmp_path):
    mu.save_regions({"a": random_regions()}, tmp_path)
    (shard,) = tmp_path.glob("*.arrow")
    whole = shard.read_bytes()
    for size in range(0, len(whole), 8):
        shard.unlink()
        shard.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated"):
            mu.RegionStore(tmp_path)


def test_damaged_archives_and_feature_files_are_read_or_refused(scenes, tmp_path):
    with tarfile.open(tmp_path / "photos.tgz", "w:gz") as archive:
        for name in ("00000.png", "00001.png"):
            archive.add(scenes.photos / name, name)

    def read_archive():
        with photos.open_photos(tmp_path / "photos.tgz") as readers:
            return [read() for read in readers.values()]

    assert count_refusals(tmp_path / "photos.tgz", read_archive)
    (path := tmp_path / "features.tsv").write_text("7\t64\t48\t1\tAAAAAAAAAAAAAIA/AACAPw==\tAACAPwAAgD8=\n")
    assert count_refusals(path, lambda: [tsv_regions(cells, str(path)) for *_, cells in tsv_lines(path)], 200)


def test_large_tables_are_parsed_once_and_read_as_small_ones(scenes, processor, tmp_path, monkeypatch):
    path = shutil.copy(scenes.table("vcr"), tmp_path / "t.jsonl")

    def read():
        examples = mu.load_examples("vcr", path, scenes.store, split="all").select(np.arange(1, 700, 3))
        ids = mu.Collator(processor, None).tokens(examples)
        return examples.rows(range(len(examples))), ids.to_pylist(), examples.digest()

    small = read()
    for module, name in (
        (tables, "CACHED_FROM_BYTES"),
        (tables, "ROWS_PER_BATCH"),
        (collating, "CACHED_FROM_ROWS"),
        (shards, "MOST_BYTES_IN_MEMORY"),
    ):
        monkeypatch.setattr(module, name, 50)
    assert read() == small
    with monkeypatch.context() as patch:
        patch.delattr(tables.Table, "_parse")
        assert read() == small
    path.write_text(path.read_text().replace("circle", "square"))
    assert read() != small


@given(st.lists(st.none() | st.lists(st.text(max_size=3), max_size=3), min_size=2), st.integers(1, 5))
def test_a_digest_follows_the_cells_and_not_their_chunks(cells, size):
    table = pa.table({"a": pa.array(cells, pa.list_(pa.string()))})
    assert table_digest(table) == table_digest(pa.Table.from_batches(table.to_batches(size)))
    assert table_digest(table) != table_digest(pa.table({"a": pa.array([*cells[1:], ["other"]], table[0].type)}))


def test_input_past_a_limit_is_refused(scenes, uniter, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(table_files, "LONGEST_LINE", 20)
    with pytest.raises(ValueError, match="row 1: the line is over"):
        mu.load_examples("vqa", scenes.table("vqa"))
    with pytest.raises(ValueError, match="1 to 4,096"):
        mu.save_regions({"a": random_regions(4097)}, tmp_path / "store")
    (tmp_path / "huge.ppm").write_bytes(b"P6 30000 20000 255 ")
    Image.new("RGB", (9, 9)).save(tmp_path / "small.png")
    command = ("--extractor", "pixels", "--output-dir", tmp_path / ".store")
    assert uniter("extract", tmp_path, *command)["skipped"] == ["huge.ppm"] and "500000000 pixels" in caplog.text
    with tarfile.open(tmp_path / "photos.tar", "w") as archive:
        archive.add(scenes.photos)
    monkeypatch.setattr(photos, "MOST_MEMBERS", 10)
    assert "over 10 members" in uniter("extract", tmp_path / "photos.tar", *command, fails=True)
