"""`uniter serve` as a function: the routes, and what every request passes first."""

import asyncio
import base64
import ipaddress
import json
import logging
import os
import posixpath
import secrets
import socket
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit

from ..processing.extractor_base import Device
from ..processing.graphs import use_runtime
from ..runtime.errors import UserError, extra_module, refusals_as_mistakes
from ..runtime.files import PathLike
from .page import Page, plain_words
from .service import Predict, Refusal, Search, Service

if TYPE_CHECKING:
    from fastapi import FastAPI, Request, Response
    from starlette.types import ASGIApp

logger = logging.getLogger(__name__)

TOKEN_VARIABLE = "UNITER_TOKEN"
OF_THE_PAGE = "/api/page/"  # routes that only its script calls
LARGEST_BODY, LARGEST_SIDE, MOST_WAITING = 32 << 20, 4096, 32
UPLOAD_SECONDS = 60  # a stalled upload holds a place in the queue
HEADERS = {
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",  # another site's page may not show the photos
}
HEADERS_BY_STATUS = {401: {"www-authenticate": 'Basic realm="uniter"'}, 429: {"retry-after": "1"}}


def run_server(
    sources: PathLike | Sequence[PathLike] = (),
    *,
    host: str = "127.0.0.1",
    port: int = 7860,
    token: str | None = None,
    allowed_hosts: Collection[str] = (),
    device: Device = None,
    runtime: str | None = None,
) -> None:
    """Serve a page and an HTTP interface, until Ctrl-C.

    Args:
        sources, allowed_hosts, device, runtime: As for `create_app`.
        host: The address to listen on. One that other machines can reach needs a token.
        port: 0 takes any that is free.
        token: By default the environment's `UNITER_TOKEN`.
    """
    uvicorn, token = extra_module("uvicorn", "serve"), token or os.environ.get(TOKEN_VARIABLE) or None
    if not token and (allowed_hosts or not _is_loopback(host)):
        raise UserError(f"Other machines could then see the photos, so set {TOKEN_VARIABLE} or give --token.")
    with refusals_as_mistakes(f"Cannot listen on {host}, port {port}. Choose another", (OSError, OverflowError)):
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        names = [*allowed_hosts, *([] if _is_loopback(host) else [host, socket.gethostname()])]
        app = create_app(sources, token=token, allowed_hosts=names, device=device, runtime=runtime)
        logger.info("Open http://%s:%d in a browser.", f"[{host}]" if ":" in host else host, listener.getsockname()[1])
        uvicorn.Server(uvicorn.Config(app, log_level="warning", server_header=False)).run([listener])


def create_app(
    sources: PathLike | Sequence[PathLike] = (),
    *,
    token: str | None = None,
    allowed_hosts: Collection[str] = (),
    device: Device = None,
    runtime: str | None = None,
) -> "FastAPI":
    """The page and the HTTP interface as an ASGI application, with its models loaded.

    Args:
        sources: Indexes and models. By default the starter, which also comes with any index that it made.
        token: What a request must then give, as a bearer token or as the password of any user.
        allowed_hosts: The names that the server goes by, besides `localhost`.
        device, runtime: As for `build_index`.
    """
    use_runtime(runtime)
    routes = Routes(partial(_admit, hosts={host.lower() for host in allowed_hosts}, token=token))
    service = Service([sources] if isinstance(sources, str | os.PathLike) else sources, device)
    routes.worker.submit(service.load_extractors).result()
    page, decoders = Page(service), ThreadPoolExecutor(2)  # thumbnails do not wait for the model, nor it for them

    routes.get("/", decoders, lambda _: _response(page.html, "text/html", page.headers))
    routes.get("/api/health", routes.worker, lambda _: _json(service.health()))
    routes.get("/api/photo", decoders, partial(_photo, service))
    routes.post("/api/search", lambda body, _: Search.read(body), partial(_hits, service))
    routes.post("/api/predict", lambda body, _: Predict.read(body), service.predict)
    routes.post(f"{OF_THE_PAGE}search", lambda body, _: Search.read(body), page.search)
    for view in (page.preview, page.predict, page.explain):
        routes.post(OF_THE_PAGE + view.__name__, lambda body, _: Predict.read(body), view)
    return routes.app


class Routes:
    """An application whose POST requests take turns on one thread: each gets the answer that it would get alone."""

    def __init__(self, admit: Callable[["Request"], None] = lambda _: None) -> None:
        self.app = extra_module("fastapi", "serve").FastAPI(openapi_url=None, redirect_slashes=False)
        self.app.add_middleware(_guarded, admit)
        for status in (404, 405):
            self.app.add_exception_handler(status, self._list_routes)
        self.worker, self._waiting = ThreadPoolExecutor(1), 0

    def get(self, path: str, threads: ThreadPoolExecutor, answer: Callable[[Mapping[str, str]], "Response"]) -> None:
        async def respond(request: "Request") -> "Response":
            return await asyncio.wrap_future(threads.submit(answer, request.query_params))

        self.app.add_route(path, respond, ["GET"])

    def post(self, path: str, read: Callable[[bytes, "Request"], Any], answer: Callable[[Any], Any]) -> None:
        """`answer` gives a response, or a value to send as JSON."""

        async def respond(request: "Request") -> "Response":
            if self._waiting >= MOST_WAITING:
                raise Refusal(429, f"{MOST_WAITING} requests are waiting. Try again in a moment.")
            self._waiting += 1
            try:
                asked = await asyncio.to_thread(read, await _body_of(request), request)
                result = await asyncio.wrap_future(self.worker.submit(answer, asked))
                return result if hasattr(result, "headers") else _json(result)
            finally:
                self._waiting -= 1

        self.app.add_route(path, respond, ["POST"])

    def _list_routes(self, *_: object) -> "Response":
        public = (f"{min(route.methods)} {route.path}" for route in self.app.routes if OF_THE_PAGE not in route.path)
        return _json({"error": f"The routes are: {', '.join(public)}."}, 404)


def _guarded(app: "ASGIApp", admit: Callable[["Request"], None]) -> "ASGIApp":
    """Whatever its route, a request must be admitted, and a mistake in it is answered with its cause."""
    from fastapi import Request

    async def call(scope: Any, receive: Any, send: Any) -> None:
        try:
            if scope["type"] == "http":
                admit(Request(scope))
            await app(scope, receive, send)
        except UserError as error:
            cause = plain_words(error) if OF_THE_PAGE in scope["path"] else str(error)
            await _json({"error": cause}, error.status if isinstance(error, Refusal) else 400)(scope, receive, send)

    return call


def _response(content: str | bytes, kind: str, headers: Mapping[str, str], status: int = 200) -> "Response":
    from fastapi import Response

    return Response(content, status, {**HEADERS, **headers}, kind)


def _json(value: object, status: int = 200) -> "Response":
    """In ASCII, whose escapes also hold a path that is not UTF-8."""
    return _response(json.dumps(value), "application/json", HEADERS_BY_STATUS.get(status, {}), status)


def _hits(service: Service, request: Search) -> "Response":
    """The body is what the command prints, so a header names the filter that leaves nothing."""
    response, index = _json(hits := service.search(request)), service.live_index(request.index).index
    if not hits and (cause := index.why_nothing_passes(request.where, of_texts=bool(request.image))):
        response.headers["uniter-notice"] = quote(cause, safe=" !,/:<=>")
    return response


def _photo(service: Service, query: Mapping[str, str]) -> "Response":
    """The page's addresses have the photo's digest as `version`, so browsers may keep what they get."""
    live, key = service.live_index(query.get("index")), query.get("key", "")
    headers = {"cache-control": "private, max-age=86400" if "version" in query else "no-store"}
    if (side := query.get("size")) is None:
        headers["content-disposition"] = f"attachment; filename*=UTF-8''{quote(posixpath.basename(key))}"
        return _response(live.file(key), "application/octet-stream", headers)
    if not (side.isdecimal() and 1 <= float(side) <= LARGEST_SIDE):
        raise Refusal(422, f"`size` is the longest side in pixels, from 1 to {LARGEST_SIDE}.")
    return _response(live.reduced(key, int(float(side))), "image/jpeg", headers)


async def _body_of(request: "Request") -> bytes:
    from starlette.requests import ClientDisconnect

    body, too_large = bytearray(), Refusal(413, f"A request may have {LARGEST_BODY >> 20} MB.")
    if (length := request.headers.get("content-length", "")).isdecimal() and float(length) > LARGEST_BODY:
        raise too_large
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > LARGEST_BODY:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"A request must arrive whole, within {UPLOAD_SECONDS} seconds.") from None
    return bytes(body)


def _admit(request: "Request", hosts: Collection[str], token: str | None) -> None:
    headers, host = request.headers, request.headers.get("host", "")
    if not _is_our_name(host, hosts, bool(token)):
        raise Refusal(400, "The Host header does not name this server. To go by another name, add --allow-host.")
    if request.method == "POST" and headers.get("origin", f"//{host}").partition("//")[2] != host:
        raise Refusal(403, "Pages of other sites may not call this server.")
    if token and not secrets.compare_digest(_credential(headers.get("authorization", "")), token.encode()):
        message = "Give the token as `Authorization: Bearer TOKEN`, or as the password of any user."
        raise Refusal(401, message, "The password has changed. Reload the page.")


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def _is_our_name(host: str, names: Collection[str], has_token: bool) -> bool:
    """Another site can point its own name here, but cannot go by an address. Any serves where a token guards."""
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        is_ours = name in names or _is_loopback(name) or bool(has_token and ipaddress.ip_address(name))
        return is_ours and "@" not in host
    return False


def _credential(header: str) -> bytes:
    scheme, _, value = header.partition(" ")
    with suppress(ValueError):
        is_basic = scheme.lower() == "basic"
        return base64.b64decode(value).partition(b":")[2] if is_basic else value.strip().encode("latin-1")
    return b""
