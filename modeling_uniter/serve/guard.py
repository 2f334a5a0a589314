"""What every request passes first: its host, its origin, its token, and the limits of size and queue."""

import base64
import ipaddress
import secrets
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .requests import LARGEST_BODY, Refusal

MOST_WAITING = 32
# Gradio only draws the page. Its other routes read files and fetch URLs, so none of them is reached.
PAGE_FILES = ("/", "/config", "/theme.css", "/favicon.ico", "/manifest.json", "/gradio_api/info")
PAGE_FOLDERS = ("/assets/", "/static/", "/svelte/")
HEADERS = {
    "content-security-policy": "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; form-action 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
}


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, hosts: Collection[str], token: str | None) -> None:
        self.app, self.hosts, self.token, self.waiting = app, {host.lower() for host in hosts}, token, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        if scope["type"] != "http":
            return await (
                self.app(scope, receive, send) if scope["type"] == "lifespan" else send({"type": "websocket.close"})
            )
        try:
            self._check(scope, Headers(scope=scope))
        except Refusal as refusal:
            more = {401: {"www-authenticate": 'Basic realm="uniter"'}, 429: {"retry-after": "1"}}.get(refusal.status)
            return await JSONResponse({"error": str(refusal)}, refusal.status, more)(scope, receive, send_with_headers)
        self.waiting += (is_work := scope["method"] == "POST")
        try:
            await self.app({**scope, "query_string": b""}, receive, send_with_headers)
        finally:
            self.waiting -= is_work

    def _check(self, scope: Scope, headers: Headers) -> None:
        path, host = scope["path"], headers.get("host", "")
        if not self._is_our_name(host):
            raise Refusal(400, "The Host header does not name this server. To go by another name, add --allow-host.")
        if scope["method"] == "POST" and headers.get("origin", f"//{host}").partition("//")[2] != host:
            raise Refusal(403, "Pages of other sites may not call this server.")
        if self.token and not secrets.compare_digest(_credential(headers), self.token.encode()):
            raise Refusal(401, "Give the token as `Authorization: Bearer TOKEN`, or as the password of any user.")
        is_page = path in PAGE_FILES or (path.startswith(PAGE_FOLDERS) and path.isprintable() and ".." not in path)
        if not (path.startswith("/api/") or (is_page and scope["method"] in ("GET", "HEAD") and len(path) < 200)):
            raise Refusal(404, "There is no such route. See /api/health, /api/search and /api/predict.")
        if (length := headers.get("content-length", "")).isdecimal() and float(length) > LARGEST_BODY:
            raise Refusal(413, f"A request may have {LARGEST_BODY >> 20} MB.")
        if scope["method"] == "POST" and self.waiting >= MOST_WAITING:
            raise Refusal(429, f"{MOST_WAITING} requests are waiting. Try again in a moment.")

    def _is_our_name(self, host: str) -> bool:
        """Another site can point its own name here, but cannot go by an address. Any serves where a token guards."""
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            return "@" not in host and (
                name in self.hosts or is_loopback(name) or bool(self.token and ipaddress.ip_address(name))
            )
        return False


def _credential(headers: Headers) -> bytes:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    with suppress(ValueError):
        return (
            base64.b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else value.strip().encode("latin-1")
        )
    return b""
