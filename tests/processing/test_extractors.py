import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from support import hub_model, random_regions, shared
from torch.testing import assert_close

from modeling_uniter import UniterProcessor, load_extractor
from modeling_uniter.processing.backbone import pool_boxes


@pytest.fixture
def picture():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)).resize((64, 48))


def features(photo):
    return load_extractor("pixels")(photo).features


def test_every_form_of_a_picture_gives_the_same_regions(picture, tmp_path):
    picture.save(tmp_path / "a.png")
    array = np.array(picture)
    forms = [tmp_path / "a.png", str(tmp_path / "a.png"), array, array / 255, torch.tensor(array).permute(2, 0, 1)]
    for form in [*forms, picture.convert("RGBA"), picture.convert("CMYK")]:
        assert torch.equal(features(form), features(picture))


def test_exif_rotation_grey_and_alpha(picture, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    for form in (tmp_path / "turned.png", Image.open(tmp_path / "turned.png")):
        assert torch.equal(features(form), features(picture))
    grey = picture.convert("L")
    assert torch.equal(
        features(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), features(grey.convert("RGB"))
    )
    assert (features(Image.new("RGBA", (9, 9))) == 1).all()  # transparent is white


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


def test_the_processor_remembers_its_extractor_and_refuses_another(processor, picture, tmp_path):
    UniterProcessor(processor.tokenizer, load_extractor("pixels", cells=3)).save_pretrained(tmp_path)
    loaded = UniterProcessor.from_pretrained(tmp_path)
    inputs = loaded(text=["a red circle", "blue"], images=picture)
    assert inputs["region_features"].shape == (2, 9, 192) and inputs["attention_mask"].sum(1).tolist() == [5, 3]
    positions = loaded(images=picture, boxes=[[16, 12, 48, 24]])["region_positions"]
    assert positions.tolist() == [[[0.25, 0.25, 0.75, 0.5, 0.5, 0.25, 0.125]]]
    with pytest.raises(ValueError, match=r"'pixels'.*'detr'"):
        loaded(text="a", regions=random_regions(extractor={"name": "detr"}))
    with pytest.raises(ValueError, match="outside its 64×48 photo"):
        loaded(images=picture, boxes=[[0, 0, 90, 20]])


def test_the_processor_takes_any_collection_and_pads_to_a_length(processor, picture):
    processor = UniterProcessor(processor.tokenizer, "pixels")
    expected = processor(images=[picture, picture])["region_features"]
    column = datasets.Dataset.from_dict({"image": [picture, picture]})["image"]
    for images in (column, iter([picture, picture]), np.stack([picture, picture])):
        assert_close(processor(images=images)["region_features"], expected)
    padded = processor(text=["a red circle", "blue"], padding="max_length", max_length=9)
    assert padded["input_ids"].shape == (2, 9) and padded["attention_mask"].sum(1).tolist() == [5, 3]
