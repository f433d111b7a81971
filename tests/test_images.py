import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tiny
from PIL import Image

from ggl import UserError
from ggl.data.dataset import Dataset
from ggl.data.images import open_image
from ggl.data.listing import Item

RGB = tiny.pixels(size=(10, 14))
GREY = RGB[..., 0]


def reread(image, name, **options):
    image.save(name, **options)
    return np.asarray(open_image(name))


@pytest.mark.parametrize("name", ["a.PNG", "a.Bmp", "a.tif", "a.TIFF", "a.webp"])
def test_lossless_formats(name):
    assert np.array_equal(reread(Image.fromarray(RGB), name, lossless=True), RGB)


@pytest.mark.parametrize(("mode", "name"), [("RGBA", "a.png"), ("CMYK", "a.tif")])
def test_colour_modes(mode, name):
    assert np.array_equal(reread(Image.fromarray(RGB).convert(mode), name), RGB)


def test_cmyk_jpeg():
    flat = Image.new("RGB", (16, 16), (200, 40, 90))
    assert np.abs(reread(flat.convert("CMYK"), "a.JPG").astype(int) - flat).max() <= 2


@pytest.mark.parametrize(
    ("image", "name"),
    [
        (Image.fromarray(GREY), "a.png"),
        (Image.fromarray(GREY).convert("LA"), "a.png"),
        (Image.fromarray(GREY).convert("P"), "a.png"),
        (Image.fromarray(GREY.astype(np.uint16) * 257), "a.png"),
        (Image.fromarray(GREY.astype(np.uint16) * 257), "a.tif"),
        (Image.fromarray(GREY.astype(np.float32) / 255), "a.tif"),
    ],
)
def test_grey_palette_and_deep_images(image, name):
    assert np.array_equal(reread(image, name), np.stack([GREY] * 3, -1))


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_exif_rotation(name):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(
        reread(Image.fromarray(np.rot90(RGB)), name, exif=exif, lossless=True), RGB
    )


def test_transparent_pixels_are_white():
    assert reread(Image.new("RGBA", (2, 2), (9, 9, 9, 0)), "a.png").min() == 255


def test_an_oversized_image_is_refused_from_its_header():
    data = bytearray(tiny.picture(Path("huge.png")).read_bytes())
    data[16:24] = struct.pack(">II", 20_000, 20_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    Path("huge.png").write_bytes(data)
    with pytest.raises(UserError, match=r"huge\.png is 20000 x 20000.*250 megapixels"):
        open_image("huge.png")


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "tif"])
@pytest.mark.parametrize("share", [0, 0.9])
def test_a_truncated_file_is_named_or_skipped_and_counted(suffix, share, capsys):
    paths = [tiny.picture(Path(f"{name}.{suffix}")) for name in ("good", "cut")]
    data = paths[1].read_bytes()
    paths[1].write_bytes(data[: int(share * len(data))])
    items = [Item(str(path), "a", 0) for path in paths]
    with pytest.raises(UserError, match=rf"cut\.{suffix}.*--skip-unreadable"):
        Dataset.checked(items)
    assert Dataset.checked(items, skip_unreadable=True).items == items[:1]
    assert "skipped 1 unreadable of 2" in capsys.readouterr().out
