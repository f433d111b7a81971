"""Give classes their names, and match one set of classes to another."""

import re
from collections.abc import Iterable, Sequence
from functools import cache

from ggl.data.listing import Class, class_key
from ggl.runtime.errors import UserError

WORDNET_ID = re.compile(r"n\d{8}")


@cache
def imagenet_names() -> dict[str, str]:
    """The 1,000 WordNet ids, in the order of ImageNet heads, each with its synonyms."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return {wnid: info.label_name_to_description(wnid) for wnid in info.label_names()}


def default_name(label: str) -> str | None:
    if WORDNET_ID.fullmatch(label):
        return imagenet_names().get(label, "").partition(",")[0] or None
    return None if label.isdecimal() else label


def prompts_for(classes: Sequence[Class], template: str) -> list[str]:
    for label in classes:
        if label.name is None:
            raise UserError(f"class {label.id} has no name for a prompt; give --class-names FILE")
    return [template.replace("{}", "{name}").replace("{name}", str(label)) for label in classes]


def plain(name: str) -> str:
    return name.casefold().replace("_", " ").strip()


def match_classes(found: Iterable[Class], known: Sequence[Class]) -> dict[str, int]:
    """Each found id's position in `known`, by name and then by id. Unknown ones are left out."""
    by_id = {class_key(label.id): index for index, label in enumerate(known)}
    by_name: dict[str, list[int]] = {}
    for index, label in enumerate(known):
        by_name.setdefault(plain(str(label)), []).append(index)
    positions = {}
    for label in found:
        namesakes, same_id = by_name.get(plain(str(label)), []), by_id.get(class_key(label.id))
        # Two sets may number their classes differently, so a number never overrules a name.
        numbered = label.id.isdecimal() and label.name is not None
        if same_id is not None and (same_id in namesakes or not (numbered and known[same_id].name)):
            positions[label.id] = same_id
        elif len(namesakes) == 1:
            positions[label.id] = namesakes[0]
    return positions
