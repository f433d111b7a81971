"""Glasses beside two rival editors, a small CNN and DDA, on the same images.

    python benchmarks/controls.py --train TRAIN --test TEST [--controls cnn dda]

Every control's settings are chosen on validation images, taken from TRAIN. For filters and
fine-tuning, use ggl evaluate --baselines.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from cnn import train_cnn
from dda import dda

from ggl.classifiers.classifier import Classifier
from ggl.config import DamageOptions, EvaluateConfig, SftConfig
from ggl.data.degrade import degrade_each
from ggl.data.loader import Loader
from ggl.diffusion.noise import Noise
from ggl.editors.editor import Context
from ggl.evaluation.folder import checked_ledger
from ggl.evaluation.plan import make_plan
from ggl.evaluation.report import report
from ggl.evaluation.scoring import Candidate, Scorer
from ggl.glasses.file import read_glasses
from ggl.glasses.gate import Gate
from ggl.priors.loading import load_prior
from ggl.runtime.console import say
from ggl.runtime.records import updated
from ggl.runtime.seeds import digest
from ggl.training.batches import Batches
from ggl.training.settings import resolve
from ggl.training.train import assemble

BATCH = 30
SELF_ENSEMBLE = Gate("fuse", 0.5)


class Job(NamedTuple):
    """What a training run on the same data has to learn and to choose from."""

    classifier: Classifier
    batch: Batches
    validation: Loader


@torch.no_grad()
def best_on_validation(job, candidates, count, policy=None):
    """The name of the most accurate of `candidates`, which are edits by name."""
    total = len(job.validation.data)
    count = min(count, total)
    batch = job.validation(i * total // count for i in range(count))
    batch = batch._replace(images=degrade_each(batch.images, ["all"], 0, batch.ids))

    def logits(edit):
        return torch.cat([job.classifier(edit(part)) for part in batch.parts(BATCH)])

    original, scores = logits(lambda part: part.images), {}
    for name, edit in candidates.items():
        combined = (policy or Gate()).combine(original, logits(edit))
        scores[name] = 100 * float((combined.argmax(1) == batch.labels).float().mean())
        say(f"validation, n = {count}: {name}: {scores[name]:.1f}%")
    return max(scores, key=scores.get)


def tuned_cnn(job, minutes, pilot_minutes):
    def trained(minutes, settings):
        cnn = train_cnn(job, minutes, *settings)
        return lambda batch: cnn(batch.images).clamp(0, 1)

    grid = [(1e-3, 0.5), (3e-3, 0.5), (1e-3, 1.0), (1e-3, 0.0)]  # learning rate, pixel share
    settings = best_on_validation(job, {each: trained(pilot_minutes, each) for each in grid}, 500)
    return f"CNN, {minutes:g} min", trained(minutes, settings)


def tuned_dda(job, prior):
    """The published start, scale and weight are for 256 px, so gentler ones get a try too."""
    run = partial(dda, load_prior(prior))
    grid = [(0.5, 4, 6.0), (0.2, 2, 1.0), (0.08, 2, 0.3)]
    pilots = {each: lambda batch, each=each: run(batch, *each, steps=8) for each in grid}
    settings = best_on_validation(job, pilots, 90, SELF_ENSEMBLE)
    return "DDA", lambda batch: run(batch, *settings)


def compare(arguments, scratch):
    glasses = read_glasses(arguments.glasses)
    settings = {"data": arguments.train, "classifier": arguments.glasses, "out": scratch}
    settings |= {"prior": glasses.config.prior, "degrade": "all", "validation_size": 1000}
    untrained = assemble(resolve(SftConfig, settings), scratch)
    classifier, held_out = untrained.objective.classifier, untrained.validate.args[0].loader
    job, device = Job(classifier, untrained.batch, held_out), held_out.device

    config = updated(EvaluateConfig(base=False), {"data": arguments.test, "limit": arguments.limit})
    plan = make_plan([arguments.glasses], config)
    loader = Loader(plan.test, held_out.size, plan.positions, device)
    scorer = Scorer(loader, BATCH, DamageOptions(), 0, scratch / "chunks", 0, untrained.compiler)
    outcomes = {}

    def add(name, edit, gate=None):
        def score(batch):
            edited = edit(batch)
            return edited, classifier(edited)

        key = digest(name) if outcomes else 0
        scorer.run(Candidate(name, key, lambda: score, gate or Gate()))
        outcomes[name] = scorer.outcome(key, gate or Gate())

    def edit_by(editor):
        return lambda batch: editor.edit(batch.images, Context(Noise(0, batch.ids)))

    add("original", lambda batch: batch.images, Gate("never"))
    for run in [arguments.glasses, *arguments.runs]:
        file = read_glasses(run)
        add(Path(run).name, edit_by(file.editor(device, classifier.dtype)), file.gate)
    if "base" in arguments.controls:
        add("untuned prior", edit_by(untrained.objective.editor))
    if "cnn" in arguments.controls:
        add(*tuned_cnn(job, arguments.cnn_minutes, arguments.pilot_minutes))
    if "dda" in arguments.controls:
        add(*tuned_dda(job, glasses.config.prior), SELF_ENSEMBLE)
    context = {"data": str(arguments.test), "classifier": plan.spec.name, "degrade": ()}
    context |= {"size": loader.size, "device": device, "dtype": classifier.dtype}
    arguments.out.mkdir(parents=True, exist_ok=True)
    report(checked_ledger(arguments.out, config), plan, outcomes, {}, {}, context)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", required=True)
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--glasses", default="cifar10-c", help="their classifier is the judge")
    parser.add_argument("--runs", nargs="*", default=[], help="other runs, such as the paper's")
    kinds = ["base", "cnn", "dda"]
    parser.add_argument("--controls", nargs="*", choices=kinds, default=kinds)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--cnn-minutes", type=float, default=20)
    parser.add_argument("--pilot-minutes", type=float, default=0.5)
    parser.add_argument("--out", type=Path, default=Path("results/controls"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compare(arguments, Path(scratch))
