"""What the original's readers return, from its databases in place and from their imports."""

import base64
import gzip
import json
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from support import hub_model, read_json, shared, tiny_config
from transformers import AutoTokenizer

import modeling_uniter as mu
from modeling_uniter.data.sampling import Batch
from modeling_uniter.original import databases
from modeling_uniter.original.checkpoints import CASED_TOKENIZER
from modeling_uniter.original.databases import ImageDatabase, Selection, TextDatabase
from modeling_uniter.tasks.referring import candidate_boxes, candidate_overlaps
from modeling_uniter.tasks.task import label_fields

ANSWERS = [f"answer {index}" for index in range(13)]
TIGHT = {"conf_th": 0.5, "min_bb": 3, "max_bb": 12}
COCO_VARIANTS = [
    "coco",
    "coco/feat_th0.2_max100_min10_compressed",
    "coco_all",
    "coco_all/all_compressed",
    "coco_npz2019",
]
IMAGE_CASES = [
    *((f"img_db/{name}", "coco", {}) for name in COCO_VARIANTS),
    *((f"img_db/{name}", name, {}) for name in ("nlvr2_dev", "vcr_val", "vcr_gt_val", "re_coco_gt", "re_coco_det")),
    *((name, "coco_all (conf_th=0.5, min_bb=3, max_bb=12)", TIGHT) for name in ("img_db/coco_all", "npz")),
    ("npz", "coco", {}),
]


def database(name):
    return shared(f"reference/original-db/{name}")


def expected(section):
    return read_json(database("expected.json"))[section]


def near(value, tolerance=1e-5):
    return pytest.approx(value, abs=tolerance)


@pytest.mark.parametrize(("source", "case", "selection"), IMAGE_CASES)
def test_images(source, case, selection, tmp_path):
    mu.import_original(database(source), tmp_path, **selection)
    readers = [mu.RegionStore(tmp_path)]
    if source != "npz":
        readers.append(ImageDatabase(database(source), Selection.from_options(selection)))
    for reader in readers:
        assert set(reader) == set(expected("images")[case])
        assert set(reader.catalog["annotated"].to_pylist()) == {"gt" in case}
        for key, facts in expected("images")[case].items():
            regions = reader[key]
            assert len(regions) == facts["num_regions"] == reader.catalog["num_regions"][reader.row_of(key)].as_py()
            assert regions.features.double().sum() == near(facts["features_sum"], 1e-3)
            assert regions.features[0, :4].tolist() == near(facts["features_first_row_head"])
            assert regions.features[-1, :4].tolist() == near(facts["features_last_row_head"])
            assert regions.positions[0, :6].tolist() == near(facts["norm_bb_first_row"])
            assert regions.positions[:, :6].double().sum() == near(facts["norm_bb_sum"], 1e-3)
            assert regions.class_probs.argmax(1).tolist() == facts["soft_labels_argmax"]
            assert regions.scores.double().sum() == near(facts["conf_sum"], 1e-3)
    assert not list(database(source).rglob("lock.mdb"))


def test_stored_rows_and_region_counts():
    everything = ImageDatabase(database("img_db/coco_all"), Selection(conf_th=-1, num_bb=999))
    assert {key: len(regions) for key, regions in everything.items()} == expected("coco_all_stored_rows")
    coco = ImageDatabase(database("img_db/coco"))
    assert sorted(coco, key=lambda key: len(coco[key])) == expected("retrieval_eval_image_order")


def test_text_records():
    for name, records in expected("texts").items():
        texts = TextDatabase(database(f"txt_db/{name}"))
        assert dict(texts._records(texts.ids)) == records


def check_inputs(inputs, row, item):
    """One example of a batch, whose regions may be those of two photos in a row."""
    real = inputs["region_mask"][row].bool()
    features, positions = inputs["region_features"][row][real], inputs["region_positions"][row][real]
    assert len(features) == item["num_regions"] and features.double().sum() == near(item["features_sum"], 1e-3)
    assert positions[[0, -1]].flatten().tolist() == near(item["positions_first_row"] + item["positions_last_row"])


def text_rows(inputs, name):
    values, masks = (inputs[key].flatten(0, -2) for key in (name, "attention_mask"))
    return [row[mask.bool()].tolist() for row, mask in zip(values, masks, strict=True)]


EXAMPLE_CASES = {
    "captions.db, max_txt_len=60": ("pretrain", "coco"),
    "vqa_val.db, 13 answers": ("vqa", "coco"),
    "vqa_test.db": ("vqa", "coco"),
    "ve_dev.db": ("entailment", "coco"),
    "nlvr2_dev.db, pair": ("nlvr2", "nlvr2_dev"),
    "nlvr2_dev.db, triplet": ("nlvr2", "nlvr2_dev"),
    **{f"vcr_val.db, fine-tuning {part}": ("vcr", "vcr_gt_val") for part in ("qa", "qar")},
    **{
        f"vcr_val.db, second-stage pre-training {part} (no masking)": ("vcr-pretrain", "vcr_gt_val")
        for part in ("qa", "qar")
    },
    "vcr_val.db, evaluation val": ("vcr", "vcr_gt_val"),
    "vcr_test.db, evaluation test": ("vcr", "vcr_gt_val"),
    "refcoco_val.db, training": ("referring", "re_coco_gt"),
    "refcoco_val.db, evaluation gt": ("referring", "re_coco_gt"),
    "refcoco_val.db, evaluation det": ("referring", "re_coco_det"),
}


def test_no_example_case_is_left_out():
    assert EXAMPLE_CASES.keys() == expected("examples").keys()


@pytest.mark.parametrize("name", EXAMPLE_CASES)
def test_examples(name, tmp_path):
    (task, images), case = EXAMPLE_CASES[name], expected("examples")[name]
    mu.import_original(database(f"txt_db/{name.split(',')[0]}"), tmp_path, answers=ANSWERS)
    extra = database("img_db/vcr_val") if task.startswith("vcr") else None
    examples = mu.load_examples(task, tmp_path, database(f"img_db/{images}"), extra_regions=extra)
    processor = mu.UniterProcessor(AutoTokenizer.from_pretrained(hub_model(CASED_TOKENIZER)))
    collator = mu.get_collator(task, processor, tiny_config(**label_fields(ANSWERS)))
    if task == "pretrain":
        examples = examples.select(np.flatnonzero(collator.word_counts(examples) <= 60))
    assert [row["id"] for row in examples] == [str(identifier) for identifier in case["ids"]]

    for index, item in enumerate(case["items"]):
        one = np.array([index])
        inputs = collator.inputs(examples, one)
        if "fine-tuning" in name:
            both = collator.collate(examples, Batch(one, one), task)
            inputs = {key: value[int(name.endswith("qar")), None] for key, value in both.items()}
            assert item["targets"].index(1) == inputs["labels"]
        elif "second-stage" in name:
            inputs |= collator.text_inputs(examples, one, seeds=np.array([int("qar" not in name)]))
        elif "evaluation val" in name:  # the original scores only the right answer's rationales
            start = 4 + 4 * examples[index]["label"]
            inputs |= {
                key: x[:, [0, 1, 2, 3, *range(start, start + 4)]] for key, x in inputs.items() if "region" not in key
            }
        for side, part in enumerate(item.get("rows", [item])):
            check_inputs(inputs, (0, side) if "rows" in item else 0, part)
            for key in {"input_ids", "token_type_ids"} & part.keys():
                assert text_rows(inputs, key) == (part[key] if task == "vcr" else [part[key]])

        if "label" in item:
            assert collator.labels(examples, one) == item["label"]
        elif item.get("targets") and task != "vcr":
            labels = collator.labels(examples, one)[0]
            assert (labels if task == "vqa" else torch.eye(3)[labels]).tolist() == near(item["targets"])
        elif "iou" in item:
            boxes = candidate_boxes(examples, index)
            np.testing.assert_allclose(
                np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]), item["candidate_boxes"], atol=1e-3
            )
            assert candidate_overlaps(examples, one)[0].tolist() == near(item["iou"])
        if "sampler_lengths" in case and not task.startswith("vcr"):  # VCR's are not true lengths
            collator.config.reasoning_head = "pair" if name.endswith("pair") else "triplet"
            assert (
                collator.lengths(examples, one) - (4 if name.endswith("pair") else 2) == case["sampler_lengths"][index]
            )


def test_a_text_import_resumes_and_is_never_half_visible(tmp_path, monkeypatch):
    monkeypatch.setattr(databases, "ROWS_PER_SHARD", 3)
    rows = TextDatabase.rows

    def interrupted(self, start, stop):
        if start == 6:
            raise KeyboardInterrupt
        return rows(self, start, stop)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TextDatabase, "rows", interrupted)
        mu.import_original(database("txt_db/captions.db"), tmp_path)
    assert not list(tmp_path.glob("[!.]*"))
    assert mu.import_original(database("txt_db/captions.db"), tmp_path)["imported"] == 2
    assert [row["id"] for row in mu.load_examples("pretrain", tmp_path)] == list(expected("texts")["captions.db"])
    with pytest.raises(ValueError, match="another import"):
        mu.import_original(database("txt_db/ve_dev.db"), tmp_path)


def test_a_changed_database_is_not_taken_for_the_imported_one(tmp_path):
    images, texts = (
        shutil.copytree(database(name), tmp_path / name, copy_function=shutil.copyfile)
        for name in ("npz", "txt_db/captions.db")
    )
    first, second, *_ = sorted(images.glob("*.npz"))
    photos = mu.import_original(images, tmp_path / "store")["photos"]
    second.touch()
    first.write_bytes(second.read_bytes())
    counts = mu.import_original(images, tmp_path / "store")
    assert (counts["imported"], counts["unchanged"]) == (1, photos - 1)
    store = mu.RegionStore(tmp_path / "store")
    assert torch.equal(store[first.name].features, store[second.name].features)

    mu.import_original(texts, tmp_path / "table")
    (texts / "data.mdb").touch()
    assert mu.import_original(texts, tmp_path / "table")["imported"] == 0
    (texts / "id2len.json").write_text(json.dumps(dict(list(read_json(texts / "id2len.json").items())[1:])))
    with pytest.raises(ValueError, match="another import"):
        mu.import_original(texts, tmp_path / "table")


def test_a_table_of_format_1_is_imported_again(tmp_path):
    rows = mu.import_original(database("txt_db/captions.db"), tmp_path)["rows"]
    (tmp_path / ".uniter-outputs").unlink()
    (tmp_path / ".origin.json").write_text(json.dumps("0" * 32))
    assert mu.import_original(database("txt_db/captions.db"), tmp_path)["imported"] == rows


def test_a_photo_has_one_hash_in_a_database_and_in_its_import(tmp_path):
    mu.import_original(database("img_db/coco"), tmp_path)
    sources = ImageDatabase(database("img_db/coco")), mu.RegionStore(tmp_path)
    first, second = (dict(zip(source, source.photo_hashes(np.arange(len(source))), strict=True)) for source in sources)
    assert first == second and len(set(first.values())) == len(first)


def test_vqa_needs_its_answer_list(uniter, tmp_path):
    command = ("import", database("txt_db/vqa_val.db"), "--output-dir", tmp_path / "out")
    assert "--answers" in uniter(*command, fails=True) and not (tmp_path / "out").exists()
    (tmp_path / "ckpt").mkdir()
    (tmp_path / "ckpt/ans2label.json").write_text(json.dumps({name: index for index, name in enumerate(ANSWERS)}))
    assert uniter(*command, "--answers", tmp_path)["task"] == "vqa"


def test_a_truncated_database_is_named(tmp_path):
    shutil.copytree(database("img_db/coco_all/all"), tmp_path / "all")
    (tmp_path / "all/data.mdb").chmod(0o644)
    (tmp_path / "all/data.mdb").write_bytes(database("img_db/coco_all/all/data.mdb").read_bytes()[:20_000])
    with pytest.raises(ValueError, match="truncated"):
        mu.import_original(tmp_path, tmp_path / "out")


@pytest.fixture
def real_rows():
    return [
        line.split(b"\t") for line in shared("data/formats/bottom_up/train2014_obj36.tsv").read_bytes().splitlines()
    ]


def write_tsv(path, rows):
    path.write_bytes(b"".join(b"\t".join(row) + b"\n" for row in rows))
    return path


def test_real_rows_import_in_both_layouts_and_train(uniter, real_rows, scenes, tmp_path):
    uniter("import", shared("data/formats/bottom_up/train2014_obj36.tsv"), "--output-dir", tmp_path / "ten")
    six = [[b"00%d" % place, row[2], row[1], *row[7:]] for place, row in enumerate(real_rows)]
    uniter("import", write_tsv(tmp_path / "six.tsv", six), "--output-dir", tmp_path / "six")
    stores = [mu.RegionStore(tmp_path / name) for name in ("ten", "six")]
    for place, row in enumerate(real_rows):
        features = torch.tensor(np.frombuffer(base64.b64decode(row[9]), "<f4").reshape(36, 2048)).half()
        for regions in (stores[0][row[0].decode()], stores[1][f"00{place}"]):
            assert torch.equal(regions.features, features) and regions.size == (int(row[2]), int(row[1]))
            assert 0.9 < regions.positions[:, 2:4].max() <= 1
        assert len(stores[0][row[0].decode()].attributes) == 36
    table = [{"image": key, "text": "red " * (place + 1)} for place, key in enumerate(stores[0])]
    result = mu.train_model(
        "pretrain", table, regions=stores[0], model=scenes.bert, output_dir=tmp_path / "m", max_steps=6
    )
    assert result["steps"] == 6 and np.isfinite(result["train_loss"])


def test_a_damaged_row_is_named_and_the_rest_is_kept(real_rows, tmp_path):
    damaged = [*real_rows[:3], [b""], [*real_rows[3][:9], real_rows[3][9][:1000]]]
    with pytest.raises(ValueError, match=r"cut\.tsv, row 5 is damaged"):
        mu.import_original(write_tsv(tmp_path / "cut.tsv", damaged), tmp_path / "store")
    assert len(mu.RegionStore(tmp_path / "store")) == 3
    whole = write_tsv(tmp_path / "whole.tsv", real_rows)
    assert [mu.import_original(whole, tmp_path / "store")[name] for name in ("photos", "unchanged")] == [10, 10]


@pytest.mark.parametrize("place", [0, 2])
def test_a_cut_row_that_still_decodes_is_named(real_rows, place, tmp_path):
    real_rows[place][9] = real_rows[place][9][: 36 * 16 * 100]
    with pytest.raises(ValueError, match=rf"row {place + 1} is damaged or cut short"):
        mu.import_original(write_tsv(tmp_path / "cut.tsv", real_rows[:4]), tmp_path / "store")


def test_quotes_and_line_ends_change_nothing(real_rows, tmp_path):
    mu.import_original(write_tsv(tmp_path / "clean.tsv", real_rows[:2]), tmp_path / "store")
    (tmp_path / "saved.tsv").write_bytes(
        b"\r".join(b"\t".join(b' "%s"' % cell for cell in row) for row in real_rows[:2])
    )
    assert mu.import_original(tmp_path / "saved.tsv", tmp_path / "store")["unchanged"] == 2


def test_a_packed_file_is_read_and_boxes_are_checked(real_rows, tmp_path):
    real_rows[1][8] = base64.b64encode(np.frombuffer(base64.b64decode(real_rows[1][8]), "<f4") / 640)
    lines = write_tsv(tmp_path / "shares.tsv", real_rows[:2]).read_bytes()
    (tmp_path / "shares.tsv.gz").write_bytes(gzip.compress(lines, 1))
    with pytest.raises(ValueError, match=r"row 2: .*shares \(0–1\)"):
        mu.import_original(tmp_path / "shares.tsv.gz", tmp_path / "store")


def test_ten_times_the_rows_take_the_same_memory(real_rows, tmp_path, monkeypatch):
    monkeypatch.setattr("modeling_uniter.data.extraction.BATCH_BYTES", 1 << 20)  # so that 10 rows fill a batch
    peaks = []
    for count in (10, 100):
        path = write_tsv(tmp_path / "rows.tsv", ([b"%d" % n, *real_rows[n % 10][1:]] for n in range(count)))
        tracemalloc.start()
        mu.import_original(path, tmp_path / str(count))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    path.unlink()
    assert peaks[1] < 1.1 * peaks[0]
