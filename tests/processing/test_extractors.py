import math
import pickle
import shutil
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pytest
import torch
from datasets.fingerprint import Hasher
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file
from support import hub_model, shared
from synthetic_backbones import SAVERS
from torch.testing import assert_close
from torchvision.ops import box_iou
from transformers.image_utils import SizeDict

from modeling_uniter import Extractor, Regions, RegionStore, UniterProcessor, load_extractor, register_extractor
from modeling_uniter.processing.backbone import pool_boxes
from modeling_uniter.processing.detector import MOST_PARTS, Detector, parts_of, stitched
from modeling_uniter.processing.extractor_base import EXTRACTORS, has_fast_bfloat16
from modeling_uniter.processing.model_names import read_weights

PHOTO = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)


def test_box_pooling_weights_cells_by_area():
    grid = torch.arange(4.0).view(2, 2, 1)
    boxes = torch.tensor([[0, 0, 10, 10], [0, 0, 20, 20], [5, 10, 20, 20], [20, 20, 20, 20.0]])
    assert_close(pool_boxes(grid, boxes, (20, 20))[:, 0], torch.tensor([0, 1.5, 8 / 3, 3]))


def test_detr_finds_a_real_object_and_describes_given_boxes_alike():
    extractor = load_extractor(
        detector=hub_model("facebook/detr-resnet-50"), backbone=hub_model("facebook/dinov2-small")
    )
    photo = shared("reference/bottom-up/photo.png")
    regions = extractor(photo)
    assert regions.boxes[0].tolist() == [0, 0, 450, 300] and "cup" in regions.objects
    assert extractor.class_names[regions.class_probs[regions.objects.index("cup")].argmax()] == "cup"
    assert_close(regions.class_probs.float().sum(1), torch.ones(len(regions)), atol=2e-3, rtol=0)
    again = extractor(photo, regions.boxes[1:])
    assert_close(again.features, regions.features[1:], atol=4e-3, rtol=2e-3)
    assert again.extractor == regions.extractor and regions.extractor["detector_revision"]
    assert len(load_extractor("grid", cells=2)(photo)) == 5


def test_local_weights_are_known_by_their_content(processor, tmp_path):
    project, moved = tmp_path / "project", tmp_path / "renamed"
    (tmp_path / "made").mkdir()
    shutil.copytree(SAVERS["fine-tuned vit"](tmp_path / "made"), project / "models/vit")

    def regions(folder, layer=":1"):
        return load_extractor("grid", backbone=f"{folder}/models/vit{layer}", backbone_size=32)(PHOTO)

    first = regions(project)
    UniterProcessor(processor.tokenizer, first.extractor).save_pretrained(project / "runs/checkpoint")
    released = UniterProcessor(processor.tokenizer, first.extractor | {"backbone_revision": None})
    assert_close(dict(released(PHOTO)), dict(released(regions=first)))
    project.rename(moved)
    (moved / "models/vit/README.md").write_text("Notes are no part of the weights.")
    loaded = UniterProcessor.from_pretrained(moved / "runs/checkpoint")
    for inputs in (loaded(PHOTO), loaded(regions=regions(moved))):
        assert_close(dict(inputs), dict(loaded(regions=first)))
    with pytest.raises(ValueError, match="same extractor"):
        loaded(regions=regions(moved, layer=""))

    moved.rename(project)
    file = project / "models/vit/model.safetensors"
    save_file({name: value * 2 for name, value in load_file(file).items()}, file)
    loaded = UniterProcessor.from_pretrained(project / "runs/checkpoint")
    for message, inputs in (("same extractor", {"regions": regions(project)}), ("have changed", {"images": PHOTO})):
        with pytest.raises(ValueError, match=message):
            loaded(**inputs)


def test_settings_are_typed_and_imply_their_extractor():
    assert load_extractor(patch_size="3", cells=np.int64(2)).settings == {"name": "pixels", "cells": 2, "patch_size": 3}
    for wrong in (0, 2.5, "two", True, None):
        with pytest.raises(ValueError, match="cells must be int, at least 1"):
            load_extractor("pixels", cells=wrong)
    with pytest.raises(ValueError, match="aligned extractor has no setting patch_size"):
        load_extractor(patch_size=2, threshold=0.3)


def test_an_extractor_of_ones_own_serves_the_commands_and_the_processor(uniter, processor, tmp_path, monkeypatch):
    monkeypatch.setattr(EXTRACTORS, "_entries", dict(EXTRACTORS))

    @register_extractor
    @dataclass
    class MeanColour(Extractor):
        name = "mean-colour"
        gain: float = field(default=1.0, metadata={"help": "factor on the mean"})

        def find(self, image):
            return Regions(self.gain * np.asarray(image).mean((0, 1))[None], [[0, 0, *image.size]], image.size)

    Image.new("RGB", (9, 9), (1, 2, 3)).save(tmp_path / "a.png")
    uniter("extract", tmp_path / "a.png", "--extractor", "mean-colour", "--gain", 2, "--output-dir", tmp_path / "store")
    stored = RegionStore(tmp_path / "store")["a.png"]
    own = UniterProcessor(processor.tokenizer, stored.extractor)
    assert stored.features.tolist() == own(tmp_path / "a.png")["region_features"][0].tolist() == [[2, 4, 6]]


@pytest.mark.parametrize(
    "text", ["", "<!DOCTYPE html>", '{"error": 404}', "version https://git-lfs", "Entry not found"]
)
def test_a_saved_error_page_is_a_failed_download(text, tmp_path):
    for name in ("weights.pt", "weights.safetensors"):
        (tmp_path / name).write_text(text)
        with pytest.raises(ValueError, match="is a failed download"):
            read_weights(tmp_path / name, name)


@pytest.fixture(scope="module")
def detr():
    return Detector(hub_model("facebook/detr-resnet-50"), None, 320, "cpu")


def cups(detector, image):
    with torch.no_grad():
        boxes, probs = detector(image)
    return boxes[probs[:, detector.config.label2id["cup"] + 1] > 0.7]


@pytest.mark.parametrize(
    "settings",
    [
        {"pad_size": SizeDict(height=480, width=480)},
        {"pad_size": SizeDict(height=480, width=320), "size": SizeDict(max_height=480, max_width=320)},
        {"pad_size": SizeDict(height=480, width=512), "size": SizeDict(height=256, width=384)},
    ],
)
def test_a_detectors_padding_moves_no_box(detr, settings, monkeypatch):
    photo = Image.open(shared("reference/bottom-up/photo.png")).convert("RGB")
    expected = cups(detr, photo)
    for name, value in (settings | {"do_pad": True}).items():
        monkeypatch.setattr(detr.preprocessing, name, value)
    assert box_iou(expected, cups(detr, photo)).max() > 0.7


@pytest.mark.parametrize(("stack", "step"), [(np.hstack, [450, 0]), (np.vstack, [0, 300])])
def test_each_thing_in_a_panorama_is_found_once(detr, stack, step):
    photo = Image.open(shared("reference/bottom-up/photo.png")).convert("RGB")
    expected = cups(detr, photo) + torch.arange(5)[:, None] * torch.tensor(step * 2)
    found = cups(detr, Image.fromarray(stack([photo] * 5)))
    assert len(found) == 5 and box_iou(expected, found).amax(1).min() > 0.7


@given(st.integers(1, 400), st.floats(2.6, 500), st.booleans(), st.sampled_from([0, 1 / 3]))
def test_a_panoramas_parts_cover_it(short, ratio, is_tall, overlap):
    size = (short, math.ceil(short * ratio))[:: 1 if is_tall else -1]
    parts = parts_of(size, 1.5, overlap)
    assert parts[0][:2] == (0, 0) and parts[-1][2:] == size and len(parts) <= MOST_PARTS
    assert all(one[is_tall] < other[is_tall] <= one[2 + is_tall] for one, other in pairwise(parts))


def test_a_thing_that_spans_three_parts_is_joined():
    windows = torch.tensor([[0.0, 0, 30, 10], [20, 0, 50, 10], [40, 0, 70, 10]])
    seen = [[[5.0, 2, 30, 6], [22, 7, 25, 9]], [[0.0, 2, 30, 6], [6, 7, 9, 9]], [[0.0, 2, 20, 6], [15, 7, 18, 9]]]
    boxes, _ = stitched([(torch.tensor(part), torch.eye(3)[1:]) for part in seen], windows)
    assert sorted(boxes.tolist()) == [[5, 2, 60, 6], [22, 7, 25, 9], [26, 7, 29, 9], [55, 7, 58, 9]]


@pytest.mark.parametrize("is_given", [False, True])
def test_use_leaves_no_trace_in_a_pickled_processor(processor, is_given, tmp_path, monkeypatch):
    extractor = load_extractor("grid", backbone=SAVERS["fine-tuned vit"](tmp_path), backbone_size=32)
    own = UniterProcessor(processor.tokenizer, extractor if is_given else extractor.settings)
    before = Hasher.hash(own), len(pickle.dumps(own))
    inputs = own(PHOTO, ["a red circle", "a"], max_length=4)
    assert (Hasher.hash(own), len(pickle.dumps(own))) == before
    assert_close(dict(pickle.loads(pickle.dumps(own))(PHOTO, ["a red circle", "a"], max_length=4)), dict(inputs))
    with pytest.raises(ValueError, match="'gpu' is not available here"):
        own.get_extractor("gpu")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    assert own.get_extractor("mps").device == pickle.loads(pickle.dumps(own)).get_extractor().device == "mps:0"


@pytest.mark.parametrize("has_it", [True, False])
def test_bfloat16_follows_the_processor_however_it_is_named(monkeypatch, has_it):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_it}, raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    assert [has_fast_bfloat16(device) for device in ("cpu", "cpu:0", "mps")] == [has_it, has_it, False]
