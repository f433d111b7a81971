"""Trained glasses, for use in a program."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from ggl import hardware
from ggl.adapter import Adapter, read_adapter
from ggl.classifiers.classifier import Classifier, load_classifier
from ggl.data.dataset import content_id
from ggl.diffusion.noise import Noise
from ggl.editor import resized
from ggl.errors import UserError


class Glasses(nn.Module):
    """Edits float images [B, 3, H, W] in [0, 1], and returns them with the same size and type."""

    def __init__(self, adapter: Adapter, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.editor = adapter.editor(device, dtype)
        self.policy, self.spec = adapter.policy, adapter.classifier
        self.device, self.dtype = device, dtype

    def _checked(self, images: Tensor) -> Tensor:
        if images.ndim != 4 or images.shape[1] != 3 or not images.is_floating_point():
            found = f"{images.dtype} {list(images.shape)}"
            raise ValueError(f"expected float images [B, 3, H, W], not {found}")
        if not ((images > -0.01) & (images < 1.01)).all():
            raise ValueError("expected values in [0, 1]; edit images before normalising them")
        return images.to(self.device, torch.float32)

    def forward(self, images: Tensor) -> Tensor:
        edited = []
        count = hardware.micro_batch_for(self.device, self.editor.edit.size, training=False)
        for part in self._checked(images).split(count) if len(images) else ():
            pixels = (part.detach() * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
            with torch.set_grad_enabled(torch.is_grad_enabled() and images.requires_grad):
                edited.append(self.editor(part, Noise(0, map(content_id, pixels))))
        return torch.cat(edited).to(images) if edited else images

    @cached_property
    def _classifier(self) -> Classifier:
        if self.spec is None:
            raise UserError("this LoRA names no classifier; call the glasses, then your own")
        return load_classifier(self.spec, self.device, self.dtype)

    @property
    def classes(self) -> list[str]:
        """The names of the first logits that `classify` returns."""
        return [str(label) for label in self.spec.classes] if self.spec else []

    @torch.no_grad()
    def classify(self, images: Tensor) -> Tensor:
        """Logits under the run's policy. An image that it leaves alone costs no UNet pass."""
        checked = self._checked(images)
        side = max(self.editor.edit.size, min(max(images.shape[2:]), self._classifier.size))
        checked = resized(checked, (side, side))  # as images were loaded for validation
        if self.policy.kind == "always":
            return self._classifier(self(checked)).to(images.device)
        original = self._classifier(checked)
        edited, wanted = original.clone(), self.policy.wants_edit(original)
        if wanted.any():
            edited[wanted] = self._classifier(self(checked[wanted]))
        return self.policy.combine(original, edited).to(images.device)


def load(
    run: str | Path,
    device: str | torch.device = "auto",
    dtype: torch.dtype | None = None,
    prior: str | Path | None = None,
) -> Glasses:
    """Glasses from a run folder, an adapter file or a shipped name. `prior` overrides theirs."""
    adapter, chosen = read_adapter(run), hardware.pick_device(device)
    adapter = adapter.with_edit(replace(adapter.edit, prior=str(prior or adapter.edit.prior)))
    return Glasses(adapter, chosen, dtype or hardware.pick_dtype(chosen))
