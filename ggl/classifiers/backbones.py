"""Image networks from transformers, timm and open_clip, behind one shape."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ggl.classifiers.preprocessing import Input, processor_input
from ggl.classifiers.stages import Stages
from ggl.runtime.archive import check_tensors, read_tensors
from ggl.runtime.errors import UserError
from ggl.runtime.hub import cached_conversion, model_folder, read_json, weights_file

_FILES = ["*.json", "*.txt", "*.model", "model.safetensors", "model-*.safetensors"]


class Backbone(NamedTuple):
    network: nn.Module
    run: Callable[[Any, Tensor], Tensor]  # (network, normalised pixels) -> [B, width]
    input: Input
    stages: Stages | None = None  # these take any input size


def model_config(name: str) -> dict[str, Any]:
    return read_json(model_folder(name, ["*.json"]) / "config.json")


def _pretrained(class_name: str, name: str, unused: str = "pooler") -> tuple[Any, Path]:
    import transformers

    transformers.logging.set_verbosity_error()
    folder = model_folder(name, _FILES)
    is_here = any(folder.glob("model.safetensors*"))
    if Path(name).is_dir() and not is_here:
        weights_file(folder, "model")  # raises, with the remedy
    # Older repositories, OpenAI's CLIP among them, keep their safetensors in a pull request.
    # Given the name, transformers finds it, but asks the hub every time.
    weights = folder if is_here else cached_conversion(folder)
    if weights:
        transformers.logging.disable_progress_bar()
    try:
        model, report = getattr(transformers, class_name).from_pretrained(
            weights or name,
            config=transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False),
            use_safetensors=True,
            dtype=torch.float32,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:  # transformers has no error type of its own
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"can't load {name} ({reason}); check the classifier's kind, or pass a local folder"
        ) from error
    if missing := sorted(key for key in report["missing_keys"] if unused not in key):
        raise UserError(f"{name} lacks tensor {missing[0]}; check its kind, or use probe:{name}")
    return model.eval().requires_grad_(False), folder


def transformers_classifier(name: str) -> Backbone:
    model, folder = _pretrained("AutoModelForImageClassification", name)
    return Backbone(model, lambda m, x: m(x).logits, processor_input(name, folder, model.config))


def transformers_features(name: str, pixels: int | None) -> Backbone:
    model, folder = _pretrained("AutoModel", name)
    model = getattr(model, "vision_model", model)
    wanted = processor_input(name, folder, model.config).at(pixels)
    kind = model.config.model_type
    # These fix their input size unless told otherwise; DINOv2 and convolutional nets don't.
    rigid = kind in ("vit", "deit", "clip_vision_model", "siglip_vision_model")
    resized = rigid and wanted.shape != (model.config.image_size,) * 2
    options = {"interpolate_pos_encoding": True} if resized else {}

    def run(network: Any, x: Tensor) -> Tensor:
        output = network(x, **options)
        if kind in ("vit", "deit"):  # their pooler is often untrained
            return output.last_hidden_state[:, 0]
        return output.pooler_output.flatten(1)

    return Backbone(model, run, wanted)


def timm_network(name: str, pixels: int | None, keep_head: bool) -> Backbone:
    import timm

    folder = model_folder(name, _FILES)
    weights, config = weights_file(folder, "model"), read_json(folder / "config.json")
    if "architecture" not in config:
        raise UserError(f"{name} is not a timm model; try hf:{name}")
    options = config.get("model_args", {}) | {"num_classes": config.get("num_classes", 1000)}
    if pixels and config.get("pretrained_cfg", config).get("fixed_input_size"):
        options["dynamic_img_size"] = True
    model: Any = timm.create_model(config["architecture"], **options)
    tensors = read_tensors(weights)[0]
    check_tensors(model.state_dict(), tensors, name)
    model.load_state_dict(tensors)
    if not keep_head:
        model.reset_classifier(0)
    found = model.pretrained_cfg | config.get("pretrained_cfg", config)
    wanted = Input(tuple(found["input_size"][1:]), found["mean"], found["std"]).at(pixels)
    is_staged = (
        hasattr(model, "forward_intermediates") and len(getattr(model, "feature_info", ())) >= 4
    )
    stages = Stages(model) if is_staged and not found.get("fixed_input_size") else None
    return Backbone(model, lambda m, x: m(x), wanted, stages)


@torch.no_grad()
def clip(name: str, prompts: list[str]) -> tuple[Backbone, dict[str, Tensor]]:
    """A zero-shot model of transformers: its image tower, and the prompts as a linear head."""
    from transformers import AutoTokenizer

    model, folder = _pretrained("AutoModelForZeroShotImageClassification", name)
    wanted = processor_input(name, folder, model.config.vision_config)

    def run(network: Any, x: Tensor) -> Tensor:
        return F.normalize(network.get_image_features(pixel_values=x).pooler_output.float())

    image = torch.linspace(-1, 1, 3 * math.prod(wanted.shape)).view(1, 3, *wanted.shape)
    try:
        # SigLIP reads the last position, so it needs the full padding that it was trained with.
        tokens = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)(
            prompts,
            padding="max_length" if "siglip" in model.config.model_type else True,
            max_length=model.config.text_config.max_position_embeddings,
            truncation=True,
            return_tensors="pt",
        )
        theirs = model(**tokens, pixel_values=image)
        scale = model.logit_scale.exp() if hasattr(model, "logit_scale") else 1 / model.temperature
        weight = scale * theirs.text_embeds
        bias = getattr(model, "logit_bias", torch.zeros(1)).repeat(len(prompts))
        ours = F.linear(run(model, image), weight, bias)
        torch.testing.assert_close(ours, theirs.logits_per_image, atol=1e-3, rtol=1e-3)
    except Exception as error:  # each family of models fails in its own way
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{name} doesn't score a square image against prompts as CLIP does ({reason}); "
            "choose another model, or wrap this one as module:function"
        ) from error
    model.text_model = None  # frees its memory
    return Backbone(model, run, wanted), {"weight": weight, "bias": bias}


@torch.no_grad()
def open_clip(name: str, prompts: list[str]) -> tuple[Backbone, dict[str, Tensor]]:
    import open_clip as library

    folder = model_folder(name, [*_FILES[:3], "open_clip_model.safetensors"])
    weights = weights_file(folder, "open_clip_model")
    read_json(folder / "open_clip_config.json")
    model = library.create_model(f"local-dir:{folder}", load_weights=False).eval()
    library.load_checkpoint(model, str(weights))
    texts = model.encode_text(library.get_tokenizer(f"local-dir:{folder}")(prompts), normalize=True)
    found = library.get_model_preprocess_cfg(model)
    shape = (found["size"],) * 2 if isinstance(found["size"], int) else tuple(found["size"])
    wanted = Input(shape, found["mean"], found["std"])
    backbone = Backbone(model.visual, lambda m, x: F.normalize(m(x).float()), wanted)
    bias = torch.zeros(()) if model.logit_bias is None else model.logit_bias
    return backbone, {"weight": model.logit_scale.exp() * texts, "bias": bias.repeat(len(texts))}
