"""From flags and the images' size to an editor's config."""

from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from typing import Any

from ggl.config import (
    CIFAR_PRIOR,
    LARGEST_FOR_OWN_CODE,
    SMALL_IMAGE,
    STABLE_DIFFUSION,
    DamageOptions,
    EditorOptions,
)
from ggl.editors.configs import (
    RESTORER_TILE,
    DenoiseConfig,
    DiffusionConfig,
    EditorConfig,
    RestorerConfig,
    SDEditConfig,
)
from ggl.priors.loading import PriorFiles
from ggl.recipes import DENOISE_SAMPLER, PAPER_SFT_SAMPLER
from ggl.runtime.errors import UserError
from ggl.runtime.hub import absolute_name

_LARGEST_PIXEL_SIZE = 128  # attention over more pixels than this is too slow for a default
_SHRUNKEN_TILE = 64  # what the prior sees of a tile that is twice as wide


def usual_config(
    options: EditorOptions, side: int, may_tile: bool = True, for_cascade: bool = False
) -> DiffusionConfig:
    """The prior for images of this side, and how it should edit them where no flag says."""
    files = PriorFiles(options.prior or (CIFAR_PRIOR if side <= SMALL_IMAGE else STABLE_DIFFUSION))
    native, multiple = files.native_size, files.size_multiple
    fitted = min(side, _LARGEST_PIXEL_SIZE) // multiple * multiple
    size = native if files.vae else max(native, fitted)
    if options.method == SDEditConfig.name:
        return SDEditConfig(prior=files.name, size=size, **PAPER_SFT_SAMPLER)
    config = DenoiseConfig(prior=files.name, size=size, **DENOISE_SAMPLER)
    is_large = side > max(size, _LARGEST_PIXEL_SIZE) and not options.size
    if files.vae or not may_tile or options.tile == 0 or not (options.tile or is_large):
        return config
    if for_cascade and not options.tile:  # the prior sees a quarter of the restorer's tile
        tile = min(side, RESTORER_TILE) // 32 * 32
        return replace(config, size=max(native, tile // 4 // multiple * multiple), tile=tile)
    size = max(native, _SHRUNKEN_TILE)
    return replace(config, size=size, tile=2 * size)


def with_flags(config: EditorConfig, options: EditorOptions) -> EditorConfig:
    """`config`, changed by those of its flags that were given. It never keeps an oracle prompt."""
    flags = asdict(options)
    given: dict[str, Any] = {
        field.name: flags[field.name]
        for field in fields(config)
        if flags.get(field.name) is not None
    }
    config = replace(config, **given)
    if isinstance(config, RestorerConfig):
        return config
    if isinstance(config, DenoiseConfig) and config.fine_detail and not config.tile:
        raise UserError("these glasses' fine-detail network works only on tiles; drop --tile 0")
    return replace(
        config,
        prior=absolute_name(config.prior),
        size=config.size or PriorFiles(config.prior).native_size,
        prompt="" if config.prompt == "oracle" else config.prompt,
    )


def flags_of(config: EditorConfig) -> EditorOptions:
    """The flags that make another editor work as this one does."""
    names = {field.name for field in fields(EditorOptions)}
    return EditorOptions(**{name: x for name, x in asdict(config).items() if name in names})


def check_kind(config: EditorConfig, options: EditorOptions, name: str) -> None:
    """Flags can't turn trained glasses into another kind of editor."""
    is_restorer = isinstance(config, RestorerConfig)
    if options.editor and is_restorer != (options.editor == "restorer"):
        raise UserError(f"{name} has the {config.name} editor; drop --editor")
    if options.method and isinstance(config, SDEditConfig) != (options.method == "sdedit"):
        raise UserError(f"{name} has the {config.name} editor; drop --recipe or --method")


def unused_flags(configs: list[EditorConfig], options: EditorOptions) -> dict[str, str]:
    """The editor flags that none of these editors would heed, with the reasons."""
    samplers = [config for config in configs if isinstance(config, DiffusionConfig)]
    if not samplers:
        names = "method prior size steps strength eta prompt guidance" + " tile" * (not configs)
        return {names: "no prior edits the images"}
    reasons = {}
    if not options.prompt and not any(config.prompt for config in samplers):
        reasons["guidance"] = "there is no --prompt"
    if all(isinstance(config, DenoiseConfig) and config.steps == 1 for config in samplers):
        reasons["eta"] = "a single step to the clean image draws no noise"
    if all(config.guidance == 0 for config in samplers):
        reasons["prompt"] = "--guidance 0 ignores it"
    return reasons


def keeps_own_size(configs: Sequence[EditorConfig], damage: DamageOptions) -> bool:
    """Images are scored as they will be used, unless the recipe or --degrade needs squares."""
    return bool(configs) and not damage.degrade and not any(each.squashes for each in configs)


def load_size(config: EditorConfig | None, image_side: int, classifier_size: int | None) -> int:
    """The side to which images are squashed, if they are: enough for editor and classifier."""
    working, tile = (config.size, config.tile) if config else (0, 0)
    if classifier_size is None:  # a user's own may take nothing but its data's size
        return min(image_side, max(working, LARGEST_FOR_OWN_CODE))
    return max(working, min(image_side, max(classifier_size, tile)))
