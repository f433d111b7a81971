"""What the editor is told about a training batch: its noise and, if asked for, oracle prompts."""

from dataclasses import dataclass

from ggl.data.dataset import Batch
from ggl.diffusion.noise import Noise
from ggl.editors.editor import Context, Whole

ANNEALED_BY = 0.8  # of the run; the rest trains as the glasses will be used, with no label


@dataclass(frozen=True)
class Oracle:
    """Prompts that name the true class. Validation never gets them."""

    prompts: list[str]  # by class
    guidance: float
    anneals: bool


@dataclass(frozen=True)
class Contexts:
    seed: int
    oracle: Oracle | None = None

    def __call__(self, batch: Batch, progress: float) -> Context:
        whole = None if batch.uncropped is None else Whole.of(batch.uncropped)
        context = Context(Noise(self.seed, batch.ids), whole=whole, progress=progress)
        if self.oracle is None:
            return context
        left = max(0, 1 - progress / ANNEALED_BY) if self.oracle.anneals else 1
        prompts = [self.oracle.prompts[label] for label in batch.labels.tolist()] if left else None
        return context._replace(prompts=prompts, guidance=left * self.oracle.guidance or None)
