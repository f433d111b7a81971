"""What every editor has in common."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from ggl.data.filters import THUMBNAIL, resized
from ggl.editors.configs import EditorConfig
from ggl.priors import lora
from ggl.runtime.archive import check_tensors
from ggl.runtime.compiling import Compiler
from ggl.runtime.errors import UserError
from ggl.runtime.tracing import is_being_traced


class Whole(NamedTuple):
    """What the edit of a tile or a crop knows about the image that it came from."""

    thumbnail: Tensor  # [B, 3, 32, 32]
    mean: Tensor  # [B, 3, 1, 1]

    @staticmethod
    def of(images: Tensor) -> Whole:
        return Whole(resized(images, THUMBNAIL), images.mean((2, 3), keepdim=True))


class Context(NamedTuple):
    """Everything besides the pixels on which an edit may depend."""

    noise: Callable[[Tensor], Tensor]  # Gaussian noise like its argument, from each image's stream
    prompts: list[str] | None = None  # one an image, in place of the config's prompt
    guidance: float | None = None  # in place of the config's
    whole: Whole | None = None  # if the images are tiles or crops
    progress: float = 1.0  # the share of training that is done

    def whole_of(self, images: Tensor) -> Whole:
        return self.whole or Whole.of(images)


class Editor(nn.Module):
    """Maps images [B, 3, H, W] in [0, 1] to images of the same shape. It never sees a label."""

    config: EditorConfig

    def forward(self, images: Tensor, context: Context) -> Tensor:
        """The raw output, which may stray outside [0, 1]. Only losses should take it as it is."""
        raise NotImplementedError

    def edit(self, images: Tensor, context: Context) -> Tensor:
        return finite_image(self(images, context))

    def expose(self, images: Tensor, context: Context) -> Tensor:
        """The images after any learned change of exposure, which comes before the edit proper."""
        return images

    def tile_shape(self, height: int, width: int) -> tuple[int, int]:
        """Of the tiles of an image of this shape. An image smaller than a tile is padded."""
        return self.config.tile, self.config.tile

    def overlap(self, side: int) -> int:
        """The least that neighbouring tiles of this side share."""
        return side // 4

    def compile_networks(self, compiler: Compiler) -> None:
        raise NotImplementedError

    @property
    def unwrapped(self) -> Editor:
        """The editor without its tiling."""
        return self

    def weights(self) -> dict[str, Tensor]:
        """Those of its own networks. A prior's are frozen, and its LoRA is kept apart."""
        tensors = self.unwrapped.state_dict()
        return {name: x for name, x in tensors.items() if not name.startswith("unet.")}

    def lora(self) -> dict[str, Tensor]:
        return {name.removeprefix("unet."): x for name, x in lora.state(self.unwrapped).items()}

    def load_weights(self, tensors: dict[str, Tensor], partly: bool = False) -> None:
        """With `partly`, a network that `tensors` lacks keeps its initial weights."""
        expected = {name: x for name, x in self.weights().items() if name in tensors or not partly}
        check_tensors(expected, tensors, "the glasses file")
        self.unwrapped.load_state_dict(tensors, strict=False)


def finite_image(output: Tensor) -> Tensor:
    """An editor's output in [0, 1]. Whatever is written or scored has passed this check."""
    if not is_being_traced() and not output.isfinite().all():
        raise UserError(
            "the edit of an image is not finite; try --precision fp32, or other glasses"
        )
    return output.clamp(0, 1)
