"""An adapter file: the trained weights, and everything needed to edit and classify with them."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ggl.classifiers.spec import ClassifierSpec
from ggl.config import FUNCTION_NAME, STABLE_DIFFUSION
from ggl.data.listing import Class
from ggl.data.names import match_classes
from ggl.editors.editor import Editor
from ggl.editors.gains import Tone
from ggl.glasses.gate import Gate
from ggl.nets.fine_detail import FineDetail
from ggl.nets.restorer import Lens
from ggl.priors import lora_formats
from ggl.priors.loading import PriorFiles
from ggl.recipes import Edit, default_edit
from ggl.runtime import runs
from ggl.runtime.archive import check_tensors, read_archive, write_archive
from ggl.runtime.errors import UserError
from ggl.runtime.hub import CLASSIFIER_NAME, absolute_classifier, same_model


@dataclass(frozen=True)
class GlassesFile:
    edit: Edit
    lora: dict[str, Tensor] = field(default_factory=dict)
    tone: dict[str, Tensor] = field(default_factory=dict)
    policy: Gate = field(default_factory=Gate)
    classifier: ClassifierSpec | None = None
    # Hashes of the training and validation images: "images" by content, and, if the run
    # reserved its own test set, "sources" by Item.source.
    seen: dict[str, Tensor] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)  # the data and progress behind it

    def save(self, path: Path) -> None:
        assert self.classifier
        spec = self.classifier
        header = {
            "edit": asdict(self.edit),
            "policy": asdict(self.policy),
            "classifier": {"name": spec.name, "template": spec.template, "classes": spec.classes},
            "training": self.training,
        }
        groups = {"lora": self.lora, "tone": self.tone, "probe": spec.probe, "seen": self.seen}
        write_archive(path, groups, header)

    def with_edit(self, edit: Edit) -> "GlassesFile":
        """Another tool's LoRA comes with size 0, which stands for the prior's own size."""
        return replace(
            self, edit=replace(edit, size=edit.size or PriorFiles(edit.prior).native_size)
        )

    def tone_module(self) -> Tone | None:
        if not self.tone:
            return None
        tone = Tone(torch.Generator())
        if "focus" in self.tone:
            tone.add_focus()
        if "fine.out" in self.tone:
            tone.fine = FineDetail(torch.Generator())
        if "lens.advice.weight" in self.tone:
            tone.lens = Lens()
        check_tensors(tone.state_dict(), self.tone, "the adapter's tone")
        tone.load_state_dict(self.tone)
        return tone.requires_grad_(False)

    def editor(self, device: torch.device, dtype: torch.dtype) -> Editor:
        """An editor with the LoRA merged into the prior, so that it costs nothing to run."""
        prior, tone = PriorFiles(self.edit.prior).load(device, dtype, self.lora), self.tone_module()
        return Editor(prior, self.edit, tone.to(device) if tone else None)


def read_glasses(run: str | Path) -> GlassesFile:
    path = runs.glasses_path(run)
    groups, header = read_archive(path)
    if header is None:  # another tool's LoRA says nothing of how to edit: assume the paper's way
        rl = any(".lora.down." in name for name in groups[""])
        edit = default_edit(STABLE_DIFFUSION, 0, "paper", rl)
        return GlassesFile(edit, lora_formats.imported(path, groups[""]))
    if "edit" not in header:
        raise UserError(f"{path} is not an adapter; give the run's folder or its {runs.BEST}")
    spec = header["classifier"]
    classes = [Class(*pair) for pair in spec["classes"]]
    return GlassesFile(
        Edit(**header["edit"]),
        groups.get("lora", {}),
        groups.get("tone", {}),
        Gate(**header["policy"]),
        ClassifierSpec(spec["name"], classes, spec["template"], groups.get("probe", {}), True),
        groups.get("seen", {}),
        header["training"],
    )


def choose_classifier(
    choice: str | ClassifierSpec,
    classes: list[Class],
    template: str | None,
    earlier: ClassifierSpec | None = None,
) -> tuple[ClassifierSpec, dict[str, int]]:
    """A new classifier over `classes`, or a run's own; and where each class is among its logits.

    `earlier` is the classifier of a run at hand. It lends a probe its head, and the user's own
    code the order of its classes, which this data may not show.
    """
    spec = choice if isinstance(choice, ClassifierSpec) else None
    if isinstance(choice, str) and CLASSIFIER_NAME.fullmatch(choice):
        spec = ClassifierSpec(absolute_classifier(choice), classes)
        if earlier and earlier.probe and same_model(earlier.name, spec.name):
            spec = replace(earlier, name=spec.name)
    elif isinstance(choice, str) and (Path(choice).exists() or choice in runs.shipped_glasses()):
        with suppress(UserError):
            spec = read_glasses(choice).classifier
    elif isinstance(choice, str) and (FUNCTION_NAME.fullmatch(choice) or choice.startswith("own:")):
        keeps_order = earlier and earlier.is_users_code
        spec = ClassifierSpec(choice, earlier.classes if earlier and keeps_order else classes)
    if spec is None:
        raise UserError(
            f"--classifier {choice} is not a run, and names no kind; "
            "put clip:, open_clip:, timm:, hf: or probe: before the model, or give module:function"
        )
    if spec.has_own_head:  # it knows its classes, whichever of them the run met
        spec = replace(spec, classes=classes)
    positions = match_classes(classes, spec.classes)
    if unknown := [label for label in classes if label.id not in positions]:
        raise UserError(
            f"the run doesn't know class '{unknown[0]}' ({len(unknown)} unknown in all); remove or "
            "rename it, or pass --classifier to start from the data's own classes"
        )
    spec = replace(spec, template=template or spec.template)
    spec.check()
    return spec, positions
