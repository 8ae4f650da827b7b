"""Reads an image from a message, as cameras and phones save it. Nothing is fetched or opened."""

import base64
import binascii
import hashlib
import io
import re
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from modelkiln._util.text import size
from modelkiln.errors import InputError
from modelkiln.runtime.chat.messages import ConversationError, Message

MOST_IMAGES, MOST_BYTES, MOST_PIXELS = 8, 20 * 10**6, 64 * 10**6
"""The images of a conversation, and the file and the pixels of each."""
_FORMATS = ("PNG", "JPEG", "WEBP")
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_TOO_LARGE = f"The image's file is over {size(MOST_BYTES)}. Make it smaller."


def data_url(path: Path) -> str:
    """A file as a message holds it."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the image {path}: {error.strerror}. Check it.") from None
    return f"data:image/*;base64,{base64.b64encode(data).decode()}"


def _file_of(url: str) -> bytes:
    if not (head := _DATA_URL.match(url)):
        raise ConversationError(
            "An image must be a data URL, as in data:image/jpeg;base64,... The server fetches no "
            "URL and opens no path. Send the file's bytes."
        )
    try:
        data = base64.urlsafe_b64decode(f"{url[head.end() :]}==")  # which also takes + and /
    except (binascii.Error, ValueError):
        raise ConversationError("An image's data is not base64. Encode the file again.") from None
    if len(data) > MOST_BYTES:
        raise ConversationError(_TOO_LARGE)
    return data


def _in_rgb(image: Image.Image) -> Image.Image:
    """An image in eight bits of RGB, on white where it is transparent."""
    if image.mode.startswith("I"):  # 16 bits of grey, which Pillow would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


class Picture:
    """An image's file, which was found to decode. Its pixels are not kept, since it may wait."""

    def __init__(self, url: str, *, low_detail: bool = False) -> None:
        self._data, self.low_detail = _file_of(url), low_detail
        self.digest = hashlib.sha256(self._data).digest() + bytes([low_detail])
        self.size = self.decoded().size

    def decoded(self) -> Image.Image:
        """The image upright, as its EXIF says, and in RGB."""
        try:
            image = Image.open(io.BytesIO(self._data), formats=_FORMATS)
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return _in_rgb(image)
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            cause = f"has over {MOST_PIXELS // 10**6} million pixels. Scale it down"
        except UnidentifiedImageError:
            cause = "is no PNG, JPEG or WebP. Convert it to one of those"
        except (OSError, ValueError, SyntaxError, struct.error) as error:
            cause = f"is damaged or cut short ({str(error)[:100]}). Send it whole"
        raise ConversationError(f"An image {cause}.")


def image_parts(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """The `image_url` of each of a conversation's images."""
    contents = (own for message in messages if isinstance(own := message.get("content"), list))
    found = [
        part["image_url"] for parts in contents for part in parts if part["type"] == "image_url"
    ]
    return [{"url": given} if isinstance(given, str) else given for given in found]


def pictures_of(parts: Sequence[Mapping[str, Any]]) -> list[Picture]:
    if len(parts) > MOST_IMAGES:
        raise ConversationError(
            f"The messages have {len(parts)} images, and {MOST_IMAGES} are allowed. Send fewer."
        )
    return [Picture(part["url"], low_detail=part.get("detail") == "low") for part in parts]


def with_placeholders(message: Message) -> Message:
    """A message whose images are the bare parts that chat templates look for."""
    if not isinstance(parts := message.get("content"), list):
        return message
    return message | {
        "content": [{"type": "image"} if p["type"] == "image_url" else p for p in parts]
    }
