"""Photos inside self-contained pages."""

import base64
import io
from typing import Any

from ..processing.photo import load_photo


def data_url(photo: Any, largest: tuple[int, int]) -> str:
    image, buffer = load_photo(photo), io.BytesIO()
    image.thumbnail(largest)
    image.save(buffer, "JPEG", quality=90, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
