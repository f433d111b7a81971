"""PPO against the user's own functions, and the maths of its rollouts."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import first_gradient
from tiny import assert_close

import ggl as library
from ggl.classifiers import functions
from ggl.classifiers.classifier import load_classifier
from ggl.classifiers.outputs import Outputs
from ggl.classifiers.spec import ClassifierSpec
from ggl.data.listing import Class
from ggl.diffusion.noise import Noise
from ggl.editors.diffusion import DiffusionEditor
from ggl.editors.editor import Whole
from ggl.editors.gains import Gains, details
from ggl.glasses.file import read_glasses
from ggl.training import ppo
from ggl.training.subspace import Subspace

EXAMPLES = Path(__file__).parents[1] / "examples"
BOX = """
import numpy as np

def count(images):
    with open("queries", "a") as file:
        file.write("." * len(images))
    assert not images.requires_grad
    return len(open("queries").read())

def scores(images):
    count(images)
    return 8 * images.mean((2, 3)).flip(1).numpy()  # blue, green, red

def names(images):
    return np.array(["blue", "green", "red"])[scores(images).argmax(1)]

def vivid(edited, originals, labels):
    count(edited)
    return edited.std((2, 3)).mean(1)

def raises(edited, originals, labels):
    return 1 / (count(edited) < 40) * edited.mean((1, 2, 3))

def nan(edited, originals, labels):
    return edited.mean((1, 2, 3)) * (1 if count(edited) < 40 else float("nan"))

def misshapen(edited, originals, labels):
    return edited.mean((1, 2, 3) if count(edited) < 40 else (2, 3))
"""


@pytest.fixture
def box(colours, ddpm):
    Path("box.py").write_text(BOX)
    return f"--data {colours} --prior {ddpm} --batch 4 --rank 2 --precision fp32 --device cpu"


@pytest.mark.parametrize("flags", ["", "--reward box.py:vivid", "--group 1", "--degrade noise"])
def test_every_query_is_counted_and_the_budget_holds(ggl, box, metrics, flags):
    ggl("train-rl", box, flags, "--classifier box.py:scores --queries 150 --out run")
    assert 110 < metrics("run", "queries")[-1] == len(Path("queries").read_text()) <= 150
    assert Path("run/adapter.safetensors").exists()


def test_a_budget_too_small_for_a_round_is_refused(refused, box):
    assert "--queries" in refused("train-rl", box, "--classifier box.py:scores --queries 10")


@pytest.mark.parametrize(
    ("function", "cause"),
    [("raises", "ZeroDivisionError"), ("nan", "NaN"), ("misshapen", "[16, 3]")],
)
def test_a_failing_function_stops_the_run_and_loses_nothing(
    ggl, refused, box, metrics, function, cause
):
    flags = f"--classifier box.py:scores --reward box.py:{function} --updates 4 --validations 1"
    assert cause in refused("train-rl", box, flags, "--out run")
    Path("box.py").write_text(BOX.replace("< 40", "> 0"))
    ggl("train-rl --out run --resume")
    ggl("train-rl", box, flags, "--out whole")
    assert metrics("run", "reward") == metrics("whole", "reward")


def test_a_label_only_classifier_trains_and_evaluates(ggl, refused, box, rows):
    ggl("train-rl", box, "--classifier box.py:names --degrade colour --updates 2 --out run")
    assert "never trusted" in refused("evaluate run")
    ggl("evaluate run --classifier box.py:names --degrade noise --out table")
    assert rows("table")["original"]["top1"] == 100
    assert "train-rl" in refused("train-sft", box, "--classifier box.py:names")


def test_probabilities_and_labels_become_logits():
    def logits(answer, ids=("cat", "dog")):
        spec = ClassifierSpec("own:f", [Class(i, None) for i in ids])
        return functions.as_logits(np.array(answer), 2, Outputs(spec))

    assert_close(logits([[0.2, 0.8], [0.5, 0.5]]).exp(), torch.tensor([[0.2, 0.8], [0.5, 0.5]]))
    assert logits([[2.0, -1], [0, 3]]).tolist() == [[2, -1], [0, 3]]
    assert logits(["dog", "cat"]).argmax(1).tolist() == logits([1, 0]).argmax(1).tolist() == [1, 0]
    assert logits([7, 3], ids=("3", "7")).argmax(1).tolist() == [1, 0]
    with pytest.raises(library.UserError, match="bird"):
        logits(["bird", "cat"])


def test_the_jpeg_reward_makes_files_smaller(ggl, small, metrics):
    reward = f"--reward {EXAMPLES / 'jpeg_reward.py'}:compressibility"
    ggl("train-rl", small, reward, "--updates 12 --validations 6 --lr 1e-2 --out run")
    first, *_, last = metrics("run", "validation_reward")
    assert last > first + 0.02


def test_the_scikit_learn_example_reads_digits():
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.tensor(digits.images[:50, None] / 16).float().repeat(1, 3, 1, 1)
    images = torch.nn.functional.pad(torch.nn.functional.interpolate(images, 20), [4] * 4)
    for name in ("probabilities", "label_only"):
        classes = [Class(str(digit), None) for digit in range(10)]
        spec = ClassifierSpec(f"{EXAMPLES}/sklearn_digits.py:{name}", classes)
        classify = load_classifier(spec, torch.device("cpu"), torch.float32)
        assert (classify(images).argmax(1).numpy() == digits.target[:50]).mean() > 0.9


def test_rollouts_are_opposite_pairs_with_an_exact_gaussian_density():
    edited, originals = torch.rand(2, 2, 3, 16, 16)
    space = Subspace.around(edited, originals, 0.3)
    tried = space.draw(edited, 2000, Noise(0, [1, 2]))
    assert_close(tried[0] + tried[1000], 2 * edited)
    moves = space.coordinates(tried - edited)
    assert_close(moves.std(0), space.std, 0.06)
    assert_close(moves.norm(dim=2), (tried - edited).flatten(2).norm(dim=2))  # none of it is lost
    normal = torch.distributions.Normal(space.coordinates(edited), space.std)
    taken = space.coordinates(tried)
    assert_close(space.log_prob(edited, taken), normal.log_prob(taken).mean(2).flatten())
    other = torch.distributions.Normal(space.coordinates(originals), space.std)
    expected = torch.distributions.kl_divergence(normal, other).mean(1)
    assert_close(space.divergence(edited, originals), expected)


def test_a_flat_image_can_still_be_explored():
    flat = torch.full((1, 3, 8, 8), 0.5)
    space = Subspace.around(flat, flat, 0.3)
    assert (
        space.log_prob(flat, space.coordinates(space.draw(flat, 2, Noise(0, [0])))).isfinite().all()
    )


def test_the_detail_gains_start_as_the_identity_and_can_undo_and_sharpen():
    gains, images, change = Gains(detail=True), torch.rand(2, 3, 16, 16), torch.randn(2, 3, 16, 16)
    assert torch.equal(gains.adjust(images, change, Whole.of(images)), change)
    gains.detail.data[0] = 100
    assert not gains.adjust(images, change, Whole.of(images)).any()
    gains.detail.data[-1] = 0.1
    sharpening = gains.adjust(images, change, Whole.of(images))
    assert (
        torch.cosine_similarity(sharpening.flatten(1), details(images)[-1].flatten(1)).min() > 0.999
    )


@pytest.mark.parametrize("limit", [5.0, 0.5])
@pytest.mark.parametrize("flags", ["", "--recipe paper --steps 10", "--degrade all --steps 2"])
def test_one_pass_gives_the_gradient_of_a_replay(small, flags, limit, monkeypatch):
    monkeypatch.setattr(ppo, "ADVANTAGE_LIMIT", limit)
    one_pass, _ = first_gradient("rl", small, flags)
    twice, _ = first_gradient("rl", small, flags, "--ppo-epochs 2")  # with no step between
    assert_close(one_pass, twice / 2, 2e-3)


def test_one_pass_gives_the_gradient_of_a_replay_under_guidance(latent):
    one_pass, _ = first_gradient("rl", latent, "--steps 5 --prompt crab")
    twice, _ = first_gradient("rl", latent, "--steps 5 --prompt crab --ppo-epochs 2")
    assert_close(one_pass, twice / 2, 2e-3)


def test_rewards_alone_teach_more_contrast_and_the_anchor_holds_it_back(ggl, box):
    flags = "--classifier box.py:scores --reward box.py:vivid --updates 12 --validations 1"
    images, spreads = 0.4 + 0.2 * torch.rand(4, 3, 16, 16), []
    for run, weight in (("free", 0), ("anchored", 10)):
        ggl("train-rl", box, flags, f"--kl-weight {weight} --out {run}")
        spreads.append(library.load(run, "cpu", policy="always")(images).std())
    assert spreads[0] > 1.5 * spreads[1]


def test_clean_images_teach_a_black_box_run_too(small):
    gradients = [
        first_gradient("rl", small, f"--degrade contrast --pixel-weight {weight}")[0]
        for weight in (0, 5)
    ]
    flags = "--degrade contrast --label-weight 0 --feature-weight 0"
    pixels_alone, _ = first_gradient("sft", small, flags)
    assert_close((gradients[1] - gradients[0])[: len(pixels_alone)], pixels_alone, 1e-3)


@pytest.mark.parametrize("order", [("sft", "rl"), ("rl", "sft")])
def test_init_continues_from_other_glasses(ggl, small, colours, order):
    ggl(f"train-{order[0]}", small, "--updates 3 --lr 0.05 --out first")
    ggl(f"train-{order[1]} --data {colours} --init first --updates 1 --lr 1e-9 --out second")
    images = torch.rand(2, 3, 16, 16)
    assert_close(
        *(
            library.load(run, "cpu", torch.float32, policy="always")(images)
            for run in ("second", "first")
        )
    )
    assert read_glasses("second").classifier.same_as(read_glasses("first").classifier)
    Path("first").rename("gone")
    ggl("train-" + order[1], "--out second --resume --updates 2")
    assert json.loads(Path("second/config.json").read_text())["options"]["updates"] == 2


@pytest.mark.parametrize("trainer", ["sft", "rl"])
def test_the_oracle_fades_to_nothing_and_never_reaches_a_test(ggl, latent, trainer, monkeypatch):
    scales, eps_fn = [], DiffusionEditor.eps_fn

    def spy(self, count, context):
        scales.append(context.guidance if context.prompts else 0)
        return eps_fn(self, count, context)

    monkeypatch.setattr(DiffusionEditor, "eps_fn", spy)
    flags = "--prompt oracle --anneal --guidance 4 --steps 3 --updates 5 --validations 1"
    ggl(f"train-{trainer}", latent, flags, "--out run")
    ggl("evaluate run")
    assert list(dict.fromkeys(scales)) == pytest.approx([4, 3, 2, 1, 0])
    assert scales == sorted(scales, reverse=True)
