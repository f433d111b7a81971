"""Decode images, however they were saved, to upright 8-bit RGB."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.ImageFile import ImageFile

from ggl.data.listing import Item
from ggl.runtime.errors import UserError

SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".tif", ".tiff")
MAX_PIXELS = 250_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF")
_CAMERA_BITS = 14  # cameras keep up to this many in 16-bit files, which don't say so
_HOT_SHARE = 0.01  # of the pixels; stuck ones and stamps may be brighter than the camera's range
_MOST_STRETCH = 0.02  # what rounding may do to the shape of a small picture
_BROKEN = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError)


class DepthError(UserError):
    """The file is sound, so --skip-unreadable doesn't pass over it."""


def _identified(path: str) -> ImageFile:
    """Open without Pillow's size limit, which refuses a phone's photo but isn't ours to change."""
    Image.init()
    with open(path, "rb") as file:
        start = file.read(16)
    for reader, accepts in (Image.OPEN[name] for name in _FORMATS):
        if accepts and accepts(start) is True:
            return reader(path, path)  # type: ignore[arg-type]
    raise ValueError(f"it is none of {', '.join(_FORMATS)}")


@contextmanager
def opened(path: str) -> Iterator[ImageFile]:
    try:
        with _identified(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UserError(
                    f"{path} is {image.width} x {image.height}, over the limit of "
                    f"{MAX_PIXELS // 10**6} megapixels; shrink it"
                )
            yield image
    except _BROKEN as error:
        raise UserError(f"can't read {path} ({error}); replace or remove it") from error


def _is_deep(image: Image.Image) -> bool:
    """Pillow's mode hides that colour has 16 bits a channel, but its decoder's arguments don't."""
    tiles = getattr(image, "tile", ())
    return image.mode[0] == "I" or any(re.search(";16[BLN]", str(t.args)) for t in tiles)


def _is_deep_file(path: str) -> bool:
    with suppress(UserError), opened(path) as image:
        return _is_deep(image)
    return False


def _bits_used(values: np.ndarray) -> int:
    brightest = np.atleast_3d(values)[..., :3].max(2)  # alpha may use them all
    return int(np.quantile(brightest, 1 - _HOT_SHARE, method="lower")).bit_length()


def _low_bytes(path: str) -> np.ndarray:
    """Pillow keeps the high bytes of 16-bit colour; the wrong byte order gets us the low ones."""
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

    def swapped(args: Any) -> Any:
        if isinstance(args, tuple):
            return swapped(args[0]), *args[1:]
        return "RGBA" if args == "LA;16B" else args[:-1] + other[args[-1]]

    with opened(path) as image:
        is_grey = image.tile[0].args == "LA;16B"  # Pillow lacks LA;16L, so read 4 raw bytes
        image.tile = [tile._replace(args=swapped(tile.args)) for tile in image.tile]
        ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(image)[..., [1, 1, 1, 3]] if is_grey else np.asarray(image)


def _eight_bit(image: Image.Image, path: str, depth: int | None) -> Image.Image:
    """From a 16-bit file, of which `depth` bits are used."""
    values = np.asarray(image)
    if values.ndim == 3:
        values = values.astype(np.uint16) << 8
        values |= _low_bytes(path) if depth and depth < 16 else values >> 8
    bits = _bits_used(values)
    if values.max() >= 2**16 or values.min() < 0:
        raise ValueError("its values don't fit 16 bits")
    if depth is None and bits <= _CAMERA_BITS:
        raise DepthError(
            f"{path} uses {bits} of its 16 bits, so it is either dark or from a camera with fewer; "
            "give the camera's depth, such as --bit-depth 12, or else --bit-depth 16"
        )
    if depth and bits > depth:
        raise DepthError(f"{path} uses {bits} bits, more than --bit-depth {depth}; raise that")
    levels = values * np.float32(255 / (2 ** (depth or 16) - 1))
    return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))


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


def check_depth_is_used(paths: Iterable[str]) -> None:
    if not any(map(_is_deep_file, paths)):
        raise UserError("--bit-depth would have no effect: no image is a 16-bit file; drop it")


def check_converts(path: str) -> None:
    """Pillow's convert("RGB") clips 16-bit grey to white, and takes all colour to use 16 bits."""
    if _is_deep_file(path):
        with opened(path) as image:
            if image.mode[0] == "I" or _bits_used(np.asarray(image)) <= _CAMERA_BITS - 8:
                raise DepthError(
                    f"{path} is a 16-bit file that ImageFolder misreads; "
                    "give the folder's path, or a loader that scales it"
                )


def stored_size(path: str) -> tuple[int, int]:
    """From the header alone, so before any EXIF rotation."""
    with opened(path) as image:
        return image.size


def open_image(path: str, depth: int | None = None) -> Image.Image:
    with opened(path) as image:
        is_deep = _is_deep(image)  # loading forgets it
        ImageOps.exif_transpose(image, in_place=True)
        return to_rgb(_eight_bit(image, path, depth) if is_deep else image)


def open_mask(path: str) -> np.ndarray:
    """True where the picture is white, or where its pixels are 1 if they are all 0 or 1."""
    with opened(path) as image:
        is_clear = (
            image.has_transparency_data and np.array(image.convert("RGBA"))[..., 3].min() < 255
        )
    if is_clear:  # some tools erase what should be redrawn, and others paint it on a clear layer
        raise UserError(f"the mask {path} is partly transparent; save it as white on black")
    levels = np.asarray(open_image(path, 16)).max(2)
    return levels > (127 if levels.max() > 1 else 0)


def upright(image: Image.Image) -> Image.Image:
    """A caller's image as its file would be read. The image itself is left alone."""
    # Loading forgets that colour had 16 bits, so the file is asked too.
    if _is_deep(image) or _is_deep_file(getattr(image, "filename", "")):
        dropped = 0 if image.mode[0] == "I" else 8  # of colour, Pillow keeps the high bytes
        if _bits_used(np.asarray(image)) + dropped <= _CAMERA_BITS:
            raise DepthError(
                "a 16-bit image is dark, or uses fewer bits; scale it to [0, 1] yourself"
            )
    rotated = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
    return to_rgb(ImageOps.exif_transpose(image) if rotated else image)


def squashed(image: Image.Image, size: int) -> Image.Image:
    """To a square, as in the paper."""
    return image.resize((size, size), Image.Resampling.BILINEAR)


def decode(item: Item) -> Image.Image:
    if item.array is None:
        return open_image(item.path, item.depth)
    pixels = np.asarray(item.array[item.row])
    return to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))


def open_clean(item: Item, size: tuple[int, int]) -> Image.Image:
    """The good picture of a pair, which must have the shape of `size`."""
    clean = open_image(item.clean, item.depth)
    if abs(clean.width * size[1] / (clean.height * size[0]) - 1) > _MOST_STRETCH:
        raise UserError(f"{item.clean} has another shape than {item.path}; crop them alike")
    return clean


def decode_clean(item: Item, size: tuple[int, int]) -> Image.Image:
    return open_clean(item, size).resize(size, Image.Resampling.BILINEAR)
