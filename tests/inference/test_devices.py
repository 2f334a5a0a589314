"""Which device runs what, on machines that are emulated. A tensor that is sent to their GPUs raises an error."""

import os
from types import SimpleNamespace

import onnxruntime
import pytest
import torch
from transformers import pipeline

import modeling_uniter as mu
from modeling_uniter.cli.parser import Parser, run_command
from modeling_uniter.inference import export, opening
from modeling_uniter.processing.extractor_base import PixelsExtractor, choose_device
from modeling_uniter.serve.service import Service


@pytest.fixture
def machine(monkeypatch):
    def emulate(gpus=0, apple=False, current=0):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
        monkeypatch.setattr(torch.mps, "device_count", lambda: int(apple))
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: apple)
        monkeypatch.setattr("accelerate.PartialState", lambda cpu: None)

    return emulate


@pytest.mark.parametrize(
    ("hardware", "expected"), [({}, "cpu"), ({"apple": True}, "cpu"), ({"gpus": 2, "current": 1}, "cuda:1")]
)
def test_everything_has_the_same_default(machine, pretrained, monkeypatch, hardware, expected):
    pair, places = mu.load_model(pretrained), []
    machine(**hardware)
    monkeypatch.setattr(opening, "open_model", lambda *_: pair)
    monkeypatch.setattr(pair[0], "to", lambda device: places.append(str(device)))
    opening.on_device(pretrained, None)
    Service([pretrained])
    pipeline("uniter-pretrain", model=pair[0], processor=pair[1])
    assert len(places) >= 3 and {*places, mu.load_extractor("pixels").device} == {expected}


def test_a_device_by_its_name(machine):
    machine(gpus=2, apple=True)
    names = ["CPU", "cuda", " cuda:1", 1, "1", torch.device("cuda", 1), "mps"]
    assert [str(choose_device(name)) for name in names] == ["cpu", "cuda:0", *["cuda:1"] * 4, "mps:0"]
    for name in ("gpu", "cuda:2", "cuda:", "cuda:-1", "meta", "xpu", "", "cpu:x"):
        with pytest.raises(mu.UserError, match=r"not available here\. Choose from: cpu, cuda:0, cuda:1, mps:0\."):
            choose_device(name)


def test_every_command_obeys_the_flag(machine, uniter, pretrained, scenes, tmp_path):
    photo = ("--image", scenes.photos / "00002.png", "--text", "a red circle")
    commands = [
        ("predict", pretrained, *photo),
        ("explain", pretrained, *photo, "--output", tmp_path / "why.html"),
        ("evaluate", pretrained, "--data", scenes.table("foils"), "--task", "foils", "--regions", scenes.store),
    ]
    for command in (*commands, ("serve", pretrained)):
        assert "'cuda' is not available here. Choose from: cpu." in uniter(*command, "--device", "cuda", fails=True)
    expected = [uniter(*command) for command in commands]
    machine(gpus=1)
    assert [uniter(*command, "--device", "cpu") for command in commands] == expected
    assert {model.network.device.type for model in Service([pretrained], "cpu").models.values()} == {"cpu"}


def test_the_text_tower_runs_beside_its_model(machine, pretrained, monkeypatch):
    model, processor = mu.load_model(pretrained)
    processor.aligned = True
    monkeypatch.setattr(PixelsExtractor, "text_vectors", lambda self, texts: self.device)
    machine(gpus=1)
    assert opening.on_device((model, processor), None)[1].text_features(["a"]) == "cpu"


@pytest.mark.parametrize(
    ("options", "on_cpu"), [([], False), (["--device", "cuda"], False), (["--device", "cpu"], True)]
)
def test_a_launch_joins_where_it_is_to_run(machine, monkeypatch, options, on_cpu):
    machine(gpus=2)
    asked = []
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr("accelerate.PartialState", lambda cpu: asked.append(cpu))
    run_command(Parser("predict", lambda parser: parser.add_device_flags() or dict), options)
    assert asked == [on_cpu]


def test_a_launched_program_takes_its_own_gpu(machine, pretrained, monkeypatch):
    pair, places = mu.load_model(pretrained), []
    machine(gpus=2)
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(opening, "PartialState", lambda: machine(gpus=2, current=1))
    monkeypatch.setattr(opening, "open_model", lambda *_: pair)
    monkeypatch.setattr(pair[0], "to", places.append)
    opening.on_device(pretrained, None)
    assert places == [torch.device("cuda:1")]


def test_an_export_runs_on_the_device_that_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [export.GPU, export.CPU])
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda path, options, providers: providers)
    model = export.OnnxModel(tmp_path, SimpleNamespace(task="vqa", entries={}), "vqa")
    assert model.session(export.GRAPH) == [export.CPU]
    assert model.to(torch.device("cuda:1")).session(export.GRAPH)[0] == (export.GPU, {"device_id": 1})


def test_the_runtime_reaches_the_extractor(pretrained, scenes, monkeypatch):
    seen, find = [], PixelsExtractor.find
    monkeypatch.setattr(PixelsExtractor, "find", lambda self, image: seen.append(self.runtime) or find(self, image))
    photos = [{"image": scenes.photos.joinpath(f"0039{n}.png").as_posix(), "text": "a", "foil": "b"} for n in range(4)]
    mu.predict(pretrained, photos[:1], runtime="torch")
    mu.evaluate_model(pretrained, photos[1:2], task="foils", runtime="torch")
    pipeline("uniter-pretrain", model=str(pretrained), runtime="torch")(photos[2])
    monkeypatch.setenv("UNITER_RUNTIME", "auto")
    mu.explain(pretrained, photos[3]["image"], "a", runtime="torch")
    assert seen == ["torch"] * 4 and os.environ["UNITER_RUNTIME"] == "auto"
    with pytest.raises(mu.UserError, match="runtime must be"):
        pipeline("uniter-pretrain", model=str(pretrained), runtime="onnx")
