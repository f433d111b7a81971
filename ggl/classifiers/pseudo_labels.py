"""Labels for images that have none: the classifier's own answer on each good picture."""

from collections import Counter
from dataclasses import replace

import torch

from ggl.classifiers.classifier import Classifier
from ggl.data.degrade import undamaged
from ggl.data.loader import Loader
from ggl.runtime import devices, distributed
from ggl.runtime.console import progress

AGREEMENT = "agreement with the classifier's answer on the good picture"


@torch.no_grad()
def with_pseudo_labels(loader: Loader, classifier: Classifier) -> Loader:
    """With those answers as its labels, a loader's top-1 measures agreement."""
    own, count = [], devices.micro_batch_for(loader.device, loader.size, training=False)
    with progress("classifying the good pictures", len(loader.data)) as bar:
        for batch in loader.batches(distributed.share(loader.spans(count))):
            own += classifier(undamaged(batch).images).argmax(1).tolist()
            bar.update(len(batch.ids) * distributed.world_size())
    parts, names = zip(*distributed.gathered((own, classifier.outputs.names)), strict=True)
    uses = Counter(names[0])
    labels = [name if uses[name] == 1 else f"{name} ({i})" for i, name in enumerate(names[0])]
    answers = (labels[answer] for part in parts for answer in part)
    items = [replace(x, label=answer) for x, answer in zip(loader.data.items, answers, strict=True)]
    positions = {label: place for place, label in enumerate(labels)}
    return replace(loader, data=replace(loader.data, items=items), positions=positions)
