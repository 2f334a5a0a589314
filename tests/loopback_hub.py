"""As much of the Hub as publishing and loading need, with its documented rules, on this machine's loopback address."""

import base64
import hashlib
import json
import math
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import datasets
import huggingface_hub
import pytest
import yaml
from huggingface_hub import constants
from huggingface_hub.utils import _http, httpx
from transformers.utils import hub as transformers_hub

TOKEN, USER = "hf_loopback", "me"
MOST_FILES = 99  # of one commit
NAME = r"(?!.*(--|\.\.|\.git$))\w([\w.-]{0,94}\w)?"
REPO_ID = rf"({NAME}/)?{NAME}"
# Those of the Hub's lists that the tests could meet.
LICENCES = "apache-2.0|mit|bsd-3-clause|cc0-1.0|cc-by-4.0|cc-by-nc-4.0|cc-by-sa-4.0|gpl-3.0|openrail|other|unknown"
PIPELINES = "visual-question-answering|zero-shot-image-classification|image-classification|multiple-choice|fill-mask"
PATTERNS = {
    "license": LICENCES,
    "pipeline_tag": PIPELINES,
    "language": "[a-z]{2,3}|code|multilingual",
    "base_model": REPO_ID,
    "datasets": REPO_ID,
    "library_name": ".+",
    "tags": ".+",
}


def card_errors(text):
    front = re.match(r"\s*---\r?\n(.*?)\r?\n---", text, re.S)
    try:
        metadata = (yaml.safe_load(front[1]) if front else None) or {}
        listed = {key: value if isinstance(value, list) else [value] for key, value in metadata.items()}
        checks = [(key, value, PATTERNS[key]) for key in PATTERNS for value in listed.get(key, [])]
        for model in metadata.get("model-index", []):
            checks.append(("model-index.name", model["name"], ".+"))
            for result in model["results"]:
                checks.append(("task.type", result["task"]["type"], ".+"))
                checks.append(("dataset.name", result["dataset"]["name"], ".+"))
                checks.append(("dataset.type", result["dataset"]["type"], r"([\w-]+/)?[\w.-]+"))
                checks += [("metrics.type", metric["type"], ".+") for metric in result["metrics"]]
                checks += [("metrics.value", None, "") for m in result["metrics"] if not math.isfinite(m["value"])]
    except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        return [f"Invalid YAML metadata: {error!r}"]
    return [
        f'"{key}" with value "{value}" must match {pattern}'
        for key, value, pattern in checks
        if not (isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII))
    ]


class LoopbackHub(ThreadingHTTPServer):
    """`repos` maps names such as `models/me/vqa` to the files of `main`, and `branches` a name and a branch to its."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.repos, self.branches, self.private = f"http://127.0.0.1:{self.server_port}", {}, {}, set()
        self.commits, self.changes, self.commits_left = [], [], math.inf
        self.is_free = False  # the account has no paid plan
        self.requests, self.outage = [], None  # an outage is "unavailable", "cut off" or "silent"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def environment(self, home):
        """For a new process. Clients read these when they are imported."""
        settings = {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub")}
        switches = ("HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_PROGRESS_BARS")
        return settings | dict.fromkeys(switches, "1") | {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "NO_PROXY": "127.0.0.1"}


@contextmanager
def serving_this_process(home):
    """A new Hub in place of the real one. A request to any other address fails before it is sent."""

    def require_loopback(request):
        assert str(request.url).startswith(f"{hub.url}/"), request.url

    with LoopbackHub() as hub, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_TOKEN", TOKEN)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(home / "hub")}
        for name, value in (settings | {"HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}).items():
            patch.setattr(constants, name, value)
        patch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        patch.setattr(transformers_hub, "_hf_api", None, raising=False)  # it is made again, with the new address
        for name, value in {"HF_ENDPOINT": hub.url, "HF_UPDATE_DOWNLOAD_COUNTS": False}.items():
            patch.setattr(datasets.config, name, value)
        hooks = {"request": [require_loopback]}
        huggingface_hub.set_client_factory(lambda: httpx.Client(event_hooks=hooks, trust_env=False))
        try:
            yield hub
        finally:
            huggingface_hub.set_client_factory(_http.default_client_factory)
            hub.shutdown()


def digest(content):
    return hashlib.sha1(content).hexdigest()


def sha(files):
    return digest(repr(sorted((name, digest(content)) for name, content in files.items())).encode())


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def refuse(self, status, message, **headers):
        self.reply({"error": message}, status, **headers)

    def answer(self):
        path, hub = urlsplit(self.path).path, self.server
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append(path)
        if hub.outage == "unavailable":
            return self.refuse(503, "Service unavailable")
        if hub.outage:
            return hub.outage == "silent" and self.rfile.read(1)  # until the client gives up
        is_known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if re.search("^/api/(repos/create|whoami-v2)$|/(commit|preupload|branch)/", path) and not is_known:
            return self.refuse(401, "Invalid credentials")
        if path == "/api/whoami-v2":
            return self.reply({"name": USER})
        if path == "/api/validate-yaml":
            errors = [{"message": error} for error in card_errors(json.loads(self.body)["content"])]
            return self.reply({"errors": errors, "warnings": []}, 400 if errors else 200)
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        found = re.fullmatch(r"(?:/api)?(?:/(models|datasets|spaces))?/([^/]+/[^/]+)/?([^/]*)/?([^/]*)/?(.*)", path)
        kind, name, action, self.revision, rest = map(unquote, found.groups("")) if found else [""] * 5
        self.repo = f"{kind or 'models'}/{name}"
        if self.repo not in hub.repos or (self.repo in hub.private and not is_known):
            return self.refuse(404 if is_known else 401, "Repository not found", X_Error_Code="RepoNotFound")
        branches = {branch: files for (repo, branch), files in hub.branches.items() if repo == self.repo}
        branches |= dict.fromkeys(("main", ""), hub.repos[self.repo])
        if action == "branch":
            return self.branch(branches)
        if (files := ({sha(files): files for files in branches.values()} | branches).get(self.revision)) is None:
            return self.refuse(404, "Revision not found", X_Error_Code="RevisionNotFound")
        return getattr(self, f"on_{action.replace('-', '_') or 'revision'}")(files, rest)

    do_GET = do_HEAD = do_POST = answer

    def create(self, request):
        owner, hub = request.get("organization") or USER, self.server
        repo = f"{request.get('type') or 'model'}s/{owner}/{request['name']}"
        if not re.fullmatch(NAME, request["name"], re.ASCII):
            return self.refuse(400, "Only alphanumeric characters and '-', '_', '.' are allowed in a name")
        if request.get("type") == "space" and request.get("sdk") not in ("gradio", "docker", "static"):
            return self.refuse(400, "A Space needs an SDK")
        if request.get("type") == "space" and request.get("sdk") != "static" and hub.is_free:
            return self.refuse(402, "Hosting a Gradio or Docker Space requires a PRO subscription")
        if owner != USER:
            return self.refuse(403, f"You don't have the rights to create a repository under {owner}")
        status = 409 if repo in hub.repos else 200
        if repo not in hub.repos:
            hub.repos[repo] = {".gitattributes": b"*.safetensors filter=lfs\n"}
            if request.get("private") or request.get("visibility") == "private":
                hub.private.add(repo)
        return self.reply({"url": f"{hub.url}/{repo.removeprefix('models/')}"}, status)

    def branch(self, branches):
        if re.search(r"[\s~^:?*\[\\]|\.\.|^[./-]|[./]$|\.lock$", self.revision):
            return self.refuse(400, "Invalid branch name")
        if self.revision in branches:
            return self.refuse(409, "Reference already exists")
        self.server.branches[self.repo, self.revision] = dict(branches["main"])
        return self.reply({})

    def on_revision(self, files, rest):
        info = {"id": self.repo.partition("/")[2], "sha": sha(files), "private": self.repo in self.server.private}
        self.reply(info | {"siblings": [{"rfilename": name} for name in files]})

    def on_preupload(self, files, rest):
        plain = {"uploadMode": "regular", "shouldIgnore": False}
        self.reply({"files": [{"path": file["path"]} | plain for file in json.loads(self.body)["files"]]})

    def on_commit(self, files, rest):
        hub, (header, *lines) = self.server, (json.loads(line)["value"] for line in self.body.splitlines())
        added = {line["path"]: base64.b64decode(line["content"]) for line in lines if "content" in line}
        deleted = {line["path"] for line in lines} - added.keys()
        if hub.commits_left < 1:
            return self.refuse(400, "The connection was lost")
        if len(lines) > MOST_FILES:
            return self.refuse(413, "Too many files in one commit")
        if errors := card_errors(added.get("README.md", b"").decode()):
            return self.refuse(400, errors[0])
        if deleted - files.keys():
            return self.absent(files)
        files.update(added)
        for name in deleted:
            del files[name]
        hub.commits_left -= 1
        hub.commits.append((self.repo, header["summary"]))
        hub.changes.append(list(added))
        url = f"{hub.url}/{self.repo.removeprefix('models/')}/commit/{sha(files)}"
        return self.reply({"commitUrl": url, "commitOid": sha(files)})

    def entries(self, files, names):
        return [{"type": "file", "path": name, "size": len(files[name]), "oid": digest(files[name])} for name in names]

    def on_tree(self, files, rest):
        names = [name for name in files if not rest or name.startswith(f"{rest}/")]
        self.reply(self.entries(files, names)) if names or not rest else self.absent(files)

    def on_paths_info(self, files, rest):
        self.reply(self.entries(files, [name for name in files if name in unquote(self.body.decode())]))

    def on_resolve(self, files, rest):
        if rest not in files:
            return self.absent(files)
        return self.reply(files[rest], ETag=f'"{digest(files[rest])}"', X_Repo_Commit=sha(files))

    def absent(self, files):
        self.refuse(404, "Entry not found", X_Error_Code="EntryNotFound", X_Repo_Commit=sha(files))
