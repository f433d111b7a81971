"""The rows of an evaluation, each ready to be scored, with what results.json says about it."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

from torch import Tensor

from ggl.classifiers.classifier import Classifier
from ggl.data.dataset import Batch
from ggl.diffusion.noise import Noise
from ggl.editors.building import timesteps
from ggl.editors.configs import described
from ggl.editors.editor import Context
from ggl.evaluation.plan import Plan
from ggl.evaluation.scoring import Candidate, Score, Scorer
from ggl.evaluation.verdicts import Row
from ggl.glasses.file import GlassesFile
from ggl.glasses.gate import Gate
from ggl.runtime.hub import model_version
from ggl.runtime.seeds import digest


def fingerprint(tensors: dict[str, Tensor]) -> int:
    return digest(*(tensors[name].float().numpy().tobytes() for name in sorted(tensors)))


def key_of(row: GlassesFile) -> int:
    settings = repr(row.config), str(row.gate), model_version(getattr(row.config, "prior", ""))
    return digest(*settings, fingerprint(row.lora), fingerprint(row.weights))


def unedited(classify: Callable[[Tensor], Tensor]) -> Score:
    return lambda batch: (batch.images, classify(batch.images))


def edited_by(row: GlassesFile, names: list[str], classifier: Classifier, scorer: Scorer) -> Score:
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
    yield Candidate("original", 0, partial(unedited, classifier), Gate("never")), {}
    for name, row in plan.rows.items():
        load = partial(edited_by, row, plan.oracle_prompts, classifier, scorer)
        note: Row = {"edit": described(row.config), "timesteps": timesteps(row.config)}
        note |= {"leaks_label": bool(plan.oracle_prompts), "policy": str(row.gate)}
        yield Candidate(name, key_of(row), load, row.gate), note
