"""What Hugging Face's Inference Endpoints call. A pushed checkpoint's `handler.py` leads here."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..runtime.errors import UserError, refusals_as_mistakes
from ..tasks.task import Record
from .app import Routes
from .service import Predict, Service, each_once

if TYPE_CHECKING:
    from fastapi import FastAPI, Request


class EndpointHandler:
    def __init__(self, path: str = "") -> None:
        self.service = Service([path or "."])
        self.service.load_extractors()

    def __call__(self, data: Mapping[str, object]) -> Record:
        """`inputs` is a photo, or what `POST /api/predict` takes. `parameters` may hold the rest of that."""
        if not isinstance(data, Mapping) or not isinstance(parameters := data.get("parameters") or {}, Mapping):
            raise UserError("The request, and its `parameters`, must be objects.")
        inputs = data.get("inputs", data)
        fields = inputs if isinstance(inputs, Mapping) else {"image": inputs}
        return self.service.predict(Predict.read(each_once([*fields.items(), *parameters.items()])))


def endpoint_app(handler: EndpointHandler) -> "FastAPI":
    """The routes of an endpoint's container. It asks for no token, since the Hub's gateway in front of it does."""

    def read(body: bytes, request: "Request") -> object:
        if request.headers.get("content-type", "").startswith("image/"):
            return {"inputs": body, "parameters": request.query_params}
        with refusals_as_mistakes("The request is neither JSON nor of a type image/…", (ValueError, RecursionError)):
            return json.loads(body)

    routes = Routes()
    routes.post("/", read, handler)
    routes.app.get("/health")(lambda: {"status": "ok"})
    return routes.app
