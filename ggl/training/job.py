"""Glasses in training: the models, the data, and what the loop asks of them."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from ggl.classifiers.classifier import Classifier
from ggl.classifiers.spec import ClassifierSpec
from ggl.config import ORACLE_TEMPLATE, RlOptions, SftOptions, TrainOptions
from ggl.data.augment import flip_and_jitter
from ggl.data.dataset import Batch, Loader
from ggl.data.degrade import CLEAN_SHARE, degrade
from ggl.data.names import prompts_for
from ggl.data.splits import batch_indices
from ggl.data.tasks import apply_tasks, background, without_background
from ggl.editors.editor import Editor, Oracle
from ggl.glasses.file import GlassesFile
from ggl.glasses.gate import Gate
from ggl.nets.restorer import Lens
from ggl.priors import lora
from ggl.recipes import Edit
from ggl.runtime import distributed, runs
from ggl.runtime.archive import Groups
from ggl.runtime.seeds import digest, generator
from ggl.training import validation
from ggl.training.rewards import Reward
from ggl.training.task import Validation

ANNEALED_BY = 0.8  # of the run; the rest trains as the glasses will be used, with no label


def trains_on_crops(options: TrainOptions, edit: Edit) -> bool:
    """A label needs the whole image, but one tile can be compared with the same tile, clean."""
    return isinstance(options, SftOptions) and options.has_clean_targets and edit.tile > 0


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
    reward: Reward | None = None
    init: GlassesFile | None = None
    on_sample: bool = False
    done: float = 0.0
    queries: int = 0
    best_file: str = runs.BEST

    @property
    def device(self) -> torch.device:
        return self.train.device

    @property
    def learning_lens(self) -> Lens | None:
        lens = self.editor.tone.lens if self.editor.tone else None
        return lens if lens and lens.context.weight.requires_grad else None

    @property
    def image_count(self) -> int:
        return len(self.train.data)

    def parameters(self) -> dict[str, Tensor]:
        modules = nn.ModuleDict({"unet": self.editor.prior.unet, "tone": self.editor.tone})  # type: ignore[dict-item]
        return {name: p for name, p in modules.named_parameters() if p.requires_grad}

    def constants(self) -> Groups:
        return {"probe": self.spec.probe}

    def batch(self, update: int) -> Batch:
        options = self.options
        draws = range(update * options.batch, (update + 1) * options.batch)
        indices = batch_indices(options.seed, draws, self.image_count)
        batch, masks = self.train(indices), self.train.masks(indices) if options.masks else None
        source = generator("batch", options.seed, update)
        images = batch.images
        if options.augment:
            images, masks = flip_and_jitter(images, masks, source)
        ids = [digest(image_id, draw) for image_id, draw in zip(batch.ids, draws, strict=True)]
        hard, outlines = apply_tasks(images, options.degrade, options.task_difficulty, source)
        target = images if options.degrade else None
        if outlines is not None:  # as in nature, a camouflaged object has no clean picture
            images, target, masks = hard, None, outlines if options.masks else None
        known = None
        if masks is not None:
            if target is None:  # nobody knows how the object should look, so the label decides
                known = background(masks)
            target = without_background(images, masks)
        if options.degrade:
            hard = degrade(hard, options.degrade, source, CLEAN_SHARE)
        return Batch(hard, batch.labels, ids, target, known)

    def parts(self, batch: Batch) -> list[Batch]:
        """This process's micro-batches."""
        return list(distributed.share(batch.parts(self.micro_batch)))

    def oracle(self, labels: Tensor) -> Oracle | None:
        """Training's true-label prompts, if they were asked for. Validation never calls this."""
        left = max(0, 1 - self.done / ANNEALED_BY) if self.options.anneal else 1
        if self.options.prompt != "oracle" or not left:
            return None
        prompts = prompts_for([self.spec.classes[i] for i in labels.tolist()], ORACLE_TEMPLATE)
        return Oracle(prompts, left * self.editor.edit.guidance)

    def compile(self) -> None:
        self.editor.compile()
        self.classifier.compile_backbone()

    def begin(self) -> None:
        prior, classifier = self.editor.edit.prior, self.options.classifier or self.spec.name
        runs.write_config(self.folder, replace(self.options, prior=prior, classifier=classifier))
        if self.init:  # resuming then needs nothing outside the folder
            replace(self.init, classifier=self.spec).save(self.folder / runs.INIT)

    def budget_used(self, queries: int) -> float:
        options = self.options
        if not (isinstance(options, RlOptions) and options.queries and self.reward):
            return 0.0
        for_rounds = options.queries - validation.queries_needed(self)
        if queries + self.reward.queries_needed(options.batch, options.group) > for_rounds:
            return 1.0
        return queries / for_rounds

    def validate(self, update: int) -> Validation:
        figures, policy = validation.validate(self)
        summary = f"validation top-1 {figures['original']:.1f}% -> {figures['accuracy']:.1f}%"
        summary += f", reward {figures['reward']:.4g}" if "reward" in figures else ""
        return Validation(
            figures.get("reward", figures["accuracy"]),
            {f"validation_{k}": v for k, v in figures.items()} | {"policy": str(policy)},
            f"{summary} (n = {figures['n']}); policy: {policy}",
            self.adapter(policy, update).save,
        )

    def adapter(self, policy: Gate, update: int) -> GlassesFile:
        options, editor = self.options, self.editor
        training = {
            "trainer": options.trainer,
            "sample": self.on_sample,
            "own_dataset": not (self.on_sample or options.data),
            "data": str(options.data) if options.data else None,
            "class_names": str(options.class_names) if options.class_names else None,
            "degrade": options.degrade,
            "difficulty": options.difficulty,
            "updates": update,
        }
        tone = editor.tone.state_dict() if editor.tone else {}
        tensors = lora.state(editor.prior.unet)
        return GlassesFile(editor.edit, tensors, tone, policy, self.spec, self.seen, training)
