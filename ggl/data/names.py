"""Give classes their names, and match one set of classes to another."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from ggl.data.listing import Class, class_key
from ggl.runtime.errors import ClassError

WORDNET_ID = re.compile(r"n\d{8}")


@cache
def imagenet_info(subset: str = "imagenet-1k") -> Any:
    """timm's ids for one of ImageNet's label sets. Each knows the names of them all."""
    from timm.data import ImageNetInfo

    return ImageNetInfo(subset)


def synset(label: str) -> str | None:
    """The synonyms that a WordNet id stands for."""
    with suppress(KeyError):
        return imagenet_info().label_name_to_description(label)
    return None


def default_name(label: str) -> str | None:
    if WORDNET_ID.fullmatch(label):
        return (synset(label) or "").partition(",")[0] or None
    return None if label.isdecimal() else label


def plain(name: str) -> str:
    return class_key(name.casefold().replace("_", " ").strip())


def spellings(name: str) -> set[str]:
    """A head's name for an output may be a list of synonyms."""
    return {plain(each) for each in (name, *name.split(","))}


def _namesakes(classes: Sequence[Class], synonyms: bool = False) -> dict[str, list[int]]:
    places = defaultdict(list)
    for place, label in enumerate(classes):
        for name in spellings(str(label)) if synonyms else [plain(str(label))]:
            places[name].append(place)
    return places


def prompts_for(classes: Sequence[Class], template: str) -> list[str]:
    namesakes, prompts = _namesakes(classes), []
    for label, name in classes:
        if name is None:
            raise ClassError(
                f"class {label} has no name for a prompt; give --class-names FILE, "
                "or classes= with a Dataset"
            )
        is_shared = len(namesakes[plain(name)]) > 1
        if is_shared and WORDNET_ID.fullmatch(label) and name == default_name(label):
            name = imagenet_info().label_name_to_description(label, detailed=True)  # two cranes
        prompts.append(template.replace("{}", "{name}").replace("{name}", name))
    return prompts


def match_classes(
    found: Iterable[Class], known: Sequence[Class], synonyms: bool = False
) -> dict[str, int]:
    """Each found id's place in `known`. One that is unknown or ambiguous is left out.

    A WordNet id decides, then the exact name, then the name however it is spelt, then the id.
    """
    by_id = {class_key(label.id): place for place, label in enumerate(known)}
    by_name, places = _namesakes(known, synonyms), {}
    for label in found:
        same_id, named = by_id.get(class_key(label.id)), by_name[plain(str(label))]
        if WORDNET_ID.fullmatch(label.id):
            named = [i for i in named if same_id is None and not WORDNET_ID.fullmatch(known[i].id)]
        named = [i for i in named if str(known[i]) == str(label)] or named
        if len(named) == 1:
            places[label.id] = named[0]
        elif same_id is not None:
            # Two sets may number their classes differently, so a number never overrules a name.
            is_renumbered = label.id.isdecimal() and label.name and known[same_id].name
            if same_id in named or not (named or is_renumbered):
                places[label.id] = same_id
    return places
