"""What a head's outputs stand for, by the metadata of timm and transformers."""

from collections.abc import Sequence

from ggl.classifiers.backbones import model_config
from ggl.data.listing import Class
from ggl.data.names import WORDNET_ID, imagenet_info, spellings, synset
from ggl.runtime.errors import UserError

# TensorFlow's ImageNet heads have this output first. ImageNet's class numbers don't count it.
BACKGROUND = Class("(background)", "background")


def _imagenet(count: int) -> list[Class]:
    """The label set that timm takes a head of this width to have, if there is one."""
    from timm.data import infer_imagenet_subset

    for first in ([], [BACKGROUND]):
        if subset := infer_imagenet_subset({"num_classes": count - len(first)}):
            names = imagenet_info(subset).label_descriptions(as_dict=True)
            return [*first, *map(Class._make, names.items())]
    return []


def _label(output: int, name: str | None) -> Class:
    if name and WORDNET_ID.fullmatch(name):
        return Class(name, synset(name))
    return Class(f"output {output}", name)


def head_labels(names: Sequence[str | None]) -> list[Class]:
    """An output's id is its WordNet id, where its name or the head's width shows it."""
    labels = [_label(output, name) for output, name in enumerate(names)]
    imagenet = _imagenet(len(names))
    if not (imagenet and any(names)):
        return imagenet or labels
    pairs = list(zip(labels, imagenet, strict=True))
    agrees = [bool(spellings(str(ours)) & spellings(str(theirs))) for ours, theirs in pairs]
    if 2 * sum(agrees) < len(agrees):
        return labels
    # Repositories reword some of ImageNet's names. One that names another class has been moved.
    taken = set().union(*(spellings(str(label)) for label in imagenet))
    for output, (ours, theirs) in enumerate(pairs):
        is_moved = not agrees[output] and spellings(str(ours)) & taken
        if not (is_moved or WORDNET_ID.fullmatch(ours.id)):
            labels[output] = Class(theirs.id, ours.name)
    return labels


def pretrained_labels(name: str) -> list[Class]:
    config = model_config(name)
    if "architecture" in config:  # timm's
        config = config.get("pretrained_cfg", {}) | config
        listed = config.get("label_names") or config.get("labels")
        count = config.get("num_classes", 1000)
    else:
        listed, count = config.get("id2label"), config.get("num_labels", 2)
    pairs = listed.items() if isinstance(listed, dict) else enumerate(listed or ())
    names = {int(i): str(text) for i, text in pairs if text != f"LABEL_{i}"}
    count = len(config.get("id2label") or ()) or count
    if not count:
        raise UserError(f"{name} has no head; fit one with probe:{name}")
    descriptions = config.get("label_descriptions") or {}
    return [
        Class(label.id if WORDNET_ID.fullmatch(label.id) else names[i], descriptions[names[i]])
        if names.get(i) in descriptions
        else label
        for i, label in enumerate(head_labels([names.get(i) for i in range(count)]))
    ]
