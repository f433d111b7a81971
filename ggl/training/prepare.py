"""From flags to loaded models and data, with every cheap check first."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ggl.classifiers.classifier import load_classifier
from ggl.classifiers.probe import fit_probe
from ggl.classifiers.spec import ClassifierSpec, own_name
from ggl.config import (
    CLIP,
    ORACLE_TEMPLATE,
    SAMPLE,
    SAMPLE_CLASSIFIER,
    RlOptions,
    SftOptions,
    TrainOptions,
)
from ggl.data.dataset import Dataset, Loader, check_masks, typical_side
from ggl.data.listing import Listing
from ggl.data.names import prompts_for
from ggl.data.readers.discover import discover
from ggl.data.splits import check_trainable, for_training
from ggl.editors.choice import check_edit, load_size, usual_edit, with_flags
from ggl.editors.editor import Editor
from ggl.editors.gains import Tone
from ggl.glasses.file import GlassesFile, choose_classifier, read_glasses
from ggl.nets.fine_detail import FineDetail
from ggl.nets.restorer import Lens
from ggl.priors import lora
from ggl.priors.loading import Prior, PriorFiles
from ggl.recipes import Edit
from ggl.runtime import devices, distributed, runs
from ggl.runtime.archive import read_archive
from ggl.runtime.console import say
from ggl.runtime.errors import UserError
from ggl.runtime.seeds import digest, generator
from ggl.training import validation
from ggl.training.checkpoint import check_same_data
from ggl.training.job import Job, trains_on_crops
from ggl.training.rewards import Reward


def _read_init(options: TrainOptions, folder: Path) -> GlassesFile | None:
    if not options.init:
        return None
    kept = folder / runs.INIT
    init = read_glasses(kept if kept.exists() else options.init)
    if init.edit.recipe != options.recipe:
        raise UserError(f"--init {options.init} edits another way; add --recipe {init.edit.recipe}")
    return init


def _wants_lens(options: TrainOptions) -> bool:
    return isinstance(options, SftOptions) and options.lens and options.has_clean_targets


def _choose_edit(
    options: TrainOptions, side: int, init: GlassesFile | None
) -> tuple[PriorFiles, Edit]:
    prior = options.prior or (init.edit.prior if init else None)
    by_steps = isinstance(options, RlOptions) and options.group == 1
    files, edit = usual_edit(
        replace(options, prior=prior),
        side,
        options.recipe,
        isinstance(options, RlOptions),
        not by_steps,
        _wants_lens(options),
    )
    if init and options.recipe == "restore":  # the paper's two trainers each have their sampler
        edit = replace(init.edit, prior=files.name)
    edit = with_flags(edit, options)
    check_edit(edit, files, oracle=options.prompt == "oracle")
    files.check_lora(init.lora if init else {})
    if isinstance(options, RlOptions) and by_steps:
        if edit.tile:
            raise UserError("step-by-step rollouts take the image whole; use --tile 0 or --group 4")
        times = files.schedule.times(edit.steps, edit.strength, direct=edit.recipe == "restore")
        if not (options.exploration or files.schedule.std(times[:-1], times[1:], edit.eta).any()):
            raise UserError("PPO needs a random step; raise --eta, --strength or --exploration")
    return files, edit


def _trainable(options: TrainOptions, prior: Prior, edit: Edit, init: GlassesFile | None) -> Editor:
    source = generator("weights", options.seed)
    if init:
        lora.load(prior.unet, init.lora)
    else:
        gaussian = isinstance(options, RlOptions) and options.recipe == "paper"
        lora.attach(prior.unet, options.targets, options.rank, source, gaussian)
    tone = init.tone_module() if init else None
    # Step-by-step rollouts start after the tone, so they could never teach it anything.
    learns_tone = options.tone and not (isinstance(options, RlOptions) and options.group == 1)
    if _wants_lens(options) and edit.tile and (not tone or tone.lens):
        tone = tone or Tone(source).requires_grad_(False)  # a lens does the dials' work, and better
        tone.lens = (tone.lens or Lens(options.seed)).requires_grad_()
    elif learns_tone:
        tone = (tone or Tone(source)).requires_grad_()
        if isinstance(options, RlOptions) and options.recipe == "restore":
            tone.add_focus()
        if tone.lens:  # labels and rewards are too noisy for it
            tone.lens.requires_grad_(False)
        elif edit.tile > edit.size and not tone.fine:
            tone.fine = FineDetail(source)
    return Editor(prior, edit, tone.to(prior.device) if tone else None)


def _seen(
    datasets: list[Dataset], with_sources: bool, init: GlassesFile | None
) -> dict[str, Tensor]:
    seen = {"images": {image_id for data in datasets for image_id in data.ids}}
    if with_sources:
        seen["sources"] = {item.source for data in datasets for item in data.items}
    for name, earlier in init.seen.items() if init else ():
        if name in seen:
            seen[name].update(earlier.tolist())
    return {name: torch.tensor(sorted(values)) for name, values in seen.items()}


def prepare(
    options: TrainOptions,
    folder: Path,
    listing: Listing | None = None,
    network: Callable[..., Any] | None = None,
) -> Job:
    device = devices.pick_device(options.device)
    dtype = devices.pick_dtype(device, options.precision, training=True)
    devices.should_compile(options.compile, device, 0)
    devices.keep_freed_memory()

    if on_sample := options.data is None and listing is None:
        say("No --data: using the bundled sample and small models. A demonstration, no benchmark.")
    listing = listing or discover(options.data or SAMPLE, options.class_names, options.download)
    say(f"data: {listing}")
    init = _read_init(options, folder)
    choice: str | ClassifierSpec = options.classifier or (SAMPLE_CLASSIFIER if on_sample else CLIP)
    earlier = init.classifier if init else None
    if network is not None or (earlier and not options.classifier):
        choice = own_name(network) if network is not None else earlier or choice
    spec, positions = choose_classifier(choice, listing.classes, options.template, earlier)
    if spec.kind == "function" and not isinstance(options, RlOptions):
        raise UserError(f"no gradient passes through {spec.name}; train against it with train-rl")
    if options.prompt == "oracle":
        prompts_for(spec.classes, ORACLE_TEMPLATE)
    if spec.needs_fitting:
        check_trainable(listing)
    split = for_training(listing, options.validation_size)
    files, edit = _choose_edit(options, typical_side(split.train), init)

    train = Dataset.checked(split.train, options.skip_unreadable)
    if options.masks and "camouflage" not in options.degrade:
        if not (masked := check_masks(train.items)):
            raise UserError("no training image has a mask; add DIR/masks/train, or drop --masks")
        say(f"masks: {masked:,} training images have one, and set a target with no background")
    held_out = Dataset.checked(split.validation, options.skip_unreadable)
    reserved = f", {split.reserved:,} reserved for testing" if split.reserved else ""
    say(f"kept: {len(train):,} to train on, {len(held_out):,} to validate on{reserved}")

    fingerprint = digest(train.fingerprint(), held_out.fingerprint(), str(listing.classes))
    if resuming := (folder / runs.CHECKPOINT).exists():
        groups, header = read_archive(folder / runs.CHECKPOINT)
        check_same_data(header, fingerprint, folder)
        spec = replace(spec, probe=groups.get("probe", {}))
    elif options.resume and not options.dry_run:
        say(f"{folder} has no checkpoint yet, so the run starts from the beginning")

    classifier = load_classifier(spec, device, dtype, network)
    reward = None
    if isinstance(options, RlOptions):
        reward = Reward(options.reward, classifier, options.lpips_weight, device)
    prior = files.load(device, dtype)
    say(f"prior: {edit.prior} at {edit.size} px; classifier: {spec.name}; {device}, {dtype}")
    if prior.text:  # a missing tokenizer should stop us before the run's folder is claimed
        prior.text([edit.prompt], device)
    if prior.text and options.prompt == "oracle":
        prior.text(prompts_for(spec.classes[:1], ORACLE_TEMPLATE), device)

    size = load_size(edit, train.side, classifier.size)
    loaders = [Loader(data, size, positions, device) for data in (train, held_out)]
    if spec.needs_fitting:
        spec = fit_probe(classifier, spec, loaders[0])
    heaviest = max(
        size * edit.size // (edit.tile or edit.size), edit.size, (classifier.size or 0) // 4
    )  # pixels cost a classifier less
    if trains_on_crops(options, edit):
        heaviest = edit.size
    micro_batch = options.micro_batch or devices.micro_batch_for(device, heaviest, training=True)
    job = Job(
        options,
        folder,
        _trainable(options, prior, edit, init),
        classifier,
        spec,
        loaders[0],
        loaders[1],
        min(micro_batch, -(-options.batch // distributed.world_size())),
        _seen([train, held_out], split.reserved > 0, init),
        fingerprint,
        reward,
        init,
        on_sample,
    )
    if not resuming and job.budget_used(0) == 1:
        raise UserError(
            f"--queries won't cover a round and a validation of {validation.queries_needed(job):,}"
            "; raise it, or lower --validation-size"
        )
    return job
