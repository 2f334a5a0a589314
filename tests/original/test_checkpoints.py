import argparse
import functools
import http.server
import io
import json
import ntpath
import os
import shutil
import tarfile
import threading

import pytest
import torch
from support import hub_model, read_json, shared
from torch.testing import assert_close
from transformers import AutoModelForVisualQuestionAnswering, AutoProcessor

import modeling_uniter as mu
from modeling_uniter.original import checkpoints
from modeling_uniter.original.checkpoints import CASED_TOKENIZER, open_original

ANSWERS = [f"answer {index}" for index in range(13)]
BASE_TASKS = {"pretraining": "pretrain", "vcr_pretraining": "vcr-pretrain", "ve": "entailment"}
BASE_HEADS = ["pretraining", "vcr_pretraining", "vqa", "ve", "vcr", "retrieval", "referring", "referring_mlp2"]


def parity(folder):
    path = shared(f"reference/parity/{folder}")
    return torch.load(path / "checkpoint.pt", weights_only=True), path / "config.json"


@pytest.fixture
def run_folder(tmp_path):
    state, config = parity("vqa")
    run = tmp_path / "run"
    for name in ("ckpt", "log"):
        (run / name).mkdir(parents=True)
    shutil.copy(config, run / "log/model.json")
    (run / "ckpt/ans2label.json").write_text(json.dumps({name: index for index, name in enumerate(ANSWERS)}))
    torch.save({name: value * 0 for name, value in state.items()}, run / "ckpt/model_step_900.pt")
    torch.save({name: value.half() for name, value in state.items()}, run / "ckpt/model_step_6000.pt")
    torch.save({"step": 6000}, run / "ckpt/train_state_6000.pt")
    return run


@pytest.fixture
def served(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("source", ["run", "run/ckpt/model_step_6000.pt", "run.tar.gz", "url"])
def test_every_source_converts_alike(uniter, run_folder, served, tmp_path, source, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    hub_model(CASED_TOKENIZER)
    with tarfile.open(tmp_path / "run.tar.gz", "w:gz") as archive:
        archive.add(run_folder, "deep/run")
        archive.addfile(tarfile.TarInfo("../escaped.txt"), io.BytesIO())
    location = f"{served}/run.tar.gz" if source == "url" else tmp_path / source
    result = uniter("convert", location, "--output-dir", tmp_path / "out")
    assert (result["task"], result["keys_unexplained"], result["newly_initialised"]) == ("vqa", [], [])
    assert not list(tmp_path.parent.glob("**/escaped.txt"))

    model = AutoModelForVisualQuestionAnswering.from_pretrained(tmp_path / "out")
    assert_close(model.state_dict(), dict(parity("vqa")[0]))
    assert list(model.config.id2label.values()) == ANSWERS and model.config.num_attention_heads == 4
    processor = AutoProcessor.from_pretrained(tmp_path / "out")
    assert processor.extractor == {"name": "bottom-up", "preset": "uniter"}
    assert processor.tokenizer.tokenize("The the") == ["The", "the"]


def test_an_unpacked_archive_converts_on_windows_too(run_folder, scenes, tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "run.tar", "w") as archive:
        archive.add(run_folder, "./deep/run")
    shutil.copytree(run_folder, tmp_path / "unpacked/a/b/c")
    assert mu.convert_checkpoint(tmp_path / "unpacked", tmp_path / "out", tokenizer=scenes.bert)["task"] == "vqa"
    with monkeypatch.context() as patch:
        patch.setattr(os, "path", ntpath)
        files = checkpoints._read_archive(tmp_path / "run.tar", "run.tar", tmp_path)
    assert files.descriptions.keys() == {"config", "answers"}


def test_an_archive_that_is_cut_anywhere_is_refused(run_folder, tmp_path):
    for mode in ("w", "w:gz"):
        with tarfile.open(path := tmp_path / "run.tar", mode) as archive:
            archive.add(run_folder, "run")
        whole = path.read_bytes()
        with tarfile.open(path) as archive:
            between_files = [member.offset for member in archive][1:] if mode == "w" else []
        for size in (*between_files, 100, len(whole) // 2):
            path.write_bytes(whole[:size])
            with pytest.raises(ValueError, match="Download"):
                mu.load_original_checkpoint(path)


def test_a_failed_download_and_a_wrong_tokenizer_are_named(scenes, tmp_path):
    (tmp_path / "weights.tar").write_text("<html>Not found</html>")
    with pytest.raises(ValueError, match="failed download"):
        mu.convert_checkpoint(tmp_path / "weights.tar", tmp_path / "out")
    state, config = parity("vqa")
    for words, tokenizer, message in (
        (9, scenes.bert, "the weights 9"),
        (30522, hub_model(CASED_TOKENIZER), "uncased"),
    ):
        torch.save(state | {"uniter.embeddings.word_embeddings.weight": torch.zeros(words, 32)}, tmp_path / "vqa.pt")
        with pytest.raises(ValueError, match=message):
            mu.convert_checkpoint(tmp_path / "vqa.pt", tmp_path / "out", config=config, tokenizer=tokenizer)


@pytest.mark.parametrize("head", [*BASE_HEADS, "nlvr2_triplet", "nlvr2_pair", "nlvr2_pair_biattn"])
def test_base_size_keys_are_all_explained(head, tmp_path):
    reference = read_json(shared("reference/parity/keys-base.json"))
    shapes = reference["pretraining"]
    if head != "pretraining":
        encoder = {name: shape for name, shape in shapes.items() if name.startswith("uniter.")}
        shapes = encoder | reference["tasks"][head]["resized"] | reference["tasks"][head]["head"]
    torch.save(
        {name: torch.zeros((), dtype=torch.half).expand(shape) for name, shape in shapes.items()}, tmp_path / "b.pt"
    )
    with torch.device("meta"):  # only names and shapes matter here
        model, processor, report = open_original(tmp_path / "b.pt", tokenizer=hub_model(CASED_TOKENIZER))
    assert model.task == BASE_TASKS.get(head, head.split("_")[0]) and len(report.loaded) == len(shapes)
    assert not (report.unused or report.unexplained or report.new) and model.config.num_attention_heads == 12
    if head.startswith("vcr"):
        assert processor(text="person_80")["input_ids"].tolist() == [[101, 29076, 102]]


def as_mmf(state, pooling_head):
    renames = {
        "uniter.embeddings.": "uniter.text_embeddings.",
        "uniter.img_embeddings.LayerNorm": "uniter.img_embeddings.final_layer_norm",
        "uniter.pooler": f"heads.{pooling_head}.pooler",
        "cls.": "heads.mlm.cls.",
        "itm_output": "heads.itm.cls.seq_relationship",
        "region_classifier.net": "heads.mrc.region_classifier",
        "feat_regress.net": "heads.mrfr.feat_regress",
        "feat_regress.": "heads.mrfr.linear_proj_",
        "vqa_output.0": "heads.vqa2.classifier.1.dense",
        "vqa_output.2": "heads.vqa2.classifier.1.LayerNorm",
        "vqa_output.3": "heads.vqa2.classifier.2",
    }
    renamed = {}
    for name, value in state.items():
        old = next((old for old in renames if name.startswith(old)), "")
        renamed[f"module.uniter.{renames.get(old, '')}{name.removeprefix(old)}"] = value
    idle = {
        f"module.uniter.uniter.pooler.dense.{part}": state[f"uniter.pooler.dense.{part}"] * 0
        for part in ("weight", "bias")
    }
    return renamed | idle | {"module.uniter.uniter.text_embeddings.position_ids": torch.arange(40)}


@pytest.mark.parametrize(("folder", "pooling_head"), [("pretraining", "itm"), ("vqa", "vqa2")])
def test_mmf(folder, pooling_head, scenes, tmp_path):
    state, config = parity(folder)
    torch.save({"model": as_mmf(state, pooling_head), "config": argparse.Namespace(lr=1)}, tmp_path / "mmf.pth")
    result = mu.convert_checkpoint(tmp_path / "mmf.pth", tmp_path / "out", config=config, tokenizer=scenes.bert)
    assert (len(result["keys_unused"]), result["keys_unexplained"], result["newly_initialised"]) == (3, [], [])
    assert_close(mu.load_model(tmp_path / "out")[0].state_dict(), dict(state))


def test_wrappers_prefixes_and_stray_keys(caplog):
    state, config = parity("vcr")
    for variant in ({"model_state": state}, {f"bert.{name}": value for name, value in state.items()}):
        assert_close(mu.load_original_checkpoint(variant, config).state_dict(), dict(state))
    del state["vcr_output.0.bias"]
    mu.load_original_checkpoint(state | {"adversary.weight": torch.zeros(1)}, config)
    assert "newly initialised: vcr_output" in caplog.text and "left out: adversary.weight" in caplog.text
    bare = {name.removeprefix("uniter."): value for name, value in state.items() if name.startswith("uniter.")}
    assert_close(mu.load_original_checkpoint(bare, config).state_dict(), bare)


def test_weights_that_were_not_tied_stay_apart():
    state, config = parity("pretraining")
    state["feat_regress.weight"] = state["feat_regress.weight"] + 1
    assert_close(mu.load_original_checkpoint(state, config).state_dict(), dict(state))


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("volta", "is a VOLTA checkpoint"),
        ("bert", "would load nothing.*text model"),
        ("code", "could run code"),
        ("cut", "truncated"),
        ("no tensors", "holds no named tensors"),
        ("no config", "attention heads. Give its --config"),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, fault, message):
    state, _ = parity("pretraining")
    content = {
        "volta": {"model_state_dict": {"bert.embeddings.image_location_embeddings.weight": torch.zeros(1)}},
        "bert": {name.replace("uniter", "bert"): value for name, value in state.items() if "img_" not in name},
        "code": state | {"extra": RunsCode(tmp_path / "ran")},
        "no tensors": {"step": 3},
    }
    torch.save(content.get(fault, state), file := tmp_path / "model.pt")
    if fault == "cut":
        file.write_bytes(file.read_bytes()[:50_000])
    with pytest.raises(ValueError, match=rf"model\.pt.*{message}"):
        mu.convert_checkpoint(file, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [file]


def test_a_raw_photo_to_an_answer(uniter, detector_weights, tmp_path):
    state, config = parity("vqa")
    for name, shape in {
        "img_embeddings.img_linear": (32, 2048),
        "img_embeddings.mask_embedding": (2, 2048),
        "embeddings.word_embeddings": (28996, 32),
    }.items():
        state[f"uniter.{name}.weight"] = torch.randn(shape)
    torch.save(state, tmp_path / "vqa.pt")
    (tmp_path / "answers.json").write_text(json.dumps(ANSWERS))
    options = ("--config", config, "--answers", tmp_path / "answers.json", "--tokenizer", hub_model(CASED_TOKENIZER))
    uniter("convert", tmp_path / "vqa.pt", *options, "--output-dir", tmp_path / "out")
    processor = mu.UniterProcessor.from_pretrained(tmp_path / "out")
    processor.extractor |= {"detector_size": 96, "proposals": 12}  # to be quick
    processor.save_pretrained(tmp_path / "out")
    question = ("--image", shared("reference/bottom-up/photo.png"), "--text", "What is in the cup?")
    assert uniter("predict", tmp_path / "out", *question, "--weights", detector_weights)["answer"] in ANSWERS
