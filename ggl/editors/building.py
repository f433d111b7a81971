"""From a config to its editor."""

import torch
from torch import Tensor

from ggl.editors.cascade import Cascade
from ggl.editors.configs import (
    CascadeConfig,
    DenoiseConfig,
    DiffusionConfig,
    EditorConfig,
    RestorerConfig,
)
from ggl.editors.denoise import Denoise, FineDenoise
from ggl.editors.diffusion import DiffusionEditor, sampler_times
from ggl.editors.editor import Editor
from ggl.editors.gains import Gains
from ggl.editors.restorer import Restorer
from ggl.editors.sdedit import SDEdit
from ggl.editors.tiled import Tiled
from ggl.nets.fine_detail import FineDetail
from ggl.priors.loading import Prior, PriorFiles
from ggl.runtime.errors import UserError


def _check_fit(config: DiffusionConfig, files: PriorFiles) -> None:
    files.check_prompt(config.prompt)
    if config.size % files.size_multiple:
        raise UserError(f"--size {config.size} won't fit; use a multiple of {files.size_multiple}")
    too_many = config.steps > files.schedule.length
    if too_many or (sampler_times(config, files.schedule).diff() == 0).any():
        raise UserError(f"--steps {config.steps} is more than the schedule has room for; lower it")


def checked_prior(config: DiffusionConfig, lora: dict[str, Tensor] | None = None) -> PriorFiles:
    """The prior's files, once the config and the LoRA are known to fit it. No weights load."""
    files = PriorFiles(config.prior)
    _check_fit(config, files)
    files.check_lora(lora or {})
    return files


def diffusion_editor(
    config: DiffusionConfig, prior: Prior, source: torch.Generator, seed: int = 0
) -> DiffusionEditor:
    """With no tiling. Its own networks get their initial weights from `source` and `seed`."""
    if not isinstance(config, DenoiseConfig):
        return SDEdit(config, prior, Gains(source) if config.exposure_gains else None)
    gains = Gains(source, config.detail_gains) if config.exposure_gains else None
    if isinstance(config, CascadeConfig):
        return Cascade(config, prior, gains, seed)
    if config.fine_detail:
        return FineDenoise(config, prior, gains, FineDetail(source))
    return Denoise(config, prior, gains)


def tiled(editor: Editor) -> Editor:
    return Tiled(editor) if editor.config.tile else editor


def load_editor(
    config: EditorConfig,
    lora: dict[str, Tensor],
    weights: dict[str, Tensor],
    device: torch.device,
    dtype: torch.dtype,
) -> Editor:
    """A frozen editor. Its LoRA is merged into the prior, so that it costs nothing to run."""
    editor: Editor
    if isinstance(config, RestorerConfig):
        editor = Restorer(config, dtype, seed=0)
    else:
        files = PriorFiles(config.prior)
        try:
            _check_fit(config, files)
        except UserError as error:  # here the settings come from a file, and no flag changes them
            raise UserError(
                f"the glasses' size, steps or prompt don't fit {config.prior}; "
                "give the --prior that they were trained with, or restore their file"
            ) from error
        editor = diffusion_editor(config, files.load(device, dtype, lora), torch.Generator())
    editor.load_weights(weights)
    return tiled(editor.to(device).requires_grad_(False))


def timesteps(config: EditorConfig) -> list[int]:
    """Those at which the editor runs its prior."""
    if isinstance(config, RestorerConfig):
        return []
    return sampler_times(config, PriorFiles(config.prior).schedule)[:-1].tolist()
