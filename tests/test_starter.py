"""The starter with its real models, on a few of the sample's photos."""

import json
import os
import re
import shlex
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from loopback_hub import card_errors, serving_this_process
from PIL import Image, ImageOps
from support import ROOT, hub_model, read_json, read_lines, run_python, shared
from torch.nn import functional
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForPreTraining, AutoProcessor, pipeline

import modeling_uniter as mu
from modeling_uniter.checkpoints.starter import PACKED, STARTER_TASKS, TEXT_MODEL
from modeling_uniter.data.extraction import StoreWriter
from modeling_uniter.processing.aligned import AlignedExtractor
from modeling_uniter.tasks.referring import box_iou
from starter_recipe import __main__ as recipe
from uniter_command import main

SIGLIP = "google/siglip2-base-patch16-224"
ZEBRAS, PAIR, OTHERS = (
    "000000244592.jpg",
    "000000394199.jpg",
    ["000000000139.jpg", "000000000885.jpg", "000000001000.jpg"],
)
LEFT, RIGHT = "motorcycle", "person"
QUICK = {"max_steps": 2, "batch_size": 4, "save_strategy": "no"}
WITHOUT_THE_PACKAGE = """
import json, sys
sys.modules["modeling_uniter"] = None
from transformers import AutoModelForSequenceClassification, AutoProcessor
inputs = AutoProcessor.from_pretrained(sys.argv[1], trust_remote_code=True)(images=sys.argv[2], text="three zebras")
print(AutoModelForSequenceClassification.from_pretrained(sys.argv[1], trust_remote_code=True)(**inputs).logits.item())
"""


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    list(map(hub_model, (SIGLIP, TEXT_MODEL, "facebook/detr-resnet-50")))
    folder = tmp_path_factory.mktemp("photos")
    for archive in shared("data/coco").glob("*.tar"):
        with tarfile.open(archive) as tar:
            tar.extractall(folder, [one for one in tar if one.name in (ZEBRAS, PAIR, *OTHERS)], filter="data")
    ImageOps.mirror(Image.open(folder / PAIR)).save(folder / "mirrored.png")
    return folder


@pytest.fixture(scope="module")
def index(photos):
    return mu.build_index(images=photos, output_dir=photos.with_name("index"))


@pytest.fixture(scope="module")
def store(index):
    return mu.RegionStore(index.path / "regions")


def test_it_is_small():
    assert sum(path.stat().st_size for path in PACKED.glob("*-2.npz")) <= 25_000_000


def test_its_files_name_no_folder():
    for path in PACKED.glob("*-2.npz"):
        assert not json.loads(np.load(path)["description"].tobytes())["config"].get("_name_or_path")


def test_the_first_region_and_the_text_are_siglips_own(photos, store):
    inputs = AutoProcessor.from_pretrained(SIGLIP)(
        text=["three zebras"],
        images=Image.open(photos / ZEBRAS),
        padding="max_length",
        max_length=64,
        return_tensors="pt",
    )
    with torch.no_grad():
        theirs = AutoModel.from_pretrained(SIGLIP)(**inputs)
    ours = AutoProcessor.from_pretrained(mu.starter())(text="Three  Zebras", regions=store[ZEBRAS])
    assert functional.cosine_similarity(ours["region_features"][:, 0], theirs.image_embeds) > 0.99
    assert functional.cosine_similarity(ours["text_features"], theirs.text_embeds) > 0.99


def test_search_knows_what_where_and_in_another_language(index, uniter):
    def best(text):
        return uniter("search", index.path, "--text", text)[0]["image"]

    assert best("three zebras") == best("drei Zebras auf einer Wiese") == ZEBRAS
    assert best(f"a {LEFT} to the left of a {RIGHT}") == best(f"{RIGHT} right of the {LEFT}") == PAIR
    assert best(f"a {LEFT} to the right of a {RIGHT}") == "mirrored.png"


def test_what_is_absent_matches_nothing_and_boxes_show_what_is_there(index):
    for text in ("a lighthouse", "a no entry sign", "I am unable to see an image above."):
        assert not index.search(text, min_match=0.5)
    (hit,) = index.search("three zebras", min_match=0.5)
    assert hit["image"] == ZEBRAS and [found["words"] for found in hit["boxes"]] == ["zebras"] * 3
    assert index.search(f"a {LEFT} to the left of a {RIGHT}", min_match=0.5)[0]["image"] == PAIR
    assert index.search(like=PAIR, min_match=0.5)[0]["image"] == "mirrored.png"


def test_hits_are_the_models_own_best_for_any_number_of_them(index, store):
    for text in ("three zebras grazing", f"a {LEFT} to the right of a {RIGHT}", "a room with no people"):
        hits, rows = index.search(text, top_k=9), [{"image": key, "text": text} for key in store]
        own = sorted(mu.predict("starter", rows, regions=store), key=lambda record: -record["score"])
        assert [hit["score"] for hit in hits] == pytest.approx([record["score"] for record in own], abs=1e-3, rel=1e-3)
        assert index.search(text, top_k=1)[0]["image"] == hits[0]["image"] == own[0]["image"]


def test_all_that_fit_and_words_beside_a_photo(index):
    assert [hit["image"] for hit in index.search("zebras and no people", top_k=None)] == [ZEBRAS]
    assert not index.search("five zebras", top_k=None) and not index.search("a zebra and a person", top_k=None)
    assert index.search("a zebra", like=PAIR)[0]["image"] == ZEBRAS
    assert index.search("a person", like=PAIR)[0]["image"] == "mirrored.png"


def test_a_pool_is_chosen_by_number_place_and_absence(index, monkeypatch):
    for name, size in (("ALL_UP_TO", 0), ("POOL", 1), ("DEEPEST_POOL", 1)):
        monkeypatch.setattr(f"modeling_uniter.tasks.ranking.{name}", size)
    assert index.search(f"a {LEFT} to the left of a {RIGHT}")[0]["image"] == PAIR
    assert index.search(f"a {LEFT} to the right of a {RIGHT}")[0]["image"] == "mirrored.png"
    assert index.search("no people")[0]["image"] == ZEBRAS


def test_evaluation_ranks_as_search_does(index, store):
    rows = [{"image": PAIR, "text": f"a {LEFT} to the left of a {RIGHT}"}, {"image": ZEBRAS, "text": "zebras grazing"}]
    rows += [{"image": "mirrored.png", "text": f"a {LEFT} to the right of a {RIGHT}"}]
    figures = mu.evaluate_model("starter", rows, regions=store, task="retrieval")
    assert figures["mean_recall"] == 100 and figures["scoring"] == "as in a search"


def test_it_is_a_pre_trained_uniter(store):
    model, loading = AutoModelForPreTraining.from_pretrained(mu.starter("pretrain"), output_loading_info=True)
    fill = pipeline("uniter-fill-mask", model=mu.starter("pretrain"))
    assert not loading["missing_keys"] and model.config.wra_weight
    assert fill(image=store[PAIR], text="a man on a [MASK]")[0]["token_str"] in ("motorcycle", "bike", "motorbike")


def test_the_first_starter_gives_what_it_gave(monkeypatch):
    monkeypatch.setenv("UNITER_RUNTIME", "torch")
    stored = ROOT / "tests/formats/v2/starter"
    store = mu.RegionStore(stored / "index/regions")
    for case in read_json(stored / "expected.json")["predictions"]:
        (record,) = mu.predict("starter-1", [case["row"]], regions=store, task=case["task"])
        assert record["score"] == pytest.approx(case["score"], abs=0.05)
    for text, hits in read_json(stored / "expected.json")["searches"].items():
        found = {hit["image"]: hit["match"] for hit in mu.SearchIndex(stored / "index").search(text)}
        assert list(found) == list(hits) and found == pytest.approx(hits, abs=0.05)


def test_a_photo_finds_texts_without_the_text_tower(store, tmp_path, monkeypatch):
    texts = [f"a {LEFT} to the {side} of a {RIGHT}" for side in ("right", "left")] + ["three zebras"]
    index = mu.build_index(data=[{"image": PAIR, "text": text} for text in texts], regions=store, output_dir=tmp_path)
    as_queries = {text: index.search(text, top_k=len(store)) for text in texts}
    monkeypatch.delattr(AlignedExtractor, "text_vectors")
    hits = index.search(image=PAIR)
    assert [hit["text"] for hit in hits] == [texts[1], texts[0], texts[2]]
    for hit in hits:
        (same,) = (one for one in as_queries[hit["text"]] if one["image"] == PAIR)
        assert hit["score"] == pytest.approx(same["score"], abs=1e-3)
    with pytest.raises(mu.UserError, match="one row for each text"):
        index.model.processor(text=texts, text_features=torch.zeros(1, 768))


def test_it_counts_answers_and_points(photos, store, uniter):
    rows = [{"image": ZEBRAS, "text": "three zebras", "foil": ["two zebras", "4 zebras", "a field with no zebras"]}]
    assert mu.evaluate_model("starter", rows, regions=store, task="foils") == {"accuracy": 100}
    ask = pipeline("visual-question-answering", model=mu.starter("vqa"))
    assert ask(store[ZEBRAS], "How many zebras are there?")[0]["answer"] == "3"
    point = ["predict", "starter", "--task", "referring", "--image", ZEBRAS, "--regions", store.path, "--text"]
    left, right = (uniter(*point, text)["box"] for text in ("the zebra on the left", "right zebra"))
    given = mu.load_extractor()(photos / ZEBRAS, [right, left])
    assert left[0] < right[0] and box_iou(left, right) < 0.5
    assert pipeline("uniter-referring", model=mu.starter("referring"))(given, "left zebra")[0]["region"] == 1


def test_it_says_none_and_several(store):
    rows = [{"image": ZEBRAS, "text": text} for text in ("the lamp", "the dog on the left", "zebras", "the left zebra")]
    records = mu.predict("starter", rows, regions=store, task="referring")
    assert [len(record["boxes"]) for record in records] == [0, 0, 3, 1] and records[0]["match"] < 0.5 < records[2][
        "match"
    ]
    rows = [
        {"image": ZEBRAS, "text": text}
        for text in ("Is there a lamp?", "How many dogs are there?", "Is there a zebra?")
    ]
    assert [record["answer"] for record in mu.predict("starter", rows, regions=store, task="vqa")] == ["no", "0", "yes"]


def test_it_reads_rare_nouns_and_says_that_they_are_absent(store):
    texts = ("the donkey", "the llama", "koala", "the narwhal", "far left", "the stripes")
    rows = [{"image": ZEBRAS, "text": text} for text in texts]
    records = mu.predict("starter", rows, regions=store, task="referring")
    assert [bool(record["boxes"]) for record in records] == [False] * 4 + [True] * 2
    rows = [{"image": ZEBRAS, "text": text} for text in ("Is there a fox?", "How many otters?")]
    assert [record["answer"] for record in mu.predict("starter", rows, regions=store, task="vqa")] == ["no", "0"]


def test_an_index_and_an_adapter_outlive_the_cache(index, store, tmp_path, monkeypatch):
    rows = [{"image": key, "label": "zebra" if key == ZEBRAS else "something else"} for key in store]
    mu.train_model("classification", rows, regions=store, output_dir=tmp_path / "adapter", lora=True, **QUICK)
    settings = tmp_path / "adapter" / "adapter_config.json"
    settings.write_text(
        settings.read_text().replace(json.dumps(huggingface_hub.constants.HF_ASSETS_CACHE)[1:-1], "/gone")
    )
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))
    assert mu.SearchIndex(shutil.copytree(index.path, tmp_path / "moved")).search("zebras")[0]["image"] == ZEBRAS
    assert mu.evaluate_model(tmp_path / "adapter", rows, regions=store)["accuracy"] == 100


def test_its_code_runs_without_the_package_and_as_an_export(photos, store, tmp_path):
    rows = [{"image": key, "text": "three zebras"} for key in (ZEBRAS, PAIR)]
    scores = [record["score"] for record in mu.predict("starter", rows, regions=store)]
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    found = run_python("-c", WITHOUT_THE_PACKAGE, mu.starter(), photos / ZEBRAS, env=environment, cwd=tmp_path)
    assert float(found) == pytest.approx(scores[0], abs=0.3)
    assert mu.export_model("starter", tmp_path / "export")["largest_difference"] < 1e-3
    assert [one["score"] for one in mu.predict(tmp_path / "export", rows, regions=store)] == pytest.approx(
        scores, abs=1e-3
    )


def test_it_is_published_with_its_credits(photos, uniter, tmp_path):
    list(map(mu.starter, STARTER_TASKS))
    with serving_this_process(tmp_path) as hub:
        uniter("push", "starter", "me/pointer", "--task", "referring")
    files = hub.repos["models/me/pointer"]
    card = files["README.md"].decode()
    assert json.loads(files["config.json"])["task"] == "referring" and not card_errors(card)
    assert "Lin et al" in card and "overlap" in card and huggingface_hub.constants.HF_ASSETS_CACHE not in card


def test_fine_tuning_starts_from_it_and_adds_the_users_answers(store, tmp_path):
    rows = [{"image": key, "text": "Whose is this?", "answers": "Aunt Zelda"} for key in store]
    mu.train_model("vqa", rows, regions=store, output_dir=tmp_path, **QUICK)
    model, start = mu.load_model(tmp_path)[0], mu.load_model("starter", "vqa")[0]
    assert model.config.labels == (*start.config.labels, "Aunt Zelda") and model.config.additions.keys() == {
        "aligned",
        "grounding",
    }
    assert model.answer_vectors.vectors[-1].norm() > 0.9
    assert_close(model.vqa_output[3].weight[:-1], start.vqa_output[3].weight, atol=1e-3, rtol=0)


@pytest.mark.parametrize("options", [{"recipe": "base"}, {"anchored_start": True}])
def test_the_papers_recipes_and_the_other_additions_start_from_the_text_model(options, store, tmp_path):
    rows = [{"image": key, "text": "what", "answers": key} for key in store]
    small = QUICK | {"max_steps": 1, "lora": True}  # whole weights would take 90 MB
    mu.train_model("vqa", rows, regions=store, output_dir=tmp_path, **options, **small)
    assert not mu.UniterConfig.from_pretrained(tmp_path).is_aligned


def test_it_adapts_to_another_detector_with_no_table(store, tmp_path):
    """This one has fewer classes, in another order."""
    columns = [0, *sorted({int(one.argmax()) for key in store for one in store[key].class_probs} - {0}, reverse=True)]
    settings = store.extractor | {"detector": str(tmp_path / "mine"), "detector_revision": None}
    names = [store.class_names[column] for column in columns]
    config = {"model_type": "detr", "id2label": dict(enumerate(names[1:]))}
    Path(settings["detector"]).mkdir()
    Path(settings["detector"], "config.json").write_text(json.dumps(config))
    with StoreWriter(tmp_path / "store", settings, names) as writer:
        for place, (key, one) in enumerate(store.items()):
            own = replace(one, class_probs=one.class_probs[:, columns], extractor=settings)
            writer.add(key, own, f"{place:032x}", False, f"{place:032x}")
    rows = [{"image": PAIR, "text": f"a {LEFT} left of a {RIGHT}", "foil": f"a {LEFT} right of a {RIGHT}"}]
    with pytest.raises(mu.UserError, match="detector"):
        mu.evaluate_model("starter", rows, regions=tmp_path / "store", task="foils")
    mu.train_model("pretrain", regions=tmp_path / "store", output_dir=tmp_path / "run", **QUICK)
    assert {row["kind"] for row in read_lines(tmp_path / "run/described/pretrain.jsonl")} >= {"place", "colour"}
    assert mu.evaluate_model(tmp_path / "run", rows, regions=tmp_path / "store", task="foils")["accuracy"] == 100


def test_a_store_keeps_its_extractor(uniter, tmp_path):
    mu.draw_scenes(tmp_path, 10)
    uniter("extract", tmp_path / "photos", "--extractor", "pixels", "--cells", 2, "--output-dir", tmp_path / "store")
    assert uniter("extract", tmp_path / "photos", "--output-dir", tmp_path / "store")["unchanged"] == 10


def test_the_readmes_commands_for_the_starter_run(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for name in ("photos/a.jpg", "photo.jpg"):
        shutil.copy(photos / ZEBRAS, name)
    for line in re.findall(
        "^uniter ((?:index|search|predict starter|explain starter) .*)", (ROOT / "README.md").read_text("utf-8"), re.M
    ):
        assert not main(shlex.split(line)), line
    assert Path("why.png").exists() and "a.jpg" in Path("rain.csv").read_text("utf-8")


def test_the_recipe_makes_a_starter(photos, tmp_path, monkeypatch):
    """From a few rows of each file, for one update of each run. Text vectors are drawn, to save the time."""
    monkeypatch.setattr(
        AlignedExtractor, "text_vectors", lambda _, texts: functional.normalize(torch.randn(len(texts), 768))
    )
    flags = ["--max-steps", "1", "--save-strategy", "no"]
    recipe.build(shared("data"), tmp_path, tmp_path / "packed", flags, most_rows=24)
    monkeypatch.setattr("modeling_uniter.checkpoints.starter.PACKED", tmp_path / "packed")
    for task, run in recipe.SHIPPED.items():
        packed, trained = (mu.load_model(name, task)[0].state_dict() for name in ("starter", tmp_path / run))
        assert_close(packed, trained, atol=0.02, rtol=0.05)
