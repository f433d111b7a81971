"""Which class each output of the user's own code stands for: proved, or refused."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from test_classes import QUICK, info, no_charts, top1  # noqa: F401
from torch.utils.data import TensorDataset
from torchvision.datasets import ImageFolder

import ggl as library
from ggl import UserError
from ggl.classifiers.functions import as_logits
from ggl.classifiers.outputs import Outputs
from ggl.config import ClassifierOptions
from ggl.data.listing import Listing
from ggl.glasses.classifier_choice import choose_classifier

NUMBERS = [str(n) for n in range(12)]


def shades(root, names, only=None):
    """The Nth name's pictures have the Nth level of grey."""
    for place, name in enumerate(names):
        for number in range(3 * (only is None or name in only)):
            seed = [len(root), place, number]
            tiny.picture(Path(root, name, f"{number}.png"), [15 + 20 * place] * 3, seed)
    return root


def by_shade(images, places=range(12)):
    levels = (15 + 20 * torch.tensor(places)) / 255
    return -50 * (images.mean((1, 2, 3))[:, None] - levels).abs()


def judge(*places):
    return partial(by_shade, places=places)


@pytest.fixture
def run():
    return library.train_rl(shades("abc", "abc"), judge(0, 1, 2), **QUICK)


@pytest.mark.parametrize(
    "names", [("a", "aa", "b", "c"), ("b", "c"), ("x", "y", "z"), ("a", "b", "d"), ("aa", "c")]
)
def test_a_function_for_other_classes_follows_its_own_data(run, names, metrics):
    data, function = shades("other", names), judge(*range(len(names)))
    assert top1(run, data, function) == top1(run, ImageFolder(data), function) == 100
    more = library.train_rl(data, function, **QUICK | {"init": run})
    assert metrics(more, "validation_original") == [100]
    library.train_rl(data, function, out=more, resume=True, updates=2)
    assert metrics(more, "validation_original")[-1] == top1(more, data, function) == 100


def test_a_run_continued_on_fewer_classes_keeps_its_functions_order(run):
    fewer = shades("bc", "abc", only="bc")
    more = library.train_rl(fewer, judge(0, 1, 2), **QUICK | {"init": run})
    whole = shades("whole", "abc")
    assert top1(more, fewer, judge(0, 1, 2)) == top1(more, whole, judge(0, 1, 2)) == 100


def test_scoring_afresh_takes_the_datas_classes():
    run = library.train_rl(shades("abc", "abc"), judge(0, 1, 2), score_among="data", **QUICK)
    data, function = shades("other", "abcd"), judge(0, 1, 2, 3)
    with pytest.raises(UserError, match="--score-among"):
        top1(run, data, function)
    assert top1(run, data, function, score_among="data") == 100


def test_a_function_with_fewer_outputs_than_the_run_had(run):
    images = (15 + 20 * torch.arange(2)).view(2, 1, 1, 1) / 255 + torch.rand(2, 3, 16, 16) / 99
    assert top1(run, TensorDataset(images, torch.arange(2)), judge(0, 1)) == 100
    glasses = library.load(run, "cpu", classifier=judge(0, 1))
    assert glasses.compare(images)[0].argmax(1).tolist() == [0, 1]
    assert glasses.classes == ["output 0", "output 1"]


@pytest.mark.parametrize("names", [NUMBERS, ["1", "2", "10", "A"], list("012AB")])
def test_numbered_folders_with_two_orders_need_the_user_to_say_which(names):
    data, function = shades("data", names), judge(*range(len(names)))
    with pytest.raises(UserError, match=r"1, 10, 2.*--class-outputs"):
        top1((), data, function)
    Path("names.txt").write_text("".join(f"{name},kind {name}\n" for name in names))
    Path("outputs.txt").write_text("".join(f"{name}: {n}\n" for n, name in enumerate(names)))
    for code in (function, lambda x: function(x).argmax(1)):
        with pytest.raises(UserError, match="--class-outputs"):
            top1((), data, code, class_names="names.txt")
        assert top1((), data, code, class_outputs="outputs.txt") == 100
    assert top1((), data, lambda x: np.array(names)[function(x).argmax(1).numpy()]) == 100
    as_text = judge(*map(names.index, sorted(names)))
    assert top1((), ImageFolder(data), as_text) == 100
    assert top1((), ImageFolder(data), lambda x: as_text(x).argmax(1)) == 100
    assert top1(library.train_rl(ImageFolder(data), as_text, **QUICK), data, as_text) == 100


def test_a_run_with_another_classifier_settles_no_order(vit):
    run = library.train_sft(shades("data", NUMBERS), f"probe:{vit}", **QUICK)
    with pytest.raises(UserError, match="1, 10, 2"):
        top1(run, shades("fewer", NUMBERS, only="123"), by_shade)
    glasses = library.load(run, "cpu", classifier=by_shade)
    glasses.classify(torch.rand(1, 3, 16, 16))
    assert glasses.classes[5] == "output 5"


def test_other_glasses_named_first_do_not_hide_a_runs_outputs():
    Path("outputs.txt").write_text("a: 2\nb: 1\nc: 0\n")
    data, function = shades("abc", "abc"), judge(2, 1, 0)
    run = library.train_rl(data, function, class_outputs="outputs.txt", **QUICK)
    assert library.evaluate(["photos", run], data, function, base=False)["original"]["top1"] == 100


def test_a_run_that_began_before_its_order_was_doubted_resumes(monkeypatch, metrics):
    data = shades("data", NUMBERS)
    with monkeypatch.context() as patch:
        patch.setattr("ggl.glasses.classifier_choice.order_doubt", lambda _: "")
        run = library.train_rl(data, by_shade, **QUICK)
    library.train_rl(data, by_shade, out=run, resume=True, updates=2)
    assert metrics(run, "validation_original")[-1] == 100


def answers(listing, answer):
    spec = choose_classifier("own:model", listing, ClassifierOptions())[0]
    return [spec.classes[n].id for n in as_logits(answer, len(answer), Outputs(spec)).argmax(1)]


def test_labels_that_are_numbers_in_a_file_count_the_outputs():
    assert answers(Listing("label file", {}, dict.fromkeys(NUMBERS)), torch.eye(12)) == NUMBERS


def test_imagenets_classes_under_their_names_have_two_orders():
    ids, words = info().label_names(), info().label_descriptions()
    words = [f"{text}, {n}" if text == "crane" else text for n, text in enumerate(words)]
    for answer in (torch.eye(1000), torch.arange(1000)):
        with pytest.raises(UserError, match=r"ImageNet.*--class-outputs"):
            answers(Listing("class folders", {}, {word: word for word in words}), answer)
    for names in (dict(zip(ids, words, strict=True)), {f"w{i}": f"w{i}" for i in ids}):
        assert answers(Listing("class folders", {}, names), torch.eye(1000)) == list(names)


def test_one_hot_columns_that_are_not_sorted_have_two_orders():
    listing = Listing("label file", {}, {name: name for name in "abc"}, columns=list("abc"))
    assert answers(listing, torch.eye(3)) == list("abc")
    listing.columns = list("cab")
    with pytest.raises(UserError, match="--class-outputs"):
        answers(listing, torch.eye(3))
