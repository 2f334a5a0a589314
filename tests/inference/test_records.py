"""What a prediction carries, the files that it is written to, and the forms that its photos may take."""

import base64
import csv
import io
import tempfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from support import read_json, read_lines
from transformers import pipeline

import modeling_uniter as mu
from modeling_uniter.data import table_files as writing
from modeling_uniter.inference import predicting
from modeling_uniter.processing.photo import decoded_text


@pytest.fixture(scope="module")
def rows(scenes):
    labelled = read_lines(scenes.table("classification"))[:48]
    return [
        {"image": row["image"], "label": row["label"], "Title": "red", "about": row.get("text", "a circle")}
        for row in labelled
    ]


@pytest.fixture(scope="module")
def classifier(train, rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    train("classification", folder, train=rows, train_split=None, columns={"text": ["title", "about"]})
    return mu.load_model(folder)


def test_a_record_carries_its_row_under_the_same_names_throughout(classifier, rows, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(predicting, "ROWS_AT_ONCE", 2)
    (tmp_path / "bad.png").write_bytes(b"damaged")
    table = [row | {"id": f"00{n}", "price": n / 2, "error": "none"} for n, row in enumerate(rows[:5])]
    table[0]["image"] = str(tmp_path / "bad.png")
    records = mu.predict(classifier, [table[:2], table[2:]], images=scenes.photos)
    for record, row in zip(records, table, strict=True):
        assert {name: record[f"table_{name}" if name in ("label", "error") else name] for name in row} == row
    assert ["error" in record for record in records] == [True] + [False] * 4 and "label" not in records[0]


def test_every_format_holds_the_same_records(classifier, rows, scenes, tmp_path):
    table = [row | {"mixed": [1, "a", None][n % 3], "formula": "=1+1"} for n, row in enumerate(rows[:6])]
    for suffix in ("json", "jsonl", "csv", "parquet"):
        kept = mu.predict(classifier, table, regions=scenes.store, output=tmp_path / f"out.{suffix}", keep=False)
    records = mu.predict(classifier, table, regions=scenes.store)
    assert read_json(tmp_path / "out.json") == read_lines(tmp_path / "out.jsonl") == records
    as_text = [record | {"mixed": record["mixed"] and str(record["mixed"])} for record in records]
    assert parquet.read_table(tmp_path / "out.parquet").to_pylist() == as_text and kept == [{"id": n} for n in range(6)]
    lines = list(csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text())))
    assert [(line["label"], line["formula"]) for line in lines] == [(record["label"], "'=1+1") for record in records]


CELLS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=3,
)


@given(st.lists(st.dictionaries(st.sampled_from("xy"), CELLS), min_size=1, max_size=7))
def test_parquet_takes_any_mix_of_cells(tmp_path_factory, records):
    path = tmp_path_factory.mktemp("parquet") / "out.parquet"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writing, "ROWS_AT_ONCE", 2)
        writing.write_records(({"id": n} | record for n, record in enumerate(records)), path)
    for record, found in zip(records, parquet.read_table(path).to_pylist(), strict=True):
        assert [found[name] is None for name in record] == [cell is None for cell in record.values()]


def test_several_text_columns_are_one_text_in_tables_and_pipelines(classifier, rows, scenes):
    row, joined = rows[0], f"red. {rows[0]['about']}"
    (found,) = mu.predict(classifier, [row], regions=scenes.store)
    (same,) = mu.predict(classifier, [row | {"all": joined}], regions=scenes.store, columns={"text": "all"})
    classify = pipeline("uniter-classification", model=classifier[0], processor=classifier[1])
    best = classify(row | {"image": scenes.photos / row["image"]})[0]
    assert found["probabilities"] == same["probabilities"] and best["score"] == pytest.approx(
        max(same["probabilities"].values())
    )
    with pytest.raises(ValueError, match="no column `title,brand`"):
        mu.predict(classifier, [row], regions=scenes.store, columns={"text": "title,brand"})


def test_logits_give_the_probabilities_and_leave_out_padding(classifier, rows, scenes, train, tmp_path):
    (record,) = mu.predict(classifier, rows[:1], regions=scenes.store, logits=True)
    shares = torch.tensor(list(record["logits"].values())).softmax(0).tolist()
    assert dict(zip(record["logits"], shares, strict=True)) == pytest.approx(record["probabilities"])
    train("multiple-choice", tmp_path)
    asked = [{"image": "00000.png", "text": "which", "choices": ["red", "blue", "green"][:count]} for count in (2, 3)]
    assert [len(one["logits"]) for one in mu.predict(tmp_path, asked, regions=scenes.store, logits=True)] == [2, 3]


def test_class_names_alone_classify_a_table_as_the_pipeline_does(uniter, searchable, scenes, tmp_path):
    (table := tmp_path / "t.csv").write_text("image,sku,label\n00000.png,007,red\n00001.png,008,Blue\n")
    (names := tmp_path / "names.txt").write_text("red\n\nblue\ngreen\n")
    given = (searchable, "--data", table, "--regions", scenes.store, "--template", "a {} circle")
    records = uniter("predict", *given, "--labels", names)
    (sheet := tmp_path / "names.csv").write_text("Our colours\nid;Label\n1;red\n2;blue\n3;green\n")
    assert records == uniter("predict", *given, "--labels", sheet)
    assert records == uniter("predict", *given, "--labels", "red, blue,green") and records[0]["sku"] == "007"
    classify = pipeline("uniter-retrieval", model=str(searchable), hypothesis_template="a {} circle")
    expected = classify(scenes.photos / "00001.png", candidate_labels=["red", "blue", "green"])
    assert records[1]["probabilities"] == pytest.approx({one["label"]: one["score"] for one in expected}, abs=1e-4)
    right = sum(record["label"] == record["table_label"].lower() for record in records)
    assert uniter("evaluate", *given, "--labels", names, "--html", tmp_path / "p.html")["accuracy"] == 50 * right


class Stream:
    def __init__(self, content):
        self.read = io.BytesIO(content).read


def spooled(content):
    file = tempfile.SpooledTemporaryFile()  # noqa: SIM115
    file.write(content)
    return file


FORMS = {
    "bytes": bytes,
    "bytearray": bytearray,
    "file": io.BytesIO,
    "file just written": spooled,
    "stream": Stream,
    "base64": lambda content: base64.b64encode(content).decode(),
    "base64 in lines": lambda content: base64.encodebytes(content).decode(),
    "data URL": lambda content: "data:image/png;base64," + base64.urlsafe_b64encode(content).decode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_photo_may_be_its_content_wherever_a_path_is_taken(classifier, rows, scenes, form):
    path, (model, processor) = scenes.photos / rows[0]["image"], classifier
    classify = pipeline("uniter-classification", model=model, processor=processor)
    for use in (
        lambda photo: mu.predict(classifier, [rows[0] | {"image": photo}])[0]["probabilities"],
        lambda photo: classify(photo, "red"),
        lambda photo: processor(images=photo)["region_features"].tolist(),
        lambda photo: mu.explain(classifier, photo, "red").plan.tolist(),
    ):
        assert use(FORMS[form](path.read_bytes())) == use(str(path))


@given(st.from_regex(r"(/9j/|Qk|UklGR|iVBORw0K)?[A-Za-z0-9/]{0,60}\.(jpg|png)|[0-9a-f]{64}", fullmatch=True))
def test_a_name_is_never_taken_for_base64(name):
    assert decoded_text(name) is None


def test_rare_labels_are_raised_by_default(train, scenes, tmp_path):
    table = [{"image": f"{n:05}.png", "label": "rare" if n < 3 else "usual"} for n in range(60)]
    shares = []
    for name, options in (("default", {}), ("plain", {"balance": 0})):
        train(
            "classification",
            tmp_path / name,
            train=table,
            train_split=None,
            max_steps=30,
            learning_rate=1e-3,
            **options,
        )
        shares.append(
            sum(one["probabilities"]["rare"] for one in mu.predict(tmp_path / name, table, regions=scenes.store))
        )
    assert shares[0] > 2 * shares[1] and not read_json(tmp_path / "default/config.json")["label_offsets"]
