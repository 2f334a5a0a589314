"""A pushed checkpoint as an Inference Endpoint, and as a Space."""

import base64
import json
import runpy

import pytest
from huggingface_hub import SpaceCard
from loopback_hub import serving_this_process
from packaging.requirements import Requirement
from PIL import Image
from starlette.testclient import TestClient
from support import ROOT, run_python

import modeling_uniter as mu
from modeling_uniter.serve.endpoint import EndpointHandler

# It hides the installed package, as the Hub's machines lack it.
ENDPOINT = """
import json, sys
sys.path[:] = [".", *(place for place in sys.path if place != sys.argv[1])]
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
from handler import EndpointHandler
assert not sys.modules["modeling_uniter"].__file__.startswith(sys.argv[1])
print(json.dumps(EndpointHandler(".")({"inputs": {"image": sys.argv[2], "question": "what colour"}})))
"""


@pytest.fixture(scope="module")
def vqa(train, tmp_path_factory):
    train("vqa", folder := tmp_path_factory.mktemp("vqa"))
    return folder


@pytest.fixture
def hub(tmp_path):
    with serving_this_process(tmp_path) as hub:
        yield hub


@pytest.fixture
def asked(vqa, scenes, uniter):
    photo = scenes.photos / "00001.png"
    return base64.b64encode(photo.read_bytes()).decode(), uniter(
        "predict", vqa, "--image", photo, "--text", "what colour"
    )


def downloaded(files, folder):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def test_the_handler_answers_without_the_package_installed(hub, vqa, asked, tmp_path):
    mu.push_to_hub(vqa, "me/vqa")
    folder = downloaded(hub.repos["models/me/vqa"], tmp_path / "repository")
    assert json.loads(run_python("-c", ENDPOINT, ROOT, asked[0], cwd=folder)) == pytest.approx(asked[1])
    needed = (folder / "requirements.txt").read_text()
    assert "transformers" in needed and "gradio" not in needed and "uniter" not in needed


def test_a_users_own_handler_stays(hub, vqa):
    hub.repos["models/me/vqa"] = {"handler.py": b"mine"}
    for _ in range(2):
        mu.push_to_hub(vqa, "me/vqa")
        assert hub.repos["models/me/vqa"]["handler.py"] == b"mine"


def test_a_space_serves_its_model_under_its_own_name(hub, vqa, asked, uniter, scenes, tmp_path, monkeypatch):
    assert uniter("push", vqa, "me/page", "--space", "--private")["repo_type"] == "space"
    files = hub.repos["spaces/me/page"]
    assert b"sdk: gradio" in files["README.md"] and b"gradio" in files["requirements.txt"] and hub.private
    (gradio,) = (Requirement(line) for line in files["requirements.txt"].decode().split("\n") if "gradio" in line)
    version = SpaceCard(files["README.md"].decode()).data.sdk_version
    assert version in gradio.specifier and version.count(".") == 2
    monkeypatch.setenv("SPACE_HOST", "me-page.hf.space")
    app = runpy.run_path(str(downloaded(files, tmp_path / "space") / "app.py"))["app"]
    client = TestClient(app, "http://me-page.hf.space")  # it calls the application, and opens no socket
    assert client.post("/api/predict", json={"image": asked[0], "text": "what colour"}).json() == asked[1]
    assert "Question" in client.get("/").text and client.get("/", headers={"host": "other.test"}).status_code == 400
    assert "is none" in uniter("push", scenes.store, "me/store", "--space", fails=True)


def test_a_free_account_is_told_that_a_space_needs_a_plan(hub, vqa, uniter):
    hub.is_free = True
    said = uniter("push", vqa, "me/page", "--space", fails=True)
    assert "paid plan" in said and "uniter serve" in said and "again" not in said


def test_the_containers_server_answers_json_and_photos(hub, vqa, asked, tmp_path):
    mu.push_to_hub(vqa, "me/vqa")
    handler = downloaded(hub.repos["models/me/vqa"], tmp_path / "repository") / "handler.py"
    client, (photo, wanted) = TestClient(runpy.run_path(str(handler))["create_app"]()), asked
    assert client.get("/health").status_code == 200
    assert client.post("/", json={"inputs": photo, "parameters": {"text": "what colour"}}).json() == wanted
    as_file = {"content": base64.b64decode(photo), "headers": {"content-type": "image/png"}}
    assert client.post("/?text=what+colour", **as_file).json() == wanted
    for body in (b"{", b"[]", b"{}", b"\xff"):
        assert client.post("/", content=body).status_code in (400, 422)


def test_a_photo_that_came_opened_is_held_to_its_pixels_alone(vqa, asked, scenes, monkeypatch):
    request = {"inputs": Image.open(scenes.photos / "00001.png"), "parameters": {"text": "what colour"}}
    monkeypatch.setattr("modeling_uniter.serve.service.LARGEST_PHOTO", 1)
    handler = EndpointHandler(vqa)
    assert handler(request) == asked[1]
    monkeypatch.setattr("modeling_uniter.serve.service.MOST_PIXELS", 1)
    with pytest.raises(mu.UserError, match="megapixels"):
        handler(request)
