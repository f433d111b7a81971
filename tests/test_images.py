import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tiny
from PIL import Image
from torchvision.datasets import ImageFolder

from ggl import UserError
from ggl.data.dataset import Dataset
from ggl.data.images import open_image, upright
from ggl.data.listing import Item
from ggl.data.readers.own import own_listing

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


def test_avif():
    flat = Image.new("RGB", (16, 16), (200, 40, 90))
    assert np.abs(reread(flat, "a.avif").astype(int) - flat).max() <= 3


def save_16_bit(path, values):
    """Pillow writes 16-bit grey, but not colour."""
    if values.ndim == 2:
        return Image.fromarray(values).save(path)

    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    kind = {2: 4, 3: 2, 4: 6}[values.shape[2]]  # grey and alpha, RGB, RGBA
    header = b"IHDR" + struct.pack(">IIBBBBB", *values.shape[1::-1], 16, kind, 0, 0, 0)
    data = b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, data, b"IEND"))))


def deep(pixels, bits):
    return (pixels / 255 * (2**bits - 1)).round().astype(np.uint16)


@pytest.mark.parametrize(("pixels", "name"), [(GREY, "a.png"), (GREY, "a.tif"), (RGB, "a.png")])
@pytest.mark.parametrize("bits", [10, 12, 14])
def test_fewer_than_16_bits_need_their_depth(pixels, name, bits):
    save_16_bit(name, deep(pixels, bits))
    with pytest.raises(UserError, match=rf"{name} uses {bits} of its 16 bits.*--bit-depth"):
        Dataset.checked([Item(name, "a", 0)], skip_unreadable=True)
    assert (np.asarray(open_image(name, bits)) == np.atleast_3d(pixels)).all()
    with pytest.raises(UserError, match="more than --bit-depth 9"):
        open_image(name, 9)
    save_16_bit(name, deep(pixels, 16))
    assert (np.asarray(open_image(name)) == np.atleast_3d(pixels)).all()


@pytest.mark.parametrize("pixels", [GREY, RGB])
def test_a_hot_pixel_does_not_decide_the_depth(pixels):
    values, expected = deep(pixels, 12), pixels.copy()
    values[3, 4], expected[3, 4] = 65535, 255
    save_16_bit("a.png", values)
    with pytest.raises(UserError, match="uses 12 of its 16 bits"):
        open_image("a.png")
    assert (np.asarray(open_image("a.png", 12)) == np.atleast_3d(expected)).all()
    with pytest.raises(UserError, match="16-bit"), Image.open("a.png") as image:
        upright(image)


@pytest.mark.parametrize("pixels", [GREY, RGB])
@pytest.mark.parametrize("bits", [12, 16])
def test_16_bits_with_alpha(pixels, bits):
    alpha = np.full_like(GREY, 65535, np.uint16)
    alpha[0] = 0
    save_16_bit("a.png", np.dstack([deep(pixels, bits), alpha]))
    result = np.asarray(open_image("a.png", bits))
    assert (result[0] == 255).all() and (result[1:] == np.atleast_3d(pixels)[1:]).all()


def test_a_callers_16_bit_colour_is_checked_even_once_loaded():
    save_16_bit("a.png", deep(RGB, 12))
    with Image.open("a.png") as image:
        for _ in range(2):
            with pytest.raises(UserError, match="16-bit"):
                upright(image)
            image.load()
    save_16_bit("a.png", deep(RGB, 16))
    assert np.array_equal(upright(Image.open("a.png")), RGB)
    Image.fromarray(RGB // 16).save("a.png")
    assert np.array_equal(upright(Image.open("a.png")), RGB // 16)


@pytest.mark.parametrize(("pixels", "bits"), [(GREY, 16), (RGB, 12)])
def test_an_image_folder_does_not_hide_the_depth(pixels, bits):
    Path("d/a").mkdir(parents=True)
    save_16_bit("d/a/x.png", deep(pixels, bits))
    with pytest.raises(UserError, match=r"x\.png.*16-bit"):
        own_listing({"train": ImageFolder("d")})
    assert own_listing({"train": ImageFolder("d", loader=lambda path: open_image(path, bits))})


def test_every_command_takes_the_depth_and_a_run_remembers_it(ggl, refused, small, rows):
    for path in tiny.class_folders(Path("d"), 5).glob("*/*"):
        save_16_bit(path, deep(np.asarray(open_image(str(path))), 12))
    assert "--bit-depth" in refused("train-sft", small, "--data d")
    assert "no effect" in refused("train-sft", small, "--bit-depth 12")
    ggl("train-sft", small, "--data d --bit-depth 12 --updates 1 --out run")
    ggl("evaluate run --no-base --out table")
    assert rows("table")["original"]["top1"] == 100
    assert "--bit-depth" in refused("edit run d/red --out out --skip-unreadable")
    ggl("edit run d/red --out out --bit-depth 12")
    assert tiny.read("out/0.png")[0].mean() > 0.5


def test_pillows_size_guard_is_neither_changed_nor_in_the_way(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    Image.fromarray(RGB).save("a.png")
    assert open_image("a.png").size == (14, 10)
    assert Image.MAX_IMAGE_PIXELS == 10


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
