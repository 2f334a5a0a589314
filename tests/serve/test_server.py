"""The HTTP interface and the page, on a server that each test module starts on the loopback address."""

import base64
import http.client
import json
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import uvicorn
from playwright.sync_api import expect

import modeling_uniter as mu
from modeling_uniter.inference import answering
from modeling_uniter.processing.extractors import PixelsExtractor
from modeling_uniter.serve import guard, requests, service

MARKUP = "<img src=x onerror=alert(1)>{{7}}${alert(2)}"
TASKS = ("vqa", "referring", "classification", "nlvr2", "multiple-choice")


def started(app):
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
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

    return SimpleNamespace(ask=ask, port=port, url=f"http://127.0.0.1:{port}", server=server)


@pytest.fixture(scope="module")
def folder(searchable, scenes, train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (folder / "photos").mkdir()
    for number in range(20):
        shutil.copy(scenes.photos / f"{number:05}.png", folder / f"photos/{number} &'.png")
    rows = [{"image": f"{number} &'.png", "note": MARKUP, "odd": number % 2} for number in range(20)]
    mu.build_index(searchable, folder / "index", images=folder / "photos", data=rows)
    for task in TASKS:
        train(task, folder / task)
    return folder


@pytest.fixture(scope="module")
def served(folder):
    running = started(mu.create_app([folder / name for name in ("index", *TASKS)]))
    yield running
    running.server.should_exit = True


@pytest.fixture
def photo(scenes):
    path = scenes.photos / "00030.png"
    return SimpleNamespace(path=path, text=base64.b64encode(path.read_bytes()).decode())


def test_each_route_returns_what_its_command_prints(served, folder, photo, uniter):
    assert served.ask("/api/health")[1]["indexes"] == {"index": {"photos": 20, "texts": 0}}
    found = served.ask("/api/search", {"text": "a red circle", "top_k": 3, "where": {"odd": 1}})
    assert found == (
        200,
        uniter("search", folder / "index", "--text", "a red circle", "--top-k", 3, "--where", "odd=1"),
    )
    assert served.ask("/api/search", {"like": photo.text})[1] == uniter(
        "search", folder / "index", "--like", photo.path
    )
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
    assert len(found) == 1


def test_a_bad_request_gets_its_cause(served, photo, monkeypatch):
    asked = {"task": "vqa", "image": photo.text, "text": "what"}
    for route, body, status, cause in [
        ("search", b"{", 422, "JSON"),
        ("search", b'{"text": "\\ud800"}', 422, "JSON"),
        ("search", b"[" * 100_000, 422, "JSON"),
        ("search", {}, 400, "one sentence"),
        ("search", {"text": "a", "top_k": 101}, 422, "top_k"),
        ("search", {"text": "a", "top_k": "many"}, 422, "top_k"),
        ("search", {"text": "a" * 1001}, 422, "1000"),
        ("search", {"text": "a", "html": "page.html"}, 422, "html"),
        ("search", {"text": "a", "where": {"none": 1}}, 400, "no column"),
        ("search", {"text": "a", "index": "other"}, 404, "index"),
        ("search", {"like": str(photo.path)}, 422, "base64"),
        ("search", {"like_key": str(photo.path)}, 404, "like_key"),
        ("predict", asked | {"image": str(photo.path)}, 422, "base64"),
        ("predict", asked | {"image": f"{served.url}/favicon.ico"}, 422, "base64"),
        ("predict", asked | {"image": photo.text[:120]}, 400, "cannot be read"),
        ("predict", asked | {"task": "vcr"}, 422, "vqa"),
        ("predict", asked | {"task": None}, 422, "vqa"),
        ("predict", asked | {"text": None}, 400, "needs `text`"),
        ("predict", asked | {"text": " "}, 422, "empty"),
        ("predict", asked | {"task": "nlvr2"}, 422, "two photos"),
        ("predict", asked | {"labels": ["one"]}, 400, "different labels"),
        ("other", {}, 404, "routes"),
    ]:
        found = served.ask(f"/api/{route}", body)
        assert found[0] == status and cause in found[1]["error"], (body, found)
    monkeypatch.setattr(requests, "MOST_PIXELS", 1000)
    assert "megapixels" in served.ask("/api/predict", asked)[1]["error"]
    assert served.ask("/api/predict", b"", Content_Length=str(10**9))[0] == 413
    monkeypatch.setattr("modeling_uniter.serve.requests.LARGEST_BODY", 10)
    assert served.ask("/api/predict", iter([b" " * 11]))[0] == 413


def test_other_hosts_sites_and_gradios_own_routes_are_refused(served, photo):
    for host in ("example.test", "localhost.example.test", "192.0.2.1", "a@localhost", "["):
        assert served.ask("/api/health", Host=host)[0] == served.ask("/", Host=host)[0] == 400
    assert served.ask("/", Host="localhost:9")[0] == 200
    assert served.ask("/api/search", {"text": "a"}, Origin="http://example.test")[0] == 403
    for path in (f"/gradio_api/file={photo.path}", f"/gradio_api/proxy={served.url}", f"/static/../..{photo.path}"):
        assert served.ask(path)[0] == 404
    assert served.ask("/gradio_api/upload", b"a")[0] == served.ask("/gradio_api/queue/join", {})[0] == 404
    assert all(400 <= served.ask(path)[0] < 500 for path in (f"/assets/{photo.path}", "/static/%00", "/assets/"))


def test_another_address_needs_a_token_and_a_token_is_asked_for(folder, uniter, monkeypatch):
    monkeypatch.delenv("UNITER_TOKEN", raising=False)
    assert "--token" in uniter("serve", folder / "vqa", "--host", "0.0.0.0", fails=True)
    guarded = started(mu.create_app(folder / "vqa", token="sécret"))
    basic = "Basic " + base64.b64encode("anyone:sécret".encode()).decode()
    given = ("", "Bearer other", "Basic é", "Bearer sécret".encode(), basic)
    assert [guarded.ask("/api/health", Authorization=one)[0] for one in given] == [401, 401, 401, 200, 200]
    assert guarded.ask("/")[0] == 401
    assert "Choose another" in uniter("serve", folder / "vqa", "--port", guarded.port, fails=True)
    guarded.server.should_exit = True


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
    monkeypatch.setattr(guard, "MOST_WAITING", 1)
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
    own, request = service.Service([tmp_path / "index"]), requests.Search(text="a circle")
    network = own.indexes["index"].index.model.network
    shutil.move(tmp_path / "photos/00000.png", tmp_path / "photos/moved.png")
    shutil.copy(scenes.photos / "00001.png", tmp_path / "photos")
    mu.build_index(output_dir=tmp_path / "index", images=tmp_path / "photos")
    assert {hit["image"] for hit in own.search(request)} == {"moved.png", "00001.png"}
    assert own.indexes["index"].index.model.network is network


@pytest.fixture
def tab(served, page):
    page.goto(served.url)

    def opened(name):
        page.get_by_role("tab", name=name, exact=True).click()
        return page.locator("[role=tabpanel]:visible")

    return opened


def test_searching_by_keyboard_at_a_phones_width(tab, page, photo):
    page.set_viewport_size({"width": 360, "height": 700})
    search = tab("Search")
    search.get_by_label("Words").press("Enter")
    expect(search.get_by_role("alert")).to_have_text("Type some words, or choose a photo.")
    held = []
    page.route("**/api/page/search", held.append, times=1)
    search.get_by_label("Words").fill("a red circle")
    page.keyboard.press("Enter")
    expect(search.get_by_role("status")).to_have_text("Working…")
    while not held:
        page.wait_for_timeout(20)
    held[0].continue_()
    expect(search.locator(".cards img")).to_have_count(12)
    expect(search.locator(".cards li").first).to_contain_text(MARKUP)
    assert search.locator(".box").count() and page.evaluate("document.documentElement.scrollWidth") <= 360
    first = search.locator(".cards img").first.get_attribute("alt")
    search.get_by_role("button", name="More like this").first.press("Enter")
    expect(search.locator(".cards img").first).not_to_have_attribute("alt", first)
    search.get_by_label("Or a photo").set_input_files(photo.path)
    search.get_by_role("button", name="Options").click()
    for where, said in (("odd=7", "Nothing fits"), ("even=1", "no column")):
        search.get_by_label("Only where").fill(where)
        search.get_by_role("button", name="Search").click()
        expect(search.locator(".note")).to_contain_text(said)


@pytest.mark.parametrize(
    ("name", "texts", "shown"),
    [
        ("Ask", ["what colour is the circle"], ".headline"),
        ("Point", [MARKUP], ".box"),
        ("Classify", ["red"], "table"),
        ("Compare", ["both are red"], "table"),
        ("Predict", ["which", "red; blue"], "table"),
        ("Classify: your own labels", [f"{MARKUP}, blue"], "table"),
        ("Explain", [MARKUP], "iframe"),
    ],
)
def test_every_other_tab_answers(tab, photo, name, texts, shown):
    panel = tab(name)
    panel.get_by_role("button").last.click()
    expect(panel.get_by_role("alert")).to_have_text("Choose a photo first.")
    for choice in panel.locator("input[type=file]").all():
        choice.set_input_files(photo.path)
    for field, text in zip(panel.get_by_role("textbox").all(), texts, strict=False):
        field.fill(text)
    panel.get_by_role("button").last.click()
    expect(panel.locator(f".results {shown}")).to_be_visible()
    if shown == "iframe":
        expect(panel.frame_locator("iframe").locator("#regions button")).to_have_count(4)
