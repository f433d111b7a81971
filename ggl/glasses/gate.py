"""The gate decides when to trust the edit, and how far. Flags and files call it the policy."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ggl.config import GateKind
from ggl.runtime.records import Share

_THRESHOLDS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
_WEIGHTS = (0.5, 0.65, 0.8)
# For a program that has the logits of the original and of the edited image, and no ggl.
RULES = {
    "always": "edited",
    "gate": "edited if max(softmax(original)) < policy_value else original",
    "fuse": "(1 - policy_value) * original + policy_value * edited",
}


@dataclass(frozen=True)
class Gate:
    """never, always, gate (edit if confidence < value) or fuse (the edit has weight value)."""

    kind: GateKind = "always"
    value: Share = 0.0

    def __str__(self) -> str:
        return f"{self.kind} {self.value:g}" if self.kind in ("gate", "fuse") else self.kind

    def wants_edit(self, original: Tensor) -> Tensor:
        """Which images, given the classifier's logits for them, need a pass of the editor."""
        if self.kind == "gate":
            return original.softmax(1).amax(1) < self.value
        return torch.full_like(original[:, 0], self.kind != "never", dtype=torch.bool)

    def combine(self, original: Tensor, edited: Tensor) -> Tensor:
        if self.kind == "fuse":
            return torch.lerp(original, edited, self.value)
        return torch.where(self.wants_edit(original)[:, None], edited, original)


def choose_gate(original: Tensor, edited: Tensor, labels: Tensor, kind: str = "auto") -> Gate:
    """The most accurate on these validation logits; of equals, the cheapest."""
    candidates = [
        Gate("never"),
        *(Gate("gate", threshold) for threshold in _THRESHOLDS),
        Gate("always"),
        *(Gate("fuse", weight) for weight in _WEIGHTS),
    ]
    return max(
        (gate for gate in candidates if kind in ("auto", gate.kind)),
        key=lambda gate: int((gate.combine(original, edited).argmax(1) == labels).sum()),
    )
