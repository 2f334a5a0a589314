import json
import shutil
from itertools import pairwise

import pytest
import torch
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import random_regions, read_json, read_lines

import modeling_uniter as mu
from modeling_uniter.data.shards import ShardedFolder
from modeling_uniter.search import index_model
from modeling_uniter.search.index_files import Shelf, read_manifest
from modeling_uniter.tasks.ranking import highest

QUERY = "a red circle and a blue square"


@pytest.fixture(scope="module")
def rows(scenes):
    held_out = [row for row in read_lines(scenes.table("retrieval")) if row["split"] == "validation"]
    distinct = list({row["text"]: row for row in held_out}.values())  # equal texts would tie
    return [{"image": row["image"], "text": row["text"], "shelf": place} for place, row in enumerate(distinct[:40])]


@pytest.fixture(scope="module")
def regions(scenes, rows):
    store = mu.RegionStore(scenes.store)
    return {row["image"]: store[row["image"]] for row in rows}


@pytest.fixture(scope="module")
def index(searchable, regions, rows, tmp_path_factory):
    return mu.build_index(searchable, tmp_path_factory.mktemp("index"), regions=regions, data=rows)


def alike(hits, others):
    return hits == [hit | {name: pytest.approx(hit[name], abs=2e-3) for name in ("score", "match")} for hit in others]


@pytest.mark.parametrize("rerank", [True, False])
def test_one_query_at_a_time_gives_the_recall_of_evaluate(index, searchable, regions, rows, rerank):
    expected = mu.evaluate_model(searchable, rows, regions=regions, task="retrieval")
    for side, query in (("image", "text"), ("text", "image")):
        surely = perhaps = 0  # an index has half precision, which may turn a near tie either way
        for row in rows:
            hits = index.search(**{query: row[query]}, top_k=2, rerank=rerank)
            leaders = [hit["shelf"] for hit in hits if hit["score"] > hits[0]["score"] - 2e-4]
            surely, perhaps = surely + (leaders == [row["shelf"]]), perhaps + (row["shelf"] in leaders)
        found = round(expected[f"{'' if rerank else 'shortlist_'}{side}_r1"] * len(rows) / 100)
        assert surely <= found <= perhaps <= surely + 3


def test_the_number_of_hits_does_not_change_their_order(index):
    every = index.search(QUERY, top_k=1000)
    assert len(every) == 40 and alike(every[:3], index.search(QUERY, top_k=3))
    assert [hit["score"] for hit in every] == sorted((hit["score"] for hit in every), reverse=True)


def test_a_photo_is_a_file_a_key_or_regions(index, scenes, regions):
    key = next(iter(regions))
    by_key, *others = (index.search(image=photo) for photo in (key, scenes.photos / key, regions[key]))
    assert all(alike(hits, by_key) for hits in others)


def test_adding_embeds_only_what_is_new(index, searchable, regions, rows, tmp_path, caplog):
    mu.build_index(searchable, tmp_path, regions=dict(list(regions.items())[:30]), data=rows[:30])
    with caplog.at_level("INFO"):
        grown = mu.build_index(searchable, tmp_path, regions=dict(list(regions.items())[30:]), data=rows[30:])
    assert "Embedding 10 photos; 30 are unchanged" in caplog.text
    assert alike(grown.search(QUERY, top_k=40), index.search(QUERY, top_k=40))

    changed = mu.build_index(searchable, tmp_path, regions=regions, data=[rows[0] | {"text": "green", "score": "mine"}])
    assert (changed.num_photos, changed.num_texts) == (40, 40)
    (hit,) = [hit for hit in changed.search(QUERY, top_k=40) if hit["image"] == rows[0]["image"]]
    assert (hit["text"], hit["table_score"]) == ("green", "mine")
    assert len(list(tmp_path.glob("*.arrow"))) == 3


def test_a_stopped_addition_leaves_the_index_whole(index, searchable, scenes, tmp_path, monkeypatch):
    shutil.copytree(index.path, tmp_path, dirs_exist_ok=True)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(index_model, "embed_regions", lambda *_: 1 / 0)
        mu.build_index(searchable, tmp_path, regions=scenes.store)
    assert mu.SearchIndex(tmp_path).search(QUERY) == index.search(QUERY)
    assert mu.build_index(searchable, tmp_path, regions=scenes.store).num_photos == 400


@given(st.lists(st.lists(st.integers(0, 11), min_size=1, unique=True), min_size=1, max_size=4), st.integers(1, 15))
def test_a_shelf_gives_the_best_of_its_latest_rows(tmp_path_factory, additions, count):
    folder, latest = ShardedFolder(tmp_path_factory.mktemp("shelf"), "index", "index.json"), {}
    shelf, query = Shelf(folder.path, "photos", read_manifest(folder.path, or_new=True)), torch.randn(8).half().float()
    with folder:
        for numbers in additions:
            vectors = torch.randn(len(numbers), 8).half().float()
            shelf.add(
                folder,
                dict.fromkeys(["key", "fingerprint", "fields"], tuple(map(str, numbers))),
                {"vector": vectors.numpy()},
            )
            latest |= dict(zip(numbers, (vectors @ query).tolist(), strict=True))
    found = shelf.entries_at(highest(shelf.compare(query[None].numpy())[0], count))
    assert found == sorted(latest, key=latest.get, reverse=True)[:count]


def changed_copy(model, folder, part, change):
    weights = load_file(shutil.copytree(model, folder) / "model.safetensors")
    save_file({name: change(w) if part in name else w for name, w in weights.items()}, folder / "model.safetensors")
    return folder


def test_another_model_or_a_newer_format_is_refused(index, searchable, regions, tmp_path):
    changed_copy(searchable, tmp_path / "tuned", "word_embeddings", lambda weight: weight.flip(0))
    with pytest.raises(ValueError, match="made with another model"):
        mu.SearchIndex(index.path, tmp_path / "tuned")
    with pytest.raises(ValueError, match="made with another model"):
        mu.build_index(tmp_path / "tuned", index.path, regions=regions)
    moved = shutil.copytree(searchable, tmp_path / "moved")
    assert mu.SearchIndex(index.path, moved).search(QUERY) == index.search(QUERY)

    newer = shutil.copytree(index.path, tmp_path / "newer")
    (newer / "index.json").write_text(json.dumps(read_json(newer / "index.json") | {"format_version": 3}))
    with pytest.raises(ValueError, match="Upgrade"):
        mu.SearchIndex(newer)


def test_a_checkpoint_without_a_shortlist_gets_one_in_the_index(pretrained, regions, rows, tmp_path):
    with pytest.raises(ValueError, match="Give --data"):
        mu.build_index(pretrained, tmp_path, regions=regions)
    hits = mu.build_index(pretrained, tmp_path, regions=regions, data=rows).search(rows[0]["text"])
    assert rows[0]["image"] in [hit["image"] for hit in hits[:5]]
    assert mu.build_index(pretrained, tmp_path, regions=regions).search(rows[0]["text"]) == hits
    assert mu.SearchIndex(tmp_path, pretrained).search(rows[0]["text"]) == hits


def test_the_fitted_copy_runs_on_the_device_that_was_asked_for(pretrained, regions, rows, tmp_path, monkeypatch):
    devices, plain = [], index_model.IndexModel.__init__

    def noting(self, model, device=None):
        devices.extend([] if isinstance(model, tuple) else [str(device)])
        plain(self, model, device)

    monkeypatch.setattr(index_model.IndexModel, "__init__", noting)
    mu.build_index(pretrained, tmp_path, regions=regions, data=rows[:8], device="cpu")
    assert devices == ["cpu", "cpu"]


def test_a_shortlist_is_fitted_again_when_its_table_changes(pretrained, regions, rows, tmp_path, monkeypatch):
    def build(name, table):
        return mu.build_index(pretrained, tmp_path / name, regions=regions, data=table).search(QUERY, top_k=40)

    changed = [row | {"text": other["text"]} for row, other in pairwise(rows[:9])]
    before = build("index", rows[:8])
    with monkeypatch.context() as patch:
        patch.delattr("modeling_uniter.training.starting.fit_shortlist")
        assert build("index", rows[7::-1]) == before
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr(index_model.IndexModel, "text_vectors")
        build("index", changed)
    with pytest.raises(ValueError, match="unfinished"):
        mu.SearchIndex(tmp_path / "index")
    assert alike(build("index", changed), build("fresh", changed))


@pytest.mark.parametrize("part", ["word_embeddings", "img_linear", "linear_path"])
def test_weights_with_nan_are_named_as_the_cause(searchable, regions, tmp_path, part):
    broken = changed_copy(searchable, tmp_path / "model", part, lambda weight: weight * torch.nan)
    with pytest.raises(ValueError, match="NaN"):
        mu.build_index(broken, tmp_path / "index", regions=regions)


def test_damaged_vectors_are_refused(index, tmp_path):
    (shard,) = shutil.copytree(index.path, tmp_path / "index").glob("photos-*")
    content = shard.read_bytes()
    shard.write_bytes(content[:-500] + bytes(100) + content[-400:])
    with pytest.raises(ValueError, match="checksum"):
        mu.SearchIndex(tmp_path / "index").search(QUERY)


def test_from_photos_to_a_gallery_in_which_text_stays_text(uniter, searchable, scenes, tmp_path):
    photos, page, markup = tmp_path / "photos", tmp_path / "hits.html", '<script>alert("x")</script>'
    photos.mkdir()
    for name, source in (("a.png", "00000.png"), ("b'&.png", "00001.png"), ("c.png", "00002.png")):
        shutil.copy(scenes.photos / source, photos / name)
    (tmp_path / "t.csv").write_text("Image;Caption;<i>\na.png;<b>red</b>;007\nb'&.png;blue;<img src=x>\n", "utf-16")
    table = ("--data", tmp_path / "t.csv", "--column", "text=caption", "--encoding", "utf-16")
    built = uniter("index", searchable, "--images", photos, *table, "--output-dir", tmp_path / "index")
    assert (built["photos"], built["texts"]) == (3, 2)
    hits = uniter("search", tmp_path / "index", "--text", markup, "--html", page)
    assert {hit["image"]: hit.get("<i>") for hit in hits} == {"a.png": "007", "b'&.png": "<img src=x>", "c.png": None}
    html = page.read_text()
    assert html.count("<img") == html.count("data:image/jpeg") == 3
    assert not [tag for tag in ("<script", "<b>red", "<i>", "b'&") if tag in html]
    assert len(uniter("search", tmp_path / "index", "--image", photos / "c.png", "--html", page)) == 2
    (photos / "a.png").write_bytes(b"damaged")
    assert len(uniter("search", tmp_path / "index", "--text", QUERY, "--html", page)) == 3
    assert page.read_text().count("<img") == 2 and "cannot be read" in page.read_text()


def test_mistakes_get_a_message_and_change_nothing(index, searchable, regions, rows, tmp_path):
    before = read_json(index.path / "index.json")
    for message, options in {
        "row 2: .* has no image 'gone.png'": {"regions": regions, "data": [rows[0], {"image": "gone.png"}]},
        "features of width 24": {"regions": {"new": random_regions()}},
        "row 1: a cell is nested": {"regions": regions, "data": [rows[0] | {"a": json.loads("[" * 600 + "]" * 600)}]},
        "Give the photos": {},
    }.items():
        with pytest.raises(ValueError, match=message):
            mu.build_index(searchable, index.path, **options)
    with FileLock(index.path / ".lock"), pytest.raises(ValueError, match="Another process"):
        mu.build_index(searchable, index.path, regions=regions)
    assert read_json(index.path / "index.json") == before
    for message, query in {
        "either one sentence": {"text": " "},
        "between 1 and 1000": {"text": QUERY, "top_k": 0},
        "no such file, and .* has no image 'gone.png'": {"image": "gone.png"},
        "must end in .html": {"text": QUERY, "html": tmp_path / "hits.csv"},
    }.items():
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            index.search(**query)
    with pytest.raises(FileNotFoundError, match="is not an index"):
        mu.SearchIndex(tmp_path)
