"""No test image is a copy of a training image unnoticed, and none is left out by mistake."""

import io
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tiny
from PIL import Image

from ggl import UserError
from ggl.config import SAMPLE, DataOptions, EvaluateConfig
from ggl.data.copies import copy_groups
from ggl.data.dataset import Dataset
from ggl.data.listing import Item
from ggl.data.readers.discover import discover
from ggl.data.splits import checked_split, for_training
from ggl.evaluation.plan import make_plan


def frame(scene, number):
    """A slow pan over a random landscape, with sensor noise."""
    coarse = np.random.default_rng(scene).integers(0, 255, (14, 16, 3), np.uint8)
    view = np.asarray(Image.fromarray(coarse).resize((128, 112), Image.Resampling.BICUBIC))
    noise = np.random.default_rng([*scene, number]).normal(0, 4, (112, 112, 3))
    return Image.fromarray((view[:, number : number + 112] + noise).clip(0, 255).astype(np.uint8))


def clips(name, count=6, frames=range(5), picture=frame):
    for label in range(2):
        for clip in range(count):
            for number in frames:
                path = Path(name.format(label=label, clip=clip, number=number))
                path.parent.mkdir(parents=True, exist_ok=True)
                picture([label, clip], number).save(path)


def unrelated(scene, number):
    return Image.fromarray(tiny.pixels(seed=[*scene, number]))


def groups_of(images):
    items = [Item("", "a", row, array=images, row=row) for row in range(len(images))]
    return [[item.row for item in group] for group in Dataset.checked(items).groups()]


@pytest.mark.parametrize(
    ("name", "picture"),
    [
        ("d/{label}/{clip}/{number}.bmp", unrelated),
        ("d/{label}/images/{clip}/left/{number}.bmp", unrelated),
        ("d/{label}/{clip}_{number}.jpg", frame),
    ],
)
def test_a_clip_stays_on_one_side_of_each_split(name, picture):
    clips(name, picture=picture)
    train, validation, reserved = checked_split(discover(Path("d")), 512, DataOptions())
    assert (len(train), len(validation), reserved) == (40, 10, 10)
    for part in (train, validation):
        frames = Counter(item.path[: -len("0.bmp")] for item in part.items)
        assert set(frames.values()) == {5}
        assert {item.label for item in part.items} == {"0", "1"}


def test_one_scene_a_class_leaves_nothing_to_test_on_unless_grouping_is_off():
    clips("d/{label}/{number}.png", count=1)
    with pytest.raises(UserError, match="--no-group-copies"):
        checked_split(discover(Path("d")), 512, DataOptions())
    assert checked_split(discover(Path("d")), 512, DataOptions(group_copies=False))[2] == 2


def test_independent_images_are_split_by_name_alone():
    clips("d/{label}/images/{clip}_{number}.png", picture=unrelated)
    listing = discover(Path("d"))
    train, validation, reserved = checked_split(listing, 512, DataOptions())
    assert (train.items, validation.items, reserved) == for_training(listing, 512)


def test_saved_again_resized_or_dimmed_is_a_copy_and_another_photo_is_not():
    photos = list(np.load(SAMPLE)["images"][:500])
    Image.fromarray(photos[0]).save(file := io.BytesIO(), "JPEG", quality=60)
    copies = [Image.open(file), Image.fromarray(photos[1]).resize((50, 40)), photos[2] // 3]
    assert groups_of(photos + list(map(np.asarray, copies))) == [[0, 500], [1, 501], [2, 502]]


def test_flat_dark_or_alike_images_are_not_copies():
    random, ramp = np.random.default_rng(0), np.tile(np.arange(32), (32, 1))
    plain = [np.full((32, 32), level) for level in range(50)] + [ramp + i for i in range(50)]
    dark = list(random.poisson(0.3, (100, 32, 32)))
    assert not groups_of(np.array(plain + dark, np.uint8))
    fixed_camera = np.asarray(frame([0], 0).resize((32, 32))) + random.normal(
        0, 8, (200, 32, 32, 3)
    )
    assert not groups_of(fixed_camera.clip(0, 255).astype(np.uint8))


def test_digits_do_not_collapse(shared):
    groups = Dataset.checked(discover(shared / "data/mnist").splits["test"]).groups()
    assert sum(map(len, groups)) < 20


def test_copies_are_found_among_many():
    random = np.random.default_rng(0)
    bits = random.random((20_000, 256)) < 0.5
    bits[:, -1] = False  # none is sparse
    bits[-100:] = bits[:100] ^ (np.arange(256) % 10 == 0)
    groups = copy_groups(np.packbits(bits, 1).view(np.int64))
    assert groups.tolist() == [*range(19_900), *range(100)]


def test_overlap_counts_near_copies_and_they_do_not_narrow_the_interval(ggl, small, rows):
    clips("seen/train/{label}/{clip}_{number}.png", count=3, frames=range(2))
    clips("later/{label}/{clip}_{number}.jpg", count=5, frames=range(2, 4))
    ggl("train-sft", small, "--data seen --updates 1 --size 16 --tile 0 --out run")
    ggl("evaluate run --data later --no-base --out table")
    table = rows("table")
    assert (table["run"]["n"], table["run"]["overlap"], table["original"]["overlap"]) == (
        20,
        12,
        12,
    )
    test = make_plan(["run"], EvaluateConfig(), discover(Path("later"))).test
    assert len({item.source for item in test.items}) == 10


def test_images_are_left_out_by_content_not_by_name(ggl, small, rows):
    clips("d/{label}/{clip}_{number}.bmp", count=2, picture=unrelated)
    clips("other/{label}/{clip}_{number}.bmp", 2, picture=lambda s, n: unrelated(s, n + 9))
    clips("renamed/{label}/x{clip}{number}.png", count=2, picture=unrelated)
    ggl("train-sft", small, "--data d --updates 1 --out run")
    for data, count in (("other", 20), ("renamed", 4)):
        ggl(f"evaluate run --data {data} --no-base --out table-{data}")
        row = rows(f"table-{data}")["run"]
        assert (row["n"], row["overlap"]) == (count, 0)


def test_a_borrowed_probes_training_images_are_overlap(ggl, small, colours, rows):
    ggl("train-sft", small, "--updates 1 --out lender")
    other = tiny.class_folders(Path("other/train"), 3, seed=7)
    ggl("train-sft", small, "--data", other, "--classifier lender --updates 1 --out borrower")
    for index, flags in enumerate(["--classifier lender", "borrower"]):
        ggl(f"evaluate {flags} --data {colours}/train --no-base --out table{index}")
        assert {row.get("overlap", 30) for row in rows(f"table{index}").values()} == {30}
        assert rows(f"table{index}")["original"]["overlap"] == 30
