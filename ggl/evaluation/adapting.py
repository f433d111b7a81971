"""Baselines that change a copy of the classifier: new BatchNorm statistics, and fine-tuning."""

import time
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ggl.classifiers.classifier import Classifier
from ggl.evaluation.baseline_data import BaselineData
from ggl.runtime.console import say, tracked
from ggl.runtime.devices import pick_dtype

_MOST_FOR_STATISTICS = 512
_MIXES = (0.25, 0.5, 0.75, 1.0)  # the new statistics' share
# The share of the weights that learn, from the input's end, and their rate.
_SETTINGS = ((0.5, 1e-3), (0.5, 1e-4), (1.0, 1e-4), (1.0, 1e-5))
_PILOT_SHARE = 0.1  # of the run's time, for each setting; as a user's tuning, it is not charged
_VALIDATIONS, _WARMUP = 4, 5


def _module(classifier: Classifier) -> nn.Module:
    assert isinstance(classifier.network, nn.Module)
    return classifier.network


@torch.no_grad()
def with_new_statistics(
    classifier: Classifier, data: BaselineData
) -> tuple[str, Classifier] | None:
    """Those of the training images, mixed with its own (Schneider et al., 2020)."""
    adapted = classifier.copy()
    layers = [m for m in _module(adapted).modules() if isinstance(m, _BatchNorm)]
    if not (layers := [layer for layer in layers if layer.track_running_stats]):
        return None
    buffers = [x for layer in layers for name, x in layer.named_buffers() if "running" in name]
    old, hooks = [x.clone() for x in buffers], []
    for layer in layers:
        layer.reset_running_stats()
        layer.momentum = None  # a plain mean over the batches
        # A classifier always runs in evaluation mode, so each layer is switched as it is reached.
        hooks.append(layer.register_forward_pre_hook(lambda m, _: setattr(m, "training", True)))
    for batch in data.training(_MOST_FOR_STATISTICS):
        if len(batch.ids) > 1:
            adapted(batch.images)
    for hook, layer in zip(hooks, layers, strict=True):
        hook.remove()
        layer.eval()
    new = [x.clone() for x in buffers]

    def mixed(share: float) -> Classifier:
        for buffer, before, after in zip(buffers, old, new, strict=True):
            buffer.copy_(before.lerp(after, share))
        return adapted

    share = max(_MIXES, key=lambda share: data.score(mixed(share)))
    return f"{share:.0%} new statistics", mixed(share)


def _training(
    start: Classifier, data: BaselineData, share: float, rate: float, seconds: float, stops: int
) -> Iterator[Classifier]:
    """A copy that learns by AdamW with a falling rate. It is yielded `stops` times, evenly."""
    tuned, spent, device = start.copy(), 0.0, data.train.device
    is_half = pick_dtype(device, training=True) == torch.bfloat16  # as for the glasses
    weights: list[torch.Tensor] = list(_module(tuned).parameters())
    weights = weights[: max(1, round(share * len(weights)))]
    weights += [tuned.weight, tuned.bias] if share == 1 and len(tuned.weight) else []
    optimiser = torch.optim.AdamW([x.requires_grad_() for x in weights], rate)
    batches = enumerate(data.training(), 1)
    for stop in range(1, stops + 1):
        while spent < seconds * stop / stops:
            started = time.perf_counter()
            update, batch = next(batches)
            optimiser.param_groups[0]["lr"] = (
                rate * min(1, update / _WARMUP) * (1 - spent / seconds)
            )
            with torch.autocast(device.type, torch.bfloat16, is_half):
                # A user's module runs with gradients only if its input has them.
                logits = tuned(batch.images.requires_grad_(tuned.outputs.spec.is_users_code))
            F.cross_entropy(logits.float(), batch.labels).backward(inputs=weights)
            nn.utils.clip_grad_norm_(weights, 1)
            optimiser.step()
            optimiser.zero_grad()
            spent += time.perf_counter() - started
        yield tuned


@torch.enable_grad()
def fine_tuned(start: Classifier, data: BaselineData, seconds: float) -> tuple[str, Classifier]:
    """Short pilots choose the layers and the rate; then validation chooses when to stop."""

    def pilot(setting: tuple[float, float]) -> tuple[int, float]:
        return data.score(*_training(start, data, *setting, _PILOT_SHARE * seconds, 1))

    say(f"fine-tuning a copy of the classifier for {seconds:,.0f} s, after short pilots")
    share, rate = max(tracked("pilots", _SETTINGS), key=pilot)
    stops = tracked("fine-tuning", _training(start, data, share, rate, seconds, _VALIDATIONS))
    best = max((tuned.copy() for tuned in stops), key=data.score)
    return f"{'all' if share == 1 else 'early'} layers at {rate:g}, for {seconds:,.0f} s", best
