"""The one place that wires a run together: data, models and an objective, for the loop to fit."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ggl.classifiers.classifier import load_classifier
from ggl.classifiers.functions import check_gradient
from ggl.classifiers.probe import fit_probe
from ggl.classifiers.pseudo_labels import AGREEMENT, with_pseudo_labels
from ggl.classifiers.spec import ClassifierSpec, own_name
from ggl.config import CLIP, SAMPLE_CLASSIFIER, RlConfig, SftConfig
from ggl.data.augment import WIDEST_VIEW
from ggl.data.dataset import check_masks, typical_side
from ggl.data.listing import Listing
from ggl.data.loader import Loader, make_loader
from ggl.data.readers.discover import read_data
from ggl.data.splits import check_trainable, for_training, has_validation
from ggl.editors.building import checked_prior
from ggl.editors.choice import keeps_own_size, load_size
from ggl.editors.configs import DiffusionConfig, EditorConfig, RestorerConfig
from ggl.editors.diffusion import sampler_times
from ggl.glasses.classifier_choice import choose_classifier, lender
from ggl.glasses.file import GlassesFile
from ggl.priors.loading import PriorFiles
from ggl.runtime import devices, distributed, runs
from ggl.runtime.console import say
from ggl.runtime.errors import UserError
from ggl.runtime.records import updated
from ggl.runtime.seeds import digest
from ggl.training.anchors import Anchored
from ggl.training.batches import Batches, checked_sets
from ggl.training.checkpoint import read_checkpoint
from ggl.training.contexts import Contexts, Oracle
from ggl.training.crops import Crops
from ggl.training.loop import Loop
from ggl.training.memory import Memory
from ggl.training.objective import Objective
from ggl.training.objective_setup import (
    crop_side,
    make_backprop,
    make_policy_gradient,
    soften_gradients,
)
from ggl.training.optimiser import Optimiser, loss_scaler
from ggl.training.ppo import random_steps
from ggl.training.queries import Queries
from ggl.training.rewards import Reward
from ggl.training.saving import provenance, seen_images, validated_glasses
from ggl.training.settings import claimed, write_config
from ggl.training.start import (
    Learnable,
    choose_config,
    read_init,
    trainable_editor,
    trains_restorer,
    with_default_editor,
)
from ggl.training.unused import check_flags_take_effect
from ggl.training.validation import Validator

Config = SftConfig | RlConfig
Network = Callable[..., Any] | None  # a program's own classifier

_RESTORER_RATE = 0.5  # of --lr; labels and rewards are noisier than clean targets, and get half
_MOST_VALIDATION_DRAWS = 4


def train(config: Config, listing: Listing | None = None, network: Network = None) -> Path:
    """`listing` takes the place of --data, and `network` of --classifier."""
    with claimed(config) as folder:
        assemble(config, folder, listing, network).fit()
    return folder


def assemble(
    config: Config, folder: Path, listing: Listing | None = None, network: Network = None
) -> Loop:
    run, dataset, hardware = config.run, config.dataset, config.hardware
    device, dtype, compiler = devices.set_up(
        hardware.device, hardware.precision, hardware.compile, training=True
    )

    # 1. Decide what to train, and find every mistake that needs no weights.
    if on_sample := dataset.data is None and listing is None:
        say("No --data: using the bundled sample and small models. A demonstration, no benchmark.")
    listing = read_data(dataset, listing, config.damage)
    side = typical_side(for_training(listing, run.validation_size).train)
    config = with_default_editor(config, side, device)
    init, learnable = read_init(config.weights.init, config.edit, folder), Learnable.by(config)
    spec, positions = _classifier_spec(config, listing, init, network, on_sample)
    if (folder / runs.CHECKPOINT).exists():  # it keeps the order in which it began
        spec = replace(spec, doubt="")
    edit = choose_config(config.edit, init, side, learnable)
    oracle = _oracle(config, edit, spec)
    on_crops = isinstance(config, SftConfig) and config.has_clean_loss and edit.tile > 0
    _check_editor(config, edit, init)
    if not (folder / runs.CONFIG).exists():
        check_flags_take_effect(config, edit, spec, init is not None, on_crops)
        if has_validation(listing) and not dataset.group_copies:
            raise UserError("--no-group-copies would have no effect: the data is split; drop it")
    sets = checked_sets(listing, run.validation_size, dataset)
    if config.masks and "camouflage" not in config.damage.degrade:
        check_masks(sets.train.items)
    # --class-outputs decides what each label means, so it may not change on resuming either.
    outputs = digest(str(spec.outputs)) if config.model.class_outputs else 0
    checkpoint = read_checkpoint(folder, sets.fingerprint ^ outputs)
    if run.resume and not checkpoint.weights and not run.dry_run:
        say(f"{folder} has no checkpoint yet, so the run starts from the beginning")

    # 2. Load the models, and the images at the size that they need.
    spec = replace(spec, probe=checkpoint.probe or spec.probe)
    classifier = load_classifier(spec, device, dtype, network, not edit.squashes, sets.train.side)
    editor = trainable_editor(edit, init, config.weights, learnable, run.seed, device, dtype)
    say(f"editor: {edit}; classifier: {spec.name}; {device}, {dtype}")
    say(f"scoring: {classifier.outputs}")
    size = load_size(edit, sets.train.side, classifier.size)
    validation_side = None if keeps_own_size([edit], config.damage) else size
    # An editor without tiles resizes the image anyway, and masks are read as squares.
    training_side = validation_side if edit.tile and not config.masks else size
    loader = make_loader(sets.train, training_side, positions, device)
    held_out = make_loader(sets.validation, validation_side, positions, device)
    if spec.needs_fitting:
        spec = fit_probe(classifier, spec, loader)
    if spec.is_users_code and isinstance(config, SftConfig):
        check_gradient(spec.name, classifier, loader([0]).images)
    # A pixel costs a classifier far less than it costs a prior.
    heaviest = max(edit.cost_side(loader.size), (classifier.size or 0) // 4)
    heaviest = edit.cost_side(min(loader.size, edit.tile)) if on_crops else heaviest
    micro_batch = hardware.micro_batch or devices.micro_batch_for(device, heaviest, training=True)
    rollouts = config.rl.rollouts if isinstance(config, RlConfig) else 1
    micro_batch = min(
        micro_batch, rollouts * -(-config.optimiser.batch // distributed.world_size())
    )

    # 3. Set up validation and, for a black box, the budget of queries.
    is_sft, has_restorer = isinstance(config, SftConfig), trains_restorer(edit, learnable)
    if has_restorer and is_sft and not on_crops:
        soften_gradients(classifier, loader)
    queries, reward, draws = Queries(), None, 1
    if isinstance(config, RlConfig):
        reward = Reward(config.rl.reward, classifier, config.rl.lpips_weight, device, queries)
    if has_restorer and on_crops and config.damage.degrade:  # a tenth of its photos may be too few
        draws = min(_MOST_VALIDATION_DRAWS, run.validation_size // len(sets.validation))
    validator = Validator(
        editor=editor,
        classifier=reward.classifier if reward else classifier,
        reward=reward.function if reward else None,
        loader=held_out,
        damage=config.damage,
        policy=config.policy,
        micro_batch=micro_batch,
        folder=folder,
        measure="top-1" if listing.names else "agreement",
        draws=draws,
    )
    if isinstance(config, RlConfig) and reward:
        edits = max(config.rl.group, config.rl.rollouts)
        queries.limit, queries.per_validation = config.rl.queries, validator.queries_needed
        queries.per_round = reward.queries_needed(config.optimiser.batch, edits)
        checkpoint.state.queries += 0 if listing.names else len(sets.train) + len(sets.validation)
        _check_budget(queries, checkpoint.state.queries, not checkpoint.weights)
    if not listing.names:
        say(f"no labels, so validation scores {AGREEMENT}")
        validator.loader = with_pseudo_labels(held_out, classifier)
        loader = loader if on_crops else with_pseudo_labels(loader, classifier)

    # 4. Choose the objective and the learning rates.
    contexts, batch_size = Contexts(run.seed, oracle), config.optimiser.batch
    rates = {"restorer": _RESTORER_RATE if on_crops else _RESTORER_RATE / 2}
    replays = isinstance(config, RlConfig) and config.rl.group == 1 and config.rl.ppo_epochs > 1
    scaler = loss_scaler(device, dtype, replays)
    if isinstance(config, SftConfig):
        compared = classifier if config.loss.feature_weight else None
        crops = None
        if on_crops:
            tile = crop_side(editor, compared, loader)
            crops = Crops.for_restorer(tile, batch_size) if has_restorer else Crops(tile)
        backprop = make_backprop(config, editor, classifier, contexts, micro_batch, crops, scaler)
        memory = Memory(backprop, validator, may_recompute=config.loss.recompute == "auto")
    else:
        assert reward
        policy = make_policy_gradient(config, editor, reward, contexts, micro_batch, folder, scaler)
        memory = Memory(policy, validator, may_recompute=False)
        rates |= dict.fromkeys(("gains", "fine_detail"), config.rl.tone_rate)
    batches = _batches(config, loader, on_crops and has_restorer)
    if device.type == "cuda" and not hardware.micro_batch:
        memory.fill(batches(0), device)
    objective: Objective = memory.objective
    if config.anchor_weight and isinstance(edit, RestorerConfig) and not config.damage.has_good:
        weight = config.anchor_weight
        objective = Anchored(objective, editor.unwrapped, weight, run.seed, device, scaler)
    weights = {name: p for name, p in editor.unwrapped.named_parameters() if p.requires_grad}

    # 5. Say what gets saved.
    glasses = GlassesFile(
        edit,
        classifier=spec,
        seen=seen_images(sets.seen, [init, lender(config.model.classifier, spec)]),
        training=provenance(config, on_sample),
    )

    def write_settings() -> None:
        names = {"classifier": config.model.classifier or spec.name}
        names |= {"prior": edit.prior} if isinstance(edit, DiffusionConfig) else {}
        write_config(folder, updated(config, names))
        if init:  # resuming then needs nothing outside the folder
            replace(init, classifier=spec).save(folder / runs.INIT)

    def compile_models() -> None:
        editor.compile_networks(compiler)
        classifier.compile_backbone(compiler)

    return Loop(
        folder=folder,
        options=run,
        batch=batches,
        updates_per_epoch=len(sets.train) / batch_size,
        objective=objective,
        weights=weights,
        optimiser=Optimiser(weights, config.optimiser, rates, has_restorer, scaler),
        validate=partial(validated_glasses, validator, glasses),
        checkpoint=replace(checkpoint, probe=spec.probe),
        compiler=compiler,
        compile=compile_models,
        write_settings=write_settings,
        queries=queries,
        memory=memory,
        faster_choice="" if isinstance(edit, RestorerConfig) else "--editor restorer",
    )


def _batches(config: Config, loader: Loader, restores: bool) -> Batches:
    """`restores` if a restorer learns from clean targets."""
    damage, frame = config.damage, None
    if restores and config.augment and not (damage.clean or config.masks):
        frame, wide = loader.size, min(loader.data.side, round(WIDEST_VIEW * loader.size))
        loader = replace(loader, size=max(frame, wide))
    size, seed = config.optimiser.batch, config.run.seed
    return Batches(loader, size, seed, damage, config.augment, config.masks, restores, frame)


def _check_budget(queries: Queries, used: int, is_new: bool) -> None:
    """`used` includes what classifying unlabelled images is about to cost."""
    if queries.limit and (queries.share_used(used) == 1 if is_new else used > queries.limit):
        raise UserError(
            f"--queries won't cover a round and a validation of {queries.per_validation:,}, "
            f"after {used:,} spent; raise it, or lower --validation-size"
        )


def _classifier_spec(
    config: Config, listing: Listing, init: GlassesFile | None, network: Network, on_sample: bool
) -> tuple[ClassifierSpec, dict[str, int]]:
    earlier = init.classifier if init else None
    choice = config.model.classifier or earlier or (SAMPLE_CLASSIFIER if on_sample else CLIP)
    choice = choice if network is None else own_name(network)
    spec, positions = choose_classifier(choice, listing, config.model, earlier)
    if spec.needs_fitting:
        check_trainable(listing)
    return spec, positions


def _oracle(config: Config, edit: EditorConfig, spec: ClassifierSpec) -> Oracle | None:
    if config.edit.prompt != "oracle" or not isinstance(edit, DiffusionConfig):
        return None
    prompts = PriorFiles(edit.prior).oracle_prompts(spec.classes)
    return Oracle(prompts, edit.guidance, config.anneal)


def _check_editor(config: Config, edit: EditorConfig, init: GlassesFile | None) -> None:
    by_steps = isinstance(config, RlConfig) and config.rl.group == 1
    if not isinstance(edit, DiffusionConfig):
        if by_steps:
            raise UserError("a restorer has no denoising steps for PPO; use --group 4")
        return
    files = checked_prior(edit, init.lora if init else None)
    files.check_prompt(config.edit.prompt or "")
    if not init:
        files.check_targets(config.weights.targets)
    if isinstance(config, RlConfig) and by_steps:
        if edit.tile:
            raise UserError("step-by-step rollouts take the image whole; use --tile 0 or --group 4")
        times = sampler_times(edit, files.schedule)
        if not random_steps(files.schedule, times, edit.eta, config.rl):
            remedy = (
                "lower --min-std"
                if config.rl.min_std
                else "raise --eta, --strength or --exploration"
            )
            raise UserError(f"PPO needs a random step; {remedy}")
