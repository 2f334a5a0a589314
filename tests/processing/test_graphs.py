"""The graphs' cache, 8-bit products, stored text vectors, and batches on a GPU."""

import io
import json
import multiprocessing
import os
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from huggingface_hub import constants
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support import ROOT, hub_model, run_python, shared
from tokenizers import Tokenizer, models, normalizers, processors
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torchvision.ops import box_iou

from modeling_uniter import UniterProcessor, UserError, extract_regions, load_extractor
from modeling_uniter.data import extraction
from modeling_uniter.processing import aligned, extractor_base, graphs
from modeling_uniter.processing.extractor_base import Batches
from modeling_uniter.processing.graph_making import export, quantise, rounded_weights, run_graph, undisturbed
from modeling_uniter.processing.graphs import TextVectors, Unfit, cached_graph, saved_text_tower, use_runtime
from modeling_uniter.processing.regions import grid_boxes

ROWS = torch.randn(5, 64, generator=torch.Generator().manual_seed(0)) * torch.tensor([100.0] + [1] * 63)
TEXTS = ["a cup of coffee on a saucer", "Two  DOGS", "", "is there a spoon?"]


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def forget_networks():
    for loaded in (aligned.shared_detector, aligned.image_tower, aligned.text_tower):
        loaded.cache_clear()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(graphs, "graphs_folder", lambda: tmp_path / "assets/modeling_uniter/graphs")
    forget_networks()
    yield graphs.graphs_folder()
    forget_networks()


@pytest.fixture(scope="module")
def layer_graph(tmp_path_factory):
    """A linear layer in 8 bits, and the true outputs of ROWS, whose huge first channel has small weights."""
    folder = tmp_path_factory.mktemp("layer")
    with undisturbed():
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(64, 48))
        network[0].weight[:, 0] /= 100
        expected = network(ROWS)
        quantise([network], lambda: network(ROWS))
        return export(network, {"input": ROWS}, folder, {"input": [0]}), expected


@pytest.fixture
def make(layer_graph, cache):
    def copy(folder):
        copy.calls += 1
        shutil.copytree(layer_graph[0].folder, folder, dirs_exist_ok=True)

    copy.calls = 0
    return copy


def test_8_bits_bear_a_huge_channel_and_no_row_depends_on_another(layer_graph):
    graph, expected = layer_graph
    found = run_graph(graph, {"input": ROWS})
    assert_close(found, expected, atol=0.04, rtol=0)
    beside_others = run_graph(graph, {"input": torch.cat([ROWS[:1], ROWS * 1000, ROWS * 0])})
    assert torch.equal(beside_others[0], found[0]) and beside_others.isfinite().all()


@given(st.sampled_from([(5, 7), (3, 64), (4, 6, 1, 1), (4, 8, 3, 3)]), st.integers(0, 99), st.floats(-2, 2))
def test_no_two_neighbouring_products_overflow_16_bits(shape, seed, mean):
    weights = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) + mean
    levels, steps = rounded_weights(weights)
    assert ((levels.flatten(1) - weights.flatten(1) / steps[:, None]).abs() <= 0.501).all()
    pairs = levels[:, : shape[1] // 2 * 2].long().unflatten(1, (-1, 2))
    assert 255 * max(pairs.clamp(min=0).sum(2).max(), -pairs.clamp(max=0).sum(2).min()) < 2**15


def test_a_graph_is_made_once_and_again_when_damaged(make, cache):
    assert cached_graph(["layer", 1]) is None and not cache.exists()
    with ThreadPoolExecutor(3) as pool:
        graph, *others = pool.map(lambda _: cached_graph(["layer", 1], make), range(3))
    assert all(others) and make.calls == 1 and cached_graph(["layer", 2]) is None
    expected, files = run_graph(graph, {"input": ROWS}), list(graph.folder.iterdir())
    for calls, file in enumerate(files, 2):
        file.unlink()
        file.write_bytes(b"cut")
        assert cached_graph(["layer", 1]) is None
        assert torch.equal(run_graph(cached_graph(["layer", 1], make), {"input": ROWS}), expected)
        assert make.calls == calls


@pytest.mark.parametrize(("error", "tries"), [(Unfit("it is too rough"), 1), (OSError("the disk is full"), 2)])
def test_only_an_unfit_network_is_not_tried_again(make, cache, error, tries, monkeypatch, caplog):
    def fail(folder):
        make(folder)
        raise error

    assert [cached_graph(["layer"], fail) for _ in range(2)] == [None, None]
    assert make.calls == tries and str(error) in caplog.text and not list(cache.rglob("*.onnx*"))
    monkeypatch.setattr(graphs, "_versions", lambda: "newer")
    assert cached_graph(["layer"], make)


def test_a_new_graph_displaces_the_least_recently_opened_of_its_name(make, cache, monkeypatch):
    def kept():
        return [key for key in keys if (cache / graphs.name_of(key)).exists()]

    keys = tower, first, second, third, fourth = [("tower",), *(("score step", number) for number in range(4))]
    for moment, key in enumerate([tower, first, second]):
        os.utime(folder := cached_graph(key, make).folder, (moment, moment))
    monkeypatch.setattr(graphs, "KEPT_BYTES", 2.5 * sum(file.stat().st_size for file in folder.iterdir()))
    assert cached_graph(first) and cached_graph(third, make) and kept() == [tower, first, third]
    monkeypatch.setattr(graphs, "KEPT_BYTES", 0)
    assert cached_graph(fourth, make) and kept() == [tower, fourth]


def test_what_does_not_export_is_unfit(tmp_path):
    class Branching(nn.Module):
        def forward(self, rows):
            return rows if rows.sum() > 0 else -rows

    with pytest.raises(Unfit, match="does not export"):
        export(Branching(), {"rows": ROWS}, tmp_path)


def in_forks(job, count=1):
    children = [multiprocessing.get_context("fork").Process(target=job, args=[n], daemon=True) for n in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0] * count


def test_a_graph_gives_the_same_with_any_threads_and_after_a_fork(layer_graph):
    rows = {"input": ROWS.repeat(400, 1).numpy()}
    expected, shared_graph = layer_graph[0](rows), graphs.Graph(layer_graph[0].folder, lambda: 2)
    np.testing.assert_array_equal(shared_graph(rows), expected)
    in_forks(lambda _: np.testing.assert_array_equal(shared_graph(rows), expected))


def counting_tower(key="weights"):
    """A new process's tower, and the texts that it had to encode."""
    encoded = []

    def encode(texts):
        encoded.extend(texts)
        return np.array([[len(text), sum(map(ord, text)) % 999] for text in texts])

    return TextVectors(["tower", key], 2, encode), encoded


def test_a_text_is_encoded_once_and_not_kept_itself(cache):
    first, encoded = counting_tower()
    vectors = first(["Café  noir", " cafe\u0301 noir\n", " ", "tea \ud83d"])
    assert encoded == ["café noir", "tea ?"] and vectors[:, 0].tolist() == [9, 9, 0, 5]
    (second, again), (other, by_other) = counting_tower(), counting_tower("other weights")
    assert (second(["café noir"]) == other(["café noir"])).all() and (again, by_other) == ([], ["café noir"])
    assert b"noir" not in first.file.read_bytes()


def test_forked_workers_fill_one_bounded_file(cache, monkeypatch):
    monkeypatch.setattr(graphs, "STORED_TEXTS", 600)
    monkeypatch.setattr(graphs, "BUSY_SECONDS", 60)
    (tower, _), texts = counting_tower(), [f"text {number}" for number in range(600)]
    tower(["the oldest"])
    in_forks(lambda worker: [tower(texts[start : start + 20]) for start in range(20 * worker, 600, 60)], 3)
    later, encoded = counting_tower()
    assert (later([*texts, "the oldest"])[:-1] == tower.encode(texts)).all() and encoded == ["the oldest"]


@pytest.mark.parametrize("fault", ["garbage", "cut", "changed vector", "no folder"])
def test_a_faulty_file_of_vectors_is_harmless(cache, fault):
    tower, _ = counting_tower()
    expected, file = tower(TEXTS), tower.file
    if fault == "changed vector":
        with closing(sqlite3.connect(file)) as database, database:
            database.execute("UPDATE texts SET vector = x'00000000'")
    elif fault == "no folder":
        shutil.rmtree(file.parent)
        file.parent.touch()
    else:
        file.write_bytes(b"garbage" * 999 if fault == "garbage" else file.read_bytes()[:20_000])
    for _ in range(3):
        tower, encoded = counting_tower()
        assert (tower(TEXTS) == expected).all()
    assert bool(encoded) == (fault == "no folder")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The settings of an aligned extractor with random weights. Its detector's backbone is not one for 8 bits."""
    torch.manual_seed(0)
    siglip, detr, written = tmp_path_factory.mktemp("siglip"), tmp_path_factory.mktemp("detr"), io.BytesIO()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 64, "max_position_embeddings": 16, "bos_token_id": None, "eos_token_id": 1}
    config = transformers.SiglipConfig(text_config=text, vision_config=sizes | {"image_size": 32, "patch_size": 8})
    transformers.SiglipModel(config).save_pretrained(siglip)
    transformers.SiglipImageProcessor(size={"height": 32, "width": 32}).save_pretrained(siglip)
    sentences = iter(aligned.CALIBRATING_TEXTS + aligned.CHECKING_TEXTS)
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "add_dummy_prefix": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=written, model_type="char", character_coverage=1, **ids
    )
    (siglip / "tokenizer.model").write_bytes(written.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())
    tokenizer = Tokenizer(models.BPE({pieces.id_to_piece(n): n for n in range(len(pieces))}, [], unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(siglip)
    resnet = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    layers = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.DetrConfig(backbone_config=resnet, d_model=16, num_queries=5, **layers)
    transformers.DetrForObjectDetection(config).save_pretrained(detr)
    transformers.DetrImageProcessor(size={"height": 32, "width": 32}).save_pretrained(detr)
    return {"backbone": siglip, "detector": detr, "min_boxes": 3}


def test_both_runtimes_are_one_extractor(tiny, cache, monkeypatch):
    fast, plain = load_extractor(**tiny), load_extractor(**tiny, runtime="torch")
    assert fast.settings == plain.settings and saved_text_tower(fast.settings) is None
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        vectors, _ = fast.text_vectors(TEXTS), fast.image_tower
    assert torch.equal(state, torch.get_rng_state())
    assert_close(vectors, plain.text_vectors(TEXTS), atol=0.03, rtol=0)
    for photo in (noise(60, 40), noise(200, 30), noise(30, 130)):
        assert_close(fast(photo).features, plain(photo).features, atol=0.1, rtol=0)
    assert fast.image_tower.graph and not plain.image_tower.graph
    assert isinstance(fast.detector_model.network, Batches)
    assert [file.parent.name.split("-")[0] for file in cache.glob("*/refusal.txt")] == ["detector"]

    forget_networks()
    for name in ("ImageNetwork", "TextNetwork"):
        monkeypatch.delattr(aligned, name)
    assert load_extractor(**tiny)(noise(9, 9)) and saved_text_tower(fast.settings, "torch") is None
    code = f"""
import os, sys, types
os.environ.pop("ORT_DISABLE_TELEMETRY")
sys.modules["torch"] = sys.modules["transformers"] = None
sys.modules["modeling_uniter"] = types.SimpleNamespace(__path__=[{str(ROOT / "modeling_uniter")!r}], __spec__=None)
from modeling_uniter.processing.graphs import saved_text_tower
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1" and "onnxruntime" not in sys.modules
print(saved_text_tower({fast.settings})({TEXTS[::-1]}).tolist())"""
    shutil.rmtree(cache.with_name("texts"))
    monkeypatch.setenv("HF_ASSETS_CACHE", constants.HF_ASSETS_CACHE)
    assert json.loads(run_python("-c", code))[::-1] == vectors.tolist()


@pytest.mark.parametrize("reason", ["too rough", "no ONNX Runtime", "no cache"])
def test_pytorch_steps_in(tiny, cache, reason, monkeypatch):
    expected = load_extractor(**tiny, runtime="torch").text_vectors(TEXTS)
    if reason == "too rough":
        monkeypatch.setattr(aligned, "LEAST_COSINE", 1.1)
    elif reason == "no cache":
        cache.touch()
    else:
        monkeypatch.setattr(graphs, "find_spec", lambda name: None)
    extractor = load_extractor(**tiny)
    assert torch.equal(extractor.text_vectors(TEXTS), expected) and saved_text_tower(extractor.settings) is None


def test_the_runtime_is_chosen_for_a_processor_or_a_process(tiny, cache, processor, monkeypatch):
    own = UniterProcessor(processor.tokenizer, load_extractor(**tiny).settings, aligned=True)
    own.get_extractor(runtime="torch")
    own(noise(9, 9), "a dog")
    assert own.get_extractor("cpu").runtime == "torch" and "runtime" not in own.to_json_string().replace(str(ROOT), "")
    monkeypatch.setenv(graphs.RUNTIME_VARIABLE, "auto")
    use_runtime("Torch")
    use_runtime(None)
    load_extractor(**tiny)(noise(9, 9))
    assert not cache.exists() and graphs.runs_graphs("cpu", "auto") and not graphs.runs_graphs("cuda:0", "auto")
    for wrong in (use_runtime, lambda name: load_extractor(**tiny, runtime=name)):
        with pytest.raises(UserError, match="must be auto or torch, not 'tensorrt'"):
            wrong("tensorrt")


def test_a_panoramas_box_is_pooled_from_its_own_part(tiny):
    tower = aligned.ImageTower(str(tiny["backbone"]), None, "cpu", False)
    parts = [noise(60, 40, seed) for seed in range(3)]
    for stack, turn in ((np.hstack, lambda part: part), (np.vstack, lambda part: part.rotate(90, expand=True))):
        box = torch.tensor([[3.0, 5, 30, 22]])
        shift = torch.tensor([60, 0] * 2 if stack is np.hstack else [0, 60] * 2)
        whole = Image.fromarray(stack(list(map(turn, parts))))
        assert_close(tower(whole, box + shift), tower(turn(parts[1]), box), atol=1e-4, rtol=0)


def test_photos_of_one_shape_that_wait_for_a_gpu_run_together():
    shapes, all_wait = [], threading.Event()

    def network(batch):
        all_wait.wait()
        shapes.append(tuple(batch.shape))
        if batch.shape[1] == 3:
            raise RuntimeError("out of memory")
        return batch * 2

    batches = Batches(network, "cuda")
    photos = [torch.full((n,), float(k)) for k, n in enumerate([1] * 10 + [2, 2, 3, 3])]
    with ThreadPoolExecutor(len(photos)) as pool:
        results = [pool.submit(batches, photos[0])]
        while not batches.is_busy:
            all_wait.wait(0.001)
        results += [pool.submit(batches, photo) for photo in photos[1:]]
        while len(batches.waiting) < len(photos) - 1:
            all_wait.wait(0.001)
        all_wait.set()
    assert sorted(shapes) == [(8, 1)] * 3 + [(8, 2), (8, 3)] and all(result.exception() for result in results[-2:])
    assert_close([result.result() for result in results[:-2]], [photo * 2 for photo in photos[:-2]])


def test_on_an_emulated_gpu_nothing_depends_on_its_batch(tiny, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(extractor_base, "takes_batches", lambda device: True)
    monkeypatch.setattr(aligned, "takes_batches", lambda device: True)
    monkeypatch.setattr(extraction, "ThreadPoolExecutor", lambda size: ThreadPoolExecutor(12))
    extractor, photos = load_extractor(**tiny, runtime="torch"), tmp_path / "photos"
    photos.mkdir()
    for seed in range(12):
        noise(40 + 80 * (seed % 3), 40, seed).save(photos / f"{seed}.png")
    store = extract_regions(photos, tmp_path / "store", extractor)
    assert extractor.image_tower.patches.size == extractor.detector_model.network.size == 8
    for photo in photos.iterdir():
        alone, stored = extractor(photo), store[photo.name]
        assert torch.equal(alone.features, stored.features) and torch.equal(alone.class_probs, stored.class_probs)
    encode = aligned.text_tower(extractor.backbone, extractor.backbone_revision, "cpu", False).encode
    assert (encode(TEXTS * 9)[-1] == encode(TEXTS[-1:])[0]).all()


def test_the_real_graphs_keep_the_answers(monkeypatch):
    settings = {
        "backbone": hub_model("google/siglip2-base-patch16-224"),
        "detector": hub_model("facebook/detr-resnet-50"),
    }
    monkeypatch.setattr(aligned, "has_fast_bfloat16", lambda device: False)
    forget_networks()
    photo = Image.open(shared("reference/bottom-up/photo.png")).convert("RGB")
    on_white, texts = ImageOps.expand(photo, 150, "white").resize((160, 128)), [text for text in TEXTS if text]
    found = []
    for runtime in ("torch", "auto"):
        extractor = load_extractor(**settings, runtime=runtime, device="cpu")
        vectors = [
            extractor.image_tower(one, torch.cat([grid_boxes(one.size, n) for n in (1, 3)]))
            for one in (photo, on_white)
        ]
        found.append((extractor(photo), *vectors, extractor.text_vectors(texts)))
    assert extractor.image_tower.graph and saved_text_tower(extractor.settings)
    assert not isinstance(extractor.detector_model.network, Batches)
    (true, *true_vectors), (regions, *vectors) = found
    cosines = list(map(functional.cosine_similarity, true_vectors, vectors))
    assert torch.cat(cosines).mean() > 0.995 and all(group.mean() > 0.99 for group in cosines)
    fits, places = box_iou(true.boxes[sure := true.scores > 0.9], regions.boxes).max(1)
    assert sure.sum() > 1 and fits.min() > 0.9
    assert_close(regions.class_probs[places], true.class_probs[sure], atol=0.05, rtol=0)
