"""From --classifier, which may name other glasses, to a classifier for the data's classes."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ggl.classifiers.order import order_doubt
from ggl.classifiers.spec import ClassifierSpec
from ggl.config import FUNCTION_NAME, ClassifierOptions
from ggl.data.listing import Class, Listing
from ggl.data.names import match_classes
from ggl.data.readers.own import OwnListing
from ggl.data.readers.text import read_text, tidy
from ggl.glasses.file import GlassesFile, read_glasses
from ggl.runtime import runs
from ggl.runtime.errors import ClassError, UserError
from ggl.runtime.hub import CLASSIFIER_NAME, absolute_classifier, same_model


def _stated_outputs(path: Path) -> dict[str, str]:
    outputs: dict[str, str] = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if line.strip() and not line.startswith("#"):
            match = re.fullmatch(r"(.+):\s*(\S.*)", line.strip())
            if not match or tidy(match[1]) in outputs:
                raise UserError(
                    f"line {number} of {path} must give a new class its outputs, as in dog: 151-268"
                )
            outputs[tidy(match[1])] = match[2]
    if not outputs:
        raise UserError(f"{path} is empty; write lines such as dog: 151-268")
    return outputs


def _is_same_task(earlier: ClassifierSpec, name: str, classes: list[Class]) -> bool:
    """Whether the classifier called `name` takes its classes from an earlier run's."""
    shared = len(match_classes(classes, earlier.classes))
    if not earlier.is_users_code:
        is_fixed = bool(earlier.probe) or earlier.has_own_head
        return same_model(earlier.name, name) and (is_fixed or shared == len(classes))
    if CLASSIFIER_NAME.fullmatch(name):
        return False
    if not classes:
        return earlier.is_numbered or name == earlier.name
    return shared == len(classes) or bool(shared and earlier.among)


def _named(choice: str, classes: list[Class], earlier: ClassifierSpec | None) -> ClassifierSpec:
    is_model = CLASSIFIER_NAME.fullmatch(choice)
    if not is_model and (Path(choice).exists() or choice in runs.shipped_glasses()):
        with suppress(UserError):
            if spec := read_glasses(choice).classifier:
                return spec
    elif is_model or FUNCTION_NAME.fullmatch(choice) or choice.startswith("own:"):
        name = absolute_classifier(choice)
        if earlier and _is_same_task(earlier, name, classes):
            return replace(earlier, name=name, from_file=False)
        return ClassifierSpec(name, classes)
    raise UserError(
        f"--classifier {choice} is not a run, and names no kind; "
        "put clip:, open_clip:, timm:, hf: or probe: before the model, or give module:function"
    )


def _for_own_code(
    spec: ClassifierSpec, classes: list[Class], doubt: str, earlier: ClassifierSpec | None
) -> ClassifierSpec:
    """Its classes are the run's or the data's, never a mix. Its width will show whose order."""
    if spec.classes is not classes:  # the run's, which hold all of the data's
        places = tuple(match_classes(classes, spec.classes).values())
        is_fewer = len(places) < len(spec.classes)
        return replace(spec, data_places=places, doubt=doubt) if is_fewer else spec
    if earlier and earlier.is_users_code and not (earlier.is_numbered or spec.outputs):
        shared = match_classes(classes, earlier.classes)
        is_moved = any(shared.get(label.id, i) != i for i, label in enumerate(classes))
        if shared and earlier.outputs:
            spec = replace(spec, outputs=earlier.outputs)
        elif is_moved and len(classes) == len(earlier.classes):
            doubt = "the run and the data have as many classes, but in other places"
    places = () if spec.outputs else tuple(range(len(classes)))
    return replace(spec, data_places=places, doubt=doubt)


def _renamed(classes: list[Class], known: list[Class]) -> list[Class]:
    """A folder that has no name here keeps the one that the run gave it."""
    names = dict(known)
    return [
        Class(label, names.get(label) or name) if name in (None, label) else Class(label, name)
        for label, name in classes
    ]


def _check_places(classes: list[Class], positions: dict[str, int], among: tuple[int, ...]) -> None:
    owners: dict[int, Class] = {}
    for label in classes:
        if label.id not in positions or (among and positions[label.id] not in among):
            remedy = "--score-among" if among else "--classifier"
            raise ClassError(
                f"the run doesn't know class '{label}'; remove or rename it, "
                f"or pass {remedy} to start from the data's own classes"
            )
        if (other := owners.setdefault(positions[label.id], label)) != label:
            raise UserError(f"'{other.id}' and '{label.id}' are one class to the run; merge them")


def choose_classifier(
    choice: str | ClassifierSpec,
    data: Listing | list[Class],
    options: ClassifierOptions,
    earlier: ClassifierSpec | None = None,
) -> tuple[ClassifierSpec, dict[str, int]]:
    """A new classifier over the data's classes, or a run's own; and each class's logit.

    `earlier` is the classifier of a run at hand. If `choice` names it again, it lends its head,
    its classes and how they were tied to its outputs.
    """
    classes = data.classes if isinstance(data, Listing) else data
    is_bare = isinstance(data, OwnListing) and data.is_bare
    count = len(classes)
    if is_bare and earlier and earlier.is_users_code:  # they count the run's classes
        classes = [Class(str(n), None) for n in range(max(len(classes), len(earlier.classes)))]
        earlier = replace(earlier, classes=classes)
    earlier = replace(earlier, among=()) if earlier and options.score_among else earlier
    spec = choice if isinstance(choice, ClassifierSpec) else _named(choice, classes, earlier)
    if options.class_outputs:
        spec = replace(spec, outputs=_stated_outputs(options.class_outputs))
        if spec.is_users_code and classes and not spec.among:  # the file replaces the run's order
            spec = replace(spec, classes=classes)
    spec = replace(spec, among=() if options.score_among else spec.among)
    if spec.has_own_head and not spec.among and not (is_bare and spec.outputs):
        # It knows its classes, whichever of them the run met.
        spec = replace(spec, classes=classes if is_bare else _renamed(classes, spec.classes))
        classes = spec.classes
    elif spec.is_users_code and is_bare and (spec.is_numbered or not spec.outputs):
        spec = replace(spec, classes=classes, outputs={label.id: label.id for label in classes})
        spec = replace(spec, data_places=tuple(range(count)))
    elif spec.is_users_code and earlier and not isinstance(data, Listing):
        spec = replace(spec, has_data=False)
    elif spec.is_users_code:
        doubt = order_doubt(data) if isinstance(data, Listing) else ""
        spec = _for_own_code(spec, classes, doubt, earlier)
        spec = replace(spec, by_place=isinstance(data, OwnListing))

    positions = match_classes(classes, spec.classes)
    if isinstance(data, OwnListing) and is_bare:  # label N is logit N, and may have no image
        positions = {str(place): place for place in range(len(spec.classes))}
        present = {item.label for items in data.splits.values() for item in items}
        classes = [label for label in classes if label.id in present]
    if options.score_among == "data":
        places = {positions[label.id] for label in classes if label.id in positions}
        spec = replace(spec, among=tuple(sorted(places)))
        if len(classes) < 2:
            raise UserError("the data has only one class to score among; drop --score-among")
    _check_places(classes, positions, spec.among)
    spec = replace(spec, template=options.template or spec.template)
    spec.check()
    return spec, positions if classes else {"": 0}  # a stand-in, until `with_pseudo_labels` has run


def lender(choice: object, spec: ClassifierSpec) -> GlassesFile | None:
    """The run whose probe --classifier borrows. That probe has met the run's images."""
    is_run = isinstance(choice, str) and not CLASSIFIER_NAME.fullmatch(choice)
    return read_glasses(str(choice)) if is_run and spec.probe else None
