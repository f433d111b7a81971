"""From flags and the images' size to the settings of an edit."""

from dataclasses import replace

from ggl.config import CIFAR_PRIOR, SMALL_IMAGE, STABLE_DIFFUSION, Options
from ggl.priors.loading import PriorFiles
from ggl.recipes import Edit, Recipe, default_edit
from ggl.runtime.errors import UserError
from ggl.runtime.hub import absolute_name

_LARGEST_PIXEL_SIZE = 128  # attention over more pixels than this is too slow for a default
_LARGEST_FOR_A_BLACK_BOX = 512
_TILE_SIZE = 64  # what the prior sees of a tile that is twice as wide
_LENS_TILE = 224  # under a lens; the prior sees it at a quarter of that


def usual_edit(
    options: Options,
    side: int,
    recipe: Recipe,
    rl: bool = False,
    may_tile: bool = True,
    lens: bool = False,
) -> tuple[PriorFiles, Edit]:
    """The prior for images of this side, and how it should edit them if no flag says."""
    files = PriorFiles(options.prior or (CIFAR_PRIOR if side <= SMALL_IMAGE else STABLE_DIFFUSION))
    fitted = min(side, _LARGEST_PIXEL_SIZE) // files.size_multiple * files.size_multiple
    size = files.native_size if files.vae else max(files.native_size, fitted)
    edit = default_edit(files.name, size, recipe, rl)
    may_tile = may_tile and recipe == "restore" and not files.vae and options.tile != 0
    if may_tile and (options.tile or (side > max(size, _LARGEST_PIXEL_SIZE) and not options.size)):
        size = max(files.native_size, _TILE_SIZE)
        edit = replace(edit, size=size, tile=2 * size)
        if lens and not options.tile:
            tile = min(side, _LENS_TILE) // 32 * 32
            size = tile // 4 // files.size_multiple * files.size_multiple
            edit = replace(edit, size=max(files.native_size, size), tile=tile)
    return files, edit


def load_size(edit: Edit | None, image_side: int, classifier_size: int | None) -> int:
    """The side at which images are loaded: enough for the prior and for the classifier."""
    working = edit.size if edit else 0
    if classifier_size is None:  # a user's own may take nothing but its data's size
        return min(image_side, max(working, _LARGEST_FOR_A_BLACK_BOX))
    return max(working, min(image_side, classifier_size))


def with_flags(edit: Edit, options: Options) -> Edit:
    """`edit`, changed by the flags that were given. An oracle prompt is never stored in it."""
    names = ("prior", "size", "tile", "steps", "strength", "eta", "guidance", "prompt")
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    edit = replace(edit, **given)
    prompt = "" if edit.prompt == "oracle" else edit.prompt
    return replace(edit, prior=absolute_name(edit.prior), prompt=prompt)


def check_edit(edit: Edit, files: PriorFiles, oracle: bool = False) -> None:
    files.check_prompt("oracle" if oracle else edit.prompt)
    if edit.tile and edit.recipe == "paper":
        raise UserError("the paper's recipe redraws the image whole; drop --tile")
    if edit.size % files.size_multiple:
        raise UserError(f"--size {edit.size} won't fit; use a multiple of {files.size_multiple}")
    times = files.schedule.times(edit.steps, edit.strength, direct=edit.recipe == "restore")
    if edit.steps > files.schedule.length or len(times.unique()) < len(times):
        raise UserError(f"--steps {edit.steps} is more than the schedule has room for; lower it")
