"""One classifier for the loss, the reward and the evaluation, so that all three resize alike."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ggl.classifiers import backbones, functions
from ggl.classifiers.labels import pretrained_labels
from ggl.classifiers.outputs import Outputs
from ggl.classifiers.spec import ClassifierSpec
from ggl.classifiers.stages import found_stages
from ggl.config import LARGEST_FOR_OWN_CODE
from ggl.data.filters import resized
from ggl.nets.weights import place
from ggl.runtime.compiling import Compiler
from ggl.runtime.errors import ClassError, UserError


class Classifier:
    """Images in [0, 1] to logits. Of one with its own head, the features are the logits."""

    size: int | None = None  # the side that it wants, if we know
    resize = "then given to the classifier as it is"  # for results.json
    antialias = True  # the paper's recipe leaves shrinking to the classifier's own resize
    data_side: int | None = None  # of a typical image, for a classifier that states no size
    network: functions.Network

    def __init__(
        self, features: Callable[[Tensor], Tensor], dtype: torch.dtype, outputs: Outputs
    ) -> None:
        self._extract, self.dtype, self.outputs = features, dtype, outputs
        self.weight = self.bias = torch.empty(0)

    def __call__(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))

    def view(self, images: Tensor) -> Tensor:
        """Images of any shape as squares no larger than it wants, with antialiasing."""
        side = max(images.shape[2:])
        if self.size is None:  # a user's own may take one size alone, so a data set gets one
            side = self.data_side or side
        side = min(side, self.size or LARGEST_FOR_OWN_CODE)
        return resized(images, (side, side)) if self.antialias else images

    def features(self, images: Tensor) -> Tensor:
        return self._extract(self.view(images))

    def set_head(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.weight = weight.to(self.weight)
        self.bias = (torch.zeros(len(weight)) if bias is None else bias).to(self.weight)

    def head(self, features: Tensor) -> Tensor:
        logits = F.linear(features, self.weight, self.bias) if len(self.weight) else features
        return self.outputs.among(logits)

    def maps(self, crops: Tensor, count: int) -> list[Tensor]:
        """Up to `count` features, early to late, by which to compare parts of images."""
        return [self.features(crops)]

    def compile_backbone(self, compiler: Compiler) -> None:
        """A user's own code runs as they wrote it."""

    def copy(self) -> Classifier:
        """With weights of its own, which may be trained."""
        raise NotImplementedError

    def soften_gradients(self) -> None:
        """Where we know how, pass back less noisy gradients. The logits stay the same."""


class Pretrained(Classifier):
    """A backbone in `dtype`, then a linear head in fp32."""

    size: int
    network: nn.Module

    def __init__(
        self,
        backbone: backbones.Backbone,
        outputs: Outputs,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(self._features, dtype, outputs)
        self.network = backbone.network.eval().requires_grad_(False)
        place(self.network, device, dtype)
        for module in self.network.modules() if device.type == "cpu" else ():
            if hasattr(module, "set_attn_implementation"):  # unfused is faster on so few tokens
                module.set_attn_implementation("eager")  # type: ignore[operator]
        self._backbone, self.run, self.stages = backbone, backbone.run, backbone.stages
        self.shape, mean, std, self.is_bgr = backbone.input
        self.size, sides = max(self.shape), " x ".join(map(str, dict.fromkeys(self.shape)))
        self.resize = f"then to {sides} px, bicubic, with no antialiasing and no crop"
        self.mean = torch.tensor(mean, device=device).view(-1, 1, 1)
        self.std = torch.tensor(std, device=device).view(-1, 1, 1)
        self.weight = self.weight.to(device)

    def view(self, images: Tensor) -> Tensor:
        is_oblong = self.shape[0] != self.shape[1]
        return resized(images, self.shape) if is_oblong and self.antialias else super().view(images)

    def _normalised(self, images: Tensor) -> Tensor:
        images = images.flip(1) if self.is_bgr else images
        return ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)

    def maps(self, crops: Tensor, count: int) -> list[Tensor]:
        if not self.stages:
            return super().maps(crops, count)
        return [x.float() for x in self.stages(self._normalised(crops).to(self.dtype), count)]

    def _features(self, images: Tensor) -> Tensor:
        x = self._normalised(images)
        if x.shape[2:] != self.shape:  # the paper's resize: no crop, no antialiasing
            x = F.interpolate(x, self.shape, mode="bicubic")
        features = self.run(self.network, x.to(self.dtype)).float()
        return self.outputs(features) if self.outputs.spec.has_own_head else features

    def compile_backbone(self, compiler: Compiler) -> None:
        self.run = compiler(self.run)
        if self.stages:
            self.stages.compile(compiler)

    def soften_gradients(self) -> None:
        self.network = self.stages.network if self.stages else self.network

    def copy(self) -> Pretrained:
        network = deepcopy(self._backbone.network).float()
        backbone = self._backbone._replace(network=network, stages=None)
        twin = Pretrained(backbone, self.outputs, self.mean.device, torch.float32)
        twin.set_head(self.weight.detach().clone(), self.bias.detach().clone())
        twin.antialias = self.antialias
        return twin


class UsersCode(Classifier):
    """A module or function of the user's own."""

    def __init__(self, network: functions.Network, outputs: Outputs, dtype: torch.dtype) -> None:
        super().__init__(functions.as_classifier(network, outputs), dtype, outputs)
        self.network, self.modules = network, functions.modules_of(network)

    def maps(self, crops: Tensor, count: int) -> list[Tensor]:
        try:
            maps = found_stages(self.modules, partial(self._extract, crops))
        except Exception as error:  # most often, a head that takes one size of image
            raise UserError(
                f"the feature loss needs the classifier's stages on {crops.shape[2]} px crops "
                f"({str(error).partition(chr(10))[0]}); pass --feature-weight 0"
            ) from error
        return [x.to(crops.device) for x in maps[:count]]

    def copy(self) -> UsersCode:
        twin = UsersCode(deepcopy(self.network), self.outputs, self.dtype)
        twin.antialias, twin.data_side = self.antialias, self.data_side
        return twin


def _check_prompts_differ(spec: ClassifierSpec, embeddings: Tensor) -> None:
    """A tokenizer may drop case, punctuation, unknown letters or the end of a long prompt."""
    for index, embedding in enumerate(embeddings):
        same = (embeddings[:index] - embedding).norm(dim=1) <= 1e-5 * embedding.norm()
        if same.any():
            first, second = spec.classes[int(same.int().argmax())], spec.classes[index]
            raise ClassError(
                f"classes '{first.id}' and '{second.id}' make the same prompt for {spec.name} "
                f"('{spec.prompts[index]}'); merge them, or name them apart with --class-names"
            )


def load_classifier(
    spec: ClassifierSpec,
    device: torch.device,
    dtype: torch.dtype,
    network: functions.Network | None = None,
    antialias: bool = True,
    data_side: int | None = None,
) -> Classifier:
    """`network` replaces the one that `spec` names. A probe that needs fitting has no head yet."""
    classifier = _loaded(spec, device, dtype, network)
    classifier.antialias, classifier.data_side = antialias, data_side
    return classifier


def _loaded(
    spec: ClassifierSpec,
    device: torch.device,
    dtype: torch.dtype,
    network: functions.Network | None,
) -> Classifier:
    outputs = Outputs(spec, pretrained_labels(spec.model) if spec.has_own_head else ())
    if network is not None:
        return UsersCode(network, outputs, dtype)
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
        return UsersCode(functions.import_function(spec.name), outputs, dtype)
    head: dict[str, Tensor] = {}
    if spec.kind in ("clip", "open_clip"):
        load = backbones.clip if spec.kind == "clip" else backbones.open_clip
        backbone, head = load(spec.model, spec.prompts)
        _check_prompts_differ(spec, head["weight"])
    elif spec.kind == "timm":
        backbone = backbones.timm_network(spec.model, None, keep_head=True)
    elif spec.kind == "hf":
        backbone = backbones.transformers_classifier(spec.model)
    elif "architecture" in backbones.model_config(spec.model):
        backbone, head = backbones.timm_network(spec.model, spec.pixels, False), spec.probe
    else:
        backbone, head = backbones.transformers_features(spec.model, spec.pixels), spec.probe
    classifier = Pretrained(backbone, outputs, device, dtype)
    if head:
        classifier.set_head(**head)
    return classifier
