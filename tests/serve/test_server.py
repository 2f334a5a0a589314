"""The HTTP interface and the page, on a server that each test module starts on the loopback address."""

import base64
import http.client
import io
import json
import os
import re
import shutil
import socket
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import quote, unquote

import pytest
import uvicorn
from PIL import ExifTags, Image
from playwright.sync_api import expect
from starlette.testclient import TestClient
from support import hub_model, shared

import modeling_uniter as mu
from modeling_uniter.inference import answering
from modeling_uniter.processing.extractor_base import PixelsExtractor
from modeling_uniter.serve import app, service

MARKUP = "<img src=x onerror=alert(1)>{{7}}${alert(2)}"
TASKS = ("vqa", "referring", "classification", "nlvr2", "multiple-choice")
PHOTOS, ZEBRAS, SKIER = 30, "000000244592.jpg", "000000000785.jpg"

expect.set_options(timeout=30_000)


@contextmanager
def started(application):
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(application, log_level="warning"))
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()
    port = listener.getsockname()[1]

    def ask(path, body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(
            "GET" if body is None else "POST", path, content, {n.replace("_", "-"): v for n, v in headers.items()}
        )
        with connection.getresponse() as response:
            is_json = "json" in response.getheader("content-type", "")
            return response.status, json.load(response) if is_json else response.read()

    try:
        yield SimpleNamespace(ask=ask, port=port, url=f"http://127.0.0.1:{port}")
    finally:
        server.should_exit = True


@pytest.fixture(scope="module")
def folder(searchable, scenes, train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (folder / "photos").mkdir()
    for number in range(PHOTOS):
        shutil.copy(scenes.photos / f"{number:05}.png", folder / f"photos/{number} &'.png")
    rows = [{"image": f"{number} &'.png", "note": MARKUP, "odd": number % 2} for number in range(PHOTOS)]
    mu.build_index(searchable, folder / "index", images=folder / "photos", data=rows)
    for task in TASKS:
        train(task, folder / task)
    return folder


@pytest.fixture(scope="module")
def served(folder):
    with started(mu.create_app([folder / name for name in ("index", *TASKS)])) as running:
        yield running


@pytest.fixture
def photo(scenes):
    path = scenes.photos / "00030.png"
    return SimpleNamespace(path=path, text=base64.b64encode(path.read_bytes()).decode())


def test_each_route_returns_what_its_command_prints(served, folder, photo, uniter):
    assert served.ask("/api/health")[1]["indexes"] == {"index": {"photos": PHOTOS, "texts": 0}}
    for request, flags in [
        ({"text": "red", "top_k": 3, "where": {"odd": 1}}, ("--text", "red", "--top-k", 3, "--where", "odd=1")),
        ({"text": "red", "all": True, "min_match": 0.1}, ("--text", "red", "--all", "--min-match", 0.1)),
        ({"text": "red", "top_k": None, "rerank": False}, ("--text", "red", "--all", "--no-rerank")),
        ({"where": ["odd<1", "width>=64"], "all": True}, ("--where", "odd<1", "--where", "width>=64", "--all")),
        ({"like": photo.text}, ("--like", photo.path)),
        ({"like_key": "1 &'.png", "text": "red"}, ("--like", "1 &'.png", "--text", "red")),
    ]:
        assert served.ask("/api/search", request) == (200, uniter("search", folder / "index", *flags))
    for task in ("vqa", "referring"):
        printed = uniter("predict", folder / task, "--image", photo.path, "--text", "the circle")
        assert served.ask("/api/predict", {"task": task, "image": photo.text, "text": "the circle"}) == (200, printed)


def test_an_upload_is_extracted_once_for_every_route(served, scenes, monkeypatch):
    answering._recent.clear()
    found, find = [], PixelsExtractor.find
    monkeypatch.setattr(PixelsExtractor, "find", lambda self, image: found.append(image) or find(self, image))
    photo = base64.b64encode((scenes.photos / "00031.png").read_bytes()).decode()
    assert [len(served.ask("/api/search", {"like": photo, "top_k": count})[1]) for count in (2, 4)] == [2, 4]
    assert served.ask("/api/predict", {"task": "vqa", "image": photo, "text": "what"})[0] == 200
    assert served.ask("/api/page/explain", {"task": "vqa", "image": photo, "text": "what"})[0] == 200
    assert len(found) == 1


def test_a_bad_request_gets_its_cause(served, photo, monkeypatch):
    asked = {"task": "vqa", "image": photo.text, "text": "what"}
    for route, body, status, cause in [
        ("search", b"{", 422, "JSON"),
        ("search", b'{"text": "\\ud800"}', 422, "JSON"),
        ("search", b"[" * 100_000, 422, "JSON"),
        ("search", b'{"where": {"odd": 0, "odd": 1}}', 422, "`odd` is given twice"),
        ("search", {}, 422, "`where`"),
        ("search", {"text": "a", "image": photo.text}, 422, "`image` and `text` conflict"),
        ("search", {"like": photo.text, "like_key": "a"}, 422, "`like` and `like_key` conflict"),
        ("search", {"text": "a", "all": True, "top_k": 10}, 422, "`all` and `top_k` conflict"),
        ("search", {"text": "a", "all": False, "top_k": None}, 422, "`all` and `top_k` conflict"),
        ("search", {"image": photo.text}, 422, "this index has none"),
        ("search", {"text": "a", "top_k": 1001}, 422, "top_k"),
        ("search", {"text": "a", "top_k": "many"}, 422, "top_k"),
        ("search", {"text": "a" * 1001}, 422, "1000"),
        ("search", {"text": "a", "copy_to": "folder"}, 422, "`copy_to`"),
        ("search", {"text": "a", "where": {"none": 1}}, 400, "no column"),
        ("search", {"text": "a", "index": "other"}, 404, "index"),
        ("search", {"like": str(photo.path)}, 422, "base64"),
        ("search", {"like_key": str(photo.path)}, 404, "no such photo"),
        ("predict", asked | {"image": str(photo.path)}, 422, "base64"),
        ("predict", asked | {"image": f"{served.url}/favicon.ico"}, 422, "base64"),
        ("predict", asked | {"image": photo.text[:120]}, 400, "cannot be read"),
        ("predict", asked | {"task": "vcr"}, 422, "vqa"),
        ("predict", asked | {"task": None}, 422, "vqa"),
        ("predict", asked | {"text": None}, 400, "needs `text`"),
        ("predict", asked | {"text": " "}, 422, "empty"),
        ("predict", asked | {"task": "nlvr2"}, 422, "two photos"),
        ("predict", asked | {"labels": ["a", "b"]}, 422, "`labels` and `text` conflict"),
        ("predict", asked | {"labels": ["a", "b"], "text": None}, 422, "`task` and `labels` conflict"),
        ("predict", asked | {"model": "referring"}, 422, "`model` and `task` conflict"),
        ("predict", asked | {"images": [photo.text] * 2}, 422, "`image` and `images` conflict"),
        ("predict", asked | {"question": "why"}, 422, "`question`"),
        ("predict", asked | {"template": "{}"}, 422, "only with `labels`"),
        ("predict", {"image": photo.text, "labels": ["one"]}, 400, "different labels"),
        ("other", {}, 404, "routes"),
    ]:
        found = served.ask(f"/api/{route}", body)
        assert found[0] == status and cause in found[1]["error"], (body, found)
    monkeypatch.setattr(service, "MOST_PIXELS", 1000)
    Image.new("RGB", (8, 8)).save(pages := io.BytesIO(), "TIFF", append_images=[Image.new("RGB", (64, 64))])
    for large in (photo.text, base64.b64encode(pages.getvalue()).decode()):
        assert "megapixels" in served.ask("/api/predict", asked | {"image": large})[1]["error"]
    assert served.ask("/api/predict", b"", Content_Length=str(10**9))[0] == 413
    monkeypatch.setattr(app, "LARGEST_BODY", 10)
    assert served.ask("/api/predict", iter([b" " * 11]))[0] == 413


def test_a_header_names_the_filter_that_leaves_nothing(served):
    for where, notice in [
        (["odd=1", "note=圆\r\n%"], "Nothing passes the filter note=圆\r\n%."),
        (["odd=1", "odd<1"], "Nothing passes the filters odd=1 and odd<1 together."),
        (["odd=1"], ""),
    ]:
        connection = http.client.HTTPConnection("127.0.0.1", served.port, timeout=60)
        connection.request("POST", "/api/search", json.dumps({"where": where}))
        with connection.getresponse() as response:
            assert unquote(response.getheader("uniter-notice", "")) == notice
            assert (json.load(response) == []) == bool(notice)


def test_other_hosts_and_sites_are_refused(served):
    for host in ("example.test", "localhost.example.test", "192.0.2.1", "a@localhost", "["):
        assert {served.ask(path, Host=host)[0] for path in ("/", "/api/health", "/api/photo", "/other")} == {400}
    assert served.ask("/", Host="localhost:9")[0] == 200
    assert served.ask("/api/search", {"text": "a"}, Origin="http://example.test")[0] == 403


def test_another_address_needs_a_token_and_a_token_is_asked_for(folder, uniter, monkeypatch):
    monkeypatch.delenv("UNITER_TOKEN", raising=False)
    assert "--token" in uniter("serve", folder / "vqa", "--host", "0.0.0.0", fails=True)
    basic = "Basic " + base64.b64encode("anyone:sécret".encode()).decode()
    given = ("", "Bearer other", "Basic é", "Bearer sécret".encode(), basic)
    with started(mu.create_app(folder / "vqa", token="sécret")) as guarded:
        assert [guarded.ask("/api/health", Authorization=one)[0] for one in given] == [401, 401, 401, 200, 200]
        assert {guarded.ask(*one)[0] for one in (["/"], ["/api/photo"], ["/api/page/search", {}])} == {401}
        assert "Choose another" in uniter("serve", folder / "vqa", "--port", guarded.port, fails=True)


def test_requests_together_get_the_answers_that_they_get_alone(served, scenes):
    photos = [base64.b64encode((scenes.photos / f"{n:05}.png").read_bytes()).decode() for n in range(12)]
    asked = [
        ("/api/predict", {"task": TASKS[n % 2], "image": photo, "text": "red " * (n + 1)})
        for n, photo in enumerate(photos)
    ]
    asked += [("/api/search", {"text": "blue " * n}) for n in range(12)]
    with ThreadPoolExecutor(8) as clients:
        assert list(clients.map(lambda one: served.ask(*one), asked)) == [served.ask(*one) for one in asked]


def test_a_full_queue_is_refused_at_once(served, monkeypatch):
    begun, released = threading.Event(), threading.Event()
    monkeypatch.setattr(app, "MOST_WAITING", 1)
    monkeypatch.setattr(
        service.Service, "live_index", lambda self, _: (begun.set(), released.wait(), self.indexes["index"])[2]
    )
    with ThreadPoolExecutor() as clients:
        first = clients.submit(served.ask, "/api/search", {"text": "a"})
        begun.wait(60)
        second = served.ask("/api/search", {"text": "a"})
        released.set()
    assert (first.result()[0], second[0]) == (200, 429)


def test_an_updated_index_is_picked_up_without_loading_its_model(searchable, scenes, tmp_path, monkeypatch):
    (tmp_path / "photos").mkdir()
    shutil.copy(scenes.photos / "00000.png", tmp_path / "photos")
    mu.build_index(searchable, tmp_path / "index", images=tmp_path / "photos")
    own, request = service.Service([tmp_path / "index"]), service.Search(text="a circle")
    network = own.indexes["index"].index.model.network
    shutil.move(tmp_path / "photos/00000.png", tmp_path / "photos/moved.png")
    shutil.copy(scenes.photos / "00001.png", tmp_path / "photos")
    mu.build_index(output_dir=tmp_path / "index", images=tmp_path / "photos")
    assert {hit["image"] for hit in own.search(request)} == {"moved.png", "00001.png"}
    assert own.indexes["index"].index.model.network is network


def test_a_hit_can_be_fetched_and_asked_about_while_its_file_is_as_indexed(searchable, scenes, tmp_path, uniter):
    (photos := tmp_path / "photos").mkdir()
    exif, file = Image.Exif(), photos / os.fsdecode(b"\xe4.jpg" if sys.platform == "linux" else b"a.jpg")
    exif[ExifTags.Base.Orientation] = 6
    Image.open(scenes.photos / "00000.png").resize((800, 400)).save(file, exif=exif)
    mu.build_index(searchable, tmp_path / "index", images=photos)
    client = TestClient(mu.create_app(tmp_path / "index"), "http://localhost")  # it opens no socket
    (hit,) = client.post("/api/search", json={"text": "a circle"}).json()
    assert hit["path"] == str(file) and "<img" in client.post("/api/page/search", json={}).json()["hits"]

    def fetch(key=hit["image"], **query):
        return client.get("/api/photo", params={"key": key, **query})

    assert fetch().content == file.read_bytes() and fetch().headers["cross-origin-resource-policy"] == "same-origin"
    assert Image.open(io.BytesIO(fetch(size=100).content)).size == (50, 100)
    assert [fetch(size=size).status_code for size in ("0", "big", "9" * 5000)] == [422] * 3
    asked = {"labels": ["red", "blue"], "image_key": hit["image"]}
    printed = uniter("predict", searchable, "--image", file, "--labels", "red", "blue")
    assert client.post("/api/predict", json=asked).json() == printed
    shutil.copy(scenes.photos / "00001.png", photos / "unindexed.png")
    file.write_text("something else")
    assert [fetch(key).status_code for key in (hit["image"], "unindexed.png", photos / "unindexed.png")] == [404] * 3
    assert "changed" in client.post("/api/predict", json=asked).json()["error"]


def search_for(page, words):
    page.get_by_label("Words").fill(words)
    page.keyboard.press("Enter")
    expect(page.locator("#verdict")).to_contain_text(words)


def add_filter(page, name, sign, value):
    page.get_by_role("button", name="Filter…").click()
    page.get_by_label("Filter by").select_option(name)
    page.get_by_label("Comparison").select_option(sign)
    page.get_by_label("Value").fill(value)
    page.keyboard.press("Enter")


def shown_keys(page, count):
    expect(page.locator("#hits img")).to_have_count(count)
    return page.locator("#hits img").evaluate_all("all => all.map(one => one.alt)")


def found_keys(served, **request):
    return [hit["image"] for hit in served.ask("/api/search", request)[1]]


@pytest.mark.parametrize("width", [1280, 360])
def test_sorting_an_album(served, folder, page, width):
    page.set_viewport_size({"width": width, "height": 600})
    page.goto(served.url)
    assert shown_keys(page, 24) == sorted(file.name for file in (folder / "photos").iterdir())[:24]
    search_for(page, "a red circle")
    page.get_by_role("button", name="Show more").click()
    everything = found_keys(served, text="a red circle", top_k=PHOTOS)
    assert shown_keys(page, PHOTOS) == everything and page.get_by_role("button", name="Show more").is_hidden()
    add_filter(page, "odd", "=", "1")
    odd = shown_keys(page, PHOTOS // 2)
    assert odd == found_keys(served, text="a red circle", where="odd=1", top_k=PHOTOS)
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    page.locator("#hits a").nth(-2).press("Enter")
    page.keyboard.press("ArrowRight")
    page.goto(page.url)  # as a copied link
    opened = page.get_by_role("dialog")
    for text in (str(folder / "photos" / odd[-1]), MARKUP):
        expect(opened).to_contain_text(text)
    assert opened.locator(".box").count() and opened.locator("img").bounding_box()["width"] > 300
    with page.expect_download() as download:
        opened.get_by_role("link", name="Download").click()
    assert download.value.suggested_filename == odd[-1]
    assert download.value.path().read_bytes() == (folder / "photos" / odd[-1]).read_bytes()
    page.keyboard.press("Escape")

    page.get_by_role("button", name="More like this").last.click()
    assert shown_keys(page, PHOTOS // 2 - 1) == found_keys(served, like_key=odd[-1], where="odd=1", top_k=PHOTOS)
    expect(page.locator(".chip")).to_have_text(["Like this photo", "odd is 1"])
    assert page.evaluate("scrollY") == 0 and "fit" not in page.locator("#verdict").inner_text()
    page.go_back()
    assert shown_keys(page, PHOTOS // 2) == odd
    expect(page.locator("#hits a").last).to_be_in_viewport()
    page.get_by_role("button", name="odd is 1").click()
    assert shown_keys(page, 24) == everything[:24]


def test_what_stops_a_search_is_named_in_words_and_can_be_undone(served, page, photo):
    for query, said in {
        "where=odd=1&where=width>100": "No photo passes the filter “Width in pixels is more than 100”.",
        "where=odd=1&where=odd<1": "No photo passes all of these filters together.",
        "where=odd=1&where=taken<June": "The filter “Date taken before June” cannot be used here.",
        f"where=note!={quote(MARKUP)}": MARKUP,
        "index=other": "This link is for other photos",
        "like=gone.png": "That photo is no longer among these.",
    }.items():
        page.goto(f"{served.url}/?{query}")
        expect(page.locator("#verdict")).to_contain_text(said)
    page.get_by_role("button", name="Start again").click()
    page.get_by_label("Like a photo…").set_input_files(photo.path)
    page.reload()
    expect(page.locator(".chip")).to_have_text("Like your photo")
    assert shown_keys(page, 24) == found_keys(served, like=photo.text, top_k=24)


def test_one_photo_serves_every_tab(served, page, photo):
    page.goto(f"{served.url}/?tab=ask")
    page.get_by_role("button", name="Ask").click()
    expect(page.get_by_role("alert")).to_have_text("Choose a photo first.")
    page.get_by_role("tab", name="Search").click()
    page.locator("#hits a").first.click()
    page.get_by_role("dialog").get_by_role("button", name="Ask").click()
    for name, texts, shown in [
        ("Ask", ["what colour is the circle"], "#answer .headline"),
        ("Point", [MARKUP], "#marked .box"),
        ("Classify", ["red"], "#answer table"),
        ("Compare", ["both are red"], "#answer table"),
        ("Predict", ["which", f"{MARKUP}; blue"], "#answer table"),
        ("Classify: your own labels", [f"{MARKUP}, blue"], "#answer table"),
        ("Explain", [MARKUP], "#marked iframe"),
    ]:
        page.get_by_role("tab", name=name, exact=True).click()
        if name == "Compare":
            page.get_by_label("Choose the second…").set_input_files(photo.path)
        for field, text in zip(page.get_by_role("textbox").all(), texts, strict=False):
            field.fill(text)
        page.get_by_role("tabpanel").get_by_role("button").click()
        expect(page.locator(shown)).to_be_visible()
        assert not re.search(r"\d\.\d|_", page.locator("#answer").inner_text()), "a probability is a whole percentage"
    expect(page.frame_locator("iframe").locator("#words button").first).to_have_attribute("aria-pressed", "true")


def test_an_answer_never_stays_under_another_photo_or_text(served, page, photo):
    page.goto(f"{served.url}/?tab=point&point=circle")
    choice, answer, held = page.get_by_label("Choose a photo…"), page.locator(".headline, .box"), []
    choice.set_input_files(photo.path)
    expect(answer.last).to_be_visible()
    page.get_by_role("textbox").fill("square")
    expect(answer.filter(visible=True)).to_have_count(0)
    page.route("**/api/page/predict", lambda route: held.append(route), times=1)
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("Working…")
    for content, said in ((b"notes", "This is not a picture"), (photo.path.read_bytes()[:90], "may be damaged")):
        choice.set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": content})
        expect(page.locator("#answer")).to_contain_text(said)
    held[0].fulfill(json={"answer": '<p class="headline">late</p>'})
    page.evaluate("fetch('api/health')")
    expect(answer).to_have_count(0)


def test_the_starter_on_photos(page, tmp_path):
    hub_model("google/siglip2-base-patch16-224")
    for archive in shared("data/coco").glob("*.tar"):
        with tarfile.open(archive) as tar:
            tar.extractall(tmp_path / "photos", [one for one in tar if one.name in (ZEBRAS, SKIER)], filter="data")
    mu.build_index(images=tmp_path / "photos", output_dir=tmp_path / "index")
    with started(mu.create_app(tmp_path / "index")) as served:
        assert list(served.ask("/api/health")[1]["models"].values()) == ["retrieval", "referring", "vqa"]
        page.goto(served.url)
        search_for(page, "a giraffe")
        assert "No photo seems to fit" in page.locator("#verdict").inner_text() and not page.locator(".box").count()
        search_for(page, "zebras")
        expect(page.locator("#hits li")).to_contain_text(["zebras × 3", "These are less likely to fit", "Match"])
        add_filter(page, "count.person", ">=", "1")
        assert shown_keys(page, 1) == [SKIER]
        for tab, text, headline, boxes in [
            ("point", "zebras", "Found 3", 3),
            ("point", "the bus", "Not found", 0),
            ("classify", "a bus, a zebra", "a zebra", 0),
            ("classify", "a bus, a pizza", "No label fits", 0),
        ]:
            page.goto(f"{served.url}/?photo={ZEBRAS}&tab={tab}&{tab}={text}")
            expect(page.locator(".headline")).to_have_text(headline)
            assert page.locator(".box").count() == boxes
        page.goto(f"{served.url}/?photo={SKIER}&tab=explain&explain=A woman on skis in the snow, and no zebra")
        words = page.frame_locator("iframe").locator("#words button:not(.idle)")
        expect(words).to_have_text(["woman", "skis", "snow"])
        expect(page.frame_locator("iframe").locator(".lit")).to_have_count(1)
        page.goto(f"{served.url}/?photo={ZEBRAS}&tab=explain&explain={'a bus, a cake, ' * 3}and a dog or a zebra")
        expect(words).to_have_text(["zebra"])
