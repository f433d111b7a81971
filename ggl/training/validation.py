"""Score the current glasses on held-out training images, and choose their policy."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ggl.data.degrade import degrade_each
from ggl.data.pictures import save_sheet
from ggl.diffusion.noise import Noise
from ggl.glasses.gate import Gate, choose_gate
from ggl.runtime import distributed, runs
from ggl.runtime.console import progress

if TYPE_CHECKING:
    from ggl.training.job import Job

_PICTURED = 8
_MOST_DRAWS = 4


class Scores(NamedTuple):
    before: Tensor  # logits
    after: Tensor
    labels: Tensor
    drift: Tensor
    reward: Tensor  # the user's own, if there is one


def _joined(parts: list[Scores]) -> Scores:
    return Scores(*map(torch.cat, zip(*parts, strict=True)))


def _draws(job: "Job") -> int:
    """A lens can learn from so few photos that their tenth needs degrading more than once."""
    room = job.options.validation_size // len(job.validation.data)
    return min(_MOST_DRAWS, room) if job.learning_lens else 1


def _clean_count(job: "Job") -> int:
    """Under --degrade, clean images get a third of the say in the policy."""
    wanted = job.options.degrade and job.options.policy != "always"
    return (len(job.validation.data) + 1) // 2 if wanted else 0


def queries_needed(job: "Job") -> int:
    own_reward = job.reward is not None and job.reward.function is not None
    return (2 + own_reward) * (len(job.validation.data) + _clean_count(job))


@torch.no_grad()
def _scores(job: "Job", count: int, kinds: tuple[str, ...], draw: int = 0) -> Scores:
    """For `count` images spread over the set."""
    total, size = len(job.validation.data), job.micro_batch
    indices = distributed.share([i * total // count for i in range(count)])
    rows: list[Scores] = []
    pairs: list[tuple[Tensor, Tensor]] = []
    with progress("validating", len(indices)) as bar:
        for start in range(0, len(indices), size):
            images, labels, ids, *_ = job.validation(indices[start : start + size])
            if kinds:
                images = degrade_each(images, kinds, draw, ids, job.options.task_difficulty)
            edited = job.editor(images, Noise(0, ids))
            drift = (edited - images).abs().mean((1, 2, 3))
            reward = torch.zeros(len(ids))
            if job.reward:
                job.queries += len(ids) * (2 + (job.reward.function is not None))
                reward = (
                    job.reward.function(edited, images, labels) if job.reward.function else reward
                )
            scores = (job.classifier(images), job.classifier(edited), labels, drift, reward)
            rows.append(Scores(*(column.cpu() for column in scores)))
            pairs += list(zip(images, edited, strict=True))[: _PICTURED - len(pairs)]
            bar.update(len(ids))
    if distributed.is_main() and kinds == job.options.degrade:
        save_sheet(job.folder / runs.SHEET, [torch.stack(pair) for pair in pairs])
    return _joined([row for part in distributed.gathered(rows) for row in part])


def validate(job: "Job") -> tuple[dict[str, float], Gate]:
    def accuracy(logits: Tensor, labels: Tensor) -> float:
        return 100 * int((logits.argmax(1) == labels).sum()) / len(labels)

    with torch.compiler.set_stance("force_eager"):  # too little work to repay graphs of its own
        count, kinds = len(job.validation.data), job.options.degrade
        scores = _joined([_scores(job, count, kinds, draw) for draw in range(_draws(job))])
        clean = _scores(job, _clean_count(job), ()) if _clean_count(job) else None
    figures = {
        "n": len(scores.labels),
        "original": accuracy(scores.before, scores.labels),
        "accuracy": accuracy(scores.after, scores.labels),
        "loss": float(torch.nn.functional.cross_entropy(scores.after, scores.labels)),
        "drift": float(scores.drift.mean()),
    }
    if job.reward and job.reward.function:
        figures["reward"] = float(scores.reward.mean())
    if clean:
        figures["clean_original"] = accuracy(clean.before, clean.labels)
        figures["clean_accuracy"] = accuracy(clean.after, clean.labels)
        scores = _joined([scores, *[clean] * _draws(job)])
    return figures, choose_gate(scores.before, scores.after, scores.labels, job.options.policy)
