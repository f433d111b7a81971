"""A glasses file: the trained weights, and everything needed to edit and classify with them."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ggl.classifiers.spec import ClassifierSpec
from ggl.config import STABLE_DIFFUSION, BitDepth, EditorOptions, Kind, RunOptions
from ggl.data.copies import Seen, check_seen
from ggl.data.listing import Class
from ggl.editors.building import load_editor
from ggl.editors.configs import CONFIGS, EditorConfig, SDEditConfig, described
from ggl.editors.editor import Editor
from ggl.glasses import migrate
from ggl.glasses.gate import Gate
from ggl.priors import lora_formats
from ggl.recipes import PAPER_RL_SAMPLER, PAPER_SFT_SAMPLER
from ggl.runtime import runs
from ggl.runtime.archive import check_tensors, read_archive, write_archive
from ggl.runtime.errors import UserError
from ggl.runtime.records import Count, Natural, Share, record


@dataclass(frozen=True)
class Provenance:
    """What the glasses were trained on, which `evaluate` tests on unless it is told otherwise."""

    trainer: str = ""
    sample: bool = False
    own_dataset: bool = False  # a program's Dataset, which has no path
    data: str | None = None
    clean: str | None = None
    class_names: str | None = None
    bit_depth: BitDepth | None = None
    degrade: tuple[Kind, ...] = ()
    difficulty: Share | None = None
    validation_size: Count = RunOptions.validation_size
    group_copies: bool = True
    updates: Natural = 0


@dataclass(frozen=True)
class _StoredClassifier:
    name: str
    template: str
    classes: tuple[tuple[str | None, ...], ...]  # pairs of id and name
    outputs: tuple[tuple[str, ...], ...]  # pairs of a class and its outputs
    among: tuple[Natural, ...]


@dataclass(frozen=True)
class _Header:
    format: int
    edit: dict[str, Any]
    policy: Gate
    classifier: _StoredClassifier
    training: Provenance


@dataclass(frozen=True)
class GlassesFile:
    config: EditorConfig
    lora: dict[str, Tensor] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)  # of the editor's own networks
    gate: Gate = field(default_factory=Gate)
    classifier: ClassifierSpec | None = None
    seen: Seen = field(default_factory=dict)  # the training and validation images
    training: Provenance = field(default_factory=Provenance)

    def save(self, path: Path) -> None:
        assert self.classifier
        spec = self.classifier
        header = {
            "edit": described(self.config),
            "policy": asdict(self.gate),
            "classifier": {"name": spec.name, "template": spec.template, "classes": spec.classes}
            | {"outputs": list(spec.outputs.items()), "among": spec.among},
            "training": asdict(self.training),
        }
        groups = {"lora": self.lora, "editor": self.weights, "probe": spec.probe, "seen": self.seen}
        write_archive(path, groups, header)

    def editor(self, device: torch.device, dtype: torch.dtype) -> Editor:
        return load_editor(self.config, self.lora, self.weights, device, dtype)


def _foreign_lora(path: Path, tensors: dict[str, Tensor]) -> GlassesFile:
    """Another tool's LoRA says nothing of how to edit, so it gets the paper's way."""
    is_rl = any(".lora.down." in name for name in tensors)  # as the authors' RL file spells it
    sampler = PAPER_RL_SAMPLER if is_rl else PAPER_SFT_SAMPLER
    config = SDEditConfig(prior=STABLE_DIFFUSION, size=0, **sampler)
    return GlassesFile(config, lora_formats.imported(path, tensors))


def read_glasses(run: str | Path) -> GlassesFile:
    """From a run folder, a file or a shipped name. The whole header is checked here."""
    path = runs.glasses_path(run)
    groups, stored = read_archive(path)
    if stored is None:
        return _foreign_lora(path, groups[""])
    if "edit" not in stored:
        raise UserError(f"{path} is not an adapter; give the run's folder or its {runs.BEST}")
    migrate.glasses_file(groups, stored)
    header = record(_Header, stored, path)
    kind, spec = CONFIGS.get(str(header.edit.pop("editor", None))), header.classifier
    is_odd = any(len(pair) != 2 or pair[0] is None for pair in spec.classes + spec.outputs)
    if kind is None or is_odd or any(place >= len(spec.classes) for place in spec.among):
        raise UserError(f"{path} has an unknown editor or class; restore it as ggl wrote it")
    classes = [Class(str(label), name) for label, name in spec.classes]
    config = record(kind, header.edit, f"{path}: edit")
    EditorOptions(tile=config.tile).check()
    if probe := groups.get("probe"):
        head = torch.empty(len(classes), probe.get("weight", torch.empty(1)).shape[-1])
        check_tensors({"weight": head, "bias": head[:, 0]}, probe, f"the probe in {path}")
    check_seen(groups.get("seen", {}), path)
    classifier = ClassifierSpec(
        spec.name,
        classes,
        spec.template,
        groups.get("probe", {}),
        from_file=True,
        outputs={name: text for name, text in spec.outputs},
        among=spec.among,
    )
    return GlassesFile(
        config,
        groups.get("lora", {}),
        groups.get("editor", {}),
        header.policy,
        classifier,
        groups.get("seen", {}),
        header.training,
    )
