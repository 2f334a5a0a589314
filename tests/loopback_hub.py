"""As much of the Hub as publishing and loading need, on this machine's loopback address."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN, USER = "hf_loopback", "me"


class LoopbackHub(ThreadingHTTPServer):
    """`repos` maps names such as `models/me/vqa` to their files."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.repos, self.private, self.commits = f"http://127.0.0.1:{self.server_port}", {}, set(), []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def environment(self, home):
        """Clients read these when they are imported, so the tests start new processes with them."""
        settings = {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub")}
        switches = ("HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_PROGRESS_BARS")
        return settings | dict.fromkeys(switches, "1") | {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "NO_PROXY": "127.0.0.1"}


def digest(content):
    return hashlib.sha1(content).hexdigest()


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

    def answer(self):
        path, hub = unquote(urlsplit(self.path).path), self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        writes = path == "/api/repos/create" or "/commit/" in path
        if writes and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if path in ("/api/validate-yaml", "/api/whoami-v2"):
            return self.reply({"name": USER})
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        found = re.fullmatch(r"(?:/api)?(?:/(models|datasets))?/([^/]+/[^/]+)/?([^/]*)/?[^/]*/?(.*)", path)
        kind, name, action, rest = found.groups() if found else [""] * 4
        if (repo := f"{kind or 'models'}/{name}") not in hub.repos:
            return self.reply({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        return getattr(self, f"on_{action.replace('-', '_') or 'revision'}")(repo, hub.repos[repo], rest, body)

    do_GET = do_HEAD = do_POST = answer

    def create(self, request):
        kind, name = request.get("type") or "model", f"{request.get('organization') or USER}/{request['name']}"
        if (repo := f"{kind}s/{name}") not in self.server.repos:
            self.server.repos[repo] = {}
            if request.get("private") or request.get("visibility") == "private":
                self.server.private.add(repo)
        self.reply({"url": f"{self.server.url}/{repo.removeprefix('models/')}"})

    def sha(self, files):
        return digest(repr(sorted((name, digest(content)) for name, content in files.items())).encode())

    def on_revision(self, repo, files, rest, body):
        info = {"id": repo.partition("/")[2], "sha": self.sha(files), "private": repo in self.server.private}
        self.reply(info | {"siblings": [{"rfilename": name} for name in files]})

    def on_branch(self, repo, files, rest, body):
        self.reply({})

    def on_preupload(self, repo, files, rest, body):
        plain = {"uploadMode": "regular", "shouldIgnore": False}
        self.reply({"files": [{"path": file["path"]} | plain for file in json.loads(body)["files"]]})

    def on_commit(self, repo, files, rest, body):
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "header":
                self.server.commits.append((repo, line["value"]["summary"]))
            elif line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            else:
                del files[line["value"]["path"]]
        url = f"{self.server.url}/{repo.removeprefix('models/')}/commit/{self.sha(files)}"
        self.reply({"commitUrl": url, "commitOid": self.sha(files)})

    def entries(self, files, names):
        return [{"type": "file", "path": name, "size": len(files[name]), "oid": digest(files[name])} for name in names]

    def on_tree(self, repo, files, rest, body):
        names = [name for name in files if not rest or name.startswith(f"{rest}/")]
        self.reply(self.entries(files, names)) if names or not rest else self.absent(files)

    def on_paths_info(self, repo, files, rest, body):
        self.reply(self.entries(files, [name for name in files if name in unquote(body.decode())]))

    def on_resolve(self, repo, files, rest, body):
        if rest not in files:
            return self.absent(files)
        self.reply(files[rest], ETag=f'"{digest(files[rest])}"', X_Repo_Commit=self.sha(files))

    def absent(self, files):
        self.reply({"error": "Entry not found"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=self.sha(files))
