"""From flags to loaded models and data, with every cheap check first."""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor, nn

from ggl import hardware, lora, runs
from ggl.adapter import Adapter, choose_classifier
from ggl.archive import read_archive
from ggl.classifiers.classifier import Classifier, load_classifier
from ggl.classifiers.probe import fit_probe
from ggl.classifiers.spec import ClassifierSpec
from ggl.console import say
from ggl.data.augment import flip_and_jitter
from ggl.data.dataset import Batch, Dataset, Loader, typical_side
from ggl.data.degrade import CLEAN_SHARE, degrade
from ggl.data.discover import discover
from ggl.data.names import prompts_for
from ggl.data.splits import check_trainable, for_training
from ggl.diffusion.noise import generator
from ggl.digest import digest
from ggl.editor import Editor, check_edit, default_prior, with_flags
from ggl.errors import UserError
from ggl.policy import Policy
from ggl.prior import PriorFiles
from ggl.settings import (
    CLIP,
    ORACLE_TEMPLATE,
    SAMPLE,
    SAMPLE_CLASSIFIER,
    Edit,
    RlOptions,
    SftOptions,
    TrainOptions,
    default_edit,
)
from ggl.tone import Tone


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, count: int) -> list[int]:
    return torch.randperm(count, generator=generator("order", seed, epoch)).tolist()


@dataclass
class Job:
    options: TrainOptions
    folder: Path
    editor: Editor
    classifier: Classifier
    spec: ClassifierSpec
    train: Loader
    validation: Loader
    micro_batch: int
    seen: dict[str, Tensor]
    fingerprint: int  # of the images and their labels

    def parameters(self) -> dict[str, nn.Parameter]:
        modules = nn.ModuleDict({"unet": self.editor.prior.unet, "tone": self.editor.tone})  # type: ignore[dict-item]
        return {name: p for name, p in modules.named_parameters() if p.requires_grad}

    def batch(self, update: int) -> Batch:
        """A function of the update's number alone, so that resuming needs no random state."""
        options, count = self.options, len(self.train.data)
        draws = range(update * options.batch, (update + 1) * options.batch)
        batch = self.train(_epoch_order(options.seed, n // count, count)[n % count] for n in draws)
        source = generator("batch", options.seed, update)
        images = flip_and_jitter(batch.images, source) if options.augment else batch.images
        ids = [digest(image_id, draw) for image_id, draw in zip(batch.ids, draws, strict=True)]
        if not options.degrade:
            return Batch(images, batch.labels, ids)
        return Batch(
            degrade(images, options.degrade, source, CLEAN_SHARE), batch.labels, ids, images
        )

    def prompts(self, labels: Tensor) -> list[str] | None:
        """Training's oracle prompts, if they were asked for. Validation never calls this."""
        if self.options.prompt != "oracle":
            return None
        return prompts_for([self.spec.classes[i] for i in labels.tolist()], ORACLE_TEMPLATE)

    def adapter(self, policy: Policy, update: int) -> Adapter:
        options, editor = self.options, self.editor
        training = {
            "trainer": options.trainer,
            "sample": options.data is None,
            "data": str(options.data) if options.data else None,
            "class_names": str(options.class_names) if options.class_names else None,
            "degrade": options.degrade,
            "updates": update,
        }
        tone = editor.tone.state_dict() if editor.tone else {}
        tensors = lora.state(editor.prior.unet)
        return Adapter(editor.edit, tensors, tone, policy, self.spec, self.seen, training)


def _check_explores(options: RlOptions, edit: Edit, files: PriorFiles) -> None:
    times = files.schedule.times(edit.steps, edit.strength, direct=edit.recipe == "restore")
    if not (options.exploration or files.schedule.std(times[:-1], times[1:], edit.eta).any()):
        raise UserError("PPO needs a random step; raise --eta, --strength or --exploration")
    if options.batch < 2:
        raise UserError("PPO compares rollouts with each other; use --batch 2 or more")


def _seen(datasets: list[Dataset], with_sources: bool) -> dict[str, Tensor]:
    seen = {"images": {image_id for data in datasets for image_id in data.ids}}
    if with_sources:
        seen["sources"] = {item.source for data in datasets for item in data.items}
    return {name: torch.tensor(sorted(values)) for name, values in seen.items()}


def prepare(options: TrainOptions, folder: Path) -> Job:
    device = hardware.pick_device(options.device)
    dtype = hardware.pick_dtype(device, options.precision, training=True)
    hardware.should_compile(options.compile, device, 0)
    hardware.keep_freed_memory()

    if options.data is None:
        say("No --data: using the bundled sample and small models. A demonstration, no benchmark.")
    listing = discover(options.data or SAMPLE, options.class_names, options.download)
    say(f"data: {listing}")
    name = options.classifier or (CLIP if options.data else SAMPLE_CLASSIFIER)
    spec, positions = choose_classifier(name, listing.classes, options.template)
    if options.prompt == "oracle":
        prompts_for(spec.classes, ORACLE_TEMPLATE)
    if spec.needs_fitting:
        check_trainable(listing)
    split = for_training(listing, options.validation_size)
    files, size = default_prior(options, typical_side(split.train))
    rl = isinstance(options, RlOptions)
    edit = with_flags(default_edit(files.name, size, options.recipe, rl), options)
    check_edit(edit, files, oracle=options.prompt == "oracle")
    if isinstance(options, RlOptions):
        _check_explores(options, edit, files)

    train = Dataset.checked(split.train, options.skip_unreadable)
    validation = Dataset.checked(split.validation, options.skip_unreadable)
    reserved = f", {split.reserved:,} reserved for testing" if split.reserved else ""
    say(f"kept: {len(train):,} to train on, {len(validation):,} to validate on{reserved}")

    fingerprint = digest(train.fingerprint(), validation.fingerprint(), str(listing.classes))
    if (folder / runs.CHECKPOINT).exists():
        groups, header = read_archive(folder / runs.CHECKPOINT)
        if not header or header["fingerprint"] != fingerprint:
            raise UserError(
                f"the images or classes in --data differ from those that {folder} was started "
                "with; put them back, or use a new --out"
            )
        spec = replace(spec, probe=groups.get("probe", {}))
    elif options.resume:
        say(f"{folder} has no checkpoint yet, so the run starts from the beginning")

    classifier = load_classifier(spec, device, dtype)
    prior = files.load(device, dtype)
    say(f"prior: {edit.prior} at {edit.size} px; classifier: {spec.name}; {device}, {dtype}")
    if prior.text:  # a missing tokenizer should stop us before the run's folder is claimed
        prior.text([options.prompt or ""], device)
    source = generator("weights", options.seed)
    gaussian = rl and options.recipe == "paper"
    lora.attach(prior.unet, options.targets, options.rank, source, gaussian)
    tone = Tone(source).to(device) if isinstance(options, SftOptions) and options.tone else None

    size = max(edit.size, min(train.side, classifier.size))  # never starve the classifier
    loaders = [Loader(data, size, positions, device) for data in (train, validation)]
    if spec.needs_fitting:
        spec = fit_probe(classifier, spec, loaders[0])
    micro_batch = options.micro_batch or hardware.micro_batch_for(device, size, training=True)
    return Job(
        options,
        folder,
        Editor(prior, edit, tone),
        classifier,
        spec,
        loaders[0],
        loaders[1],
        min(micro_batch, options.batch),
        _seen([train, validation], with_sources=split.reserved > 0),
        fingerprint,
    )
