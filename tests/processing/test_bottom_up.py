"""Set UNITER_FULL_GOLDEN=1 to run the golden case at full size as well."""

import os
from functools import partial

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import shared

from modeling_uniter import load_extractor
from modeling_uniter.processing.bottom_up import ATTRIBUTES, OBJECTS, confidence_after_class_nms, move_boxes
from modeling_uniter.processing.photo import load_photo

close = partial(torch.testing.assert_close, atol=2e-4, rtol=0)
close_boxes = partial(torch.testing.assert_close, atol=0.01, rtol=0)
SETTINGS = {"small": {"detector_size": 224, "longest_side": 328, "proposals": 64}, "full": {}}
TINY = {"detector_size": 48, "proposals": 3}


def by_box(found, expected):
    """For each expected box, the row of the nearest found one: rows with near-equal scores may swap."""
    assert len(found) == len(expected)
    return torch.cdist(expected, found, p=1).argmin(1)


@pytest.mark.parametrize("size", ["small", "full"] if os.environ.get("UNITER_FULL_GOLDEN") else ["small"])
@torch.no_grad()
def test_golden_case(detector_weights, size, monkeypatch):
    tensors = load_file(shared("reference/bottom-up/case.safetensors"))
    case = {name.removeprefix(f"{size}."): value for name, value in tensors.items() if name.startswith(size)}
    image = load_photo(shared("reference/bottom-up/photo.png"))
    extractor = load_extractor("bottom-up", weights=detector_weights, preset="lxmert", device="cpu", **SETTINGS[size])
    network = extractor.network

    pixels, factors = extractor.pixels(image)
    close(pixels[0, :, ::8, ::8], case["pixel_slice"])
    maps = network.feature_map(pixels)
    close(maps[0, :: 16 if size == "small" else 64], case["res4_slice"])
    proposals = network.propose(maps, tuple(case["image_size"].tolist()), extractor.proposals)
    rows = by_box(proposals, case["proposals"])
    close_boxes(proposals[rows], case["proposals"])
    features = network.region_features(maps, proposals)
    close(features[rows, :: 1 if size == "small" else 16], case["proposal_features"])
    if size == "small":
        assert rows.tolist() == list(range(len(rows)))
        close(network.predict(features).class_probs, case["proposal_class_probs"])
        close(network.predict(features).attribute_logits, case["proposal_attribute_logits"])

    monkeypatch.setattr(network, "region_features", lambda *_: features)  # just checked, and most of the work
    port = extractor.find(image)
    order = by_box(port.boxes, case["port.boxes"])
    assert size == "full" or order.tolist() == list(range(36))
    close_boxes(port.boxes[order], case["port.boxes"])
    close(port.features[order], case["port.features"])
    close(port.scores[order], case["port.object_probs"])
    assert [port.objects[row] for row in order] == [OBJECTS[index] for index in case["port.object_ids"]]
    assert [port.attributes[row] for row in order] == [ATTRIBUTES[index] for index in case["port.attribute_ids"]]

    # The reference applies UNITER's selection to the port's proposals.
    close(
        confidence_after_class_nms(proposals / factors, network.predict(features)[0][:, :-1])[rows], case["uniter.conf"]
    )
    selecting = load_extractor("bottom-up", weights=detector_weights, device="cpu", **SETTINGS[size])
    selecting.network, selecting.pixels = network, extractor.pixels
    ours = selecting.find(image)
    order = by_box(ours.positions[:, :6], case["uniter.norm_bb"])
    assert size == "full" or order.tolist() == list(range(len(order)))
    close(ours.positions[order, :6], case["uniter.norm_bb"])
    close(ours.class_probs[order[:10]], case["uniter.soft_labels"])


def test_names_are_the_vocabularies():
    for names, file in ((OBJECTS, "objects_vocab.txt"), (ATTRIBUTES, "attributes_vocab.txt")):
        lines = shared(f"reference/bottom-up/{file}").read_text(encoding="utf-8").splitlines()
        assert names == [line.split(",")[0].strip() for line in lines]


@pytest.mark.parametrize(("preset", "shape"), [("uniter", (600, 900)), ("lxmert", (800, 1200))])
def test_presets_resize_as_their_sources(detector_weights, preset, shape):
    extractor = load_extractor("bottom-up", weights=detector_weights, preset=preset)
    assert extractor.pixels(Image.new("RGB", (450, 300)))[0].shape[2:] == shape
    assert extractor.pixels(Image.new("RGB", (900, 300)))[0].shape[3] == extractor.longest_side


@pytest.mark.parametrize("preset", ["uniter", "lxmert"])
def test_few_or_no_proposals_and_given_boxes(detector_weights, preset):
    extractor = load_extractor("bottom-up", weights=detector_weights, preset=preset, **TINY)
    for size in ((1, 1), (3000, 1)):
        assert 1 <= len(extractor(Image.new("RGB", size))) <= 3
    photo = Image.effect_noise((60, 40), 60)
    extractor.network.weights["proposal_generator.rpn_head.anchor_deltas.bias"].fill_(1e4)  # all leave the photo
    whole = extractor(photo)
    close_boxes(whole.boxes, torch.tensor([[0.0, 0, 60, 40]])) if preset == "uniter" else None
    given = extractor(photo, [[0, 0, 60, 40], [5, 5, 5, 5]])
    assert len(whole) == 1 and given.boxes[1].tolist() == [5, 5, 5, 5] and given.class_probs.shape == (2, 1601)
    torch.testing.assert_close(given.features[:1], whole.features, atol=2e-3, rtol=2e-3)


def test_box_growth_is_capped():
    close_boxes(
        move_boxes(torch.tensor([[-1.0, -1, 1, 1]]), torch.tensor([[0.0, 0, 99, 0]])),
        torch.tensor([[-62.5, -1, 62.5, 1]]),
    )


def test_other_weights_are_refused(tmp_path):
    torch.save({"weight": torch.zeros(1)}, tmp_path / "other.pt")
    with pytest.raises(ValueError, match=r"other\.pt is not the bottom-up detector"):
        load_extractor("bottom-up", weights=tmp_path / "other.pt")(Image.new("RGB", (9, 9)))
    with pytest.raises(OSError, match="--weights FILE"):
        load_extractor("bottom-up", weights=tmp_path / "absent.pt")
