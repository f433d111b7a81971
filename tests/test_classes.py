"""The rule that ties the data's classes to a classifier's outputs."""

import copy
import csv
import json
import random
import shutil
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import tiny
import torch
import transformers
from conftest import first_gradient
from PIL import Image
from safetensors.torch import load_file, save_file
from timm.data import ImageNetInfo
from tiny import assert_close
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.datasets import ImageFolder

import ggl as library
from ggl import UserError
from ggl.classifiers.classifier import load_classifier
from ggl.classifiers.spec import ClassifierSpec
from ggl.data.listing import Class
from ggl.evaluation.scoring import Scorer
from ggl.runtime.hub import model_folder

HUES = list(tiny.COLOURS.values())
QUICK = {"editor": "restorer", "init": "none", "updates": 1, "validations": 1, "batch": 2}
info = cache(ImageNetInfo)


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    """They would take half of these tests' time."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


def folders(root, hues, each=3):
    """`hues` has each class's channel."""
    for name, hue in hues.items():
        for number in range(each):
            tiny.picture(Path(root, name, f"{number}.png"), HUES[hue], [len(root), hue, number])
    return root


def perfect(images, outputs=(0, 1, 2), width=3):
    """Red, green and blue images go to these outputs."""
    scores = torch.zeros(len(images), width)
    scores[:, list(outputs)] = 20 * images.mean((2, 3))
    return scores


def top1(*arguments, **settings):
    settings = {"base": False, "precision": "fp32"} | settings
    return library.evaluate(*arguments, **settings)["original"]["top1"]


def guesses(folder):
    with Path(folder, "predictions.csv").open() as file:
        lines = [line for line in csv.DictReader(file) if line["row"] == "original"]
    return {Path(line["image"]).name: line["prediction"] for line in lines}


def load(name, classes):
    return load_classifier(ClassifierSpec(name, classes), torch.device("cpu"), torch.float32)


def perfect_head(names, outputs, folder="head"):
    """A transformers model that sends red, green and blue to these outputs."""
    shape = {"embedding_size": 3, "hidden_sizes": [3], "depths": [1], "layer_type": "basic"}
    config = transformers.ResNetConfig(**shape, id2label=dict(enumerate(names)))
    model = transformers.ResNetForImageClassification(config)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.dirac_(layer.weight)
    head = model.classifier[1]
    head.weight.data.zero_()[list(outputs)] = 10 * torch.eye(3)
    head.bias.data.zero_()
    model.save_pretrained(folder)
    tiny.preprocessor(Path(folder))
    return f"hf:{folder}"


@pytest.mark.parametrize("names", [("1", "2", "3"), ("n03773504", "n04008634", "n04008635")])
@pytest.mark.parametrize("trained_on_path", [True, False])
def test_a_path_and_its_image_folder_have_the_same_classes(names, trained_on_path):
    train, test = (folders(root, dict(zip(names, range(3), strict=True))) for root in ("a", "bb"))
    train, test = (train, ImageFolder(test)) if trained_on_path else (ImageFolder(train), test)
    run = library.train_rl(train, perfect, **QUICK)
    assert top1(run, test, perfect) == 100


def test_a_probe_matches_an_image_folder_by_its_names(vit):
    hues = {"1": 0, "2": 1, "10": 2}
    run = library.train_sft(folders("a", hues, 10), f"probe:{vit}", **QUICK)
    assert top1(run, ImageFolder(folders("bb", hues))) == 100


def test_a_set_that_lacks_a_class_is_matched_by_the_runs_names(metrics):
    train = ImageFolder(folders("a", {"ant": 0, "bee": 1, "cow": 2}))
    fewer = folders("bb", {"bee": 1, "cow": 2})
    run = library.train_rl(train, perfect, validation=ImageFolder(fewer), **QUICK)
    assert metrics(run, "validation_original")[-1] == 100
    assert top1(run, fewer, perfect) == top1(run, ImageFolder(fewer), perfect) == 100
    assert top1(run, fewer, lambda images: perfect(images).argmax(1)) == 100
    assert top1((), ImageFolder(fewer), perfect, classes=train.classes) == 100
    other = folders("ccc", {"bee": 1, "cow": 2, "doe": 0})
    with pytest.raises(UserError, match="as many classes, but in other places"):
        top1(run, other, perfect)
    with pytest.raises(UserError, match="'doe'"):
        library.train_rl(train, perfect, validation=ImageFolder(other), **QUICK)


def test_a_run_with_another_classifier_names_a_functions_outputs(vit):
    run = library.train_sft(folders("a", {"ant": 0, "bee": 1, "cow": 2}), f"probe:{vit}", **QUICK)
    assert top1(run, folders("bb", {"bee": 1, "cow": 2}), perfect) == 100
    assert library.load(run, classifier=perfect).classes == ["ant", "bee", "cow"]


def test_a_bare_label_is_the_output_of_that_number():
    images = torch.eye(3).view(3, 3, 1, 1).repeat(2, 1, 16, 16) * (0.8 + torch.rand(6, 1, 1, 1) / 5)
    labels = torch.arange(6) % 3
    run = library.train_rl(folders("a", {"1": 0, "2": 1, "3": 2}), perfect, **QUICK)
    assert top1(run, TensorDataset(images[:2], labels[:2]), perfect) == 100
    wide = partial(perfect, outputs=(0, 2, 4), width=9)
    assert top1((), TensorDataset(images, 2 * labels), wide, score_among="data") == 100


def test_a_function_with_more_outputs_than_classes_is_matched_or_refused():
    outputs = (17, 517, 134)  # a jay, and the two cranes
    function = partial(perfect, outputs=outputs, width=1000)
    wordnet = folders("a", {info().index_to_label_name(n): hue for hue, n in enumerate(outputs)})
    assert top1((), wordnet, function) == top1((), ImageFolder(wordnet), function) == 100
    for root, names in (("bb", "xyz"), ("ccc", "012")):
        with pytest.raises(UserError, match="1,000 scores for 3 classes"):
            top1((), folders(root, dict(zip(names, range(3), strict=True))), function)


def test_an_npz_with_two_possible_orders_is_refused():
    images = np.stack([tiny.pixels(hue) for hue in HUES])
    np.savez("test.npz", images=images, labels=[0, 1, 2], classes=list(tiny.COLOURS))
    with pytest.raises(UserError, match="--class-outputs"):
        top1((), "test.npz", perfect)
    Path("outputs.txt").write_text("red: 0\ngreen: 1\nblue: 2")
    assert top1((), "test.npz", perfect, class_outputs="outputs.txt") == 100


@pytest.mark.parametrize(
    ("subset", "first", "spelling"),
    [
        ("imagenet-1k", ["background"], "label_descriptions"),
        ("imagenet-1k", ["background"], "label_names"),
        ("imagenet-21k-miil", [], "label_descriptions"),
    ],
)
def test_a_perfect_imagenet_head_is_perfect(subset, first, spelling):
    numbers = (78, 517, 134)  # "78" is also a name, of a gramophone record
    head = perfect_head(
        first + getattr(info(subset), spelling)(), [len(first) + n for n in numbers]
    )
    for root, name in (("a", str), ("bb", info(subset).index_to_label_name)):
        assert top1((), folders(root, {name(n): i for i, n in enumerate(numbers)}), head) == 100


@pytest.mark.parametrize(
    ("config", "label", "output"),
    [
        ({"num_classes": 11821}, info("imagenet-12k").index_to_label_name(9000), 9000),
        ({"num_classes": 3, "label_names": {"0": "a", "2": "b"}}, "b", 2),
        ({"num_classes": 3, "label_names": ["1", "10", "2"]}, "2", 2),
        ({"num_classes": 2, "label_names": "ab", "label_descriptions": {"b": "bee"}}, "bee", 1),
    ],
)
def test_timms_own_metadata_names_its_outputs(resnet, config, label, output):
    folder = shutil.copytree(resnet, Path("head"))
    tiny.edit_json(folder / "config.json", **config)
    tensors = timm.create_model("test_resnet", num_classes=config["num_classes"]).state_dict()
    tensors["fc.bias"][output] = 1000
    save_file(tensors, folder / "model.safetensors")
    assert top1((), folders("a", {label: 0}), "timm:head") == 100


def test_a_head_in_another_order_is_not_taken_for_imagenets():
    names = info().label_descriptions()
    names[1], names[17] = names[17], names[1]
    hues = {info().index_to_label_name(n): hue for hue, n in enumerate((1, 17, 2))}
    assert top1((), folders("a", hues), perfect_head(names, (17, 1, 2))) == 100


def test_a_run_keeps_the_names_that_tied_its_numbered_folders_to_a_head():
    head = perfect_head(["grey", "blue", "green", "red"], (3, 2, 1))
    Path("names.txt").write_text("red\ngreen\nblue")
    hues = {"0": 0, "1": 1, "2": 2}
    run = library.train_sft(folders("a", hues), head, class_names="names.txt", **QUICK)
    assert top1(run, folders("bb", hues)) == 100


def test_scoring_among_the_datas_classes(ggl, capsys, rows):
    head = perfect_head(["ant", "bee", "cow"], (0, 1, 2))
    tensors = load_file("head/model.safetensors")
    tensors["classifier.1.bias"][0] = 1000
    save_file(tensors, "head/model.safetensors", {"format": "pt"})
    data = folders("a", {"bee": 1, "cow": 2}, 5)
    for way, expected in (("all", 0), ("data", 100)):
        flag = "--score-among data" * (way == "data")
        ggl(f"evaluate --data a --classifier {head} --no-base {flag} --out {way}")
        assert rows(way)["original"]["top1"] == expected
        assert f"(--score-among {way})" in capsys.readouterr().out
        assert json.loads(Path(way, "results.json").read_text())["score_among"] == way
    run = library.train_sft(data, head, score_among="data", **QUICK)
    assert top1(run, folders("bb", {"bee": 2})) == 0  # the run's other class still competes
    assert top1(run, folders("ccc", {"cow": 2})) == 100
    assert top1(run, "ccc", score_among="all") == 0
    assert library.load(run).classes == ["bee", "cow"]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("MobileViT", {}),  # BGR, and not normalised
        (
            "EfficientNet",
            {"include_top": True, "rescale_offset": True, "rescale_factor": 1 / 127.5},
        ),
        ("ViT", {"do_rescale": False, "do_normalize": False}),
        ("ViT", {"size": {"height": 16, "width": 24}}),
    ],
)
def test_pixels_equal_those_of_the_librarys_processor(kind, settings):
    head = perfect_head("abc", (0, 1, 2))
    settings = {"size": {"height": 16, "width": 16}, "do_center_crop": False} | settings
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    processor.save_pretrained("head")
    picture = Image.fromarray(tiny.pixels(HUES[0], size=tuple(settings["size"].values())))
    classifier, seen = load(head, []), []
    classifier.network.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    classifier(torch.tensor(np.array(picture)).permute(2, 0, 1)[None] / 255)
    assert_close(seen[0], processor(picture, return_tensors="pt").pixel_values.float())


def test_a_processor_that_we_cannot_follow_is_refused(vit, monkeypatch):
    def squared(self, pictures, **_):
        return {"pixel_values": torch.tensor(np.stack(pictures)).permute(0, 3, 1, 2).float() ** 2}

    monkeypatch.setattr(transformers.ViTImageProcessor, "__call__", squared)
    with pytest.raises(UserError, match="does more than"):
        load(f"hf:{vit}", [])


@pytest.mark.parametrize(
    ("model", "names"), [("clip", ("missile", "Missile")), ("siglip", ("c", "c++"))]
)
def test_classes_with_one_prompt_are_both_named(model, names, request):
    with pytest.raises(UserError) as caught:
        load(f"clip:{request.getfixturevalue(model)}", [Class(n, n) for n in ("ant", *names)])
    assert all(f"'{name}'" in str(caught.value) for name in names)


def test_imagenets_two_cranes_get_prompts_of_their_own():
    cranes = [Class("n02012849", "crane"), Class("n03126707", "crane")]
    bird, machine = ClassifierSpec("clip:any", cranes).prompts
    assert "bird" in bird and "lifts" in machine


@pytest.fixture(scope="module")
def colour_run(tmp_path_factory, colours):
    out = tmp_path_factory.mktemp("classes") / "run"
    return library.train_rl(colours, partial(perfect, outputs=(2, 1, 0)), out=out, **QUICK)


@pytest.mark.parametrize("form", ["module", "method", "closure"])
def test_a_module_in_training_mode_is_evaluated_and_comes_back_unchanged(colour_run, form):
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout().eval(), nn.Flatten(), nn.Linear(768, 3))
    before, images = copy.deepcopy(model), torch.rand(8, 3, 16, 16)
    given = {"module": model, "method": model.forward, "closure": lambda x: model(x)}[form]
    logits = library.load(colour_run, "cpu", torch.float32, classifier=given).compare(images)[0]
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert_close(logits, before.eval()(images))


def test_another_tasks_module_keeps_its_own_outputs():
    glasses = library.load("photos", "cpu", classifier=partial(perfect, width=5))
    images = torch.rand(1, 3, 16, 16)
    assert_close(glasses.compare(images)[0], perfect(images, width=5), 0.05)
    assert glasses.classes == [f"output {n}" for n in range(5)]


def test_predict_gives_the_heads_own_name_for_a_class_that_training_lacked(ggl, capsys):
    head = perfect_head(info().label_descriptions(), (0, 1, 17))
    run = library.train_sft(folders("a", {"tench": 0, "goldfish": 1}), head, **QUICK)
    capsys.readouterr()
    ggl("predict", run, folders("bb", {"new": 2}))
    assert " jay " in capsys.readouterr().out


def test_predict_names_no_flag_that_it_lacks(refused, vit):
    line = refused(f"predict photos --classifier hf:{vit}", folders("a", {"a": 0}, 1))
    assert "has no output for class" in line and "--class-" not in line


def test_a_mended_function_reuses_nothing(ggl, refused, rows, monkeypatch):
    monkeypatch.setattr(Scorer, "chunk", 4)
    code = """calls = []
def scores(images):
    calls.append(1)
    return images.mean((2, 3)) * {}
"""
    folders("a", {"a": 0, "b": 1, "c": 2}, 8)
    command = "evaluate --data a --classifier box.py:scores --no-base --out table"
    Path("box.py").write_text(code.format("[1, 1, -1, -1][len(calls) - 1]"))
    assert "IndexError" in refused(command)
    Path("box.py").write_text(code.format(1))
    ggl(command)
    assert rows("table")["original"]["top1"] == 100


def test_a_replaced_local_model_reuses_nothing(monkeypatch):
    monkeypatch.setattr(Scorer, "clear", lambda _: None)  # as if it had been cut short
    data = folders("a", {"a": 0, "b": 1, "c": 2})
    assert top1((), data, perfect_head("abc", (1, 2, 0)), out="table") == 0
    assert top1((), data, perfect_head("abc", (0, 1, 2)), out="table") == 100


@pytest.mark.parametrize("kind", ["hf", "probe", "clip", "function"])
def test_renaming_reordering_or_dropping_classes_changes_no_other_prediction(kind, vit, clip):
    draw, names = random.Random(kind), list(tiny.COLOURS)
    function = partial(perfect, outputs=(2, 1, 0)) if kind == "function" else None
    classifier = function or f"{kind}:{clip if kind == 'clip' else vit}"
    run = library.train_rl(folders("a", {n: i for i, n in enumerate(names)}), classifier, **QUICK)
    pictures = {f"{n}.png": (names[n % 3], [draw.randrange(256) for _ in HUES]) for n in range(12)}

    def predictions(root, folder_of, as_dataset=False):
        for file, (name, colour) in pictures.items():
            if name in folder_of:
                tiny.picture(Path(root, folder_of[name], file), colour)
        Path("names.csv").write_text("".join(f"{id_},{n}\n" for n, id_ in folder_of.items()))
        data = ImageFolder(root) if as_dataset else root
        names_file = None if as_dataset else "names.csv"
        top1(run, data, function, class_names=names_file, out=f"{root}-out")
        name_of = {id_: name for name, id_ in folder_of.items()}
        found = {file: name_of.get(guess, guess) for file, guess in guesses(f"{root}-out").items()}
        if as_dataset:  # its images are known by their rows
            found = {Path(data.imgs[int(f.split("#")[1])][0]).name: g for f, g in found.items()}
        return {file: guess.partition(",")[0] for file, guess in found.items()}

    whole = predictions("whole", {name: name for name in names})
    for trial, spell in enumerate([str.upper, str.title, None]):
        kept = draw.sample(names, 2)
        ids = map(spell, kept) if spell else map(str, draw.sample(range(12), 2))
        changed = predictions(f"trial{trial}", dict(zip(kept, ids, strict=True)), trial == 0)
        assert len(changed) == 8 and changed.items() <= whole.items()


def test_a_gated_repository_says_to_log_in(monkeypatch):
    from huggingface_hub.errors import GatedRepoError

    def gated(*_, **__):
        raise GatedRepoError("401", response=SimpleNamespace(headers={}, request=None))

    monkeypatch.setattr("huggingface_hub.snapshot_download", gated)
    with pytest.raises(UserError, match=r"gated.*log in"):
        model_folder("some/model", ["*.json"])


def test_a_class_with_several_outputs_scores_their_log_sum_exp(vit):
    Path("outputs.txt").write_text("# two outputs each\nwarm: crimson, 0\ncool: 2-3\n")
    data, images = folders("a", {"warm": 0, "cool": 2}), torch.rand(4, 3, 16, 16)
    run = library.train_sft(data, f"hf:{vit}", class_outputs="outputs.txt", **QUICK)
    Path("outputs.txt").write_text("warm: 0\ncool: 1")  # the run keeps its own
    with pytest.raises(UserError, match="differ"):
        library.train_sft(data, out=run, resume=True, updates=2)
    glasses = library.load(run, "cpu", torch.float32)
    expected = load(f"hf:{vit}", [])(images).view(4, 2, 2).logsumexp(2).flip(1)
    assert glasses.classes == ["cool", "warm"]
    assert_close(glasses.compare(images)[0], expected)
    top1(run, folders("bb", {"warm": 1}), out="table")
    assert set(guesses("table").values()) <= {"warm", "cool"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a 0", "line 1"),
        ("a: 0\na: 1", "line 2"),
        ("a: 0-1\nb: 1-2", "both have output 1"),
        ("a: 0\nb: 1-3", "'1-3'"),
        ("a: 0\nb: beagle", "'beagle'"),
        ("a: 0", "'b'"),
    ],
)
def test_mistakes_in_class_outputs_are_named(text, cause):
    Path("outputs.txt").write_text(text)
    with pytest.raises(UserError, match=cause):
        top1((), folders("a", {"a": 0, "b": 1}, 1), perfect, class_outputs="outputs.txt")


NETS = """
import torch
from torch import nn

torch.manual_seed(0)
stages = [nn.Sequential(nn.Conv2d(n, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU()) for n in (3, 4, 4)]
model = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
flat = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 3))

def wrapped(images):
    return model(2 * images - 1)
"""


@pytest.mark.parametrize("name", ["model", "wrapped"])
@pytest.mark.parametrize("loss", ["", "--degrade noise --tile 16 --pixel-weight 0"])
def test_train_sft_backpropagates_through_a_files_module(colours, name, loss):
    Path("nets.py").write_text(NETS)
    flags = f"--data {colours} --editor restorer --init none --batch 2 {loss}"
    assert first_gradient("sft", flags, f"--classifier nets.py:{name}")[0].any()


def test_a_modules_stages_are_found_or_the_feature_loss_is_refused(ggl, refused, colours):
    Path("nets.py").write_text(NETS)
    maps = load("nets.py:model", [Class(c, c) for c in "abc"]).maps(torch.rand(1, 3, 16, 16), 4)
    assert [x.shape[2] for x in maps] == [8, 4, 2] and all(x.min() >= 0 for x in maps)
    command = f"train-sft --data {colours} --editor restorer --init none --updates 1 --tile 16"
    command += " --degrade noise --classifier nets.py:flat"
    assert "--feature-weight 0" in refused(command)
    ggl(command, "--feature-weight 0")
