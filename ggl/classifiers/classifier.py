"""One classifier for the loss, the reward and the evaluation, so that all three resize alike."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ggl.classifiers import backbones, functions
from ggl.classifiers.spec import ClassifierSpec
from ggl.data.listing import Class
from ggl.data.names import imagenet_names, plain
from ggl.nets.weights import place
from ggl.runtime.compiling import Compiler
from ggl.runtime.errors import UserError


class Classifier:
    """Images in [0, 1] to logits. Of a user's own function, the features are the logits."""

    size: int | None = None  # the side that it wants, if we know
    resize = "then given to the classifier as it is"  # for results.json

    def __init__(self, function: Callable[[Tensor], Tensor], dtype: torch.dtype) -> None:
        self.features, self.dtype = function, dtype
        self.weight = self.bias = torch.empty(0)

    def __call__(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))

    def set_head(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.weight = weight.to(self.weight)
        self.bias = (torch.zeros(len(weight)) if bias is None else bias).to(self.weight)

    def head(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias) if len(self.weight) else features

    def maps(self, crops: Tensor, count: int) -> list[Tensor]:
        """Up to `count` features, early to late, by which to compare parts of images."""
        return [self.features(crops)]

    def compile_backbone(self, compiler: Compiler) -> None:
        """A user's own code runs as they wrote it."""


class Pretrained(Classifier):
    """A backbone in `dtype`, then a linear head in fp32."""

    size: int

    def __init__(self, backbone: backbones.Backbone, device: torch.device, dtype: torch.dtype):
        super().__init__(self._features, dtype)
        self.network = backbone.network.eval().requires_grad_(False)
        place(self.network, device, dtype)
        for module in self.network.modules() if device.type == "cpu" else ():
            if hasattr(module, "set_attn_implementation"):  # unfused is faster on so few tokens
                module.set_attn_implementation("eager")  # type: ignore[operator]
        self.run, self.size, self.stages = backbone.run, backbone.size, backbone.stages
        self.resize = f"then to {self.size} px, bicubic, with no antialiasing and no crop"
        self.mean = torch.tensor(backbone.mean, device=device).view(-1, 1, 1)
        self.std = torch.tensor(backbone.std, device=device).view(-1, 1, 1)
        self.weight = self.weight.to(device)

    def _normalised(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)

    def maps(self, crops: Tensor, count: int) -> list[Tensor]:
        if not self.stages:
            return super().maps(crops, count)
        return [x.float() for x in self.stages(self._normalised(crops).to(self.dtype), count)]

    def _features(self, images: Tensor) -> Tensor:
        x = self._normalised(images)
        if x.shape[2:] != (self.size, self.size):  # the paper's resize: no crop, no antialiasing
            x = F.interpolate(x, (self.size, self.size), mode="bicubic")
        return self.run(self.network, x.to(self.dtype)).float()

    def compile_backbone(self, compiler: Compiler) -> None:
        self.run = compiler(self.run)


def _output_order(spec: ClassifierSpec) -> list[int]:
    """A pretrained head's outputs, ours first. The others stay, as wrong answers."""
    config = backbones.model_config(spec.model)
    labels = config.get("id2label") or {}
    names = config.get("label_names") or [labels[str(index)] for index in range(len(labels))]
    count = len(names) or config.get("num_classes", 1000)
    wordnet: list[str] = []
    if count == 1000 and (not names or names[0].startswith("tench")):
        wordnet, names = list(imagenet_names()), list(imagenet_names().values())
    outputs: dict[str, list[int]] = {}
    for index, synonyms in enumerate(names):
        for name in {plain(name) for name in (synonyms, *synonyms.split(","))}:
            outputs.setdefault(name, []).append(index)

    def find(label: Class) -> int:
        if label.id in wordnet:
            return wordnet.index(label.id)
        if len(found := outputs.get(plain(str(label)), [])) == 1:
            return found[0]
        if label.name is None and label.id.isdecimal() and int(label.id) < count:
            return int(label.id)
        raise UserError(
            f"{spec.name} has {'several outputs' if found else 'no output'} for class '{label}'; "
            f"rename it with --class-names, or use probe:{spec.model}"
        )

    ours = [find(label) for label in spec.classes]
    if len(set(ours)) < len(ours):
        raise UserError(f"two classes name one output of {spec.name}; merge or rename them")
    return ours + sorted(set(range(count)) - set(ours))


def load_classifier(
    spec: ClassifierSpec,
    device: torch.device,
    dtype: torch.dtype,
    network: Callable[[Tensor], Tensor] | None = None,
) -> Classifier:
    """`network` replaces the one that `spec` names. A probe that needs fitting has no head yet."""
    if network is not None:
        return Classifier(functions.own_classifier(network, spec.classes), dtype)
    if spec.kind == "own":
        raise UserError(
            f"these glasses were trained against a program's own {spec.name[4:]}; pass that "
            "module as classifier= in Python, or choose another with --classifier"
        )
    if spec.kind == "function":
        if spec.from_file:
            raise UserError(
                "these glasses name code as their classifier, and a file is never trusted to; "
                f"if it is yours, pass --classifier {spec.name}"
            )
        return Classifier(functions.classifier_function(spec.name, spec.classes), dtype)
    head: dict[str, Tensor]
    if spec.kind in ("clip", "open_clip"):
        load = backbones.clip if spec.kind == "clip" else backbones.open_clip
        backbone, head = load(spec.model, spec.prompts)
    elif spec.has_own_head:
        order = _output_order(spec)
        head = {"weight": torch.eye(len(order))[order]}
        if spec.kind == "timm":
            backbone = backbones.timm_network(spec.model, None, keep_head=True)
        else:
            backbone = backbones.transformers_classifier(spec.model)
    elif "architecture" in backbones.model_config(spec.model):
        backbone, head = backbones.timm_network(spec.model, spec.pixels, False), spec.probe
    else:
        backbone, head = backbones.transformers_features(spec.model, spec.pixels), spec.probe
    classifier = Pretrained(backbone, device, dtype)
    if head:
        classifier.set_head(**head)
    return classifier
