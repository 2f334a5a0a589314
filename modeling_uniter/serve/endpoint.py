"""What Hugging Face's Inference Endpoints call. A pushed checkpoint's `handler.py` leads here."""

import asyncio
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from ..runtime.errors import UserError, refusals_as_mistakes
from ..tasks.task import Record
from .requests import Predict, Refusal, body_of
from .service import Service

if TYPE_CHECKING:
    from fastapi import FastAPI


class EndpointHandler:
    def __init__(self, path: str = "") -> None:
        self.service = Service([path or "."])
        self.service.load_extractors()

    def __call__(self, data: Mapping[str, object]) -> Record:
        """`inputs` is a photo, or what `POST /api/predict` takes. `parameters` may hold the rest of that."""
        if not isinstance(data, Mapping) or not isinstance(parameters := data.get("parameters") or {}, Mapping):
            raise UserError("The request, and its `parameters`, must be objects.")
        inputs = data.get("inputs", data)
        fields = {**(inputs if isinstance(inputs, Mapping) else {"image": inputs}), **parameters}
        return self.service.predict(Predict.read(fields))


def endpoint_app(handler: EndpointHandler) -> "FastAPI":
    """The routes of an endpoint's container. It asks for no token, since the Hub's gateway in front of it does."""
    import fastapi
    from fastapi.responses import JSONResponse

    app, worker = fastapi.FastAPI(openapi_url=None), ThreadPoolExecutor(1)

    def answer(body: bytes, kind: str, query: Mapping[str, str]) -> Record:
        if kind.startswith("image/"):
            return handler({"inputs": body, "parameters": query})
        with refusals_as_mistakes("The request is neither JSON nor of a type image/…", (ValueError, RecursionError)):
            data = json.loads(body)
        return handler(data)

    @app.post("/")
    async def predict(request: fastapi.Request) -> JSONResponse:
        try:
            given = await body_of(request), request.headers.get("content-type", ""), request.query_params
            return JSONResponse(await asyncio.wrap_future(worker.submit(answer, *given)))
        except UserError as error:
            return JSONResponse({"error": str(error)}, error.status if isinstance(error, Refusal) else 400)

    app.get("/health")(lambda: {"status": "ok"})
    return app
