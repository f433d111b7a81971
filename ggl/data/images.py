"""Decode images, however they were saved, to upright 8-bit RGB."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ggl.data.listing import Item
from ggl.runtime.errors import UserError

SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff")
MAX_PIXELS = 250_000_000
_FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "TIFF"]


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to white, not scale them
        values = np.asarray(image) / (1 if image.mode == "F" else 65535)
        if not (values.min() >= 0 and values.max() <= 1):
            raise ValueError("its values are neither 16-bit nor in [0, 1]")
        image = Image.fromarray((values * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")  # convert would copy it


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    Image.MAX_IMAGE_PIXELS = None  # Pillow's limit is below a phone's largest photo; ours follows
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UserError(
                    f"{path} is {image.width} x {image.height}, over the limit of "
                    f"{MAX_PIXELS // 10**6} megapixels; shrink it"
                )
            yield image
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UserError(f"can't read {path} ({error}); replace or remove it") from error


def stored_size(path: str) -> tuple[int, int]:
    """From the header alone, so before any EXIF rotation."""
    with _opened(path) as image:
        return image.size


def open_image(path: str) -> Image.Image:
    with _opened(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return to_rgb(image)


def open_mask(path: str) -> np.ndarray:
    """True where the picture is white, or where its pixels are 1 if they are all 0 or 1."""
    with _opened(path) as image:
        is_clear = (
            image.has_transparency_data and np.array(image.convert("RGBA"))[..., 3].min() < 255
        )
    if is_clear:  # some tools erase what should be redrawn, and others paint it on a clear layer
        raise UserError(f"the mask {path} is partly transparent; save it as white on black")
    levels = np.asarray(open_image(path)).max(2)
    return levels > (127 if levels.max() > 1 else 0)


def upright(image: Image.Image) -> Image.Image:
    """A caller's image as its file would be read. The image itself is left alone."""
    rotated = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
    return to_rgb(ImageOps.exif_transpose(image) if rotated else image)


def squashed(image: Image.Image, size: int) -> Image.Image:
    """To a square, as in the paper."""
    return image.resize((size, size), Image.Resampling.BILINEAR)


def decode(item: Item) -> Image.Image:
    if item.array is None:
        return open_image(item.path)
    pixels = np.asarray(item.array[item.row])
    return to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))
