import csv
import gzip
import io
import json
import pickle
import runpy
import sys

import numpy as np
import openpyxl
import pytest
from PIL import Image
from support import ROOT, read_json, read_lines, shared

from modeling_uniter import load_examples
from modeling_uniter.data.tables import Table
from modeling_uniter.probing.run import PROBES
from modeling_uniter.probing.segmentation import draw_mask

FORMATS, LAYOUTS = "data/formats", "reference/scorers/layouts"
REFCOCO = [f"{LAYOUTS}/refs(unc).p", f"{LAYOUTS}/instances.json"]
VQA = f"{FORMATS}/vqa_v2"


@pytest.fixture
def convert(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "datasets_scripts")

    def run(script, *arguments):
        files = [shared(part) if str(part).startswith(("data/", "reference/")) else part for part in arguments]
        monkeypatch.setattr(sys, "argv", [script, *map(str, files), "--output", str(tmp_path / "table.jsonl")])
        runpy.run_path(str(ROOT / "datasets_scripts" / f"{script}.py"), run_name="__main__")
        return tmp_path / "table.jsonl"

    return run


@pytest.mark.parametrize(
    ("script", "arguments", "task", "count", "first"),
    [
        ("coco_captions", ["data/coco_fullsize/captions.json"], "pretrain", 1545, {}),
        ("coco_captions", [f"{LAYOUTS}/dataset_coco.json"], "retrieval", 5, {"image": "COCO_val2014_000000391895.jpg"}),
        (
            "visual_genome",
            [f"{FORMATS}/visual_genome/{name}.json" for name in ("region_descriptions", "image_data")],
            "referring",
            1278,
            {"image": "1.jpg", "text": "the clock is green in colour", "box": [421, 57, 503, 196]},
        ),
        (
            "conceptual_captions",
            [f"{FORMATS}/conceptual_captions/Validation_GCC-1.1.0-Validation.tsv"],
            "pretrain",
            200,
            {"image": "000000000.jpg", "text": "author : a life in photography -- in pictures"},
        ),
        ("sbu", [f"{FORMATS}/sbu/sbu-captions-all.json"], "pretrain", 5, {"image": "4385058960_b0f291553e.jpg"}),
        (
            "flickr",
            ["data/flickr/Flickr8k.token.txt", "--images", "data/flickr/images.tar"],
            "retrieval",
            515,
            {"flickr_id": "1000268201"},
        ),
        ("flickr", [f"{LAYOUTS}/results_20130124.token"], "retrieval", 10, {"id": "1000092795.jpg#0"}),
        (
            "flickr",
            [f"{LAYOUTS}/dataset_flickr30k.json", "--split", "train"],
            "retrieval",
            5,
            {"image": "1000092795.jpg"},
        ),
        (
            "flickr",
            [f"{FORMATS}/flickr30k/results.csv"],
            "retrieval",
            5,
            {"text": "Young blond man in a blue and yellow jacket smiling while standing in front of a net ."},
        ),
        (
            "flickr",
            [f"{FORMATS}/flickr30k/entities_sentences_6338542128.txt"],
            "retrieval",
            5,
            {"image": "6338542128.jpg"},
        ),
        (
            "vqa_v2",
            [f"{VQA}/questions_with_header.json", f"{VQA}/annotations_with_header.json"],
            "vqa",
            3,
            {"id": 458752000, "image": "COCO_train2014_000000458752.jpg"},
        ),
        ("vqa_v2", [f"{VQA}/questions_200.json", f"{VQA}/annotations_200.json"], "vqa", 200, {"answer_type": "yes/no"}),
        (
            "vqa_v2",
            [f"{VQA}/questions_200.json", "--subset", "test-dev2015"],
            "vqa",
            200,
            {"image": "COCO_test2015_000000284218.jpg"},
        ),
        (
            "nlvr2",
            [f"{FORMATS}/nlvr2/dev.json"],
            "nlvr2",
            200,
            {"images": ["dev-850-0-img0.png", "dev-850-0-img1.png"]},
        ),
        ("snli_ve", [f"{FORMATS}/snli_ve/sample_pairs.jsonl"], "entailment", 16, {"text": "A toddler sleeps outside."}),
        ("snli_ve", [f"{FORMATS}/snli_ve/sample_misspelt_key.jsonl"], "entailment", 5, {"image": "555378351.jpg"}),
        ("snli_ve", [f"{FORMATS}/snli_ve/esnlive_dev.csv"], "entailment", 200, {"label": "contradiction"}),
        ("vcr", [f"{FORMATS}/vcr/val.jsonl"], "vcr", 1, {"id": "val-1", "label": 2, "rationale_label": 3}),
        ("vcr", [f"{FORMATS}/vcr/gd_vcr_val.jsonl"], "vcr-pretrain", 100, {"text": ["What", "is", [2], "doing", "?"]}),
        (
            "refcoco",
            REFCOCO,
            "referring",
            3,
            {"image": "COCO_train2014_000000581857.jpg", "box": [103.93, 299.99, 238.15, 477.41]},
        ),
    ],
)
def test_published_files_become_tables(convert, script, arguments, task, count, first):
    table = convert(script, *arguments)
    assert len(load_examples(task, table)) == count
    assert read_lines(table)[0].items() >= first.items() and "[/EN" not in table.read_text()


def test_karpathy_lists_split_coco(convert, tmp_path):
    images = [{"id": number, "file_name": f"{number}.jpg"} for number in (11169, 5)]
    captions = [{"id": image["id"], "image_id": image["id"], "caption": "a"} for image in images]
    (tmp_path / "captions.json").write_text(json.dumps({"images": images, "annotations": captions}))
    lists = [f"{FORMATS}/karpathy/karpathy_{split}_images.txt" for split in ("val", "test")]
    assert [
        row["split"] for row in read_lines(convert("coco_captions", tmp_path / "captions.json", "--karpathy", *lists))
    ] == ["val", "train"]


@pytest.mark.parametrize(("role", "wanted"), [("train", "train"), ("validation", "val")])
def test_training_understands_the_corporas_splits(role, wanted):
    rows = [{"image": "a.jpg", "split": split} for split in ("train", "val", "test", "testA", "testB")]
    assert [row["split"] for _, row in Table(rows, role=role).rows()] == [wanted]


def test_one_karpathy_list_makes_no_training_photos(convert, tmp_path):
    (listed := tmp_path / "karpathy_val_images.txt").write_text("Photos\nval2014/COCO_val2014_000000000007.jpg 7\n")
    own = {row["split"] for row in read_lines(convert("coco_captions", f"{LAYOUTS}/dataset_coco.json"))}
    table = convert("coco_captions", f"{LAYOUTS}/dataset_coco.json", "--karpathy", listed)
    assert {row["split"] for row in read_lines(table)} == own == {"test"}
    with pytest.raises(SystemExit, match="both the val and the test list"):
        convert("coco_captions", "data/coco_fullsize/captions.json", "--karpathy", listed)
    listed.write_text("val2014/COCO_val2014_000000000007.jpg 7\nval2014/COCO_val2014_0000")
    with pytest.raises(SystemExit, match="row 2"):
        convert("coco_captions", f"{LAYOUTS}/dataset_coco.json", "--karpathy", listed)


def delimited(rows, delimiter, **options):
    csv.writer(stream := io.StringIO(), delimiter=delimiter, **options).writerows(rows)
    return stream.getvalue()


def split_and_padded(text, delimiter):
    rows = [line.split(delimiter) for line in text.splitlines()]
    return delimited([row + [""] * (max(map(len, rows)) - len(row)) for row in rows], delimiter)


CAPTIONS = ['A "stop" sign , a café ; 1,000 cars .', '" Hello " says a man .', "A dog ."]
CC_ROWS = [[text, f"http://a.example/{number}.jpg"] for number, text in enumerate(CAPTIONS)]
CC = "".join(f"{text}\t{url}\n" for text, url in CC_ROWS)
FLICKR_ROWS = [["image_name", "comment_number", "comment"], *(["1.jpg", *pair] for pair in enumerate(CAPTIONS))]
RESULTS = "".join("| ".join(map(str, row)) + "\n" for row in FLICKR_ROWS)
TOKEN_ROWS = [[f"{image}#{number}", text] for image, number, text in FLICKR_ROWS[1:]]
TOKENS = "".join("\t".join(row) + "\n" for row in TOKEN_ROWS)
SAVED = {
    "conceptual_captions": [
        *(CC, CC.rstrip(), f"{CC}\n\t\n", f"My photos\n\ncaption\turl\n{CC}"),
        *(delimited(CC_ROWS, delimiter) for delimiter in "\t,;"),
        delimited([[text, "", url] for text, url in CC_ROWS], "\t"),
        delimited([["url", "caption"], *(row[::-1] for row in CC_ROWS)], "\t"),
    ],
    "flickr": [
        *(RESULTS, RESULTS.rstrip(), f"Flickr30k\n\n{RESULTS}\n", TOKENS, f"image\tcaption\n{TOKENS}"),
        *(delimited(rows, delimiter) for rows in (FLICKR_ROWS, TOKEN_ROWS) for delimiter in "|\t,;"),
        *(split_and_padded(RESULTS, delimiter) for delimiter in ",;"),
        delimited(csv.reader(RESULTS.splitlines()), ","),
        delimited([[*row, "notes"] for row in FLICKR_ROWS], "|"),
        delimited(FLICKR_ROWS, "|", quoting=csv.QUOTE_ALL),
    ],
}


@pytest.mark.parametrize(("script", "text"), [(script, text) for script, texts in SAVED.items() for text in texts])
def test_captions_as_users_save_them(convert, tmp_path, script, text):
    windows = text.replace("\r", "").replace("\n", "\r\n")
    for name, content, options in [
        ("captions.csv", text.encode(), []),
        ("bom.csv.gz", gzip.compress(windows.encode("utf-8-sig")), []),
        ("captions.txt", windows.encode("utf-16"), ["--encoding", "utf-16"]),
    ]:
        (tmp_path / name).write_bytes(content)
        rows = read_lines(convert(script, tmp_path / name, *options))
        assert [(str(row["id"])[-1], row["text"]) for row in rows] == list(zip("012", CAPTIONS, strict=True))


def test_entailment_pairs_under_a_title(convert, tmp_path):
    (tmp_path / "ve.csv").write_text("Pairs;;;\n\npairID;Flickr30kID;hypothesis;gold_label\n7;1.jpg;A dog.;Neutral\n")
    wanted = {"id": "7", "image": "1.jpg", "text": "A dog.", "label": "neutral", "flickr_id": "1"}
    assert read_lines(convert("snli_ve", tmp_path / "ve.csv")) == [wanted]


def test_flickr_captions_in_a_workbook(convert, tmp_path):
    book = openpyxl.Workbook()
    for row in FLICKR_ROWS:
        book.active.append(row)
    book.save(tmp_path / "results.xlsx")
    assert [row["text"] for row in read_lines(convert("flickr", tmp_path / "results.xlsx"))] == CAPTIONS


@pytest.mark.parametrize(
    ("script", "content", "message"),
    [
        ("conceptual_captions", CC[:-8], "row 3: the file seems to be cut short"),
        ("conceptual_captions", CC[:-27], "row 3: expected a caption"),
        ("conceptual_captions", CC.replace("\n", "\n\t\n", 1), "row 2 has no URL"),
        ("conceptual_captions", f"\n{CC}", "row 1 has no URL"),
        ("flickr", TOKENS[:-4], "row 3: the file seems to be cut short"),
        ("flickr", f"{TOKENS}2.jp", "row 4: expected"),
        ("flickr", f"{TOKENS}2.jpg#0\tA cat .", "row 4: the file seems to be cut short"),
        ("nlvr2", '{"identifier": "a-0", "sentence": "a"}\n{"identifier": 1}', r"row 2 is not .* at \['identifier'\]"),
        ("sbu", '{"image_urls": ["a"], "captions": []}', "1 URLs for 0 captions"),
        ("sbu", '{"image_urls": ["a"], "capt', "row 1: invalid JSON"),
        ("snli_ve", "pairID,Flickr30kID,hypothesis,gold_label\n1,2.jpg,A ma", r"row 2 is not .* at \['label'\]"),
        ("vqa_v2", "[]", "not in the published layout, at the top"),
    ],
)
def test_a_damaged_input_is_refused_with_its_place(convert, tmp_path, script, content, message):
    (tmp_path / "input.txt").write_text(content, "utf-8")
    with pytest.raises(SystemExit, match=message):
        convert(script, tmp_path / "input.txt")
    assert [file.name for file in tmp_path.iterdir()] == ["input.txt"]


@pytest.mark.parametrize(
    ("photos", "options", "wanted"),
    [
        ([0, 2], ["--empty-lines", "count"], {0: 0, 2: 1}),
        ([0, 2], ["--empty-lines", "skip"], {0: 0, 2: 2}),
        ([1, 3], ["--empty-lines", "skip"], {1: 0, 3: 2}),
        ([1, 2], ["--empty-lines", "skip", "--first", 0], {1: 1, 2: 2}),
        ([1, 2], ["--empty-lines", "skip"], None),
        ([0, 3], ["--empty-lines", "skip"], None),
    ],
)
def test_conceptual_captions_stay_with_their_photos(convert, tmp_path, photos, options, wanted):
    (tmp_path / "cc.tsv").write_text(CC.replace("\n", "\n\t\n", 1), "utf-8")
    (tmp_path / "photos").mkdir()
    for number in photos:
        (tmp_path / f"photos/{number:09d}.jpg").write_bytes(b"photo")
    arguments = ("conceptual_captions", tmp_path / "cc.tsv", "--images", tmp_path / "photos", *options)
    if wanted is None:
        with pytest.raises(SystemExit, match="--first 0 or --first 1"):
            convert(*arguments)
    else:
        assert {int(row["image"][:9]): CAPTIONS.index(row["text"]) for row in read_lines(convert(*arguments))} == wanted


def test_a_fault_of_ours_keeps_its_traceback(convert, monkeypatch):
    monkeypatch.setattr("conversion.corners", lambda *box: {}["bug"])
    with pytest.raises(KeyError, match="bug"):
        convert("refcoco", *REFCOCO)


def test_box_tables(convert, tmp_path):
    assert read_lines(convert("refcoco", *REFCOCO, "--boxes"))[0]["boxes"] == [[103.93, 299.99, 238.15, 477.41]]
    (tmp_path / "dets.json").write_text(json.dumps([{"image_id": 581857, "box": [1, 2, 3, 4]}]))
    assert read_lines(convert("refcoco", *REFCOCO, "--detections", tmp_path / "dets.json"))[0]["boxes"] == [
        [1, 2, 4, 6]
    ]
    (record,) = read_lines(shared(f"{FORMATS}/vcr/val.jsonl"))
    (metadata := tmp_path / record["metadata_fn"]).parent.mkdir()
    metadata.write_bytes(shared(f"{FORMATS}/vcr/metadata.json").read_bytes())
    (row,) = read_lines(convert("vcr", f"{FORMATS}/vcr/val.jsonl", "--metadata", tmp_path))
    assert len(row["boxes"]) == len(row["objects"]) and row["boxes"][0] == [955.74, 52.33, 1551.57, 789.03]


def test_a_pickle_that_names_code_is_refused(convert, tmp_path):
    (tmp_path / "refs.p").write_bytes(pickle.dumps([print]))
    with pytest.raises(SystemExit, match=r"refs\.p was not read: it asks for builtins\.print"):
        convert("refcoco", tmp_path / "refs.p", REFCOCO[1])
    assert not (tmp_path / "table.jsonl").exists()


def test_a_converter_does_not_write_over_its_input(convert, tmp_path):
    (tmp_path / "table.jsonl").write_text("{}\n")
    with pytest.raises(SystemExit, match="would replace the input"):
        convert("snli_ve", tmp_path / "table.jsonl")
    assert (tmp_path / "table.jsonl").read_text() == "{}\n"


@pytest.mark.parametrize(
    ("name", "message"),
    [("vaw.json", "replace the input"), ("mine.json", "already exists"), ("table.jsonl", "its own")],
)
def test_a_second_output_replaces_nothing_either(convert, tmp_path, name, message):
    content = shared(f"{FORMATS}/vaw/one_record.json").read_bytes()
    for file in ("vaw.json", "mine.json"):
        (tmp_path / file).write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        convert("vaw", tmp_path / "vaw.json", "--types", f"{FORMATS}/vaw", "--groups", tmp_path / name)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [content] * 2


def probe_rows(probe, table):
    return Table(table).read(PROBES[probe].columns).to_pylist()


def test_coco_instances_keep_their_masks(convert):
    rows = probe_rows("instances", convert("coco_instances", "data/coco_fullsize/instances.json"))
    assert (sum(row["mask"] is not None for row in rows), sum(bool(row["crowd"]) for row in rows)) == (3372, 37)
    assert (rows[0]["label"], rows[0]["box"]) == ("potted plant", [236.98, 142.51, 261.68, 212.01])
    assert draw_mask(json.loads(rows[0]["mask"]), (640, 426), (640, 426)).sum() == pytest.approx(532, rel=0.05)


def test_vaw_and_its_eight_groups(convert, tmp_path):
    options = ("--types", f"{FORMATS}/vaw", "--groups", tmp_path / "groups.json")
    (row,) = probe_rows("attributes", convert("vaw", f"{FORMATS}/vaw/one_record.json", *options))
    assert (row["image"], row["box"]) == ("2373241.jpg", [0, 182.5, 500.167, 331])
    assert "gray" in row["positive_attributes"] and "maroon" in row["negative_attributes"]
    found, wanted = map(read_json, (tmp_path / "groups.json", shared("reference/probing/vaw_groups.json")))
    assert {name: set(part) for name, part in found.items()} == {name: set(part) for name, part in wanted.items()}


def test_visual_genome_objects_have_vg150s_classes(convert, tmp_path):
    files = [f"{FORMATS}/visual_genome/{name}.json" for name in ("objects", "image_data")]
    (tmp_path / "object_alias.txt").write_text("sneakers,sneaker\n")
    for aliases in ("reference/probing/vg_aliases.json", tmp_path / "object_alias.txt"):
        rows = read_lines(convert("visual_genome_objects", *files, "--aliases", aliases))
        assert rows[0] == {
            "image": "1.jpg",
            "id": 1058498,
            "box": [421, 91, 500, 430],
            "label": "clock",
            "split": "train",
        }
        assert {row["id"]: row["label"] for row in rows}[5048] == "sneaker" and rows[-1]["split"] == "test"
    classes = runpy.run_path(str(ROOT / "datasets_scripts" / "visual_genome_objects.py"))["CLASSES"]
    assert classes == set(shared("reference/probing/vg_objects.txt").read_text().split()[1:])


def test_partimagenet_in_both_layouts(convert, tmp_path):
    Image.fromarray(np.array([[*range(41)], [40] * 41], np.uint8)).save(tmp_path / "n01_1.png")
    rows = probe_rows("parts", convert("partimagenet", tmp_path))
    assert [row["label"] for row in rows] == shared("reference/probing/partimagenet_parts.txt").read_text().splitlines()
    assert np.argwhere(draw_mask(json.loads(rows[7]["mask"]), (41, 2), (41, 2))).tolist() == [[0, 7]]
    content = {"images": [{"id": 0, "file_name": "n01440764_1.JPEG"}], "categories": [{"id": 0, "name": "Fish Head"}]}
    content["annotations"] = [{"image_id": 0, "category_id": 0, "segmentation": [[0, 0, 1, 1], [0, 0, 4, 0, 4, 4]]}]
    (tmp_path / "train.json").write_text(json.dumps(content))
    (row,) = probe_rows("parts", convert("partimagenet", tmp_path / "train.json"))
    assert (row["image"], json.loads(row["mask"])) == ("n01440764/n01440764_1.JPEG", [[0, 0, 4, 0, 4, 4]])
