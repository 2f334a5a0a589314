"""Several seeds, early stopping, another tokenizer, and what a run records."""

import csv
import shutil
import statistics

import pytest
import torch
from support import read_json
from transformers import BertTokenizer

import modeling_uniter as mu
from modeling_uniter.checkpoints.loading import read_checkpoint
from modeling_uniter.processing.extractor_base import PixelsExtractor
from modeling_uniter.training.reporting import ResultTable, spread, write_tables

VALIDATED = {"validation_fraction": 0.05}
WORDS = "uniter.embeddings.word_embeddings.weight"


def test_each_seed_is_the_run_of_that_seed_and_finished_ones_stay(train, tmp_path):
    first = train("referring", tmp_path / "all", seeds=[3], **VALIDATED)
    written = (weights := tmp_path / "all/seed-3/model.safetensors").stat().st_mtime_ns
    found = train("referring", tmp_path / "all", seeds=[3, 4], **VALIDATED)
    assert weights.stat().st_mtime_ns == written and found["seeds"]["3"] == first["seeds"]["3"]
    assert first["std"]["loss"] is None
    assert found["seeds"]["4"]["loss"] == train("referring", tmp_path / "one", seed=4, **VALIDATED)["loss"]
    losses = [run["loss"] for run in found["seeds"].values()]
    assert (found["mean"]["loss"], found["std"]["loss"]) == pytest.approx(
        (statistics.mean(losses), statistics.stdev(losses))
    )
    assert found["std"]["loss"] > 0 and r"\pm" in (tmp_path / "all/seeds.tex").read_text()
    for options, message in (({"seeds": [1, 1]}, "different seeds"), ({"seeds": [1], "seed": 2}, "not both")):
        with pytest.raises(ValueError, match=message):
            train("referring", tmp_path / "no", **options)


def test_seeds_extract_each_photo_once(train, scenes, tmp_path, monkeypatch):
    calls, plain = [], PixelsExtractor.find
    monkeypatch.setattr(PixelsExtractor, "find", lambda self, image: calls.append(1) or plain(self, image))
    rows = ({"image": f"{n:05}.png", "label": n % 2} for n in range(8))
    photos = {"regions": None, "images": scenes.photos, "extractor": "pixels"}
    assert len(train("classification", tmp_path, train=rows, train_split=None, seeds=[0, 1], **photos)["seeds"]) == 2
    assert len(calls) == 8


def test_a_run_that_gains_nothing_stops_early(train, tmp_path):
    still = {"learning_rate": 0, "max_steps": 100, "eval_steps": 2, "early_stopping_patience": 3}
    assert train("referring", tmp_path / "a", **still, **VALIDATED)["steps"] == 8
    learning = still | {"learning_rate": 1e-3, "max_steps": 12, "metric_for_best_model": "loss"}
    assert train("referring", tmp_path / "b", **learning, **VALIDATED)["steps"] == 12


def test_another_tokenizer_keeps_the_vectors_of_the_words_that_both_have(train, scenes, pretrained, tmp_path):
    old = read_checkpoint(pretrained)
    known = old.processor.tokenizer.get_vocab()
    vocabulary = {word: place for place, word in enumerate(["red-circle", *reversed(known)])}
    BertTokenizer(vocabulary).save_pretrained(tmp_path / "words")
    train(
        "vqa",
        tmp_path / "run",
        model=pretrained,
        tokenizer=str(tmp_path / "words"),
        learning_rate=0,
        anchored_start=False,
    )
    new = read_checkpoint(tmp_path / "run")
    assert new.processor.tokenizer.get_vocab() == vocabulary and new.config.pad_token_id == vocabulary["[PAD]"]
    assert all(new.state[WORDS][vocabulary[word]].equal(old.state[WORDS][place]) for word, place in known.items())
    pieces = old.processor.tokenizer("red-circle", add_special_tokens=False)["input_ids"]
    torch.testing.assert_close(new.state[WORDS][0], old.state[WORDS][pieces].mean(0))

    bare = shutil.copytree(scenes.bert, tmp_path / "bare", ignore=shutil.ignore_patterns("tok*", "vocab*"))
    train("vqa", tmp_path / "given", model=bare, tokenizer=str(scenes.bert))
    train("vqa", tmp_path / "own")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("given", "own")}) == 1


def test_a_run_records_how_it_came_about_and_its_card_tells_no_secret(uniter, scenes, tmp_path):
    data = ("--train", scenes.table("vqa"), "--regions", scenes.store, f"--model={scenes.bert}", "--max-steps", 2)
    uniter("train", "vqa", *data, "--hub-token", "hf_secret", "--output-dir", tmp_path)
    record, card = read_json(tmp_path / "run.json"), (tmp_path / "README.md").read_text("utf-8")
    assert record["command"][:5] == ["uniter", "train", "vqa", "--train", str(scenes.table("vqa"))]
    assert torch.__version__.startswith(record["versions"]["torch"])
    digest = mu.load_examples("vqa", scenes.table("vqa"), scenes.store, split="train").digest()
    assert digest in record["data"].values() and digest[:16] in card and record["hardware"]["system"] in card
    assert "uniter train vqa --train vqa.jsonl --regions store --model bert" in card
    assert "hf_secret" not in card + str(record) and str(scenes.store.parent) not in card


def test_names_stay_text_in_every_form_of_a_table(tmp_path):
    table = ResultTable("a_b", {r"=1 & \input{x} | 5%": {"top #1": spread([1.0, 2.0]), "other": None}})
    write_tables([table], tmp_path / "out")
    assert (
        r"=1 \& \textbackslash{}input\{x\} \textbar{} 5\% & 1.5 $\pm$ 0.7 &  \\" in (tmp_path / "out.tex").read_text()
    )
    _, line = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert line[1].startswith("'=1") and line[3:] == ["1.5", str(0.5**0.5), "2"]
    assert table.markdown().splitlines()[2].replace(r"\|", "").count("|") == 4
