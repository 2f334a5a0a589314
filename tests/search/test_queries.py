"""Similar photos, filters, many queries, matches and boxes."""

import datetime
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

import modeling_uniter as mu
from modeling_uniter.data.shards import ShardedFolder
from modeling_uniter.processing.extractor_base import PixelsExtractor
from modeling_uniter.search.filters import Condition, Value
from modeling_uniter.search.index_files import Shelf, read_manifest
from modeling_uniter.search.querying import read_queries

QUERY = "a red circle"
COLOURS = ("Red", "blue", "green")


@pytest.fixture(scope="module")
def index(searchable, scenes, tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("queries"), []
    for number in range(60):
        (path := folder / "album" / f"{2020 + number % 2}" / f"{number}.png").parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(scenes.photos / f"{number:05}.png", path)
        cells = {"Main colour": COLOURS[number % 3], "size": number % 5, "tags": [f"t{number % 4}", "all"]}
        rows.append({"image": f"{path.parent.name}/{path.name}", "number": number, "match": "mine"} | cells)
    return mu.build_index(searchable, folder / "index", images=folder / "album", data=rows)


def numbers(hits):
    return [hit["number"] for hit in hits]


@pytest.mark.parametrize(
    ("where", "passes"),
    [
        ({"main-colour": "RED"}, lambda n: n % 3 == 0),
        (["main colour=red", "Main_Colour = green", "size=2.0"], lambda n: n % 3 != 1 and n % 5 == 2),
        ({"tags": "t1", "size": [0, 1]}, lambda n: n % 4 == 1 and n % 5 < 2),
        ("folder=2021", lambda n: n % 2),
        ("folder=album/2020/", lambda n: not n % 2),
        ("folder=202", lambda n: False),
    ],
)
def test_a_filter_comes_before_the_top_is_taken(index, where, passes):
    every = numbers(index.search(QUERY, top_k=60, rerank=False))
    assert numbers(index.search(QUERY, top_k=4, rerank=False, where=where)) == list(filter(passes, every))[:4]


def test_a_folder_may_be_named_by_its_path_and_a_wrong_filter_is_named(index):
    assert len(index.search(QUERY, top_k=60, where={"folder": index.path.parent / "album/2021"})) == 30
    for where, message in (("color=red", "no column `color`.*main_colour"), ("red", "COLUMN=VALUE")):
        with pytest.raises(ValueError, match=message):
            index.search(QUERY, where=where)


TABLE = """image,price,day,tags,person,role,code
0.png,9.5,2024-05-31 23:59:00,"['cat', 'dog']",Ana,bride,007
0.png,30,,,Bo,guest,
1.png,19.90,2024/6/1,cat|bird,Ana,guest,7
2.png,100,2024-06-30T08:00:00+02:00,[],,,"1,299"
3.png,n/a,2025-01-01,dog,,,01/02/2024
"""


@pytest.fixture(scope="module")
def dated(searchable, scenes, tmp_path_factory):
    """Photo N is 64 (N + 1) wide, was taken in month N + 5, and has N dogs and one that the detector is not sure of."""
    folder = tmp_path_factory.mktemp("dated")
    (folder / "photos").mkdir()
    (folder / "table.csv").write_text(TABLE)
    for number in range(5):
        exif = Image.Exif()
        exif[ExifTags.IFD.Exif] = {36867: f"2024:0{number + 5}:01 10:00:00" if number < 4 else "0000:00:00 00:00"}
        picture = Image.open(scenes.photos / f"{number:05}.png").resize((64 * (number + 1), 64))
        picture.save(folder / f"photos/{number}.png", exif=exif)

    def find(self, image, plain=PixelsExtractor.find):
        dogs, regions = image.width // 64 - 1, plain(self, image)
        names = ["dog"] * dogs + ["traffic light", "dog", "dog", "dog"][: 4 - dogs]
        return replace(regions, objects=names, scores=(torch.arange(4) <= dogs).float())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PixelsExtractor, "find", find)
        return mu.build_index(searchable, folder / "index", images=folder / "photos", data=folder / "table.csv")


@pytest.mark.parametrize(
    ("where", "photos"),
    [
        ("price<20", "01"),
        ("price = 19.9", "1"),
        (["price>10", "price<=20"], "1"),
        ("price>=100", "2"),
        ("day=2024-06", "12"),
        ("day==2024", "012"),
        ("day<=2024-06", "012"),
        ("day>2024-06-01", "23"),
        ({"day": datetime.datetime(2024, 6, 1)}, "1"),
        ("tags=cat", "01"),
        ("tags!=cat", "234"),
        (["tags!=cat", "tags!=dog"], "24"),
        (["person=Ana", "role=guest"], "1"),
        ("person!=Bo", "1234"),
        ("person=", "234"),
        ("code=007", "0"),
        ("taken=2024-06", "1"),
        (["taken>=2024-06-02", "taken<2025"], "23"),
        (["width>128", "height=64"], "234"),
        ("count.dog>=3", "34"),
        ("count.dog=0", "0"),
        ("count.Traffic light=0", "4"),
        ("folder!=photos", ""),
    ],
)
def test_filters_compare_numbers_dates_lists_and_what_is_known_of_every_photo(dated, where, photos):
    assert "".join(hit["image"][0] for hit in dated.search(where=where)) == photos
    assert "".join(sorted(hit["image"][0] for hit in dated.search(QUERY, where=where))) == photos


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("code>5", "cannot be compared with the cell '1,299'"),
        ("code=2024-02", "cannot be compared with the cell '01/02/2024'"),
        ("price<cheap", "needs a number"),
        ("count.dogs=1", "no column `count.dogs`.*It has: count.dog,"),
    ],
)
def test_a_filter_that_cannot_be_decided_is_refused(dated, where, message):
    with pytest.raises(ValueError, match=message):
        dated.search(where=where)


@pytest.mark.parametrize("cell", ["1 June 2024", "Jun 1, 2024", "01-Jun-24", "45444", "1.6.2024"])
def test_a_date_in_another_spelling_is_not_passed_over(cell):
    with pytest.raises(ValueError, match="dates as 2024-06-30"):
        Condition("day", "=", (Value.of("2024-06"),), "day=2024-06").holds(Value.of(cell))


def test_a_filter_that_leaves_nothing_names_itself(dated, uniter, caplog):
    assert uniter("search", dated.path, "--text", QUERY, "--where", "price<20", "--where", "taken=2019") == []
    assert caplog.messages[-1] == "Nothing passes the filter taken=2019."
    assert "price>50 and tags=cat together" in dated.why_nothing_passes(["price>50", "tags=cat"])
    assert "Give --text" in uniter("search", dated.path, fails=True)


def test_similar_photos_leave_out_the_photo_itself(index, scenes):
    by_key, by_file = (index.search(like=photo) for photo in ("2020/4.png", index.path.parent / "album/2020/4.png"))
    assert numbers(by_key) == numbers(by_file) and 4 not in numbers(by_key) and len(by_key) == 10
    outsider = index.search(like=(scenes.photos / "00004.png").read_bytes(), top_k=11)
    assert numbers(outsider) == [4, *numbers(by_key)] and outsider[0]["match"] > 0.99


def test_the_least_match_cuts_the_list(index, uniter, caplog):
    hits = index.search(QUERY, top_k=16)
    least = sorted(hit["match"] for hit in hits)[8]
    assert all(0 <= hit["match"] <= 1 and hit["table_match"] == "mine" for hit in hits)
    assert numbers(index.search(QUERY, min_match=least)) == numbers(hit for hit in hits if hit["match"] >= least)
    assert uniter("search", index.path, "--text", QUERY, "--min-match", 1) == [] and "Nothing fits" in caplog.text
    assert "between 0 and 1" in uniter("search", index.path, "--text", QUERY, "--min-match", 50, fails=True)


def test_boxes_are_regions_with_the_querys_words_and_are_drawn(index, page, tmp_path):
    (hit,) = index.search(QUERY, top_k=1, html=tmp_path / "hits.html")
    regions = index.store[hit["image"]].boxes.tolist()
    assert all(found["box"] in regions and {*found["words"].split()} <= {*QUERY.split()} for found in hit["boxes"])
    page.goto((tmp_path / "hits.html").as_uri())
    photo, box = (page.locator(selector).first.bounding_box() for selector in ("img", ".box"))
    corner = [64 * (box[edge] - photo[edge]) / photo["width"] for edge in "xy"]
    assert corner == pytest.approx(hit["boxes"][0]["box"][:2], abs=0.5) and box["width"] == photo["width"] / 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("q.txt", "\ufeffa red, round thing\r\n\r\n  blue \r\n"),
        ("q.csv", "My queries\nid;Query\n1;a red, round thing\n;\n2;blue\n"),
        ("q.csv", 'text\n"a red, round thing"\nblue\n'),
        ("q.json", '["a red, round thing", "blue"]'),
        ("q.jsonl", '{"text": "a red, round thing"}\n{"text": "blue"}\n'),
    ],
)
def test_queries_are_read_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_queries(tmp_path / name) == ["a red, round thing", "blue"]


def test_queries_come_from_every_sheet(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "q.xlsx") as book:
        for query in ("red", "blue"):
            pd.DataFrame({"query": [query]}).to_excel(book, sheet_name=query, index=False)
    assert read_queries(path) == ["red", "blue"]


def test_a_query_that_is_no_row_is_not_passed_over(tmp_path):
    (tmp_path / "q.jsonl").write_text('{"text": "red"}\n"blue"\n')
    with pytest.raises(mu.UserError, match="row 2"):
        read_queries(tmp_path / "q.jsonl")


def test_many_queries_give_what_each_gives_alone(index, uniter, tmp_path):
    (file := tmp_path / "q.txt").write_text(f"{QUERY}\n<b>blue</b>\n")
    found = uniter("search", index.path, "--queries", file, "--where", "size=1", "--html", tmp_path / "all.html")
    assert found == [{"text": text, "hits": index.search(text, where="size=1")} for text in (QUERY, "<b>blue</b>")]
    assert index.search_many(file, where="size=1") == [query["hits"] for query in found]
    assert "<b>" not in (tmp_path / "all.html").read_text()


@given(st.integers(3, 800), st.integers(0, 99))
def test_a_shelf_compares_its_vectors_exactly_at_any_width(tmp_path_factory, width, seed):
    vectors, folder = np.random.default_rng(seed).normal(size=(40, width)).astype(np.half), tmp_path_factory.mktemp("a")
    shelf, names = Shelf(folder, "photos", read_manifest(folder, or_new=True)), [str(n) for n in range(40)]
    with ShardedFolder(folder, "index", "index.json") as shards:
        shelf.add(shards, dict.fromkeys(["key", "fingerprint", "fields"], names), {"vector": vectors})
        shelf.remove(shards, ["0"])
    assert np.allclose(shelf.compare(vectors[:2]), vectors[:2].astype(float) @ vectors[1:].T, atol=1e-2)
    assert (shelf.vectors_at(np.array([7, 2])) == vectors[[8, 3]]).all()


def test_all_that_fit_are_the_hits_that_pass(index, uniter):
    passing = [hit["image"] for hit in index.search(QUERY, top_k=1000) if hit["match"] >= 0.3]
    found = uniter("search", index.path, "--text", QUERY, "--all", "--min-match", 0.3)
    assert passing and [hit["image"] for hit in found] == passing
