"""Where a run starts: which editor it trains, from which weights, and which of them learn."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ggl.config import SMALL_IMAGE, EditorOptions, RlConfig, SftConfig, WeightOptions
from ggl.editors.building import checked_prior, diffusion_editor, tiled
from ggl.editors.choice import usual_config, with_flags
from ggl.editors.configs import (
    CascadeConfig,
    DenoiseConfig,
    EditorConfig,
    RestorerConfig,
    SDEditConfig,
)
from ggl.editors.editor import Editor
from ggl.editors.restorer import Restorer
from ggl.glasses.file import GlassesFile, read_glasses
from ggl.priors import lora
from ggl.runtime import runs
from ggl.runtime.console import say
from ggl.runtime.errors import UserError
from ggl.runtime.records import flag, flattened, updated
from ggl.runtime.seeds import generator
from ggl.training.settings import recipe_defaults

RESTORER_START = "photos"
# These mean something only to a prior, so giving one chooses the diffusion editor.
_PRIOR_FLAGS: tuple[str, ...] = (
    "size",
    "steps",
    "strength",
    "eta",
    "prompt",
    "guidance",
    "rank",
    "targets",
)
_PRIOR_FLAGS += ("tone", "lens", "last_steps", "recompute", "tone_rate")


@dataclass(frozen=True)
class Learnable:
    """Which parts of a diffusion editor a run's objective is able to train."""

    gains: bool  # per-step PPO can't: its actions come after the gains are applied
    restorer: bool  # a restorer behind the prior, which needs clean targets
    tiles: bool  # per-step PPO takes the image whole
    from_rewards: bool  # rewards are too noisy to teach a UNet sharpness, so detail gains do

    @staticmethod
    def by(config: SftConfig | RlConfig) -> Learnable:
        gains = config.weights.tone
        if isinstance(config, SftConfig):
            restorer = config.loss.lens and config.has_clean_loss
            return Learnable(gains=gains, restorer=restorer, tiles=True, from_rewards=False)
        groups = config.rl.group > 1
        return Learnable(gains=gains and groups, restorer=False, tiles=groups, from_rewards=True)


def with_default_editor[T: SftConfig | RlConfig](config: T, side: int, device: torch.device) -> T:
    """Without CUDA, photos get the restorer, unless a flag asks for a prior."""
    given, usual = flattened(config), flattened(recipe_defaults(type(config)))
    is_chosen = given["editor"] or given["prior"] or given["method"] != usual["method"]
    has_start = config.weights.init not in (None, "none")
    if is_chosen or has_start or side <= SMALL_IMAGE or device.type == "cuda":
        return config
    reasons = [flag(name) for name in _PRIOR_FLAGS if given.get(name) != usual.get(name)]
    reasons += ["--group 1"] * (given.get("group") == 1)
    if reasons:
        say(f"{reasons[0]} is for a prior, so photos get Stable Diffusion: slow without CUDA.")
        return config
    say(
        "Without CUDA, Stable Diffusion is too slow to train, so photos get the restorer; "
        "--editor diffusion chooses its LoRA."
    )
    return updated(config, {"editor": "restorer"})


def _restorer_alone(glasses: GlassesFile, name: str) -> GlassesFile:
    if isinstance(glasses.config, RestorerConfig):
        return glasses
    if not isinstance(glasses.config, CascadeConfig):
        raise UserError(f"--init {name} holds no restorer; drop it, or drop --editor")
    weights = {
        key: tensor
        for key, tensor in glasses.weights.items()
        if key.startswith("restorer.") and not key.startswith("restorer.condition.")
    }
    config = RestorerConfig(tile=glasses.config.tile)
    return replace(glasses, config=config, lora={}, weights=weights)


def read_init(name: str | None, options: EditorOptions, folder: Path) -> GlassesFile | None:
    """The glasses that a run starts from. A run that has begun keeps a copy of them."""
    wants_restorer = options.editor == "restorer"
    if name == "none" or not (name or wants_restorer):
        return None
    kept = folder / runs.INIT
    init = read_glasses(kept if kept.exists() else name or RESTORER_START)
    if wants_restorer:
        init = _restorer_alone(init, name or RESTORER_START)
        return init if name else replace(init, classifier=None)
    if isinstance(init.config, RestorerConfig) and options.editor:
        raise UserError(f"--init {name} has no prior; drop it, or drop --editor")
    if isinstance(init.config, SDEditConfig) != (options.method == SDEditConfig.name):
        recipe = "paper" if isinstance(init.config, SDEditConfig) else "restore"
        raise UserError(f"--init {name} edits another way; add --recipe {recipe}")
    return init


def choose_config(
    options: EditorOptions, init: GlassesFile | None, side: int, learnable: Learnable
) -> EditorConfig:
    """The editor of `init`, or the usual one for this side, with the parts that can learn."""
    config: EditorConfig
    if init is None and options.editor == "restorer":
        config = RestorerConfig()
    elif init is None:
        config = usual_config(options, side, learnable.tiles, learnable.restorer)
    elif isinstance(init.config, SDEditConfig):  # each of the paper's trainers has its own sampler
        usual = usual_config(replace(options, prior=options.prior or init.config.prior), side)
        config = replace(usual, exposure_gains=init.config.exposure_gains)
    else:
        config = init.config
    config = with_flags(config, options)

    if isinstance(config, RestorerConfig):
        return config
    if isinstance(config, DenoiseConfig):
        is_cascade = isinstance(config, CascadeConfig)
        if learnable.restorer and config.tile and (is_cascade or not config.exposure_gains):
            return CascadeConfig(**vars(config))  # its restorer does the gains' work, and better
        if learnable.gains:
            config = replace(
                config,
                detail_gains=config.detail_gains or learnable.from_rewards,
                fine_detail=config.fine_detail or (config.tile > config.size and not is_cascade),
            )
    return replace(config, exposure_gains=config.exposure_gains or learnable.gains)


def trains_restorer(config: EditorConfig, learnable: Learnable) -> bool:
    behind_a_prior = isinstance(config, CascadeConfig) and learnable.restorer and config.tile > 0
    return behind_a_prior or isinstance(config, RestorerConfig)


def trainable_editor(
    config: EditorConfig,
    init: GlassesFile | None,
    options: WeightOptions,
    learnable: Learnable,
    seed: int,
    device: torch.device,
    dtype: torch.dtype,
) -> Editor:
    editor: Editor
    if isinstance(config, RestorerConfig):
        editor = Restorer(config, dtype, seed)
    else:
        prior, source = checked_prior(config).load(device, dtype), generator("weights", seed)
        if prior.text:  # a missing tokenizer should stop us before the run's folder is written
            prior.text([config.prompt], device)
        if init:
            lora.load(prior.unet, init.lora)
        else:  # the paper's RL starts its LoRA from a Gaussian, and its SFT from a uniform draw
            is_gaussian = isinstance(config, SDEditConfig) and learnable.from_rewards
            lora.attach(prior.unet, options.targets, options.rank, source, is_gaussian)
        editor = diffusion_editor(config, prior, source, seed)
        learns_restorer = trains_restorer(config, learnable)
        for name, network in editor.named_children():
            if name == "restorer":
                network.requires_grad_(learns_restorer)
            elif name != "unet":
                network.requires_grad_(learnable.gains and not learns_restorer)
    if init:
        editor.load_weights(init.weights, partly=True)
    return tiled(editor.to(device))
