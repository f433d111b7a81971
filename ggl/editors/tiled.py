"""Any editor, on an image of any size, in overlapping tiles and bounded memory."""

from collections.abc import Callable
from itertools import pairwise, product
from random import Random

import torch
from PIL import Image
from torch import Tensor

from ggl.data.dataset import as_pixels, image_tensor
from ggl.data.filters import THUMBNAIL, padded, resized
from ggl.diffusion.noise import ContentNoise
from ggl.editors.editor import Context, Editor, Whole, finite_image
from ggl.editors.tiling import Side
from ggl.runtime.compiling import Compiler
from ggl.runtime.devices import micro_batch_for
from ggl.runtime.tracing import larger

_LEARNING_SIDE = 256  # the tiles of a photo that carry a gradient cost a prior's pass at this side
_FEWEST_LEARNING = 4


def by_tiles(
    edit: Callable[[Tensor], Tensor],
    images: Tensor,
    sides: tuple[Side, Side],
    batch: int,
    most_learning: int | None = None,
    seed: int = 0,
) -> Tensor:
    """`edit` gets about `batch` tiles at a time: one from every image, then the next from each.

    To bound memory, only `most_learning` of a photo's tiles, picked by `seed`, carry a gradient.
    It is scaled up to stand for them all.
    """
    down, across = sides
    whole, count = padded(images, (down.length, across.length)), images.shape[0]
    cells = list(product(range(down.tiles), range(across.tiles)))
    if len(cells) == 1:
        return edit(whole)[..., : images.shape[2], : images.shape[3]]
    rows, columns = (side.fades().to(images) for side in sides)
    result, together = torch.zeros_like(whole), max(1, batch // count)

    def window(image: Tensor, cell: tuple[int, int]) -> Tensor:
        y, x = down.start(cell[0]), across.start(cell[1])
        return image[..., y : y + down.tile, x : x + across.tile]

    def add(chosen: list[tuple[int, int]], scale: float = 1) -> None:
        for first in range(0, len(chosen), together):
            group = chosen[first : first + together]
            edited = edit(torch.cat([window(whole, cell) for cell in group]))
            edited = edited if scale == 1 else edited.detach().lerp(edited, scale)
            for cell, tile in zip(group, edited.split(count), strict=True):
                window(result, cell).addcmul_(tile, rows[cell[0], :, None] * columns[cell[1]])

    if most_learning and most_learning < len(cells):
        learning = Random(seed).sample(cells, most_learning)
        with torch.no_grad():  # first, since backward copies the photo for each later sum
            add([cell for cell in cells if cell not in learning])
        add(learning, len(cells) / most_learning)
    else:
        add(cells)
    return result[..., : images.shape[2], : images.shape[3]]


def _rows(picture: Image.Image, top: int, count: int) -> Tensor:
    return image_tensor(picture.crop((0, top, picture.width, min(top + count, picture.height))))


def _whole_of(picture: Image.Image, step: int) -> Whole:
    """As for its tensor. Resizing is separable, so each strip can be narrowed alone."""
    narrow, total = torch.empty(1, 3, picture.height, THUMBNAIL[1]), torch.zeros(1, 3, 1, 1)
    for top in range(0, picture.height, step):
        strip = _rows(picture, top, step)[None]
        narrow[:, :, top : top + step] = resized(strip, (strip.shape[2], THUMBNAIL[1]))
        total += strip.sum((2, 3), keepdim=True)
    return Whole(resized(narrow, THUMBNAIL), total / (picture.width * picture.height))


class Tiled(Editor):
    def __init__(self, editor: Editor) -> None:
        super().__init__()
        self.editor, self.config = editor, editor.config

    def sides(self, height: int, width: int) -> tuple[Side, Side]:
        down, across = (
            Side(larger(length, tile), tile, self.editor.overlap(tile))
            for length, tile in zip(
                (height, width), self.editor.tile_shape(height, width), strict=True
            )
        )
        return down, across

    def forward(self, images: Tensor, context: Context) -> Tensor:
        whole, count = context.whole_of(images), images.shape[0]

        def noise(like: Tensor) -> Tensor:  # each tile draws from its own image's stream
            return torch.cat([context.noise(part) for part in like.split(count)])

        def edit_tiles(tiles: Tensor) -> Tensor:
            repeats = tiles.shape[0] // count
            for_tiles = context._replace(
                noise=noise,
                prompts=context.prompts and context.prompts * repeats,
                whole=Whole(*(x.repeat(repeats, 1, 1, 1) for x in whole)),
            )
            return self.editor(tiles, for_tiles)

        sides = self.sides(*images.shape[2:])
        cost = self.config.cost_side(max(sides[0].tile, sides[1].tile))
        batch = micro_batch_for(images.device, cost, training=True)
        if not torch.is_grad_enabled() or images.requires_grad:
            return by_tiles(edit_tiles, images, sides, batch)
        learning = max(_FEWEST_LEARNING, _LEARNING_SIDE**2 // cost**2)
        return by_tiles(edit_tiles, images, sides, batch, learning, hash(context.progress))

    @torch.no_grad()
    def edit_in_strips(self, picture: Image.Image, device: torch.device) -> None:
        """Edit an RGB picture in place, with only one row of tiles at a time held as floats."""
        width, height = picture.size
        side = min(height, self.editor.tile_shape(height, width)[0])
        down = Side(height, side, self.editor.overlap(side))
        whole = Whole(*(x.to(device) for x in _whole_of(picture, side)))
        fades = {down.start(index): fade for index, fade in enumerate(down.fades())}
        overlap = torch.zeros(3, 0, width, device=device)  # what earlier strips add to this one
        for top, below in pairwise([*fades, height]):
            strip = _rows(picture, top, side).to(device)
            context = Context(ContentNoise(strip[None]), whole=whole)
            strip = self(strip[None], context)[0].mul_(fades[top][:, None].to(device))
            strip[:, : overlap.shape[1]] += overlap
            overlap = strip[:, below - top :].clone()
            finished = as_pixels(finite_image(strip[:, : below - top]))  # never read again
            picture.paste(Image.fromarray(finished), (0, top))

    def expose(self, images: Tensor, context: Context) -> Tensor:
        return self.editor.expose(images, context)

    def compile_networks(self, compiler: Compiler) -> None:
        self.editor.compile_networks(compiler)

    @property
    def unwrapped(self) -> Editor:
        return self.editor
