"""From --classifier, which may name other glasses, to a classifier for the data's classes."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ggl.classifiers.spec import ClassifierSpec
from ggl.config import FUNCTION_NAME
from ggl.data.listing import Class
from ggl.data.names import match_classes
from ggl.glasses.file import read_glasses
from ggl.runtime import runs
from ggl.runtime.errors import UserError
from ggl.runtime.hub import CLASSIFIER_NAME, absolute_classifier, same_model


def choose_classifier(
    choice: str | ClassifierSpec,
    classes: list[Class],
    template: str | None,
    earlier: ClassifierSpec | None = None,
) -> tuple[ClassifierSpec, dict[str, int]]:
    """A new classifier over `classes`, or a run's own; and where each class is among its logits.

    `earlier` is the classifier of a run at hand. It lends a probe its head, and the user's own
    code the order of its classes, which this data may not show.
    """
    spec = choice if isinstance(choice, ClassifierSpec) else None
    if isinstance(choice, str) and CLASSIFIER_NAME.fullmatch(choice):
        spec = ClassifierSpec(absolute_classifier(choice), classes)
        if earlier and earlier.probe and same_model(earlier.name, spec.name):
            spec = replace(earlier, name=spec.name)
    elif isinstance(choice, str) and (Path(choice).exists() or choice in runs.shipped_glasses()):
        with suppress(UserError):
            spec = read_glasses(choice).classifier
    elif isinstance(choice, str) and (FUNCTION_NAME.fullmatch(choice) or choice.startswith("own:")):
        keeps_order = earlier and earlier.is_users_code
        spec = ClassifierSpec(choice, earlier.classes if earlier and keeps_order else classes)
    if spec is None:
        raise UserError(
            f"--classifier {choice} is not a run, and names no kind; "
            "put clip:, open_clip:, timm:, hf: or probe: before the model, or give module:function"
        )
    if spec.has_own_head:  # it knows its classes, whichever of them the run met
        spec = replace(spec, classes=classes)
    positions = match_classes(classes, spec.classes)
    if unknown := [label for label in classes if label.id not in positions]:
        raise UserError(
            f"the run doesn't know class '{unknown[0]}' ({len(unknown)} unknown in all); remove or "
            "rename it, or pass --classifier to start from the data's own classes"
        )
    spec = replace(spec, template=template or spec.template)
    spec.check()
    return spec, positions
