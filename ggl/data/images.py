"""Decode images, however they were saved, to upright 8-bit RGB."""

import numpy as np
from PIL import Image, ImageOps

from ggl.data.listing import Item
from ggl.errors import UserError

SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff")
MAX_PIXELS = 250_000_000
_FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "TIFF"]


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to white, not scale them
        values = np.asarray(image) / (1 if image.mode == "F" else 65535)
        if not (values.min() >= 0 and values.max() <= 1):
            raise ValueError("its values are neither 16-bit nor in [0, 1]")
        image = Image.fromarray((values * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def open_image(path: str) -> Image.Image:
    Image.MAX_IMAGE_PIXELS = None  # Pillow's limit is below a phone's largest photo; ours follows
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UserError(
                    f"{path} is {image.width} x {image.height}, over the limit of "
                    f"{MAX_PIXELS // 10**6} megapixels; shrink it"
                )
            ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UserError(f"can't read {path} ({error}); replace or remove it") from error


def decode(item: Item) -> Image.Image:
    if item.array is None:
        return open_image(item.path)
    pixels = np.asarray(item.array[item.row])
    return _to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))
