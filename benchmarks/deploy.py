"""Time the photos glasses through Python, ONNX and the command. Run it on an idle machine.

python benchmarks/deploy.py [--only pass sizes command] [--against CHECKOUT]
python benchmarks/deploy.py --only accuracy --data photos-c5

--against also times the command of another checkout on 12 megapixels.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
from PIL import Image
from timm.data import ImageNetInfo
from torchvision.transforms.functional import normalize

import ggl
from ggl.classifiers.backbones import timm_network
from ggl.data.dataset import image_tensor
from ggl.runtime import devices
from ggl.runtime.hub import ASSETS

SIZES = {"224 px": (224, 224), "720p": (1280, 720), "12 MP": (4000, 3000), "48 MP": (8000, 6000)}
# The command, which also prints how long it spent in the network.
CLOCKED = """
import os, sys, time
from ggl.cli import HUGE_PAGES, main
os.environ.update(HUGE_PAGES)
from ggl.nets.restorer import RestorerNet
forward, spent = RestorerNet.forward, []
def clocked(*arguments):
    started = time.perf_counter()
    result = forward(*arguments)
    spent.append(time.perf_counter() - started)
    return result
RestorerNet.forward = clocked
assert not main(sys.argv[1:])
print(sum(spent))
"""


def photo(size, seed=0):
    """With grain, so that it is as hard to compress as a real one."""
    pixels = np.asarray(Image.open(ASSETS / "anchors.jpg").resize(size))
    grain = np.random.default_rng(seed).integers(8, size=pixels.shape, dtype=np.uint8)
    return Image.fromarray(np.maximum(pixels, grain) - grain)


def seconds(work, repeats):
    times = []
    for _ in range(repeats + (repeats > 1)):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[-repeats:])


@torch.no_grad()
def against_a_pass(flags):
    for dtype in {torch.float32, devices.pick_dtype(torch.device("cpu"))}:
        glasses, resnet = ggl.load("photos", "cpu", dtype), timm.create_model("resnet50").eval()
        resnet.to(dtype, memory_format=torch.channels_last)
        for batch in (1, 16):
            images = torch.rand(batch, 3, 224, 224).to(memory_format=torch.channels_last)
            ours = 1e3 * seconds(partial(glasses, images), 5) / batch
            theirs = 1e3 * seconds(partial(resnet, images.to(dtype)), 5) / batch
            print(f"{dtype}, batch {batch}: {ours:.1f} ms an image; ResNet-50 {theirs:.1f} ms")


@cache
def onnx_session():
    subprocess.run([sys.executable, "-m", "ggl", "export", "photos", "--out", "."], check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession("glasses.onnx", options)


@torch.no_grad()
def accuracy(flags):
    """Of the plain edit by PyTorch and by ONNX, on 224 px photos in WordNet folders."""
    glasses, wordnet = ggl.load("photos", "cpu", torch.float32), ImageNetInfo().label_names()
    resnet = timm_network("timm/resnet50.a1_in1k", None, keep_head=True)
    paths, right, gap = sorted(flags.data.rglob("*.JPEG")), 0, 0
    for path in paths:
        image = image_tensor(Image.open(path).convert("RGB"))[None]
        (by_onnx,) = onnx_session().run(None, {"images": image.numpy()})
        edits = torch.cat([glasses(image), torch.from_numpy(by_onnx)])
        logits = resnet.network.eval()(normalize(edits, resnet.input.mean, resnet.input.std))
        right += logits.argmax(1) == wordnet.index(path.parent.name)
        gap = max(gap, float(255 * edits.diff(dim=0).abs().max()))
    print(f"of {len(paths)}, PyTorch and ONNX get {right.tolist()} right; gap {gap:.2g}/255")


def by_size(flags):
    glasses, session = ggl.load("photos", "cpu"), onnx_session()
    for name in (name for name in flags.sizes if name != "48 MP"):
        frame, repeats = np.asarray(photo(SIZES[name])), 1 if name == "12 MP" else 5
        feed = {"images": frame.transpose(2, 0, 1)[None] / np.float32(255)}
        python = seconds(partial(glasses, frame), repeats)
        onnx = seconds(partial(session.run, None, feed), repeats)
        print(f"{name}: Python {python:.3f} s; ONNX {onnx:.3f} s")


def command(name, images, checkout=None):
    """A process inherits its parent's peak memory, so a small one in between starts it."""
    runner = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); "
    runner += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    start = ["-m", "ggl"] if checkout else ["-c", CLOCKED]
    words = [sys.executable, *start, "edit", "photos", images, "--device", "cpu", "--out", name]
    environment = os.environ | ({"PYTHONPATH": str(checkout)} if checkout else {})
    started = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", runner, *words], env=environment)
    spent, (*_, network, peak) = time.perf_counter() - started, output.split()
    share = "" if checkout else f", {float(network) / spent:.0%} in the network"
    print(f"ggl edit, {name}: {spent:.1f} s, {int(peak) / 1024:.0f} MiB{share}")


def commands(flags):
    os.mkdir("small")
    for index in range(flags.files):
        photo(SIZES["224 px"], index).save(f"small/{index}.jpg", quality=90)
    command(f"{flags.files:,} files at 224 px", "small")
    for name in flags.sizes:
        photo(SIZES[name]).save(f"{name}.jpg", quality=90)
        command(name, f"{name}.jpg")
    if flags.against:
        command("12 MP, by the other checkout", "12 MP.jpg", flags.against)


PARTS = {"pass": against_a_pass, "sizes": by_size, "command": commands, "accuracy": accuracy}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS)[:3])
    parser.add_argument("--data", type=lambda path: Path(path).resolve(), help="for accuracy")
    parser.add_argument("--against", type=lambda path: Path(path).resolve())
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--files", type=int, default=1000)
    flags = parser.parse_args()
    devices.keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for part in flags.only:
            PARTS[part](flags)
        os.chdir(Path(__file__).parent)
