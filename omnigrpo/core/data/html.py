"""Renders self-contained HTML pages. Questions and responses are escaped."""

import base64
import io
from pathlib import Path

import jinja2

from omnigrpo.core.example import ImageFile
from omnigrpo.core.images import decode_image

_THUMBNAIL_SIZE = (240, 240)


def render(template: str, **values: object) -> str:
    """Render a Jinja template, named by its path below omnigrpo/core."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parents[1]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {"thumbnail": _thumbnail, "percent": "{:.1%}".format, "count": "{:,}".format}
    return environment.get_template(template).render(values)


def _thumbnail(file: ImageFile) -> str:
    image, encoded = decode_image(file.data), io.BytesIO()
    image.thumbnail(_THUMBNAIL_SIZE)
    image.save(encoded, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
