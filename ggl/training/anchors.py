"""Hold a restorer still on good photos, while it learns from bad ones.

A user's bad photos never show it what to leave alone, so it would treat every photo as one of them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.amp import GradScaler

from ggl.data.dataset import image_tensor
from ggl.data.filters import resized
from ggl.diffusion.noise import Noise
from ggl.editors.editor import Context, Editor, Whole
from ggl.runtime import distributed
from ggl.runtime.hub import ASSETS
from ggl.runtime.seeds import digest, generator
from ggl.training.crops import random_crops
from ggl.training.objective import Metrics, Objective, Progress, UpdateBatch
from ggl.training.optimiser import UNSCALED

PHOTOS = ASSETS / "anchors.jpg"  # squares, side by side
_SMALLEST, _CROP = 224, 128


@cache
def _photos() -> tuple[Tensor, ...]:
    with Image.open(PHOTOS) as sheet:
        return image_tensor(sheet)[None].split(sheet.height, 3)


def good_photo(source: torch.Generator) -> Tensor:
    """[1, 3, H, W]. There are few, so their size, colours and axes vary."""
    photo = _photos()[torch.randint(len(_photos()), (), generator=source)]
    side = int(torch.randint(_SMALLEST, photo.shape[2] + 1, (), generator=source))
    recolour, transpose = torch.rand(2, generator=source) < 0.5
    photo = photo[:, torch.randperm(3, generator=source)] if recolour else photo
    return resized(photo.mT if transpose else photo, (side, side))


@dataclass
class Anchored:
    """Any objective, with the change to one crop of a good photo added to each step's loss."""

    objective: Objective
    editor: Editor
    weight: float
    seed: int
    device: torch.device
    scaler: GradScaler = UNSCALED

    def update(self, batch: UpdateBatch, progress: Progress, step: Callable[[], None]) -> Metrics:
        def anchored_step() -> None:
            if distributed.is_main():  # the processes' gradients are summed
                self.scaler.scale(self.weight * self._change(progress.update)).backward()
            step()

        return self.objective.update(batch, progress, anchored_step)

    def _change(self, update: int) -> Tensor:
        draw = digest("anchor", self.seed, update)
        photo = good_photo(generator(draw)).to(self.device)
        crop = random_crops(photo, (_CROP, _CROP), [draw])
        return F.l1_loss(self.editor(crop, Context(Noise(0, [draw]), whole=Whole.of(photo))), crop)
