"""The rows of an evaluation, each ready to be scored, with what results.json says about it."""

import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path

from torch import Tensor

from ggl.classifiers.answers import with_answers
from ggl.classifiers.classifier import Classifier
from ggl.config import SMALL_IMAGE
from ggl.data.dataset import Batch, Dataset
from ggl.data.loader import Loader
from ggl.diffusion.noise import Noise
from ggl.editors.building import timesteps
from ggl.editors.choice import load_size
from ggl.editors.configs import described
from ggl.editors.editor import Context
from ggl.evaluation.baselines import tuned_baselines
from ggl.evaluation.lessons import Lessons
from ggl.evaluation.plan import Plan
from ggl.evaluation.scoring import Candidate, Score, Scorer
from ggl.evaluation.verdicts import Row
from ggl.glasses.file import GlassesFile, read_glasses
from ggl.glasses.gate import Gate
from ggl.runtime import runs
from ggl.runtime.hub import model_version
from ggl.runtime.seeds import digest


def fingerprint(tensors: dict[str, Tensor]) -> int:
    return digest(*(tensors[name].float().numpy().tobytes() for name in sorted(tensors)))


def key_of(row: GlassesFile) -> int:
    settings = repr(row.config), str(row.gate), model_version(getattr(row.config, "prior", ""))
    return digest(*settings, fingerprint(row.lora), fingerprint(row.weights))


def _unedited(classify: Callable[[Tensor], Tensor]) -> Score:
    return lambda batch: (batch.images, classify(batch.images))


def _edited(row: GlassesFile, names: list[str], classifier: Classifier, scorer: Scorer) -> Score:
    """Edit and classify. Under auto, the second batch shows whether compiling would pay."""
    compiler, calls = scorer.compiler, count(1)
    editor = row.editor(scorer.loader.device, classifier.dtype)
    if is_compiled := compiler.pays(0):
        editor.compile_networks(compiler)

    def score(batch: Batch) -> tuple[Tensor, Tensor]:
        started = time.perf_counter()
        prompts = [names[label] for label in batch.labels.tolist()] if names else None
        edited = editor.edit(batch.images, Context(Noise(scorer.seed, batch.ids), prompts))
        seconds = (time.perf_counter() - started) * len(scorer.loader.data) / len(batch.ids)
        if next(calls) == 2 and not is_compiled and compiler.pays(seconds):
            editor.compile_networks(compiler)
        return edited, classifier(edited)

    return score


def candidates(
    plan: Plan, classifier: Classifier, scorer: Scorer
) -> Iterator[tuple[Candidate, Row]]:
    """The classifier alone, then each row of glasses."""
    yield Candidate("original", 0, partial(_unedited, classifier), Gate("never")), {}
    for name, row in plan.rows.items():
        load = partial(_edited, row, plan.oracle_prompts, classifier, scorer)
        note: Row = {"edit": described(row.config), "timesteps": timesteps(row.config)}
        note |= {"leaks_label": bool(plan.oracle_prompts), "policy": str(row.gate)}
        yield Candidate(name, key_of(row), load, row.gate), note


def _lessons(plan: Plan, classifier: Classifier, test: Loader) -> Lessons | None:
    if plan.training is None:
        return None
    train, validation, positions, has_labels = plan.training
    damage = plan.config.damage
    size = test.size if damage.degrade else load_size(None, train.side, classifier.size)

    def loader(data: Dataset) -> Loader:
        known = data.only(item for item in data.items if item.label in positions)
        squares = Loader(known, size, positions, test.device)
        return squares if has_labels else with_answers(squares, classifier, classifier.outputs)

    return Lessons(loader(train), loader(validation), damage, plan.config.seed)


def _training_seconds(plan: Plan) -> float | None:
    """Of the longest run, so that no run has had more time than a baseline."""
    folders = [Path(run) for run in plan.runs.values() if Path(run, runs.METRICS).is_file()]
    times = [entry.get("seconds") or 0 for run in folders for entry in runs.read_metrics(run)]
    return max(times, default=0) or None


def baselines(
    plan: Plan, classifier: Classifier, scorer: Scorer, skipped: dict[str, str]
) -> Iterator[tuple[Candidate, Row]]:
    """Those that apply. `skipped` gets the reason for each of the others."""
    if plan.test.side <= SMALL_IMAGE:
        skipped["baseline:photos"] = f"they are for images of over {SMALL_IMAGE} px"
    elif "photos" not in plan.runs.values():
        row = read_glasses(runs.shipped_glasses()["photos"])
        load = partial(_edited, row, [], classifier, scorer)
        yield Candidate("baseline:photos", key_of(row), load, row.gate), {"setting": str(row.gate)}
    lessons = _lessons(plan, classifier, scorer.loader)
    for name, baseline in tuned_baselines(classifier, lessons, _training_seconds(plan)):
        if isinstance(baseline, str):
            skipped[f"baseline:{name}"] = baseline
            continue
        key = digest(uuid.uuid4().hex)  # it is tuned afresh, so no earlier chunk is its own
        load = partial(_unedited, baseline.classify)
        yield Candidate(f"baseline:{name}", key, load, Gate()), {"setting": baseline.setting}
