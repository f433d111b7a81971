"""Which folders are classes, and which images are ggl's own."""

from pathlib import Path

import pytest
import tiny
from test_datasets import counts, names, touch

from ggl import UserError
from ggl.cli.unlabelled import UnlabelledOptions
from ggl.data.readers.discover import discover
from ggl.data.readers.pairs import pair_up
from ggl.runtime.outputs import Ledger


def tree(folders):
    touch(*(f"d/{folder}/x.jpg" for folder in folders.split()))
    return Path("d")


def edits(out, *files):
    for name in files:
        with Ledger(Path(out), "edit").recording(Path(out, name)) as draft:
            draft.write_bytes(tiny.picture(Path("scratch.png")).read_bytes())


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        ("cars_train cars_test", "cars_t.* looks like a split"),
        ("carsTrain/a carsTest/a devkit", "carsT.* looks like a split"),
        ("train_256/a train_256/b extra", "train_256 looks like a split"),
        ("train_large/a holdout/a", "looks like a split"),
        ("a b annotations", "annotations doesn't look like a class"),
        ("a b Annotations", "Annotations doesn't look like a class"),
        ("a b output/a output/b", "output doesn't look like a class"),
        ("a b c small/a small/b", "small doesn't look like a class"),
        ("train_256/a val/a", "val a split or a class"),
        ("train/cat night/cat fog/cat", "train a split or a class"),
        ("train/cat figures samples", "train a split or a class"),
    ],
)
def test_splits_and_copies_of_the_tree_are_no_classes(folders, cause):
    with pytest.raises(UserError, match=cause):
        discover(tree(folders))


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        ("bus/clip1 bus/clip2 car/clip1 train/clip1 train/clip2", "bus car train"),
        ("bus/city car/race train/steam", "bus car train"),
        ("bullet_train cat test_tube", "bullet_train cat test_tube"),
        ("freight_train steam_train", "freight_train steam_train"),
        ("train/a train/b unlabeled annotations", "a b"),
    ],
)
def test_classes_that_only_sound_like_splits(folders, classes):
    assert names(discover(tree(folders))) == classes.split()


@pytest.mark.parametrize(("out", "files"), [("d/a/new", "x.png"), ("d", "a/x.png b/x.png")])
def test_edits_among_the_originals_are_no_data(out, files):
    root = tree("a b")
    edits(out, *files.split())
    listing = discover(root)
    assert [Path(item.path).name for item in listing.splits["all"]] == ["x.jpg"] * 2
    assert "images that ggl wrote" in str(listing)
    Path("d/labels.csv").write_text("id,label\ny,cat\n")
    touch("d/a/y.jpg")
    edits("d", "a/y.png")
    assert discover(Path("d/labels.csv")).splits["all"][0].path.endswith("y.jpg")


def test_a_class_that_was_edited_into_itself_is_refused():
    edits(tree("a b") / "a", "x.png")
    with pytest.raises(UserError, match="a holds edited images"):
        discover(Path("d"))


@pytest.mark.parametrize("out", ["d", "d/new", "d/train/new"])
def test_edits_among_unlabelled_originals_are_no_data(out):
    root = tree("train test" if "train" in out else ".")
    edits(out, "x.png")
    listing = discover(root, labels_optional=True)
    assert not listing.names and set(counts(listing).values()) == {1}
    assert all(item.path.endswith(".jpg") for items in listing.splits.values() for item in items)


def test_an_edit_is_not_taken_for_the_good_picture():
    touch("bad/x.png", "good/x.jpg")
    edits("good", "x.png")
    listing = discover(Path("bad"), labels_optional=True)
    pair_up(listing, Path("bad"), Path("good"))
    assert listing.splits["all"][0].clean.endswith("x.jpg")


def test_a_search_passes_over_runs_and_edits_unless_they_are_what_is_asked_for():
    def found(*paths):
        options = UnlabelledOptions(run="photos", images=tuple(map(Path, paths)))
        return [str(path) for path in options.files()]

    tiny.picture(Path("d/photo.jpg"))
    tiny.picture(Path("d/runs/sft/curves.png"))
    touch("d/runs/sft/metrics.jsonl", "d/runs/sft/config.json")
    edits("d/out", "photo.png", "mine.png")
    assert found("d") == ["d/photo.jpg"]
    assert found("d/photo.jpg", "d/out") == ["d/photo.jpg", "d/out/mine.png", "d/out/photo.png"]
    tiny.picture(Path("d/out/mine.png"), seed=1)  # the user's file now has the name
    assert found("d") == ["d/out/mine.png", "d/photo.jpg"]
