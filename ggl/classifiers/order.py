"""Whether the data's classes have one order, which the outputs of the user's code then follow."""

from collections.abc import Sequence

from ggl.classifiers.labels import head_labels
from ggl.data.listing import Class, Listing, class_order
from ggl.data.names import match_classes
from ggl.data.readers.own import OwnListing

_FOLDERS = ("class folders", "corruption benchmark")
_SMALLEST_IMAGENET = 1000


def number_doubt(classes: Sequence[Class]) -> str:
    ids = [label.id for label in classes]
    if ids == sorted(ids, key=class_order) != sorted(ids):
        return "the classes sort one way as numbers (A, 1, 2, 10) and another as text (1, 10, 2, A)"
    return ""


def _is_imagenet_reordered(classes: Sequence[Class]) -> bool:
    if len(classes) < _SMALLEST_IMAGENET:
        return False
    outputs = match_classes(classes, head_labels([None] * len(classes)), synonyms=True)
    moved = sum(outputs.get(label.id, place) != place for place, label in enumerate(classes))
    return 2 * moved > len(classes)


def order_doubt(data: Listing) -> str:
    """The two orders that the outputs might have, or nothing if there is only one."""
    if isinstance(data, OwnListing):  # its labels say which
        return ""
    classes, listed = data.classes, data.columns
    if data.kind == ".npz arrays":
        listed = [label for label, name in data.names.items() if name and not label.isdecimal()]
    present = set(listed) & data.names.keys()
    if [x for x in listed if x in present] != [c.id for c in classes if c.id in present]:
        return "the data's file lists its classes in one order, and they sort in another"
    if _is_imagenet_reordered(classes):
        return "these are ImageNet's classes, whose names don't sort in ImageNet's order"
    are_labels = all(map(str.isdecimal, data.names)) and not data.kind.startswith(_FOLDERS)
    return "" if are_labels else number_doubt(classes)
