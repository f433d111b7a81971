"""Training's images: the two sets, and each update's batch with its damage and its targets."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ggl.config import DamageOptions, DataOptions
from ggl.data.augment import flip_and_jitter, reframed
from ggl.data.copies import Seen, merged
from ggl.data.dataset import Batch, Dataset
from ggl.data.degrade import CLEAN_SHARE, degrade
from ggl.data.listing import Class, Listing
from ggl.data.loader import Loader, OwnSizeLoader, joined
from ggl.data.readers.own import OwnListing
from ggl.data.splits import batch_indices, checked_split
from ggl.data.tasks import apply_tasks, background, without_background
from ggl.runtime import distributed
from ggl.runtime.console import say
from ggl.runtime.seeds import digest, generator
from ggl.training.crops import with_variety
from ggl.training.objective import UpdateBatch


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
    varied: bool = False  # for a restorer that has clean targets
    frame: int | None = (
        None  # the side at which to augment by `reframed`, in place of the paper's way
    )

    def __call__(self, update: int) -> UpdateBatch:
        draws = range(update * self.size, (update + 1) * self.size)
        indices = batch_indices(self.seed, draws, len(self.loader.data))
        # An image gets new noise each time that it is drawn.
        ids = [digest(self.loader.data.ids[i], n) for i, n in zip(indices, draws, strict=True)]
        if isinstance(self.loader, OwnSizeLoader):
            return _Photos(self.loader, indices, ids, self.augment, self.varied)
        batch, source = (
            self.loader(indices)._replace(ids=ids),
            generator("batch", self.seed, update),
        )
        masks = self.loader.masks(indices) if self.masks else None
        if self.frame:
            batch = batch._replace(images=reframed(batch.images, self.frame, source))
        elif self.augment:
            batch, masks = flip_and_jitter(batch, masks, source)

        kinds, known = self.damage.degrade, None
        clean = batch.images if batch.targets is None else batch.targets
        images, outlines = apply_tasks(batch.images, kinds, self.damage.task_difficulty, source)
        targets = clean if self.damage.leaves_clean_targets else None
        if outlines is not None:  # as in nature, a camouflaged object has no clean picture
            clean, masks = images, outlines if self.masks else None
        if masks is not None:
            if targets is None:  # nobody knows how the object should look, so the label decides
                known = background(masks)
            targets = without_background(clean, masks)
        if kinds:
            images = degrade(images, kinds, source, CLEAN_SHARE)
        batch = batch._replace(images=images, targets=targets, known=known)
        return with_variety(batch) if self.varied else batch


@dataclass
class _Photos:
    """An update's photos at their own sizes. They may be large, so few are decoded at a time."""

    loader: OwnSizeLoader
    indices: list[int]
    ids: list[int]
    augment: bool
    varied: bool

    def own_parts(self, size: int) -> Iterator[Batch]:
        places = distributed.share(range(len(self.ids)))
        photos = map(
            self._drawn, self.loader.singles(self.indices[i] for i in places), places, strict=True
        )
        return (part for batch in joined(photos) for part in batch.parts(size))

    def _drawn(self, photo: Batch, place: int) -> Batch:
        photo, source = photo._replace(ids=[self.ids[place]]), generator("flip", self.ids[place])
        photo = flip_and_jitter(photo, None, source)[0] if self.augment else photo
        return with_variety(photo) if self.varied else photo
