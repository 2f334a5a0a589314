import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import modeling_uniter as mu

TEXT = "A red circle at the top left"
MARKUP = '</script><script>document.title="run"</script> <img src=x onerror=alert(1)> $\\frac$ EXPLANATION'


@pytest.fixture(scope="module")
def model(pretrained):
    return mu.load_model(pretrained)


def lit(page, side):
    script = "marks => marks.map(mark => +mark.style.getPropertyValue('--lit'))"
    return torch.tensor(page.locator(f"#{side} button").evaluate_all(script), dtype=torch.float32)


def test_the_figures_are_the_models_own(model, scenes):
    photo, (network, processor) = scenes.photos / "00001.png", model
    found = mu.explain(model, photo, TEXT)
    encoded = network.uniter(**processor(images=photo, text=TEXT), output_attentions=True)
    plan = mu.word_region_alignment(encoded.text_hidden_state, encoded.region_hidden_state).plan
    assert found.words == TEXT.split() and found.boxes[3].tolist() == [32, 32, 64, 64]
    assert_close(found.plan, plan[0, 1:-1])
    assert_close(found.words_to_regions[1], encoded.attentions[1][0, :, 1:8, 9:])
    assert_close(found.regions_to_words[0], encoded.attentions[0][0, :, 9:, 1:8])
    assert torch.equal(mu.explain(model, photo, TEXT, regions=scenes.store).plan, found.plan)


def test_a_words_pieces_are_one_word(model, scenes):
    network, processor = model
    vocabulary = processor.tokenizer.get_vocab()
    vocabulary["##s"] = vocabulary.pop("heavy")
    pieces = mu.UniterProcessor(type(processor.tokenizer)(vocab=vocabulary), processor.extractor)
    found = mu.explain((network, pieces), scenes.photos / "00001.png", "red Circles")
    assert found.words == ["red", "Circles"]
    assert_close(found.plan.sum(1), torch.tensor([1 / 5, 2 / 5]))


def test_choosing_lights_the_other_side(model, scenes, page, tmp_path):
    found = mu.explain(model, scenes.photos / "00001.png", TEXT, output=tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())

    def assert_lit(side, values):
        assert_close(lit(page, side), values / values.max(), atol=1e-3, rtol=0)

    assert_lit("regions", found.plan[0])
    page.get_by_role("button", name="circle").hover()
    assert_lit("regions", found.plan[2])
    assert page.locator(".lit").count() == (found.plan[2] >= 0.6 * found.plan[2].max()).sum()
    photo = page.locator("img").bounding_box()
    page.mouse.click(photo["x"] + 0.75 * photo["width"], photo["y"] + 0.25 * photo["height"])
    assert_lit("words", found.plan[:, 1])
    page.get_by_text("Inside the model").click()
    page.select_option("#view", "attention")
    assert_lit("words", found.regions_to_words.mean((0, 1))[1])
    page.select_option("#layer", "2")
    page.select_option("#head", "3")
    assert_lit("words", found.regions_to_words[1, 2, 1])
    page.get_by_role("button", name="red").focus()
    assert_lit("regions", found.words_to_regions[1, 2, 1])


def test_markup_stays_text_in_the_page_the_notebook_and_the_picture(model, scenes, page, tmp_path):
    regions = mu.RegionStore(scenes.store)["00001.png"]
    regions.objects = [MARKUP] * 4
    found = mu.explain(model, scenes.photos / "00001.png", MARKUP, regions=regions, output=tmp_path / "picture.PNG")
    assert np.asarray(Image.open(tmp_path / "picture.PNG")).std() > 10
    found.save(tmp_path / "page.html")
    (tmp_path / "notebook.html").write_text(found._repr_html_(), "utf-8")
    for name, holder in (("page.html", page), ("notebook.html", page.frame_locator("iframe"))):
        page.goto((tmp_path / name).as_uri())
        holder.locator(".box").first.click()
        assert "".join(holder.locator("#words button").all_text_contents()) == MARKUP.replace(" ", "")
        assert MARKUP in holder.locator("#reading").text_content()
        assert holder.locator("img").count() == 1 and page.title() != "run"


@pytest.mark.filterwarnings("error:Glyph")
def test_words_that_the_font_lacks_point_to_the_page(model, scenes, tmp_path, caplog):
    found = mu.explain(model, scenes.photos / "00001.png", "red 圆 गोल", output=tmp_path / "picture.png")
    assert found.words == ["red", "圆", "गोल"] and "FILE.html" in caplog.text


def test_saving_replaces_only_an_explanation(model, scenes, tmp_path):
    found = mu.explain(model, scenes.photos / "00001.png", TEXT, output=tmp_path / "ours.html")
    found.save(tmp_path / "ours.html")
    (tmp_path / "theirs.html").write_text("notes")
    with pytest.raises(ValueError, match="already exists"):
        found.save(tmp_path / "theirs.html")


def test_the_command(uniter, pretrained, scenes, tmp_path):
    command = ("explain", pretrained, "--image", scenes.photos / "00001.png", "--output", tmp_path / "out.html")
    result = uniter(*command, "--text", TEXT, "--layer", 2)
    assert [entry["word"] for entry in result["words"]] == TEXT.split() and '"layer": 2' in command[-1].read_text(
        "utf-8"
    )
    for message, flags in {
        "between 1 and 2": ("--text", TEXT, "--layer", 3),
        "Shorten it": ("--text", "red " * 200),
        "one sentence": ("--text", " "),
        "must end in .html or .png": ("--text", TEXT, "--output", tmp_path / "out.pdf"),
        "would replace the input": ("--text", TEXT, "--output", scenes.photos / "00001.png"),
    }.items():
        assert message in uniter(*command, *flags, fails=True)
