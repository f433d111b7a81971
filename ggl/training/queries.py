"""Count the images that a black box is shown, and keep within a budget."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass
class Queries:
    limit: int | None = None
    per_round: int = 0
    per_validation: int = 0
    pending: int = 0  # made by this process, and not yet added to the run's total

    def counted(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """`function`, whose first argument is a batch of images."""

        def call(images: Tensor, *others: Tensor) -> Tensor:
            self.pending += len(images)
            return function(images, *others)

        return call

    def share_used(self, total: int) -> float:
        """Of the budget, less the last validation. 1 once another round won't fit."""
        if not self.limit:
            return 0.0
        for_rounds = self.limit - self.per_validation
        return 1.0 if total + self.per_round > for_rounds else total / for_rounds
