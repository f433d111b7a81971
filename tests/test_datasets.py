"""Data sets as they are downloaded."""

import gzip
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tiny

from ggl import UserError
from ggl.data.images import decode
from ggl.data.listing import Class
from ggl.data.names import match_classes, prompts_for
from ggl.data.readers.discover import discover
from ggl.data.splits import for_training, subset


def touch(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def counts(listing):
    return {split: len(items) for split, items in listing.splits.items()}


def names(listing):
    return [label.name for label in listing.classes]


def test_junk_changes_neither_counts_nor_classes():
    root = tiny.class_folders(Path("data"), 2)
    junk = ["red/._0.png", ".DS_Store", "red/Thumbs.db", "__MACOSX/red/._0.png", "red/notes.txt"]
    junk += [".ipynb_checkpoints/a.png", "red/.ipynb_checkpoints/0-checkpoint.png"]
    touch(*(root / name for name in junk))
    listing = discover(root)
    assert (counts(listing), names(listing)) == ({"all": 6}, ["blue", "green", "red"])
    assert "1 .txt files" in str(listing)


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["Train/a", "Train/b", "valid/a", "TEST/b"], {"train": 2, "val": 1, "test": 1}),
        (["wrapper/train/a", "wrapper/train/b", "wrapper/val/b"], {"train": 2, "val": 1}),
        (["training_set/a", "training_set/b", "test_set/a"], {"train": 2, "test": 1}),
        (["bus", "train"], {"all": 2}),
        (["a/2019", "a/2020", "b"], {"all": 3}),
        (["1", "2", "3"], {"all": 3}),
        (["fog", "snow"], {"all": 2}),
        (["train/a", "train/b", "test"], {"train": 2}),
        (["train2017/a", "train2017/b", "val2017/a"], {"train": 2, "val": 1}),
        (["train/a", "train/b", "test/images"], {"train": 2}),
        (["a", "b", "masks/a"], {"all": 2}),
    ],
)
def test_class_folder_layouts(folders, expected):
    touch(*(f"data/{folder}/x.JPG" for folder in folders))
    assert counts(discover(Path("data"))) == expected


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ("train2017/x.jpg val2017/x.jpg annotations/x.jpg", "train2017 has no class folders"),
        ("a/x.jpg b/x.jpg masks/x.png", "masks doesn't look like a class"),
        ("a/x.jpg b/x.jpg edited/x.png", "edited doesn't look like a class"),
        ("a/x.jpg b/x.jpg out/x.png out/.ggl-edit.jsonl", "out holds edited images"),
        ("images/x.jpg", "no class folders"),
    ],
)
def test_folders_that_are_no_classes_are_refused(files, cause):
    touch(*(f"d/{file}" for file in files.split()))
    with pytest.raises(UserError, match=cause):
        discover(Path("d"))


def test_a_split_unpacked_into_a_folder_of_its_own_name_is_no_class():
    touch(*(f"d/seg_{s}/seg_{s}/{label}/x.jpg" for s in ("train", "test") for label in "ab"))
    assert names(discover(Path("d"))) == ["a", "b"]


def test_tiny_imagenet():
    touch("d/train/n01443537/images/a.JPEG", "d/train/n01629819/images/b.JPEG")
    touch("d/val/images/val_0.JPEG", "d/test/images/test_0.JPEG")
    Path("d/val/val_annotations.txt").write_text("val_0.JPEG\tn01629819\t0\t32\t44\t62\n")
    listing = discover(Path("d"))
    assert counts(listing) == {"train": 2, "val": 1}
    assert listing.splits["val"][0].label == "n01629819"
    assert "2 classes (goldfish, European fire salamander)" in str(listing)


def test_commands_run_inside_the_data_pass_over_their_own_output(ggl, small, capsys):
    tiny.class_folders(Path(), 5)
    Path("red/gone.png").symlink_to("nowhere.png")
    Path("red/loop").symlink_to("..")
    ggl("train-sft", small, "--data . --updates 1 --skip-unreadable")
    assert "skipped 1 unreadable of 16" in capsys.readouterr().out
    for _ in range(2):
        ggl("evaluate runs/sft --no-base --skip-unreadable")
        assert "3 classes (blue, green, red)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("train", "test", "masks"),
    [
        ("COD10K-v3/Train/Image", "COD10K-v3/Test/Image", "COD10K-v3/Test/GT_Edge"),
        ("v2/v2/Train/Image", "v2/v2/Test/Image", "v2/v2/Train/GT_Instance"),
        ("Dataset/TrainDataset/Imgs", "Dataset/TestDataset/COD10K/Imgs", "Dataset/TrainDataset/GT"),
        ("TrainValDataset/Imgs", "TestDataset/COD10K/Image", "TestDataset/COD10K/GT"),
        ("images/train", "images/test", "annotations/train"),
        ("R2C7K/Camo/train/Imgs/Crab", "R2C7K/Camo/test/Imgs/Crab", "R2C7K/Camo/test/GT/Crab"),
    ],
)
def test_cod10k_layouts(train, test, masks):
    name = "COD10K-CAM-1-Aquatic-3-Crab-{}".format
    touch(f"d/{train}/{name(1)}.jpg", f"d/{train}/{name(2)}.jpg", f"d/{test}/{name(3)}.jpg")
    touch(f"d/{masks}/{name(1)}.png", f"d/{train}/camourflage_00012.jpg")
    touch(
        f"d/{test}/COD10K-NonCAM-5-Background-1-Indoor-3099.jpg",
        f"d/{test}/COD10K-NonCAM-3-Flying-1.jpg",
    )
    listing = discover(Path("d"))
    assert (counts(listing), names(listing)) == ({"train": 2, "test": 1}, ["Crab"])
    assert listing.skipped == {"NonCAM images": 2, "non-COD10K images": 1}
    assert "not the official 3,040 training and 2,026 test images" in str(listing)
    assert counts(discover(Path("d", test))) == {"test": 1}


def test_a_whole_cod10k_gets_no_remark():
    for split, count in (("Train", 3040), ("Test", 2026)):
        touch(*(f"d/{split}/COD10K-CAM-1-Aquatic-3-Crab-{i}.jpg" for i in range(count)))
    assert discover(Path("d")).kind == "COD10K"


def test_cod10k_maps_beside_the_photos_are_not_images():
    name = "COD10K-CAM-1-Aquatic-3-Crab-1"
    touch(f"d/Train/Depth/{name}.png", f"d/Train/Imgs/{name}.jpg")
    assert [Path(item.path).suffix for item in discover(Path("d")).splits["train"]] == [".jpg"]


def test_the_real_cod10k_names(shared):
    for split in ("train", "test"):
        for kind in ("CAM", "NonCAM"):
            lines = (shared / f"data/COD10K-v3/Info/{kind}_{split}.txt").read_text().splitlines()
            touch(*(f"d/{split}/Image/{line.split()[0]}" for line in lines if line.strip()))
    listing = discover(Path("d"))
    assert (len(listing.classes), counts(listing)["test"]) == (69, 2026)
    assert discover(shared / "data/COD10K-v3").classes == listing.classes


def cifar_c(folder, classes, count=20):
    folder.mkdir()
    np.save(folder / "labels.npy", np.tile(np.arange(count) * 7 % classes, 5).astype(np.uint8))
    images = np.arange(5 * count, dtype=np.uint8).reshape(-1, 1, 1, 1) * np.ones(
        (4, 4, 3), np.uint8
    )
    for name in ("fog", "snow"):
        np.save(folder / f"{name}.npy", images)
    return folder


@pytest.mark.parametrize(
    ("classes", "eighth", "last"), [(10, "horse", "truck"), (100, "beetle", "worm")]
)
def test_cifar_c_is_five_severities_of_the_same_pictures(classes, eighth, last):
    listing = discover(cifar_c(Path("c"), classes))
    item = listing.splits["all"][100 + 61]
    assert (item.corruption, item.severity, item.label) == ("snow", 4, eighth)
    assert np.asarray(decode(item)).max() == 61
    assert len(listing.classes) == classes and names(listing)[-1] == last
    train, validation, reserved = for_training(listing, 100)
    sources = [{item.source for item in part} for part in (train, validation)]
    assert not sources[0] & sources[1]
    assert (len(train), len(validation), reserved) == (140, 20, 40)
    assert counts(discover(Path("c/fog.npy"))) == {"all": 100}


@pytest.mark.parametrize("group", ["", "weather/", "Tiny-ImageNet-C/"])
def test_imagenet_c_has_real_names_and_keeps_both_missiles(group):
    for wnid in ("n01440764", "n03773504", "n04008634"):
        touch(*(f"c/{group}{c}/{s}/{wnid}/val_1.JPEG" for c in ("fog", "snow") for s in (1, 5)))
    listing = discover(Path("c"))
    assert names(listing) == ["tench", "missile", "projectile"]
    assert Counter((i.corruption, i.severity) for i in listing.splits["all"])["fog", 5] == 3
    assert len({item.source for item in listing.splits["all"]}) == 3
    for inner, count in ((f"c/{group}fog", 6), (f"c/{group}fog/5", 3)):
        assert [item.corruption for item in discover(Path(inner)).splits["all"]] == ["fog"] * count


def test_classes_that_share_a_name_are_matched_by_id():
    known = [Class("n1", "missile"), Class("n2", "missile"), Class("0", "cat"), Class("1", "dog")]
    found = [Class("n2", "missile"), Class("0", "dog"), Class("Cat", "Cat"), Class("1", "cow")]
    assert match_classes(found, known) == {"n2": 1, "0": 3, "Cat": 2}
    assert prompts_for(known[2:], "a {} or {name}") == ["a cat or cat", "a dog or dog"]


def test_npz_files_agree_on_classes_whatever_their_order():
    Path("d").mkdir()
    images = np.random.default_rng(0).integers(0, 255, (2, 5, 6, 3), np.uint8)
    np.savez_compressed("d/train.npz", images=images, labels=[0, 1], classes=["cat", "dog"])
    np.savez(
        "d/test.npz", images=np.asfortranarray(images), labels=[[0], [1]], classes=[b"dog", b"cat"]
    )
    listing = discover(Path("d"))
    assert [item.label for item in listing.splits["test"]] == ["dog", "cat"]
    assert all(np.array_equal(decode(items[1]), images[1]) for items in listing.splits.values())


class Bomb:
    def __reduce__(self):
        return touch, ("exploded",)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"classes": np.array([Bomb()])}, "pickled"),
        ({"images": np.array([Bomb()])}, "pickled"),
        ({"images": np.zeros((2, 4, 4, 3))}, "uint8"),
        ({"images": np.zeros((2, 3, 8, 8), np.uint8)}, "H, W, 3"),
        ({"labels": [0]}, "one label an image"),
        ({"labels": [0, -1]}, "from 0"),
        ({"labels": [0, 2]}, "label 2"),
    ],
)
def test_bad_npz_files(change, cause):
    good = {"images": np.zeros((2, 4, 4, 3), np.uint8), "labels": [0, 1], "classes": ["a", "b"]}
    np.savez("d.npz", **good | change)
    with pytest.raises(UserError, match=cause):
        discover(Path("d.npz"))
    assert not Path("exploded").exists()


def test_mnist_as_torchvision_downloads_it(monkeypatch):
    def download(root, download):
        (raw := root / "MNIST/raw").mkdir(parents=True)
        for prefix in ("train", "t10k"):
            (raw / f"{prefix}-images-idx3-ubyte").write_bytes(bytes(16) + bytes([9]) * 784 * 2)
            (raw / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + b"\3\7"))

    monkeypatch.setattr("torchvision.datasets.MNIST", download)
    listing = discover(Path("mnist"), download=True)
    assert [item.label for item in listing.splits["test"]] == ["3", "7"]
    assert names(listing) == list("0123456789")
    assert np.array_equal(decode(listing.splits["train"][1]), np.full((28, 28, 3), 9))


def test_cifar10_batches_open_only_with_the_official_checksums(monkeypatch):
    import hashlib
    import pickle

    from torchvision.datasets import CIFAR10

    content = pickle.dumps(
        {"data": np.zeros((1, 3072), np.uint8), "labels": [3], "label_names": []}
    )
    touch("c/cifar-10-batches-py/batches.meta")
    for name in ("batches.meta", "data_batch_1", "test_batch"):
        Path("c/cifar-10-batches-py", name).write_bytes(content)
    with pytest.raises(UserError, match="official"):
        discover(Path("c"))
    checksum = hashlib.md5(content).hexdigest()
    monkeypatch.setattr(CIFAR10, "train_list", [["data_batch_1", checksum]])
    monkeypatch.setattr(CIFAR10, "test_list", [["test_batch", checksum]])
    monkeypatch.setitem(CIFAR10.meta, "md5", checksum)
    assert [item.label for item in discover(Path("c")).splits["test"]] == ["cat"]


def test_subsets_are_stratified_and_not_the_first_files():
    touch(*(f"d/{name}/{i:03}.png" for name, count in (("a", 80), ("b", 20)) for i in range(count)))
    items = discover(Path("d")).splits["all"]
    chosen = subset(items, 10)
    assert Counter(item.label for item in chosen) == {"a": 8, "b": 2}
    assert chosen[:8] != items[:8]
    assert set(subset(items[::-1], 10)) == set(chosen)


def test_validation_never_comes_from_the_test_split(colours):
    train, validation, reserved = for_training(discover(colours), 100)
    assert (len(train), len(validation), reserved) == (27, 3, 0)
    assert all(Path(item.path).parts[-3] == "train" for item in train + validation)
