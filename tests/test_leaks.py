"""No test image is a copy of a training image unnoticed, and none is left out by mistake."""

import io
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tiny
from PIL import Image
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from ggl import UserError
from ggl.config import SAMPLE, DataOptions, EvaluateConfig
from ggl.data.copies import copy_groups
from ggl.data.dataset import Dataset
from ggl.data.listing import Item
from ggl.data.readers.discover import discover
from ggl.data.readers.own import own_listing
from ggl.data.readers.pairs import pair_up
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


def listed(name):
    """The sizes of the groups in a CSV of two classes, each with four clips of three frames."""
    lines = ["path,label"]
    for label, clip, number in np.ndindex(2, 4, 3):
        path = name.format(label="ab"[label], clip=f"{label}{clip}", part=clip % 2)
        path = tiny.picture(Path(f"{path}{number}.png"), seed=[label, clip, number])
        lines.append(f"{path},{'ab'[label]}")
    Path("labels.csv").write_text("\n".join(lines))
    return list(map(len, Dataset.checked(discover(Path("labels.csv")).splits["all"]).groups()))


@pytest.mark.parametrize(
    "name", ["{label}/{clip}/", "frames/{clip}/", "{part}/{label}/{clip}/left/"]
)
def test_a_csv_keeps_clips_together(name):
    assert listed(name) == [3] * 8


@pytest.mark.parametrize(
    "name", ["{clip}", "img/{clip}", "{label}/{clip}", "{part}/{clip}", "{part}/{label}/{clip}"]
)
def test_a_csvs_other_folders_are_no_clips(name):
    assert listed(name) == []


def test_a_csv_that_moves_a_clip_to_another_class_still_has_clips():
    for label, clip, number in np.ndindex(3, 2, 2):
        tiny.picture(Path(f"{'abc'[label]}/{clip}/{number}.png"))
    rows = [f"{p},{'b' if p.match('a/0/*') else p.parts[0]}" for p in Path().glob("*/*/*.png")]
    Path("labels.csv").write_text("\n".join(rows))
    items = discover(Path("labels.csv")).splits["all"]
    assert all(item.folder == str(Path(item.path).parent) for item in items)


def test_an_image_folder_keeps_clips_together():
    clips("d/{label}/{clip}/{number}.bmp", count=2, frames=range(3), picture=unrelated)
    whole = ImageFolder("d")
    for data, expected in (
        (whole, [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10, 11]]),
        (Subset(whole, [7, 0, 3, 1, 6]), [[0, 4], [1, 3]]),
        (Subset(whole, [0, 3]) + Subset(whole, [6, 1]), [[0, 3]]),
    ):
        groups = Dataset.checked(own_listing({"train": data}).splits["train"]).groups()
        assert [[item.row for item in group] for group in groups] == expected


def paired():
    listing = discover(Path("bad"), labels_optional=True)
    pair_up(listing, Path("bad"), Path("good"))
    return listing


def test_bad_pictures_that_share_a_good_one_stay_together():
    for scene, take in np.ndindex(10, 2):
        tiny.picture(Path(f"good/{scene}{take}.png"), seed=scene)
        bad = tiny.picture(Path(f"bad/{scene}{take}.png"), seed=[1, scene, take])
        Image.open(bad).resize((16 + take, 16 + take)).save(bad)
    for part in checked_split(paired(), 512, DataOptions())[:2]:
        assert set(Counter(Path(item.path).name[0] for item in part.items).values()) == {2}


def test_the_fingerprint_covers_the_good_pictures():
    tiny.picture(Path("bad/a.png"))
    prints = []
    for seed in (1, 1, 2):
        tiny.picture(Path("good/a.png"), seed=seed)
        data = Dataset.checked(paired().splits["all"])
        prints.append(data.only(data.items).fingerprint())
    assert prints[0] == prints[1] != prints[2]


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


def test_another_take_of_a_trained_good_picture_is_overlap():
    def pairs(take, scenes):
        for scene in scenes:
            frame([0, scene], 0).save(f"good{scene}.png")
            frame([take, scene], 0).save(f"bad{take}{scene}.png")
        items = [Item(f"bad{take}{n}.png", "", n, clean=f"good{n}.png") for n in scenes]
        return Dataset.checked(items)

    assert pairs(2, range(2, 7)).overlap(pairs(1, range(4)).record()) == 2


def test_a_borrowed_probes_training_images_are_overlap(ggl, small, colours, rows):
    ggl("train-sft", small, "--updates 1 --out lender")
    other = tiny.class_folders(Path("other/train"), 3, seed=7)
    ggl("train-sft", small, "--data", other, "--classifier lender --updates 1 --out borrower")
    for index, flags in enumerate(["--classifier lender", "borrower"]):
        ggl(f"evaluate {flags} --data {colours}/train --no-base --out table{index}")
        assert {row.get("overlap", 30) for row in rows(f"table{index}").values()} == {30}
        assert rows(f"table{index}")["original"]["overlap"] == 30
