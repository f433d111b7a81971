"""What a run keeps at each validation: its glasses, with what they were trained on."""

from collections.abc import Iterable
from dataclasses import replace

from ggl.config import TrainConfig
from ggl.data.copies import Seen, merged
from ggl.glasses.file import GlassesFile, Provenance
from ggl.training.loop import Validation
from ggl.training.objective import Progress
from ggl.training.validation import Validator


def seen_images(own: Seen, earlier: Iterable[GlassesFile | None]) -> Seen:
    """A run inherits the record of glasses that it starts from, or whose probe it borrows."""
    inherited = merged([own, *(glasses.seen for glasses in earlier if glasses)])
    return {name: inherited[name] for name in own}


def provenance(config: TrainConfig, on_sample: bool) -> Provenance:
    data, names = config.dataset.data, config.dataset.class_names
    return Provenance(
        trainer=config.trainer,
        sample=on_sample,
        own_dataset=not (on_sample or data),
        data=str(data) if data else None,
        clean=str(config.damage.clean) if config.damage.clean else None,
        class_names=str(names) if names else None,
        bit_depth=config.dataset.bit_depth,
        degrade=config.damage.degrade,
        difficulty=config.damage.difficulty,
        validation_size=config.run.validation_size,
        group_copies=config.dataset.group_copies,
    )


def validated_glasses(validator: Validator, glasses: GlassesFile, progress: Progress) -> Validation:
    metrics, gate = validator()
    summary = (
        f"validation {validator.measure} {metrics['original']:.1f}% -> {metrics['accuracy']:.1f}%"
    )
    summary += f", reward {metrics['reward']:.4g}" if "reward" in metrics else ""
    trained = replace(
        glasses,
        lora=validator.editor.lora(),
        weights=validator.editor.weights(),
        gate=gate,
        training=replace(glasses.training, updates=progress.update),
    )
    return Validation(
        metrics.get("reward", metrics["accuracy"]),
        {f"validation_{name}": value for name, value in metrics.items()} | {"policy": str(gate)},
        f"{summary} (n = {metrics['n']}); policy: {gate}",
        trained.save,
    )
