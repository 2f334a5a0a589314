"""What Hugging Face's Inference Endpoints call. A pushed checkpoint's `handler.py` leads here."""

from collections.abc import Mapping

from PIL import Image

from ..data.columns import embedded_picture
from ..runtime.errors import UserError
from ..tasks.task import Record
from .requests import Predict
from .service import Service


class EndpointHandler:
    def __init__(self, path: str = "") -> None:
        self.service = Service([path or "."])
        self.service.load_extractors()

    def __call__(self, data: Mapping[str, object]) -> Record:
        """`inputs` is a photo, or what `POST /api/predict` takes. `parameters` may hold the rest of that."""
        inputs, parameters = data.get("inputs", data), data.get("parameters") or {}
        if not isinstance(parameters, Mapping):
            raise UserError("`parameters` must be an object.")
        fields = {**(inputs if isinstance(inputs, Mapping) else {"image": inputs}), **parameters}
        if isinstance(fields.get("image"), Image.Image):
            fields["image"] = embedded_picture(fields["image"])
        return self.service.predict(Predict.read(fields))
