"""A picture of some rollouts, every few rounds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ggl.data.pictures import save_sheet
from ggl.runtime import distributed

_EVERY, _ROWS, _STATES = 10, 4, 6


@dataclass
class Trajectories:
    folder: Path
    drawn_at: int = -1

    @torch.no_grad()
    def draw(
        self,
        update: int,
        inputs: Tensor,
        states: Sequence[Tensor],
        edited: Tensor,
        decode: Callable[[Tensor], Tensor] = lambda x: x,
    ) -> None:
        """The input, some of `states` as images, and the edit; of a round's first micro-batch."""
        if update % _EVERY or update == self.drawn_at or not distributed.is_main():
            return
        self.drawn_at = update
        shown = [decode(x[:_ROWS]) for x in states[:: -(-len(states) // _STATES)]]
        columns = [inputs[:_ROWS], *shown, edited[:_ROWS]]
        save_sheet(self.folder / f"trajectory-{update:05d}.png", columns)
