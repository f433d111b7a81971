"""The user's own functions, named as module:function. No gradient passes through them."""

import importlib
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ggl.data.listing import Class
from ggl.runtime.errors import UserError

_LEAST_PROBABILITY = 1e-8
_LABEL_LOGIT = 5.0  # for the one class that a label-only model names


def _failure(name: str, doing: str, error: BaseException) -> UserError:
    return UserError(
        f"{name} failed {doing} with {type(error).__name__}: {error}; mend it and run again, "
        "with --resume if training had begun"
    )


def import_function(name: str) -> Callable[..., Any]:
    """From a module under the working directory or installed, or from a .py file."""
    module, _, function = name.rpartition(":")
    home = str(Path(module).resolve().parent if module.endswith(".py") else Path.cwd())
    if home not in sys.path:
        sys.path.insert(0, home)
    try:
        is_file = module.endswith(".py")
        members = runpy.run_path(module) if is_file else vars(importlib.import_module(module))
    except (Exception, SystemExit) as error:
        raise _failure(name, "to load", error) from error
    if not callable(found := members.get(function)):
        raise UserError(f"{module} has no function {function}; check the name after the colon")
    return found


def _ask(name: str, function: Callable[..., Any], *tensors: Tensor) -> np.ndarray:
    """Copies go in, so that the function can't spoil our tensors by working in place."""
    try:
        with torch.no_grad():
            answer = function(
                *(t.detach().cpu().clone(memory_format=torch.contiguous_format) for t in tensors)
            )
        if isinstance(answer, Tensor):
            answer = (answer.float() if answer.is_floating_point() else answer).numpy(force=True)
        return np.asarray(answer)
    except (Exception, SystemExit) as error:
        raise _failure(name, "on a batch", error) from error


def _numbers(name: str, answer: np.ndarray, shape: tuple[int, ...], wanted: str) -> Tensor:
    if answer.shape != shape or answer.dtype.kind not in "biuf":
        found = f"{answer.dtype} {list(answer.shape)}"
        raise UserError(f"{name} returned {found} for {shape[0]} images; return {wanted}")
    numbers = torch.from_numpy(answer.astype(np.float32))
    if not numbers.isfinite().all():
        raise UserError(f"{name} returned NaN or infinity; have it return finite numbers")
    return numbers


def reward_function(name: str) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    function = import_function(name)

    def reward(edited: Tensor, originals: Tensor, labels: Tensor) -> Tensor:
        answer = _ask(name, function, edited, originals, labels)
        answer = answer[:, 0] if answer.shape == (len(edited), 1) else answer
        return _numbers(name, answer, (len(edited),), "one score an image").to(edited.device)

    return reward


def _log_if_probabilities(scores: Tensor) -> Tensor:
    if (scores >= 0).all() and ((scores.sum(1) - 1).abs() < 0.01).all():
        return scores.clamp(min=_LEAST_PROBABILITY).log()
    return scores


def as_logits(name: str, answer: np.ndarray, count: int, classes: Sequence[Class]) -> Tensor:
    """From logits, probabilities, or one label an image: a class's place, id or name."""
    if answer.shape == (count,):
        places: dict[object, int] = {label.name: i for i, label in enumerate(classes)}
        places |= {label.id: i for i, label in enumerate(classes)}
        numbered = all(label.id.isdecimal() for label in classes)
        places |= {int(label.id) if numbered else i: i for i, label in enumerate(classes)}
        if unknown := [label for label in answer.tolist() if label is None or label not in places]:
            raise UserError(
                f"{name} returned the label {unknown[0]!r}, which is no class of the data; "
                f"return class names, or a score for each of the {len(classes)} classes"
            )
        chosen = torch.tensor([places[label] for label in answer.tolist()])
        return _LABEL_LOGIT * torch.nn.functional.one_hot(chosen, len(classes)).float()
    wanted = f"scores [{count}, {len(classes)}] or one label an image"
    width = max(len(classes), answer.shape[-1] if answer.ndim == 2 else 0)
    return _log_if_probabilities(_numbers(name, answer, (count, width), wanted))


def classifier_function(name: str, classes: Sequence[Class]) -> Callable[[Tensor], Tensor]:
    function = import_function(name)

    def classify(images: Tensor) -> Tensor:
        return as_logits(name, _ask(name, function, images), len(images), classes).to(images.device)

    return classify


def own_classifier(
    network: Callable[..., Any], classes: Sequence[Class]
) -> Callable[[Tensor], Tensor]:
    """A program's module or function. Gradients pass through it, if they are needed and can."""
    name = "the classifier"
    weights = network.parameters() if isinstance(network, nn.Module) else ()
    like = next(iter(weights), torch.empty(0))

    def classify(images: Tensor) -> Tensor:
        answer = network(images.to(like).clone(memory_format=torch.contiguous_format))
        answer = getattr(answer, "logits", answer)  # as transformers' models return them
        if images.requires_grad and not getattr(answer, "requires_grad", False):
            raise UserError(f"no gradient passes through {name}; train against it with train_rl")
        if not isinstance(answer, Tensor) or answer.ndim == 1:
            answer = answer.numpy(force=True) if isinstance(answer, Tensor) else np.asarray(answer)
            return as_logits(name, answer, len(images), classes).to(images.device)
        if answer.ndim != 2 or len(answer) != len(images) or answer.shape[1] < len(classes):
            raise UserError(
                f"{name} returned {list(answer.shape)} for {len(images)} images; return scores "
                f"[{len(images)}, {len(classes)}]"
            )
        return _log_if_probabilities(answer.to(images))

    return classify
