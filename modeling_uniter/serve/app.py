"""`uniter serve` as a function."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from ..processing.extractor_base import Device
from ..runtime.errors import UserError, extra_module, refusals_as_mistakes
from ..runtime.files import PathLike
from .requests import Predict, Refusal, Request, Search, body_of
from .service import Service
from .views import explain_view, predict_view, search_view

if TYPE_CHECKING:
    from fastapi import FastAPI

logger = logging.getLogger(__name__)

TOKEN_VARIABLE = "UNITER_TOKEN"


def run_server(
    sources: PathLike | Sequence[PathLike] = (),
    *,
    host: str = "127.0.0.1",
    port: int = 7860,
    token: str | None = None,
    allowed_hosts: Collection[str] = (),
    device: Device = None,
) -> None:
    """Serve a page and an HTTP interface, until Ctrl-C.

    Args:
        sources, allowed_hosts, device: As for `create_app`.
        host: The address to listen on. One that other machines can reach needs a token.
        port: 0 takes any that is free.
        token: By default the environment's `UNITER_TOKEN`.
    """
    uvicorn, token = extra_module("uvicorn", "serve"), token or os.environ.get(TOKEN_VARIABLE) or None
    from .guard import is_loopback

    if not token and (allowed_hosts or not is_loopback(host)):
        raise UserError(f"Other machines could then see the photos, so set {TOKEN_VARIABLE} or give --token.")
    with refusals_as_mistakes(f"Cannot listen on {host}, port {port}. Choose another", (OSError, OverflowError)):
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        own_names = [] if is_loopback(host) else [host, socket.gethostname()]
        app = create_app(sources, token=token, allowed_hosts=[*allowed_hosts, *own_names], device=device)
        logger.info("Open http://%s:%d in a browser.", f"[{host}]" if ":" in host else host, listener.getsockname()[1])
        uvicorn.Server(uvicorn.Config(app, log_level="warning", server_header=False)).run([listener])


def create_app(
    sources: PathLike | Sequence[PathLike] = (),
    *,
    token: str | None = None,
    allowed_hosts: Collection[str] = (),
    device: Device = None,
) -> "FastAPI":
    """The page and the HTTP interface as an ASGI application, with its models loaded.

    Args:
        sources: Indexes and models. By default the starter, which also comes with any index that it made.
        token: What a request must then give, as a bearer token or as the password of any user.
        allowed_hosts: The names that the server goes by, besides `localhost`.
        device: As for `evaluate_model`.
    """
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    extra_module("gradio", "serve")
    import fastapi
    from fastapi.responses import JSONResponse

    from .guard import Guard
    from .page import mount_page

    # One thread does all the work: requests then get the answers that they would get alone, and memory stays flat.
    worker = ThreadPoolExecutor(1)
    service = Service([sources] if isinstance(sources, str | os.PathLike) else sources, device)
    worker.submit(service.load_extractors).result()
    app = fastapi.FastAPI(openapi_url=None)

    def add_route(path: str, kind: type[Request], answer: Callable[[Any], object]) -> None:
        @app.post(path)
        async def respond(request: fastapi.Request) -> JSONResponse:
            try:
                asked = await asyncio.to_thread(kind.read, await body_of(request))
                return JSONResponse(await asyncio.wrap_future(worker.submit(answer, asked)))
            except UserError as error:
                return JSONResponse({"error": str(error)}, error.status if isinstance(error, Refusal) else 400)

    add_route("/api/search", Search, service.search)
    add_route("/api/predict", Predict, service.predict)
    add_route("/api/page/search", Search, lambda asked: {"html": search_view(service, asked)})
    add_route("/api/page/predict", Predict, lambda asked: {"html": predict_view(service, asked)})
    add_route("/api/page/explain", Predict, lambda asked: {"html": explain_view(service, asked)})

    @app.get("/api/health")
    async def health() -> JSONResponse:
        return JSONResponse(await asyncio.wrap_future(worker.submit(service.health)))

    @app.api_route("/api/{rest:path}", methods=["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"])
    def other() -> JSONResponse:
        return JSONResponse({"error": "The routes are GET /api/health, POST /api/search and POST /api/predict."}, 404)

    mount_page(app, service)
    app.add_middleware(Guard, hosts=allowed_hosts, token=token)
    return app
