import shutil
from functools import partial

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from tiny import COLOURS, assert_close

from ggl import UserError
from ggl.classifiers.classifier import load_classifier
from ggl.classifiers.probe import fit_head
from ggl.classifiers.spec import ClassifierSpec
from ggl.data.listing import Class
from ggl.training.queries import Queries
from ggl.training.rewards import Reward, class_score

CLASSES = [Class(name, name) for name in COLOURS]
IMAGENET = [Class("n04008634", "missile"), Class("n03773504", "missile"), Class("x", "goldfish")]
PROMPTS = [f"An image of {name}" for name in COLOURS]
MEAN, STD = torch.tensor([[0.48, 0.45, 0.4], [0.27, 0.26, 0.28]]).view(2, 3, 1, 1)


def load(name, classes=CLASSES):
    return load_classifier(ClassifierSpec(name, classes), torch.device("cpu"), torch.float32)


def test_clip_matches_transformers_after_the_papers_resize(clip):
    images = torch.rand(2, 3, 40, 40)
    tokens = transformers.CLIPTokenizer.from_pretrained(clip)(
        PROMPTS, padding=True, return_tensors="pt"
    )
    pixels = (F.interpolate(images, 16, mode="bicubic") - MEAN) / STD
    expected = transformers.CLIPModel.from_pretrained(clip)(**tokens, pixel_values=pixels)
    classifier = load(f"clip:{clip}")
    classifier.antialias = False  # as under the paper's recipe
    assert_close(classifier(images), expected.logits_per_image)


def test_siglip_matches_transformers_with_its_bias_and_padding(siglip):
    images = torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8)
    inputs = transformers.AutoProcessor.from_pretrained(siglip)(
        text=PROMPTS, images=list(images), padding="max_length", max_length=64, return_tensors="pt"
    )
    expected = transformers.SiglipModel.from_pretrained(siglip)(**inputs).logits_per_image
    assert_close(load(f"clip:{siglip}")(images / 255), expected)


def test_a_hub_repository_without_safetensors_is_left_to_transformers(clip, tmp_path, monkeypatch):
    snapshot = shutil.copytree(clip, tmp_path / "main", ignore=lambda *_: ["model.safetensors"])
    auto = transformers.AutoModelForZeroShotImageClassification
    asked, from_pretrained = [], auto.from_pretrained

    def converted(name, **options):
        asked.append((name, options["use_safetensors"]))
        return from_pretrained(clip, **options)

    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: snapshot)
    monkeypatch.setattr(auto, "from_pretrained", converted)
    load("clip:old/clip")
    assert asked == [("old/clip", True)]


def test_open_clip_matches_the_library_with_quick_gelu(open_clip_model):
    import open_clip

    model, images = open_clip.create_model(f"local-dir:{open_clip_model}"), torch.rand(2, 3, 16, 16)
    expected, _ = model.eval().get_logits((images - 0.4) / 0.3, open_clip.tokenize(PROMPTS))
    classifier = load(f"open_clip:{open_clip_model}")
    assert_close(classifier(images), expected)
    assert any(type(module).__name__ == "QuickGELU" for module in classifier.network.modules())


def test_a_transformers_head_is_matched_by_name_and_keeps_its_other_outputs(vit):
    images = torch.rand(2, 3, 16, 16)
    model = transformers.AutoModelForImageClassification.from_pretrained(vit)
    assert_close(load(f"hf:{vit}")(images), model((images - MEAN) / STD).logits[:, [1, 2, 3, 0]])
    with pytest.raises(UserError, match="no output for class 'pink'"):
        load(f"hf:{vit}", [Class("pink", "pink")])


def test_an_imagenet_head_is_matched_by_wordnet_id(resnet):
    model, images = timm.create_model("test_resnet").eval(), torch.rand(2, 3, 32, 32)
    model.load_state_dict(load_file(resnet / "model.safetensors"))
    logits = load(f"timm:{resnet}", IMAGENET)(images)
    assert logits.shape == (2, 1000)
    assert_close(logits[:, :3], model((images - 0.5) / 0.25)[:, [744, 657, 1]])


@pytest.mark.parametrize(
    ("pattern", "model"),
    [
        ("clip:{}", "clip"),
        ("clip:{}", "siglip"),
        ("open_clip:{}", "open_clip_model"),
        ("hf:{}", "vit"),
        ("timm:{}", "resnet"),
        ("probe:{}@24", "vit"),
        ("probe:{}@24", "resnet"),
        ("probe:{}", "clip"),
        ("probe:{}", "siglip"),
        ("probe:{}@24", "siglip"),
    ],
)
def test_gradients_reach_the_image_and_no_weight(pattern, model, request):
    name = pattern.format(request.getfixturevalue(model))
    classifier = load(name, IMAGENET if name.startswith("timm") else CLASSES)
    images = torch.rand(1, 3, 20, 20, requires_grad=True)
    if name.startswith("probe"):
        classifier.set_head(torch.randn(3, classifier.features(images).shape[1]))
    classifier(images)[0, 0].backward()
    step = 0.01 * images.grad / images.grad.norm()
    slope = (classifier(images + step) - classifier(images - step))[0, 0].item() / 0.02
    assert slope == pytest.approx(images.grad.norm().item(), rel=0.05)
    assert all(parameter.grad is None for parameter in classifier.network.parameters())


def test_a_head_without_weights_is_refused_and_not_left_random(vit, tmp_path):
    folder = shutil.copytree(vit, tmp_path / "headless")
    tensors = load_file(vit / "model.safetensors")
    del tensors["classifier.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match=r"lacks tensor classifier\.weight"):
        load(f"hf:{folder}")


def test_the_probe_finds_the_best_boundary():
    labels = torch.arange(4000) % 2
    features = 50 + 10 * (torch.randn(4000, 2) + labels[:, None] * torch.tensor([2.0, 0.0]))
    head = fit_head(features, labels, 2)
    slope = head["weight"][1] - head["weight"][0]
    assert slope.tolist() == pytest.approx([0.2, 0], abs=0.02)
    assert (head["bias"][0] - head["bias"][1]) / slope[0] == pytest.approx(60, abs=5)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("logit", 1.0), ("margin", -2.0), ("probability", 0.1142), ("log-prob", -2.1698)],
)
def test_class_scores(kind, expected):
    score = class_score(kind, torch.tensor([[3.0, 1.0, 0.0]]), torch.tensor([1]))
    assert score.item() == pytest.approx(expected, abs=1e-4)


def test_the_reward_is_the_change_less_lpips_and_is_clamped(monkeypatch):
    import lpips

    def seeded(**options):  # AlexNet itself is a download
        torch.manual_seed(0)
        return build(pnet_rand=True, **options)

    build = lpips.LPIPS
    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", partial(torch.load, weights_only=False))
        network = seeded(net="alex", verbose=False)
    monkeypatch.setattr(lpips, "LPIPS", seeded)
    edited, originals, labels = (
        torch.rand(2, 3, 64, 64),
        torch.rand(2, 3, 64, 64),
        torch.tensor([0, 1]),
    )

    def reward(gain, weight):
        return Reward("logit", lambda x: gain * x[:, :, 0, 0], weight, "cpu", Queries())(
            edited, originals, labels
        )

    change = (edited - originals)[[0, 1], labels, 0, 0]
    distance = network(2 * edited - 1, 2 * originals - 1).flatten()
    assert_close(reward(1, 0.5), change - 3 * distance)
    monkeypatch.delattr(lpips, "LPIPS")  # weight 0 must load nothing
    assert torch.equal(reward(1e6, 0), 10 * change.sign())
    with pytest.raises(UserError, match="not a number"):
        reward(torch.nan, 0)
