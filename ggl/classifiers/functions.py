"""The user's own code: functions and modules, passed in Python or named as module:function."""

import importlib
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ggl.classifiers.held import modules_of
from ggl.classifiers.outputs import Outputs
from ggl.data.listing import Class
from ggl.data.names import match_classes
from ggl.runtime.errors import UserError

Network = Callable[..., Any]

_LEAST_PROBABILITY = 1e-8
_LABEL_LOGIT = 5.0  # for the one class that a label-only model names


@contextmanager
def _blamed(name: str, doing: str = "on a batch") -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise UserError(
            f"{name} failed {doing} with {type(error).__name__}: {error}; mend it, then run "
            "the command again, or resume the run if training had begun"
        ) from error


def import_function(name: str) -> Network:
    """From a module under the working directory or installed, or from a .py file."""
    module, _, function = name.rpartition(":")
    is_file = module.endswith(".py")
    home = str(Path(module).resolve().parent if is_file else Path.cwd())
    if home not in sys.path:
        sys.path.insert(0, home)
    with _blamed(name, "to load"):
        members = runpy.run_path(module) if is_file else vars(importlib.import_module(module))
    if not callable(found := members.get(function)):
        raise UserError(f"{module} has no function {function}; check the name after the colon")
    if isinstance(found, type):
        raise UserError(f"{name} is a class; name an instance of it that has its weights")
    return found


@contextmanager
def evaluating(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Evaluation mode, and afterwards each layer's own again."""
    training = [module for module in modules if getattr(module, "training", False)]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def _copy(tensor: Tensor) -> Tensor:
    """So that the user's code can't spoil our tensors by working in place."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _array(answer: object) -> np.ndarray:
    if isinstance(answer, Tensor):
        answer = (answer.float() if answer.is_floating_point() else answer).numpy(force=True)
    return np.asarray(answer)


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

    @torch.no_grad()
    def reward(edited: Tensor, originals: Tensor, labels: Tensor) -> Tensor:
        with _blamed(name):
            answer = _array(function(*(_copy(x.cpu()) for x in (edited, originals, labels))))
        answer = answer[:, 0] if answer.shape == (len(edited), 1) else answer
        return _numbers(name, answer, (len(edited),), "one score an image").to(edited.device)

    return reward


def _label_logits(outputs: Outputs, labels: list[Any]) -> Tensor:
    """From one label an image. A number is an output, a class of that id, or else a place."""
    spec = outputs.spec
    classes = spec.classes or spec.run_classes
    answers = [Class(text, None) for text in set(labels) if isinstance(text, str)]
    places: dict[object, int] = dict(match_classes(answers, classes).items())
    if spec.outputs and not spec.is_numbered:
        places.update(() if answers else outputs.stated_places().items())
    else:
        ids = [label.id for label in classes]
        by_id = all(map(str.isdecimal, ids)) and ids == sorted(ids, key=int) and not spec.by_place
        places |= {int(name) if by_id else i: i for i, name in enumerate(ids)}
        if not answers:
            spec.check_order(len(classes))
    if unknown := [label for label in labels if label not in places]:
        raise UserError(
            f"{spec.name} returned the label {unknown[0]!r}, which is no class of the data; "
            "return class names, or a score for each of its outputs"
        )
    chosen = torch.tensor([places[label] for label in labels])
    return _LABEL_LOGIT * nn.functional.one_hot(chosen, len(classes)).float()


def as_logits(answer: object, count: int, outputs: Outputs) -> Tensor:
    """From logits, probabilities, or one label an image."""
    array = _array(answer)
    if array.shape == (count,):
        return _label_logits(outputs, array.tolist())
    shape = count, max(1, array.shape[-1]) if array.ndim == 2 else 1
    scores = _numbers(outputs.spec.name, array, shape, "a row of scores, or a label, for each")
    if isinstance(answer, Tensor) and answer.requires_grad:
        scores = answer.float()
    if (scores >= 0).all() and ((scores.sum(1) - 1).abs() < 0.01).all():
        scores = scores.clamp(min=_LEAST_PROBABILITY).log()
    return outputs(scores)


def as_classifier(network: Network, outputs: Outputs) -> Callable[[Tensor], Tensor]:
    """A module gets images where its weights are, and a function gets them on the CPU."""
    name, modules = outputs.spec.name, modules_of(network)
    own = chain(network.parameters(), network.buffers()) if isinstance(network, nn.Module) else ()
    like = next((tensor for tensor in own if tensor.is_floating_point()), torch.empty(0))

    def classify(images: Tensor) -> Tensor:
        # A program that passes its own code gets its own tracebacks.
        blame = _blamed(name) if outputs.spec.kind == "function" else nullcontext()
        with blame, evaluating(modules), torch.set_grad_enabled(images.requires_grad):
            answer = network(_copy(images.to(like)))
            answer = getattr(answer, "logits", answer)  # as transformers' models return them
            answer = answer if isinstance(answer, Tensor) else _array(answer)
        return as_logits(answer, len(images), outputs).to(images.device)

    return classify


def check_gradient(name: str, classifier: Callable[[Tensor], Tensor], images: Tensor) -> None:
    classifier(images)  # a fault that has nothing to do with gradients gets its own message
    images = images.clone().requires_grad_()
    try:
        torch.autograd.grad(classifier(images).sum(), images)
    except Exception as error:  # such as torch's, at .numpy() or after .detach()
        raise UserError(
            f"no gradient passes through {name}; train against it with train-rl, "
            "or train_rl in Python"
        ) from error
