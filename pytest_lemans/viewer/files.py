"""How a trial's files are typed and named when they are published."""

import re
from pathlib import Path

_IMAGES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
SIGNATURE_BYTES = 12
STATIC = Path(__file__).resolve().with_name("static")


def image_type(start: bytes) -> str | None:
    """The media type of a raster image that begins so."""
    return next((kind for kind, signature in _IMAGES.items() if signature.match(start)), None)


def published_name(name: str) -> str:
    """A browser or a static host takes a file's type from its ending, so only a raster image's may stay last.

    A name that ends in `.txt` gets another, or `a` and `a.txt` would be one file.
    """
    return name if name.lower().endswith(_IMAGE_SUFFIXES) else f"{name}.txt"
