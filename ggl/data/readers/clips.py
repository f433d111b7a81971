"""Which images share a folder inside their class, such as a video clip or a patient."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path


def _shared_levels(paths: list[list[str]]) -> int:
    levels = [len(set(names)) == 1 for names in zip(*paths, strict=False)]
    return [*levels, False].index(False)


def clip_folders(files: Sequence[tuple[str, str]]) -> list[str]:
    """For each (path, label), its clip's folder or "". Only paths count, so any reader may ask.

    Folders that mix classes are no clips. Nor are the levels below those at which no class
    branches, such as CLASS or CLASS/images.
    """
    keys = [(os.path.dirname(path), label) for path, label in files]
    chains = {key: [*reversed(Path(key[0]).parents), Path(key[0])] for key in set(keys)}
    labels: dict[Path, set[str]] = defaultdict(set)
    for (_, label), chain in chains.items():
        for folder in chain:
            labels[folder].add(label)
    names: dict[str, list[list[str]]] = defaultdict(list)
    for (_, label), chain in chains.items():
        chain[:] = [folder for folder in chain if len(labels[folder]) == 1]
        if chain:
            names[label].append([folder.name for folder in chain])
    depth = min(map(_shared_levels, names.values()), default=0)
    clips = {}
    for (parent, label), chain in chains.items():
        # A table that relabels a clip makes depth 0, but a class's own folder is still no clip.
        is_class = bool(chain) and chain[0].name == label and not label.isdecimal()
        level = max(depth, is_class)
        clips[parent, label] = str(chain[level]) if level < len(chain) else ""
    return [clips[key] for key in keys]
