"""Decodes an image file into upright RGB pixels."""

import contextlib
import io
import math
import struct
from typing import NamedTuple, cast

import numpy as np
import pi_heif
from PIL import IcoImagePlugin, Image, ImageOps, PngImagePlugin, TiffImagePlugin

from tercet_render.media.errors import BadMedia

# With the most bytes that each takes for a pixel on its way to RGB. TGA has no signature, so it is tried last.
_FORMATS = {
    "PNG": 9,
    "JPEG": 13,
    "WEBP": 17,
    "GIF": 9,
    "BMP": 9,
    "TIFF": 17,
    "AVIF": 20,
    "HEIF": 20,
    "PPM": 13,
    "TGA": 9,
}
_NAMES = "PNG, JPEG, WebP, GIF, BMP, TIFF, AVIF, HEIC, ICO, PNM or TGA"
# As in JPEG. A resampling filter's table grows with the side, however few the pixels are.
_MAX_SIDE = 65535
# A scan of a progressive JPEG can take a few bytes, yet is a pass over the whole image. Encoders write about ten.
_MAX_SCANS, _SCAN_MARKER = 500, b"\xff\xda"
_ICON_SIGNATURE, _MAX_ICON_BYTES = b"\0\0\1\0", 2 << 20
_BAND_PIXELS = 1 << 18

Image.MAX_IMAGE_PIXELS = None  # --max-image-pixels takes its place
PngImagePlugin.MAX_TEXT_CHUNK = 16 << 20  # editors write their history and colour profiles there
pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


class Header(NamedTuple):
    size: tuple[int, int]  # the width and height before any rotation
    decoding_bytes: int  # the most memory that `decode` takes


def read_header(content: bytes, max_pixels: int) -> Header:
    try:
        image = _open(content)
        width, height = image.size
        tags = image.tag_v2 if isinstance(image, TiffImagePlugin.TiffImageFile) else {}
        # A TIFF is decoded tile by tile, and a tile may be larger than the image.
        tile_pixels = math.prod(
            int(tags.get(tag, 0)) for tag in (TiffImagePlugin.TILEWIDTH, TiffImagePlugin.TILELENGTH)
        )
    except Exception:  # Pillow's readers raise errors of many kinds
        raise BadMedia(f"is not a {_NAMES} file") from None
    if width * height > max_pixels:
        raise BadMedia(f"has {width} x {height} pixels; the most is {max_pixels} (--max-image-pixels)")
    if tile_pixels > max_pixels:
        raise BadMedia(f"has TIFF tiles of {tile_pixels} pixels; the most is {max_pixels} (--max-image-pixels)")
    if max(width, height) > _MAX_SIDE:
        raise BadMedia(f"has {width} x {height} pixels; the longest side is {_MAX_SIDE}")
    if image.info.get("progressive") and content.count(_SCAN_MARKER) > _MAX_SCANS:
        raise BadMedia(f"is a progressive JPEG of more than {_MAX_SCANS} scans")
    per_pixel = _FORMATS.get(image.format or "", _FORMATS["JPEG"])  # cameras' MPO files are JPEG
    return Header((width, height), per_pixel * max(width * height, tile_pixels))


def decode(content: bytes) -> Image.Image:
    """Of a file that `read_header` has passed. An animation or a document gives its first frame."""
    try:
        image = _open(content)
        image.load()
        with contextlib.suppress(ValueError, TypeError, SyntaxError, struct.error):  # viewers ignore damaged EXIF too
            ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)
    except Exception:
        raise BadMedia("is damaged or cut off") from None


def _open(content: bytes) -> Image.Image:
    """Reads only the header."""
    if content.startswith(_ICON_SIGNATURE) and len(content) <= _MAX_ICON_BYTES:
        # `Image.open` would decode its largest picture at once, whatever size that has.
        return IcoImagePlugin.IcoFile(io.BytesIO(content)).frame(0)
    return Image.open(io.BytesIO(content), formats=list(_FORMATS))


def _to_rgb(image: Image.Image) -> Image.Image:
    """Band by band, since each step makes a copy."""
    if image.mode == "RGB" and not image.has_transparency_data:
        return image
    white = _white_level(image) if image.mode[0] in "IF" else None
    result, rows = Image.new("RGB", image.size), max(1, _BAND_PIXELS // image.width)
    for top in range(0, image.height, rows):
        band = image.crop((0, top, image.width, min(top + rows, image.height)))
        result.paste(_flatten(band if white is None else _narrow(band, white)), (0, top))
    return result


def _white_level(image: Image.Image) -> float:
    """Integers run to 65,535 and floats to 1, unless the image holds more."""
    if image.mode.startswith("I;16"):
        return 65536
    return max(1 if image.mode == "F" else 65536, cast(float, image.getextrema()[1]))


def _narrow(image: Image.Image, white: float) -> Image.Image:
    """Pillow would clip deep grey to white, rather than scale it."""
    levels = np.asarray(image)
    grey = np.nan_to_num(levels * (256 / white)).clip(0, 255).astype(np.uint8)
    if (clear := image.info.get("transparency")) is not None:
        grey[levels == clear] = 255
    return Image.fromarray(grey)


def _flatten(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
