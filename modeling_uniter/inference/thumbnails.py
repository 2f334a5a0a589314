"""Photos inside self-contained pages."""

import base64
import io

from ..processing.photo import Size, read_photo


def data_url(photo: object, largest: Size) -> str:
    image, buffer = read_photo(photo).image.copy(), io.BytesIO()
    image.thumbnail(largest)
    image.save(buffer, "JPEG", quality=90, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
