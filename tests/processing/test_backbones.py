import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import hub_model, shared
from synthetic_backbones import SAVERS, ofa_state, save_fairseq_ofa, save_moco, save_ofa, timm_vit
from torch.testing import assert_close

from modeling_uniter import load_extractor
from modeling_uniter.processing.backbone import Backbone, OfaEncoder

GOLDEN = {"atol": 1e-4, "rtol": 0}


def backbone(name, size=224):
    return Backbone(str(name), None, size, "cpu")


@pytest.fixture(scope="module")
def ofa_case():
    return load_file(shared("reference/probing/ofa_case.safetensors"))


def ofa_pixels(case, shape):
    return case[f"{shape}.rgb"].permute(2, 0, 1)[None] / 127.5 - 1


@pytest.mark.parametrize("save", [save_ofa, save_fairseq_ofa])
def test_ofa_gives_the_references_states(ofa_case, tmp_path, save):
    ofa = backbone(save(tmp_path))
    grid, _ = ofa(Image.fromarray(ofa_case["square.rgb"].numpy()))
    assert_close(grid.flatten(0, 1), ofa_case["small.square.output"][:-2], **GOLDEN)
    for shape in ("square", "oblong"):
        pixels = ofa_pixels(ofa_case, shape)
        for layer, name in ((0, "embedded"), (1, "layer0"), (None, "output")):
            assert_close(ofa.model(pixels, layer)[0].flatten(0, 1), ofa_case[f"small.{shape}.{name}"][:-2], **GOLDEN)
    with pytest.raises(ValueError, match="up to 672 pixels"):
        backbone(save(tmp_path), 688)


@pytest.mark.parametrize(("size", "stride"), [("base", 4), ("large", 8)])
def test_ofa_at_its_published_sizes(ofa_case, size, stride):
    grid, _ = OfaEncoder(ofa_state(size)).eval().requires_grad_(False)(ofa_pixels(ofa_case, "square"), None)
    assert_close(grid.flatten(0, 1)[:, ::stride], ofa_case[f"{size}.square.output_slice"][:-2], **GOLDEN)


def test_moco_is_its_base_encoder_with_twelve_heads(tmp_path):
    reference, pixels = timm_vit(12), torch.randn(1, 3, 96, 96)
    grid, whole = backbone(save_moco(tmp_path, reference), 96).model(pixels, None)
    assert_close(torch.cat([whole[None], grid.flatten(0, 1)]), reference.forward_features(pixels)[0], **GOLDEN)


def assert_square_lands_in_its_cells(name, size):
    """Off the diagonal and off centre, so that a transposed, flipped or shuffled grid would miss."""
    model, pixels = backbone(name, size), np.full((300, 400, 3), 118, np.uint8)
    blank = model(Image.fromarray(pixels))[0]
    pixels[0:75, 200:300] = 255
    change = (model(Image.fromarray(pixels))[0] - blank).norm(dim=2)
    quarters = torch.nn.functional.adaptive_avg_pool2d(change[None], 4)
    assert divmod(int(quarters.argmax()), 4) == (0, 2), (name, size)


@pytest.mark.parametrize("kind", SAVERS)
def test_every_backbone_keeps_patch_order_at_any_layer_and_size(tmp_path, kind):
    name = SAVERS[kind](tmp_path)
    for layer, size in (("", 256), (":1", 128)):
        assert_square_lands_in_its_cells(f"{name}{layer}", size)
    regions = load_extractor("grid", backbone=f"{name}:1", cells=2)(np.zeros((9, 9, 3), np.uint8))
    assert len(regions) == 5 and regions.extractor["backbone"] == f"{name}:1"


@pytest.mark.parametrize("name", ["facebook/vit-mae-base:1", "facebook/dinov2-small:1"])
def test_real_backbones_keep_patch_order(name):
    hub_model(name.partition(":")[0])
    assert_square_lands_in_its_cells(name, 224)


def test_an_untrained_control_repeats_and_differs_from_the_trained(tmp_path):
    name, photo = SAVERS["fine-tuned vit"](tmp_path), Image.effect_noise((40, 40), 50).convert("RGB")
    first, again, trained = (backbone(f"{prefix}{name}")(photo)[0] for prefix in ("untrained:", "untrained:", ""))
    assert torch.equal(first, again) and not torch.allclose(first, trained, atol=0.1)
    with pytest.raises(ValueError, match="layers 0 to 2"):
        backbone(f"{name}:3")(photo)


def test_a_probed_file_serves_the_detector_too(tmp_path):
    hub_model("facebook/detr-resnet-50")
    regions = load_extractor("detr", backbone=save_moco(tmp_path), detector_size=64)(np.zeros((64, 64, 3), np.uint8))
    assert regions.features.shape[1] == 48 and len(regions.class_probs) == len(regions) > 4


def test_other_files_and_models_are_refused(scenes, tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "other.pt")
    for name, message in ((tmp_path / "other.pt", "neither OFA nor a ViT"), (scenes.bert, "not a vision model")):
        with pytest.raises(ValueError, match=message):
            backbone(name)
