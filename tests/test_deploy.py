"""Glasses outside ggl: as an ONNX file, as one graph, and as a module among others."""

import csv
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from tiny import assert_close
from torchvision.transforms.functional import normalize

import ggl as library
from ggl.classifiers.backbones import transformers_classifier
from ggl.cli import main
from ggl.data.dataset import as_pixels, image_tensor
from ggl.editors.tiled import Tiled
from ggl.glasses import onnx_graph
from ggl.glasses.file import read_glasses
from ggl.glasses.gate import Gate
from ggl.runtime.hub import ASSETS

EXAMPLE = Path(__file__).parents[1] / "examples/onnx_pipeline.py"


def loaded(run="photos", **options):
    return library.load(run, "cpu", torch.float32, **options)


def assert_edits_alike(path, glasses, shapes):
    session = onnxruntime.InferenceSession(path)
    for count, height, width in shapes:
        images = torch.rand(count, 3, height, width) * torch.linspace(0.2, 1, width)
        edited = glasses(images)
        assert not torch.equal(edited, images)
        assert (
            np.abs(session.run(None, {"images": images.numpy()})[0] - edited.numpy()).max() < 1e-4
        )


def small_classifier():
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 4, 8, 8), torch.nn.Flatten(), torch.nn.Linear(4 * 28 * 28, 5)
    layers[-1].bias.data[3] += 1  # one class leads, so its score tells the policies apart
    return torch.nn.Sequential(*layers).eval()


def test_the_photos_glasses_as_onnx_and_the_example_that_uses_them():
    """One test, since an export is slow."""
    assert main(["export", "photos", "--out", "."]) == 0
    shapes = [(1, 1, 1), (3, 15, 33), (1, 448, 16), (2, 449, 20), (1, 17, 865), (1, 470, 455)]
    assert_edits_alike("glasses.onnx", loaded(), shapes)
    assert sys.prefix.encode() not in Path("glasses.onnx").read_bytes()
    model, stored = onnx.load("glasses.onnx"), read_glasses("photos")
    about = {entry.key: entry.value for entry in model.metadata_props}
    assert Gate(about["policy"], float(about["policy_value"])) == stored.gate

    classifier = small_classifier()
    torch.onnx.export(classifier, (torch.rand(1, 3, 224, 224),), "classifier.onnx", verbose=False)
    # Square, since ggl would square another shape first, and so resize it twice.
    photo = image_tensor(Image.open(ASSETS / "anchors.jpg").resize((300, 300)))
    Image.fromarray(as_pixels(0.4 + 0.15 * photo)).save("photo.png")
    assert len(EXAMPLE.read_text().splitlines()) < 30
    tops = set()
    for gate in (Gate("gate", 0.1), Gate("gate", 0.99), Gate("fuse", 0.65)):
        onnx.helper.set_model_props(model, {"policy": gate.kind, "policy_value": str(gate.value)})
        onnx.save(model, "gated.onnx")
        words = [sys.executable, EXAMPLE, "gated.onnx", "classifier.onnx", "photo.png"]
        answer, top = subprocess.check_output(words).split()
        replace(stored, gate=gate).save(Path("gated.safetensors"))
        wrapped = loaded("gated.safetensors").wrap(lambda x: classifier(at_224(x)))
        wanted = wrapped(Image.open("photo.png"))[0]
        assert int(answer) == wanted.argmax() and abs(float(top) - wanted.max()) < 2e-5
        tops.add(float(top))
    assert len(tops) == 3 and np.diff(sorted(tops)).min() > 1e-4


def at_224(images):
    return torch.nn.functional.interpolate(images, 224, mode="bilinear", antialias=True)


@pytest.mark.parametrize("tiles", ["", "--tile 32"])
def test_a_pixel_denoiser_as_onnx(ggl, small, tiles):
    ggl("train-rl", small, tiles, "--updates 1 --warmup 0 --policy always --out run")
    ggl("export run --format onnx --out here")
    assert_edits_alike("here/glasses.onnx", loaded("run"), [(1, 16, 16), (2, 9, 70), (1, 45, 33)])


def test_a_wrong_graph_is_not_written(refused, monkeypatch):
    identity = onnx_graph._MODEL.format(opset=18, body="raw = Identity(images)")
    monkeypatch.setattr(onnx_graph, "onnx_model", lambda _: onnx.parser.parse_model(identity))
    assert "nothing was written" in refused("export photos --out g.onnx")
    assert not Path("g.onnx").exists()


def test_what_onnx_cannot_hold_is_refused(ggl, refused, small):
    ggl("train-sft", small, "--recipe paper --updates 1 --out paper")
    assert "--format lora" in refused("export paper --out g.onnx")
    assert "--format" in refused("export paper --out g.onnx --format lora")
    with pytest.raises(library.UserError, match="noise"):
        torch.export.export(loaded("paper"), (torch.rand(1, 3, 16, 16),))
    replace(read_glasses("photos"), gate=Gate("never")).save(Path("off.safetensors"))
    assert "--policy always" in refused("export off.safetensors --out g.onnx")


@pytest.mark.parametrize("shape", [(2, 3, 20, 33), (1, 3, 16, 460)])
def test_the_module_is_one_graph(shape):
    glasses, (example, images) = loaded(), torch.rand(2, *shape)
    assert_close(torch.export.export(glasses, (example,)).module()(images), glasses(images))
    torch.compiler.reset()
    assert_close(torch.compile(glasses, fullgraph=True, backend="eager")(images), glasses(images))


def test_the_module_follows_to_and_pickles():
    glasses, images = loaded(), torch.rand(2, 3, 32, 32)
    full, model = glasses(images), torch.nn.Sequential(glasses)
    half = model.to(torch.bfloat16)(images)
    assert torch.equal(half, library.load("photos", "cpu", torch.bfloat16)(images))
    assert not torch.equal(half, full) and not model.state_dict()
    assert torch.equal(pickle.loads(pickle.dumps(model))(images), half)
    assert torch.equal(model.float()(images), full)


def test_frames_are_edited_as_their_pictures_are():
    glasses, frames = loaded(), as_pixels(torch.rand(2, 3, 20, 30))
    kept, wanted = frames.copy(), np.stack(glasses([Image.fromarray(x) for x in frames]))
    assert np.array_equal(glasses(frames), wanted) and np.array_equal(frames, kept)
    assert np.array_equal(glasses(frames[0, ::-1]), glasses(frames[0, ::-1].copy()))
    assert glasses(frames[:0]).shape == (0, 20, 30, 3)
    with pytest.raises(library.UserError, match="uint8"):
        glasses(frames / 255)


def test_a_wrapped_classifier_answers_as_it_was_scored(colours):
    mine = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(3))
    paths = sorted((colours / "test").glob("*/*"))
    mine(torch.rand(1, 3, *Image.open(paths[0]).size))
    mine[1].weight.data -= (
        mine[1].weight.data.view(3, 3, -1).mean(2).repeat_interleave(mine[1].in_features // 3, 1)
    )
    mine[1].bias.data.zero_()  # so that it answers to the grain, which the edit changes
    exact = {"precision": "fp32", "device": "cpu"}
    run = library.train_sft(colours, mine, editor="restorer", updates=1, policy="fuse", **exact)
    library.evaluate(run, colours, mine, out="table", **exact)
    table = csv.DictReader(Path("table/predictions.csv").read_text().splitlines())
    scored = [row["prediction"] for row in table if row["row"] == run.name]
    answers = loaded(run).wrap(mine)([Image.open(path) for path in paths]).argmax(1)
    assert scored == [loaded(run).classes[answer] for answer in answers] and len(set(scored)) > 1


def test_a_restorers_tiles_are_few_and_cover_the_photo():
    editor = loaded().editor
    assert isinstance(editor, Tiled)
    for length in (1, 448, 449, 864, 865, 1280, 3000, 8191):
        side = editor.sides(length, 1)[0]
        starts = [side.start(index) for index in range(side.tiles)]
        assert starts[0] == 0 and starts[-1] + side.tile == length and side.tile <= 448
        assert all(side.tile - step >= 32 for step in np.diff(starts))
        assert side.tiles * side.tile < 1.15 * length


def test_a_wrapped_head_keeps_its_order_and_a_wrapped_module_moves(ggl, small, vit):
    ggl("train-sft", small, f"--classifier hf:{vit} --updates 1 --policy never --out run")
    images, wrapped = torch.rand(2, 3, 16, 16), loaded("run").wrap(f"hf:{vit}")
    bare = transformers_classifier(str(vit))
    wanted = bare.run(bare.network, normalize(images, bare.input.mean, bare.input.std))
    assert_close(wrapped(images), wanted)
    assert not torch.allclose(loaded("run").classify(images), wanted)
    assert wrapped.classes[0] == bare.network.config.id2label[0]

    mine = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 3))
    model = loaded("run").wrap(mine).to(torch.bfloat16)
    assert mine[1].weight.dtype == torch.bfloat16
    assert_close(model(images), mine(images.bfloat16()).float(), 0.02)
