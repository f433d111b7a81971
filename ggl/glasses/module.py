"""Trained glasses, for use in a program."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, overload

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ggl.classifiers.classifier import Classifier, load_classifier
from ggl.classifiers.outputs import Outputs
from ggl.classifiers.spec import ClassifierSpec, own_name
from ggl.config import ClassifierOptions, EditorOptions
from ggl.data.dataset import as_pixels, image_tensor
from ggl.data.filters import resized
from ggl.data.images import squashed, upright
from ggl.diffusion.noise import ContentNoise
from ggl.editors.choice import load_size, unused_flags, with_flags
from ggl.editors.editor import Context, Editor
from ggl.editors.tiled import Tiled
from ggl.glasses.classifier_choice import choose_classifier
from ggl.glasses.file import GlassesFile, read_glasses
from ggl.glasses.gate import Gate
from ggl.runtime import devices
from ggl.runtime.errors import ImageError, UserError
from ggl.runtime.records import refuse_unused
from ggl.runtime.tracing import is_being_traced

Images = Tensor | np.ndarray | Image.Image | Sequence[Image.Image]
_LARGE = 2**22  # pixels, above which a picture is never held whole as floats


class _Parts(NamedTuple):
    """Held outside the module tree, where an optimiser and a state dict won't find them."""

    file: GlassesFile
    network: Callable[..., Any] | None
    editor: Editor


class Glasses(nn.Module):
    """Edits images, and returns them with the same size and type. It has nothing to train.

    Takes floats [B, 3, H, W] or [3, H, W] in [0, 1], a PIL image, a list of PIL images, or RGB
    frames as a uint8 array [H, W, 3] or [B, H, W, 3].
    If validation rejected the edit (the policy `never`), they come back as they are.
    """

    def __init__(
        self,
        file: GlassesFile,
        device: torch.device,
        dtype: torch.dtype,
        network: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__()
        self.config, self.gate, self.spec = file.config, file.gate, file.classifier
        self.device, self.dtype = device, dtype
        self._parts = _Parts(file, network, file.editor(device, dtype))

    def __reduce__(self) -> tuple[Any, ...]:
        """The prior is loaded again by name, and not copied into the pickle."""
        return Glasses, (self._parts.file, self.device, self.dtype, self._parts.network)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Glasses:
        """What .to(), .cuda() and .half() call. The networks are built again from the file."""
        like = fn(torch.empty(0, device=self.device, dtype=self.dtype))
        dtype = torch.float32 if like.dtype == torch.float64 else like.dtype
        if (like.device, dtype) != (self.device, self.dtype):
            self._parts = self._parts._replace(editor=self._parts.file.editor(like.device, dtype))
            self.device, self.dtype = like.device, dtype
            vars(self).pop("_classifier", None)
        return self

    @property
    def editor(self) -> Editor:
        return self._parts.editor

    def _micro_batches(self, images: Tensor) -> tuple[Tensor, ...]:
        if images.ndim != 4 or images.shape[1] != 3 or not images.is_floating_point():
            found = f"{images.dtype} {list(images.shape)}"
            raise ImageError(f"expected float images [B, 3, H, W], not {found}")
        if 0 in images.shape[2:]:
            raise ImageError(f"expected images with pixels, not {list(images.shape)}")
        if is_being_traced():
            return (images.to(self.device, torch.float32),)
        if len(images) and not (images.min() > -0.01 and images.max() < 1.01):
            raise ImageError("expected values in [0, 1]; edit images before normalising them")
        side = self.config.cost_side(max(images.shape[2:]))
        size = devices.micro_batch_for(self.device, side, training=False)
        return images.to(self.device, torch.float32).split(size) if len(images) else ()

    def _edit(self, images: Tensor) -> Tensor:
        parts = self._micro_batches(images)
        if not parts or self.gate.kind == "never":
            return images
        edited = []
        for part in parts:
            context = Context(ContentNoise(part))
            with torch.set_grad_enabled(torch.is_grad_enabled() and images.requires_grad):
                edited.append(self.editor.edit(part, context))
        return torch.cat(edited).to(images)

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

    def edit_in_place(self, pictures: Sequence[Image.Image]) -> None:
        """For RGB pictures that are ours to change. A large one then costs no second copy."""
        small = []
        for picture in pictures if self.gate.kind != "never" else ():
            if isinstance(self.editor, Tiled) and picture.width * picture.height > _LARGE:
                self.editor.edit_in_strips(picture, self.device)
            else:
                small.append(picture)
        for picture, edited in zip(small, self._by_size(small, self._edit), strict=True):
            picture.paste(Image.fromarray(as_pixels(edited)))

    @overload
    def forward(self, images: Tensor) -> Tensor: ...
    @overload
    def forward(self, images: np.ndarray) -> np.ndarray: ...
    @overload
    def forward(self, images: Image.Image) -> Image.Image: ...
    @overload
    def forward(self, images: Sequence[Image.Image]) -> list[Image.Image]: ...

    def forward(self, images: Images) -> Images:
        if isinstance(images, Tensor):
            return self._edit(images[None])[0] if images.ndim == 3 else self._edit(images)
        edited = [Image.fromarray(np.asarray(picture)) for picture in _pictures(images)]  # copies
        self.edit_in_place(edited)
        if isinstance(images, np.ndarray):
            return np.array([np.asarray(each) for each in edited], np.uint8).reshape(images.shape)
        return edited[0] if isinstance(images, Image.Image) else edited

    @cached_property
    def _classifier(self) -> Classifier:
        if self.spec is None:
            raise UserError("this LoRA names no classifier; call the glasses, then your own")
        network, antialias = self._parts.network, not self.config.squashes
        return load_classifier(self.spec, self.device, self.dtype, network, antialias)

    @property
    def classes(self) -> list[str]:
        """The names of the logits that `classify` returns: the run's classes, then any others."""
        if self.spec and (self.spec.has_own_head or "_classifier" in vars(self)):
            return self._classifier.outputs.names
        return Outputs(self.spec).names if self.spec else []

    def _logits(self, images: Tensor, original_too: bool) -> Tensor:
        if self.gate.kind == "always" and not original_too:
            return self._classifier(self._edit(images))[:, None]
        original = self._classifier(images)
        edited, wanted = original.clone(), self.gate.wants_edit(original)
        if wanted.any():
            edited[wanted] = self._classifier(self._edit(images[wanted]))
        return torch.stack([original, self.gate.combine(original, edited)], 1)

    @torch.no_grad()
    def _classified(self, images: Images, original_too: bool) -> Tensor:
        def side(lengths: Sequence[int]) -> int:
            return load_size(self.config, max(lengths), self._classifier.size)

        def logits(batch: Tensor) -> Tensor:
            parts: Iterable[Tensor] = self._micro_batches(batch)
            if self.config.squashes:
                parts = (resized(part, [side(part.shape[2:])] * 2) for part in parts)
            return torch.cat([self._logits(part, original_too) for part in parts]).to(batch.device)

        if len(images if isinstance(images, Tensor) else _pictures(images)) == 0:
            return torch.empty(0, 2, len(self.classes))
        if isinstance(images, Tensor):
            return logits(images[None] if images.ndim == 3 else images)
        if self.config.squashes:  # by Pillow, as in validation
            images = [squashed(picture, side(picture.size)) for picture in _pictures(images)]
        return torch.stack(self._by_size(images, logits))

    def classify(self, images: Images) -> Tensor:
        """Logits under the run's policy. An image that it leaves alone costs no UNet pass."""
        return self._classified(images, original_too=False)[:, -1]

    def compare(self, images: Images) -> tuple[Tensor, Tensor]:
        """Logits without the glasses, and with them."""
        both = self._classified(images, original_too=True)
        return both[:, 0], both[:, 1]

    def wrap(self, classifier: str | Callable[..., Any]) -> Wrapped:
        """`classifier` behind these glasses and their policy, as `evaluate` scores it."""
        file = self._parts.file
        spec = _other_classifier(classifier, file.classifier)
        if spec.has_own_head and not (spec.outputs or spec.among):  # its outputs keep their order
            spec = replace(spec, classes=[])
        network = classifier if callable(classifier) else None
        glasses = Glasses(replace(file, classifier=spec), self.device, self.dtype, network)
        return Wrapped(glasses, classifier if isinstance(classifier, nn.Module) else None)


class Wrapped(nn.Module):
    """A classifier behind its glasses: images to logits, under the run's policy."""

    def __init__(self, glasses: Glasses, classifier: nn.Module | None) -> None:
        super().__init__()
        self.glasses, self.classifier = glasses, classifier  # so that .to() moves both

    @property
    def classes(self) -> list[str]:
        return self.glasses.classes

    def forward(self, images: Images) -> Tensor:
        return self.glasses.classify(images)


def _pictures(images: Images) -> list[Image.Image]:
    if isinstance(images, np.ndarray):
        if images.dtype != np.uint8 or images.ndim not in (3, 4) or images.shape[-1] != 3:
            given = f"{images.dtype} {list(images.shape)}"
            raise ImageError(f"expected uint8 RGB frames [H, W, 3] or [B, H, W, 3], not {given}")
        if 0 in images.shape[-3:]:
            raise ImageError(f"expected images with pixels, not {list(images.shape)}")
        return [Image.fromarray(frame) for frame in (images if images.ndim == 4 else [images])]
    found: list[Any] = list(images) if isinstance(images, list | tuple) else [images]
    if others := [image for image in found if not isinstance(image, Image.Image)]:
        raise ImageError(
            f"expected one tensor, one array, or PIL images, not {type(others[0]).__name__}"
        )
    return [upright(image) for image in found]


def _other_classifier(
    given: str | Callable[..., Any], own: ClassifierSpec | None
) -> ClassifierSpec:
    name, classes = given if isinstance(given, str) else own_name(given), own.classes if own else []
    spec = choose_classifier(name, classes, ClassifierOptions(), own)[0]
    if spec.needs_fitting:
        raise UserError(f"{name} has no head yet; name a run that holds it, or drop it")
    if spec.is_users_code and not spec.from_file and not (own and own.is_users_code):
        return replace(spec, classes=[], run_classes=tuple(classes))  # its outputs keep their order
    return spec


def load(
    run: str | Path,
    device: str | torch.device = "auto",
    dtype: torch.dtype | None = None,
    prior: str | Path | None = None,
    classifier: str | Callable[..., Any] | None = None,
    policy: Literal["always"] | None = None,
) -> Glasses:
    """Glasses from a run folder, an adapter file or a shipped name.

    `prior` and `classifier` take the place of the run's own. `policy="always"` applies the edit
    whatever validation chose.
    """
    if policy not in (None, "always"):
        raise UserError(f"policy can't be {policy!r}; give 'always', or leave the run's own")
    file, chosen = read_glasses(run), devices.pick_device(device)
    options = EditorOptions(prior=str(prior) if prior else None)
    refuse_unused(options, EditorOptions(), unused_flags([file.config], options))
    file = replace(file, config=with_flags(file.config, options))
    file = replace(file, gate=Gate(policy)) if policy else file
    if classifier is not None:
        file = replace(file, classifier=_other_classifier(classifier, file.classifier))
    network = classifier if callable(classifier) else None
    return Glasses(file, chosen, dtype or devices.pick_dtype(chosen), network)
