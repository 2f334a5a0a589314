import gc
import inspect
import json
import os
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from support import read_json, shared, unavailable
from synthetic_detector import synthetic_weight
from transformers import AutoTokenizer

import uniter_command
from modeling_uniter import UniterProcessor, draw_scenes, extract_regions, load_extractor, train_model
from modeling_uniter.processing import graphs
from modeling_uniter.training.demo import RECIPE, save_tiny_bert

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
LOCAL = ("file:", "data:", "blob:", "http://127.0.0.1:")

settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    """The imports leave a million objects, which every full collection would walk again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _own_assets_cache(tmp_path_factory):
    """Only the real models' graphs are shared, among all workers and runs, as their weights are."""
    kept, assets = graphs.graphs_folder(), tmp_path_factory.mktemp("assets")
    huggingface_hub.constants.HF_ASSETS_CACHE = os.environ["HF_ASSETS_CACHE"] = str(assets)
    inspect.getmodule(huggingface_hub.cached_assets_path).HF_ASSETS_CACHE = str(assets)  # it keeps a copy
    kept.mkdir(parents=True, exist_ok=True)
    graphs.graphs_folder().parent.mkdir()
    graphs.graphs_folder().symlink_to(kept)  # for child processes
    graphs.graphs_folder = lambda: kept  # for tests that empty the assets cache


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """Drawn scenes with their store, a table for each task, and an untrained BERT that knows their words."""
    folder = draw_scenes(tmp_path_factory.mktemp("scenes"), 400)
    extract_regions(folder / "photos", folder / "store", load_extractor("pixels", cells=2))
    return SimpleNamespace(
        photos=folder / "photos",
        store=folder / "store",
        bert=save_tiny_bert(folder, folder / "bert"),
        table=lambda task: folder / f"{task}.jsonl",
    )


@pytest.fixture(scope="session")
def train(scenes):
    """`train_model` on the scenes, for a few updates unless told otherwise."""

    def run(task, output_dir, **options):
        data = {"train": scenes.table(task), "train_split": "train", "regions": scenes.store, "model": scenes.bert}
        quick = {"max_steps": 3, "batch_size": 8, "save_strategy": "no", "disable_tqdm": True}
        if "batch_tokens" in options:
            del quick["batch_size"]
        if task in ("pretrain", "retrieval"):
            quick["linear_steps"] = 0
        return train_model(task, output_dir=output_dir, **(data | quick | options))

    return run


@pytest.fixture(scope="session")
def pretrained(train, tmp_path_factory, worker_id):
    """Like a converted checkpoint, it has no shortlist. The first worker to need it trains it for all."""
    own = tmp_path_factory.getbasetemp()
    folder = (own if worker_id == "master" else own.parent) / "pretrained"
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "results.json").exists():
            # Matching leaves chance only once masked words have taught the regions, so many are masked.
            quick = {"objectives": {"itm": 2, "mlm": 3}, "word_mask_rate": 0.4, "wra_weight": 0, "max_steps": 800}
            train("pretrain", folder, **RECIPE, **quick, hard_negative_rate=0)
    return folder


@pytest.fixture(scope="session")
def searchable(train, tmp_path_factory):
    """A short run of the laptop recipe. It is made to use every score."""
    folder = tmp_path_factory.mktemp("searchable")
    train("pretrain", folder, **RECIPE, linear_steps=60, max_steps=60)
    config = read_json(folder / "config.json")
    config["additions"]["score_weights"] = {"encoder": 0.1, "rerank": 0.1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def processor(scenes):
    return UniterProcessor(AutoTokenizer.from_pretrained(scenes.bert))


@pytest.fixture
def uniter(capsys):
    """Runs a command in this process. Gives its JSON result or, with `fails=True`, its one-line error."""

    def run(*arguments, fails=False):
        capsys.readouterr()
        status = uniter_command.main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert status == int(fails), err[-2000:]
        return err.rpartition("error: ")[2] if fails else json.loads(out)

    return run


@pytest.fixture(scope="session")
def detector_weights(tmp_path_factory):
    shapes = read_json(shared("reference/bottom-up/keys.json"))
    path = tmp_path_factory.mktemp("detector") / "weights.pt"
    torch.save({name: synthetic_weight(name, shape) for name, shape in shapes.items()}, path)
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("google-chrome") or unavailable("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        arguments = [*QUIET, "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=program, args=arguments)


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("request", lambda request: request.url.startswith(LOCAL) or faults.append(request.url))
    yield page
    page.close()
    assert not faults
