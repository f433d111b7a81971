"""Trained glasses, for use in a program."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, overload

import torch
from PIL import Image
from torch import Tensor, nn

from ggl.classifiers.classifier import Classifier, load_classifier
from ggl.data.dataset import as_pixels, content_id, image_tensor
from ggl.data.filters import resized
from ggl.data.images import squashed, upright
from ggl.diffusion.noise import Noise
from ggl.editors.choice import load_size
from ggl.glasses.file import GlassesFile, choose_classifier, read_glasses
from ggl.runtime import devices
from ggl.runtime.errors import UserError

Images = Tensor | Image.Image | Sequence[Image.Image]


class Glasses(nn.Module):
    """Edits images, and returns them with the same size and type. It has nothing to train.

    Takes floats [B, 3, H, W] or [3, H, W] in [0, 1], a PIL image, or a list of PIL images.
    """

    def __init__(
        self,
        adapter: GlassesFile,
        device: torch.device,
        dtype: torch.dtype,
        network: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__()
        self.editor = adapter.editor(device, dtype)
        self.policy, self.spec = adapter.policy, adapter.classifier
        self.device, self.dtype = device, dtype
        self.micro_batch = devices.micro_batch_for(device, adapter.edit.size, training=False)
        self._load_classifier = lambda spec: load_classifier(spec, device, dtype, network)

    def _checked(self, images: Tensor) -> Tensor:
        if images.ndim != 4 or images.shape[1] != 3 or not images.is_floating_point():
            found = f"{images.dtype} {list(images.shape)}"
            raise ValueError(f"expected float images [B, 3, H, W], not {found}")
        if len(images) and not (images.min() > -0.01 and images.max() < 1.01):
            raise ValueError("expected values in [0, 1]; edit images before normalising them")
        return images.to(self.device, torch.float32)

    def _edit(self, images: Tensor) -> Tensor:
        edited = []
        for part in self._checked(images).split(self.micro_batch) if len(images) else ():
            with torch.set_grad_enabled(torch.is_grad_enabled() and images.requires_grad):
                edited.append(self.editor(part, Noise(0, map(content_id, as_pixels(part)))))
        return torch.cat(edited).to(images) if edited else images

    def _by_size(self, images: Images, function: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """`function` for each PIL image, with those of one size as a batch."""
        places: dict[tuple[int, int], list[int]] = {}
        pictures, results = _pictures(images), dict[int, Tensor]()
        for index, picture in enumerate(pictures):
            places.setdefault(picture.size, []).append(index)
        for group in places.values():
            batch = torch.stack([image_tensor(pictures[index]) for index in group])
            results |= dict(zip(group, function(batch), strict=True))
        return [results[index] for index in range(len(pictures))]

    @overload
    def forward(self, images: Tensor) -> Tensor: ...
    @overload
    def forward(self, images: Image.Image) -> Image.Image: ...
    @overload
    def forward(self, images: Sequence[Image.Image]) -> list[Image.Image]: ...

    def forward(self, images: Images) -> Images:
        if isinstance(images, Tensor):
            return self._edit(images[None])[0] if images.ndim == 3 else self._edit(images)
        edited = [Image.fromarray(as_pixels(x)) for x in self._by_size(images, self._edit)]
        return edited[0] if isinstance(images, Image.Image) else edited

    @cached_property
    def _classifier(self) -> Classifier:
        if self.spec is None:
            raise UserError("this LoRA names no classifier; call the glasses, then your own")
        return self._load_classifier(self.spec)

    @property
    def classes(self) -> list[str]:
        """The names of the first logits that `classify` returns."""
        return [str(label) for label in self.spec.classes] if self.spec else []

    def _logits(self, images: Tensor, original_too: bool) -> Tensor:
        if self.policy.kind == "always" and not original_too:
            return self._classifier(self._edit(images))[:, None]
        original = self._classifier(images)
        edited, wanted = original.clone(), self.policy.wants_edit(original)
        if wanted.any():
            edited[wanted] = self._classifier(self._edit(images[wanted]))
        return torch.stack([original, self.policy.combine(original, edited)], 1)

    @torch.no_grad()
    def _classified(self, images: Images, original_too: bool) -> Tensor:
        def side(lengths: Sequence[int]) -> int:  # as images were loaded for validation
            return load_size(self.editor.edit, max(lengths), self._classifier.size)

        def logits(batch: Tensor) -> Tensor:
            parts = resized(self._checked(batch), [side(batch.shape[2:])] * 2).split(
                self.micro_batch
            )
            return torch.cat([self._logits(part, original_too) for part in parts]).to(batch.device)

        if isinstance(images, Tensor):
            return logits(images[None] if images.ndim == 3 else images)
        squares = [squashed(picture, side(picture.size)) for picture in _pictures(images)]
        return torch.stack(self._by_size(squares, logits))

    def classify(self, images: Images) -> Tensor:
        """Logits under the run's policy. An image that it leaves alone costs no UNet pass."""
        return self._classified(images, original_too=False)[:, -1]

    def compare(self, images: Images) -> tuple[Tensor, Tensor]:
        """Logits without the glasses, and with them."""
        both = self._classified(images, original_too=True)
        return both[:, 0], both[:, 1]


def _pictures(images: Images) -> list[Image.Image]:
    found: list[Any] = list(images) if isinstance(images, list | tuple) else [images]
    if others := [image for image in found if not isinstance(image, Image.Image)]:
        raise ValueError(f"expected a tensor or PIL images, not {type(others[0]).__name__}")
    return [upright(image) for image in found]


def load(
    run: str | Path,
    device: str | torch.device = "auto",
    dtype: torch.dtype | None = None,
    prior: str | Path | None = None,
    classifier: str | Callable[..., Any] | None = None,
) -> Glasses:
    """Glasses from a run folder, an adapter file or a shipped name.

    `prior` and `classifier` take the place of the run's own.
    """
    adapter, chosen = read_glasses(run), devices.pick_device(device)
    adapter = adapter.with_edit(replace(adapter.edit, prior=str(prior or adapter.edit.prior)))
    if isinstance(classifier, str):
        own = adapter.classifier
        spec = choose_classifier(classifier, own.classes if own else [], None, own)[0]
        if spec.needs_fitting:
            raise UserError(f"{classifier} has no head yet; name a run that holds it, or drop it")
        adapter = replace(adapter, classifier=spec)
    network = classifier if callable(classifier) else None
    return Glasses(adapter, chosen, dtype or devices.pick_dtype(chosen), network)
