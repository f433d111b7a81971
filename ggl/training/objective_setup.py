"""Each objective, set up for the editor that it will train."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.amp import GradScaler

from ggl.classifiers.classifier import Classifier
from ggl.config import RlConfig, SftConfig
from ggl.data.dataset import Batch
from ggl.data.filters import resized
from ggl.data.loader import Loader
from ggl.editors.building import diffusion_editor, tiled
from ggl.editors.diffusion import DiffusionEditor
from ggl.editors.editor import Context, Editor
from ggl.priors import lora
from ggl.training import losses
from ggl.training.backprop import Backprop
from ggl.training.contexts import Contexts
from ggl.training.crops import Crops, random_crops
from ggl.training.grouped_ppo import GroupedPPO
from ggl.training.ppo import PPO
from ggl.training.rewards import Reward
from ggl.training.subspace import Reinforce, ReplayedReinforce
from ggl.training.trajectories import Trajectories

_CALIBRATION_IMAGES = 8


def crop_side(editor: Editor, classifier: Classifier | None, loader: Loader) -> int:
    """`classifier` is the one whose stages the loss compares, if it does."""
    shape = [min(editor.config.tile, *editor.unwrapped.tile_shape(loader.size, loader.size))] * 2
    if classifier:
        crops = [random_crops(x.images, shape, x.ids) for x in _calibration_images(loader)]
        classifier.maps(torch.cat(crops), len(losses.STAGE_WEIGHTS))
    return shape[0]


def soften_gradients(classifier: Classifier, loader: Loader) -> None:
    classifier.soften_gradients()
    shape = [min(loader.size, classifier.size or loader.size)] * 2
    classifier(torch.cat([resized(x.images, shape) for x in _calibration_images(loader)]))


def _calibration_images(loader: Loader) -> Iterator[Batch]:
    """SoftReLU takes its scale from its first input, which must not depend on rank or resuming."""
    return loader.batches(loader.spans(_CALIBRATION_IMAGES)[:1])


def make_backprop(
    config: SftConfig,
    editor: Editor,
    classifier: Classifier,
    contexts: Contexts,
    micro_batch: int,
    crops: Crops | None,
    scaler: GradScaler,
) -> Backprop:
    loss = config.loss
    if isinstance(sampler := editor.unwrapped, DiffusionEditor):
        steps = min(len(sampler.times) - 1, loss.last_steps or len(sampler.times))
        is_heavy = steps > 1 and not sampler.prior.codec.lossless
        sampler.recomputes = loss.recompute == "on" or (loss.recompute == "auto" and is_heavy)
        sampler.last_steps = loss.last_steps
    if crops:
        terms = losses.crop_terms(loss)
        return Backprop(editor.unwrapped, classifier, terms, contexts, micro_batch, crops, scaler)
    terms = losses.whole_image_terms(loss, config.damage.leaves_clean_targets)
    return Backprop(editor, classifier, terms, contexts, micro_batch, scaler=scaler)


def make_policy_gradient(
    config: RlConfig,
    editor: Editor,
    reward: Reward,
    contexts: Contexts,
    micro_batch: int,
    folder: Path,
    scaler: GradScaler,
) -> PPO | Reinforce:
    parts = reward, config.rl, contexts, micro_batch, Trajectories(folder)
    if config.rl.group == 1:
        assert isinstance(editor, DiffusionEditor)
        return (GroupedPPO if config.rl.rollouts > 1 else PPO)(editor, *parts, scaler)
    if isinstance(sampler := editor.unwrapped, DiffusionEditor):
        sampler.recomputes = len(sampler.times) > 2
    kind = Reinforce if config.rl.ppo_epochs == 1 else ReplayedReinforce
    return kind(editor, *parts, partial(_untuned_edit, editor.unwrapped), scaler)


def _untuned_edit(editor: Editor, images: Tensor, context: Context) -> Tensor:
    """By the prior alone. An untrained restorer is the identity."""
    if not isinstance(editor, DiffusionEditor):
        return images
    plain = diffusion_editor(editor.config.untuned(), editor.prior, torch.Generator())
    with lora.disabled(editor.unet):
        return tiled(plain)(images, context)
