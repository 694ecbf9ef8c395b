"""Decodes an uploaded image file into the RGB picture that a viewer would show."""

import base64
import hashlib
import io

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from dllm_backend.errors import InvalidRequest
from dllm_client.protocol import limits

HASHED_PIXELS = 1 << 18  # at a time, so that no second copy of the picture is made
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
TRANSPOSITIONS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_base64(text: str, field: str) -> bytes:
    """Bare, or in a data: URL. It may be broken into lines, and lack its padding."""
    if text[:5].lower() == "data:":
        header, _, text = text.partition(",")
        if not header.lower().endswith(";base64"):
            raise InvalidRequest(f"{field} is a data: URL that is not base64")
    digits = "".join(text.split())
    if len(digits) * 3 // 4 > limits.IMAGE_BYTES:
        raise InvalidRequest(
            f"{field} has {len(digits) * 3 // 4} bytes: at most {limits.IMAGE_BYTES}"
        )
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise InvalidRequest(f"{field} is not valid base64") from None


def decode(file: bytes, field: str) -> Image.Image:
    """In RGB, upright and on white. Of an animation, the first frame."""
    too_large = InvalidRequest(f"{field} has more than {limits.IMAGE_PIXELS} pixels")
    try:
        picture: Image.Image = Image.open(io.BytesIO(file), formats=FORMATS)  # reads the header
        if picture.width * picture.height <= limits.IMAGE_PIXELS:
            picture.load()
            return _as_rgb(_upright(picture))
    except Image.DecompressionBombError:
        pass
    except UnidentifiedImageError:
        raise InvalidRequest(f"{field} is not a PNG, JPEG, WebP or GIF file") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InvalidRequest(f"{field} is damaged or truncated: {error!a:.100}") from None
    raise too_large


def content_key(picture: Image.Image) -> bytes:
    """The cache key. A server has one image processor, so its options need not be part of it."""
    digest = hashlib.sha256(str(picture.size).encode())
    (width, height), rows = picture.size, max(1, HASHED_PIXELS // picture.width)
    for top in range(0, height, rows):
        digest.update(picture.crop((0, top, width, min(top + rows, height))).tobytes())
    return digest.digest()


def _upright(picture: Image.Image) -> Image.Image:
    """Unlike `ImageOps.exif_transpose`, and like a viewer, it does not mind faulty EXIF."""
    try:
        transposition = TRANSPOSITIONS[picture.getexif()[ExifTags.Base.Orientation]]
    except Exception:
        return picture
    return picture.transpose(transposition)


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        levels = np.asarray(picture)
        is_clear = levels == picture.info.get("transparency", -1)
        picture = Image.fromarray(np.where(is_clear, 255, levels >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")
