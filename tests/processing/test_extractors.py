import shutil
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from support import hub_model, shared
from synthetic_backbones import SAVERS
from torch.testing import assert_close

from modeling_uniter import Extractor, Regions, RegionStore, UniterProcessor, load_extractor, register_extractor
from modeling_uniter.processing.backbone import pool_boxes
from modeling_uniter.processing.extractors import EXTRACTORS
from modeling_uniter.processing.weights_file import read_weights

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
    given = extractor(photo, regions.boxes[1:])
    assert_close(given.features, regions.features[1:], atol=4e-3, rtol=2e-3)
    assert given.extractor == regions.extractor and regions.extractor["detector_revision"]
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
    assert own.get_extractor("meta").device == own.get_extractor().device == "meta"


@pytest.mark.parametrize(
    "text", ["", "<!DOCTYPE html>", '{"error": 404}', "version https://git-lfs", "Entry not found"]
)
def test_a_saved_error_page_is_a_failed_download(text, tmp_path):
    for name in ("weights.pt", "weights.safetensors"):
        (tmp_path / name).write_text(text)
        with pytest.raises(ValueError, match="is a failed download"):
            read_weights(tmp_path / name, name)
