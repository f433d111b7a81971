"""Training's images: the two sets, and each update's batch with its damage and its targets."""

from dataclasses import dataclass
from typing import NamedTuple

from ggl.config import DamageOptions, DataOptions
from ggl.data.augment import flip_and_jitter
from ggl.data.copies import Seen, merged
from ggl.data.dataset import Batch, Dataset, Loader
from ggl.data.degrade import CLEAN_SHARE, degrade
from ggl.data.listing import Class, Listing
from ggl.data.readers.own import OwnListing
from ggl.data.splits import batch_indices, checked_split
from ggl.data.tasks import apply_tasks, background, without_background
from ggl.runtime.console import say
from ggl.runtime.seeds import digest, generator


class TrainingSets(NamedTuple):
    train: Dataset
    validation: Dataset
    fingerprint: int  # of both, with their labels
    seen: Seen


def checked_sets(listing: Listing, validation_size: int, options: DataOptions) -> TrainingSets:
    train, held_out, reserved = checked_split(listing, validation_size, options)
    rest = f", {reserved:,} reserved for testing" if reserved else ""
    say(f"kept: {len(train):,} to train on, {len(held_out):,} to validate on{rest}")
    classes, numbers = listing.classes, dict[str, str]()
    if isinstance(listing, OwnListing) and not listing.is_bare:  # its labels are really numbers
        numbers = {label.id: str(place) for place, label in enumerate(classes)}
        classes = [Class(numbers[label.id], str(label)) for label in classes]
    fingerprint = digest(train.fingerprint(numbers), held_out.fingerprint(numbers), str(classes))
    seen = merged([data.record(reserved > 0) for data in (train, held_out)])
    return TrainingSets(train, held_out, fingerprint, seen)


@dataclass
class Batches:
    """Each update's batch, which depends on the seed and the update's number alone."""

    loader: Loader
    size: int
    seed: int
    damage: DamageOptions
    augment: bool = False
    masks: bool = False

    def __call__(self, update: int) -> Batch:
        draws, kinds = range(update * self.size, (update + 1) * self.size), self.damage.degrade
        indices = batch_indices(self.seed, draws, len(self.loader.data))
        batch, source = self.loader(indices), generator("batch", self.seed, update)
        clean, masks = batch.images, self.loader.masks(indices) if self.masks else None
        if self.augment:
            clean, masks = flip_and_jitter(clean, masks, source)

        images, outlines = apply_tasks(clean, kinds, self.damage.task_difficulty, source)
        targets, known = clean if kinds else None, None
        if outlines is not None:  # as in nature, a camouflaged object has no clean picture
            clean, targets, masks = images, None, outlines if self.masks else None
        if masks is not None:
            if targets is None:  # nobody knows how the object should look, so the label decides
                known = background(masks)
            targets = without_background(clean, masks)
        if kinds:
            images = degrade(images, kinds, source, CLEAN_SHARE)

        # An image gets new noise each time that it is drawn.
        ids = [digest(image_id, draw) for image_id, draw in zip(batch.ids, draws, strict=True)]
        return Batch(images, batch.labels, ids, targets, known)
