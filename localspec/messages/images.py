"""Images in messages. A message's text has a mark in the place of each."""

import hashlib
import io
import re
import secrets
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from localspec.errors import LocalspecError
from localspec.reporting import MIB

if TYPE_CHECKING:
    from PIL.Image import Image as Opened

MAX_IMAGE_BYTES, _MAX_PIXELS = 20 * MIB, 64 * 10**6
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
LEFT_OUT = "(Here was an image, which is left out.)"
_LONGEST_SIDE, _SHORTEST_SIDE, _NARROWEST = 2048, 64, 8  # The last is a ratio of the sides.
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)  # in EXIF

# No text can forge a mark, and no filter of a template changes digits.
_SECRET = str(10**19 + secrets.randbelow(10**19))
MARK = re.compile(rf"({_SECRET}\d{{39}})")


class NoImageError(LocalspecError):
    """The bytes are not those of any format that is read."""


@dataclass(frozen=True)
class Image:
    data: bytes = field(repr=False)
    name: str
    digest: str
    suffix: str
    size: tuple[int, int]
    """The model gets it with this width and height: upright, scaled down, and padded if thin."""

    @classmethod
    def read_file(cls, path: Path, name: str) -> Self:
        """One byte past the limit is enough to refuse a file."""
        with path.open("rb") as file:
            return cls.read(file.read(MAX_IMAGE_BYTES + 1), name)

    @classmethod
    def read(cls, data: bytes, name: str) -> Self:
        """Only its header is decoded."""
        from PIL.Image import Image as Opened

        with _opened(data, name) as opened:
            # The method of PNG's own class would decode it all. TIFF's size is already upright.
            turn = Opened.getexif(opened).get(_ORIENTATION)
            is_sideways = turn in _SIDEWAYS and opened.format != "TIFF"
            sides, kind = opened.size[:: -1 if is_sideways else 1], str(opened.format)
        if len(data) > MAX_IMAGE_BYTES:
            raise LocalspecError(f"{name} is over {MAX_IMAGE_BYTES // MIB} MiB.", "Scale it down.")
        scale = min(1.0, _LONGEST_SIDE / max(sides))
        least = max(_SHORTEST_SIDE, round(scale * max(sides)) // _NARROWEST)
        width, height = (max(least, round(scale * side)) for side in sides)
        suffix = {"JPEG": ".jpg", "MPO": ".jpg"}.get(kind, f".{kind.lower()}")
        return cls(data, name, hashlib.sha256(data).hexdigest()[:32], suffix, (width, height))

    @property
    def mark(self) -> str:
        return f"{_SECRET}{int(self.digest, 16):039}"

    def pixels(self) -> NDArray[np.uint8]:
        """What is transparent becomes white, as on a page."""
        from PIL import Image as Pillow
        from PIL import ImageOps

        with _opened(self.data, self.name) as opened:
            image = opened.point(lambda x: x / 257) if opened.mode.startswith("I;16") else opened
            image = image if opened.format == "JPEG" else image.convert("RGBA")
            image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), Pillow.Resampling.LANCZOS)
            image = ImageOps.exif_transpose(image).convert("RGBA")
        page = Pillow.new("RGB", self.size, "white")
        page.paste(image, mask=image)
        return np.asarray(page)


@contextmanager
def _opened(data: bytes, name: str) -> Iterator["Opened"]:
    from PIL import Image as Pillow
    from PIL import UnidentifiedImageError

    warnings.filterwarnings("ignore", module="PIL")  # What matters arrives as an exception.
    try:
        with Pillow.open(io.BytesIO(data), formats=FORMATS) as opened:
            if opened.width * opened.height > _MAX_PIXELS:
                raise Pillow.DecompressionBombError
            yield opened
    except UnidentifiedImageError:
        fix = f"Give one of these: {', '.join(FORMATS)}."
        raise NoImageError(f"{name} is not an image that localspec reads.", fix) from None
    except Pillow.DecompressionBombError:
        cause = f"{name} has over {_MAX_PIXELS // 10**6} million pixels."
        raise LocalspecError(cause, "Scale it down.") from None
    except Exception as error:  # A decoder fails in many ways.
        raise LocalspecError(f"{name} is damaged ({error}).", "Save it again.") from error
