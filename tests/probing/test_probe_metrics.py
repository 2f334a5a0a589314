import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from support import read_json, shared

from modeling_uniter.probing.probe import attribute_scores, attribute_weights, object_scores
from modeling_uniter.probing.segmentation import (
    MaskTransformer,
    Segment,
    Tally,
    _extent,
    _record,
    coco_map,
    draw_mask,
    encode_mask,
    mean_iou,
    parse_crowd,
    parse_mask,
)


def test_vaws_golden_case():
    case, index = (
        np.load(shared("reference/probing/vaw_case.npz")),
        read_json(shared("data/formats/vaw/attribute_index.json")),
    )
    named = read_json(shared("reference/probing/vaw_groups.json")) | read_json(
        shared("data/formats/vaw/head_tail.json")
    )
    groups = {group: [index[name] for name in names] for group, names in named.items()}
    found = attribute_scores(case["scores"], case["labels"], groups | {str(n): [n] for n in range(620)})
    wanted = read_json(shared("reference/probing/vaw_expected.json")) | dict(enumerate(case["ap"]))
    for name, value in wanted.items():
        assert found["map" if name == "all" else f"map_{name}"] / 100 == pytest.approx(value, abs=1e-6)


def test_rare_attributes_weigh_more_and_unknown_labels_a_thousandth():
    negative, positive, unknown = attribute_weights(np.array([[1, 1]] + [[1, 0]] * 1023 + [[0, 2]])).numpy()
    # 1,024 positives to the power -0.1 is a half, against 1 for a single one.
    assert (negative + positive) / 2 == pytest.approx([2 / 3, 4 / 3])
    assert positive[0] / negative[0] == pytest.approx(0.5) and unknown == pytest.approx(negative / 1000)


def test_object_scores_by_hand():
    scores = object_scores(np.array([0, 0, 0, 0, 3]), np.array([0, 0, 0, 3, 3]), majority=3)
    assert scores == {"accuracy": 80, "mean_class_accuracy": 75, "majority_accuracy": 40}


def split_of(*pairs):
    tally = Tally(4)
    for predicted, truth in np.array(pairs):
        tally.add("photo", predicted, truth, predicted, truth)
    return {"miou": mean_iou(tally.confusion)} | tally.halves()


def test_the_split_by_hand():
    assert split_of(([0, 2, 2, 0], [0, 1, 1, 0])) == pytest.approx(
        {"miou": 100 / 3, "label_f1": 0, "foreground_miou": 100}
    )
    assert split_of(([1, 0, 0, 0], [0, 0, 0, 1])) == pytest.approx({"miou": 25, "label_f1": 100, "foreground_miou": 25})
    # Class 1 has precision 1/2 and recall 1; class 2 has 1 and 1/2. Foreground shares 4 of 6 pixels, background 2 of 4.
    scores = split_of(([1, 1, 0, 0], [1, 1, 2, 0]), ([2, 1, 1, 0], [2, 2, 0, 0]))
    assert scores == pytest.approx(
        {"miou": 100 * (2 / 4 + 2 / 4 + 1 / 3) / 3, "label_f1": 75, "foreground_miou": 100 * 7 / 12}
    )


def test_instance_map_by_hand():
    def strip(label, start, end, crowd=False, **more):
        mask = np.tile((np.arange(100) >= start) & (np.arange(100) < end), (4, 1))
        return _record(0, Segment(label, mask, _extent(mask), crowd)) | more

    true = [strip(1, 0, 40), strip(1, 60, 100, crowd=True)]
    # An IoU of 0.725 passes five of the ten thresholds, and a detection in a crowd costs nothing.
    found = [strip(1, 0, 29, score=0.5), strip(1, 70, 80, score=0.9)]
    assert [coco_map(found, true, 1, kind, True) for kind in ("bbox", "segm")] == pytest.approx([50, 50])
    misnamed = [strip(2, 0, 40, score=0.5)]
    assert [coco_map(misnamed, true, 1, "segm", by_class) for by_class in (True, False)] == pytest.approx([0, 100])
    assert coco_map([], true, 1, "segm", True) == 0


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=70)))
def test_compressed_runs_give_back_their_mask(pixels):
    size = pixels.shape[::-1]
    assert (draw_mask(json.loads(parse_mask(encode_mask(pixels))), size, size) == pixels).all()


@given(st.text("0123456789:;<=>?@PQRo~ ", max_size=9) | st.lists(st.integers(-2, 9), max_size=4))
def test_any_runs_are_drawn_or_refused(counts):
    try:
        mask = json.loads(parse_mask({"size": [2, 3], "counts": counts}))
    except ValueError as error:
        assert "expected" in str(error) or "do not cover" in str(error)
    else:
        assert draw_mask(mask, (3, 2), (6, 4)).shape == (4, 6)


def test_the_lattices_losses_average_to_the_loss_on_every_pixel(monkeypatch):
    grids, labels = torch.randn(2, 3, 2, 6), torch.randint(5, (2, 32, 48))
    head = MaskTransformer(grids.flatten(0, 2), 8, 5).eval()
    shifts = iter(torch.cartesian_prod(torch.arange(4), torch.arange(4)))
    monkeypatch.setattr(torch, "randint", lambda *_: next(shifts))
    losses = torch.stack([head(grids, list(labels))["loss"] for _ in range(16)])
    torch.testing.assert_close(losses.mean(), torch.nn.functional.cross_entropy(head.logits(grids, (32, 48)), labels))


def test_a_crowd_is_marked_as_people_write_it():
    assert all(parse_crowd(cell) is True for cell in (True, 1, 1.0, "1", "TRUE", " Yes"))
    assert all(parse_crowd(cell) is False for cell in (False, 0, 0.0, "0.0", "False", "no"))
    for cell in (2, 0.5, "10", "maybe"):
        with pytest.raises(ValueError, match="cannot be"):
            parse_crowd(cell)


def test_polygons_are_scaled_and_slivers_dropped():
    mask = json.loads(parse_mask("[[0, 0, 10, 0, 10, 10, 0, 10], [1, 1, 2, 2]]"))
    assert _extent(draw_mask(mask, (20, 40), (8, 8))).tolist() == [0, 0, 4, 2]
