"""Any editor, on an image of any size, in overlapping tiles and bounded memory."""

import math
from collections.abc import Callable
from itertools import groupby, islice, pairwise, product
from random import Random

import torch
from PIL import Image
from torch import Tensor

from ggl.data.dataset import as_pixels, content_id, image_tensor
from ggl.data.filters import THUMBNAIL, padded, resized
from ggl.diffusion.noise import Noise
from ggl.editors.editor import Context, Editor, Whole, finite_image
from ggl.runtime.compiling import Compiler
from ggl.runtime.devices import micro_batch_for

_OVERLAP = 0.25  # the least share of a tile's side that its neighbour covers too
_LEARNING_SIDE = 256  # the tiles of a photo that carry a gradient cost a prior's pass at this side
_FEWEST_LEARNING = 4


def _starts(length: int, tile: int) -> list[int]:
    gaps = math.ceil((length - tile) / (tile * (1 - _OVERLAP)))
    return [i * (length - tile) // max(1, gaps) for i in range(gaps + 1)]


def _fades(length: int, tile: int) -> dict[int, Tensor]:
    """Each tile's weights along one axis, by its start. At every pixel they add up to 1."""
    from_edge = torch.minimum(torch.arange(tile), torch.arange(tile).flip(0)) + 0.5
    fade = (math.pi / 2 * (from_edge / (tile * _OVERLAP)).clamp(max=1)).sin() ** 2
    starts, total = _starts(length, tile), torch.zeros(length)
    for start in starts:
        total[start : start + tile] += fade
    return {start: fade / total[start : start + tile] for start in starts}


def by_tiles(
    edit: Callable[[Tensor], Tensor],
    images: Tensor,
    shape: tuple[int, int],
    batch: int,
    most_learning: int | None = None,
    seed: int = 0,
) -> Tensor:
    """`edit` gets about `batch` tiles at a time: one from every image, then the next from each.

    To bound memory, only `most_learning` of a photo's tiles, picked by `seed`, carry a gradient.
    It is scaled up to stand for them all.
    """
    whole, (height, width) = padded(images, shape), shape
    rows, columns = _fades(whole.shape[2], height), _fades(whole.shape[3], width)
    corners, together = list(product(rows, columns)), max(1, batch // len(images))
    learning = set(corners)
    if most_learning and most_learning < len(corners) and not images.requires_grad:
        learning = set(Random(seed).sample(corners, most_learning))
    scale, result, with_gradient = len(corners) / len(learning), torch.zeros_like(whole), []

    def add(corner: tuple[int, int], tile: Tensor) -> None:
        y, x = corner
        result[..., y : y + height, x : x + width] += (rows[y][:, None] * columns[x]).to(
            tile
        ) * tile

    needs_gradient = torch.is_grad_enabled()
    for learns, run in groupby(corners, lambda corner: needs_gradient and corner in learning):
        while chosen := list(islice(run, together)):
            tiles = torch.cat([whole[..., y : y + height, x : x + width] for y, x in chosen])
            with torch.set_grad_enabled(learns):
                edited = edit(tiles).split(len(images))
            for corner, tile in zip(chosen, edited, strict=True):
                if learns:
                    with_gradient.append((corner, tile.detach().lerp(tile, scale)))
                else:
                    add(corner, tile)
    for corner, tile in with_gradient:  # last, since backward copies the photo for each later sum
        add(corner, tile)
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

    def forward(self, images: Tensor, context: Context) -> Tensor:
        whole, count = context.whole_of(images), len(images)

        def noise(like: Tensor) -> Tensor:  # each tile draws from its own image's stream
            return torch.cat([context.noise(part) for part in like.split(count)])

        def edit_tiles(tiles: Tensor) -> Tensor:
            repeats = len(tiles) // count
            for_tiles = context._replace(
                noise=noise,
                prompts=context.prompts and context.prompts * repeats,
                whole=Whole(*(x.repeat(repeats, 1, 1, 1) for x in whole)),
            )
            return self.editor(tiles, for_tiles)

        shape = self.editor.tile_shape(*images.shape[2:])
        cost = self.config.cost_side(max(shape))
        batch = micro_batch_for(images.device, cost, training=True)
        learning = max(_FEWEST_LEARNING, _LEARNING_SIDE**2 // cost**2)
        return by_tiles(edit_tiles, images, shape, batch, learning, hash(context.progress))

    @torch.no_grad()
    def edit_in_strips(self, picture: Image.Image, device: torch.device) -> None:
        """Edit an RGB picture in place, with only one row of tiles at a time held as floats."""
        width, height = picture.size
        side = min(height, self.editor.tile_shape(height, width)[0])
        whole = Whole(*(x.to(device) for x in _whole_of(picture, side)))
        fades = _fades(height, side)
        overlap = torch.zeros(3, 0, width, device=device)  # what earlier strips add to this one
        for top, below in pairwise([*fades, height]):
            strip = _rows(picture, top, side).to(device)
            context = Context(Noise(0, [content_id(as_pixels(strip))]), whole=whole)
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
