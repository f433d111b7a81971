"""What a network expects of its pixels, measured on the library's own image processor."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from ggl.runtime.errors import UserError

_COLOURS = [(0, 0, 0), (255, 255, 255), (200, 30, 110), (64, 140, 230), (17, 99, 3)]


class Input(NamedTuple):
    shape: tuple[int, ...]  # height and width
    mean: Sequence[float]
    std: Sequence[float]
    is_bgr: bool = False  # the channels are reversed first

    def at(self, pixels: int | None) -> Input:
        return self._replace(shape=(pixels, pixels)) if pixels else self


def processor_input(name: str, folder: Path, config: Any) -> Input:
    """Flat colours survive any resize or crop, so they show all else that a processor does."""
    from transformers import AutoImageProcessor, ImageProcessingMixin

    side = getattr(config, "image_size", None)
    pictures = [
        Image.new("RGB", (side if isinstance(side, int) else 224,) * 2, c) for c in _COLOURS
    ]
    try:
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        if "crop_size" not in ImageProcessingMixin.get_image_processor_dict(folder)[0]:
            processor.do_center_crop = False  # its class's default size is some other model's
        pixels = processor(pictures, return_tensors="pt")["pixel_values"].double()
        count, _, height, width = pixels.shape
        theirs = pixels[:, :, height // 2, width // 2].view(count, 3)
    except Exception as error:  # each family of processors fails in its own way
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{name} has no processor from RGB to one image ({reason}); check its "
            "preprocessor_config.json, or wrap the model as module:function"
        ) from error
    std = 1 / (theirs[1] - theirs[0])
    mean, colours = -theirs[0] * std, torch.tensor(_COLOURS) / 255
    for is_bgr in (False, True):
        if ((theirs * std + mean - (colours.flip(1) if is_bgr else colours)).abs() < 1e-4).all():
            return Input((height, width), mean.tolist(), std.tolist(), is_bgr)
    raise UserError(
        f"the processor of {name} does more than scale, shift and reverse the channels; "
        "wrap the model and its processor as module:function"
    )
