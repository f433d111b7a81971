"""Glasses as one ONNX file, which is checked against PyTorch and carries their policy."""

from typing import NamedTuple

import torch
from PIL import Image

from ggl.data.dataset import image_tensor
from ggl.editors.configs import DenoiseConfig, RestorerConfig
from ggl.glasses.file import GlassesFile
from ggl.glasses.gate import RULES
from ggl.glasses.module import Glasses
from ggl.priors.loading import PriorFiles
from ggl.runtime.errors import UserError
from ggl.runtime.hub import ASSETS

TOLERANCE = 1 / 255


class Exported(NamedTuple):
    content: bytes
    error: float  # the largest difference from PyTorch


def _check_exportable(file: GlassesFile) -> None:
    config = file.config
    if file.gate.kind == "never":
        raise UserError("validation rejected this edit; --policy always exports it anyway")
    if isinstance(config, RestorerConfig):
        return
    if not isinstance(config, DenoiseConfig) or config.eta or PriorFiles(config.prior).vae:
        raise UserError(
            "ONNX is for a restorer, or a denoiser on a pixel prior that draws no noise; "
            "export these glasses with --format lora"
        )


def _trial_images(tile: int) -> list[torch.Tensor]:
    """Noisy photos: a small batch, an odd shape, and one that takes several tiles each way."""
    source, side, batches = torch.Generator().manual_seed(0), tile or 40, []
    with Image.open(ASSETS / "anchors.jpg") as photos:
        for count, size in ((3, (32, 32)), (1, (side + 9, 21)), (1, (3 * side, 2 * side + 5))):
            photo = image_tensor(photos.resize(size))
            noise = 0.05 * torch.randn(count, *photo.shape, generator=source)
            batches.append((photo + noise).clamp(0, 1))
    return batches


def exported(file: GlassesFile) -> Exported:
    _check_exportable(file)
    import onnx
    import onnxruntime

    from ggl.glasses.onnx_graph import onnx_model

    glasses = Glasses(file, torch.device("cpu"), torch.float32)
    model, gate = onnx_model(glasses.editor), file.gate
    policy = {"policy": gate.kind, "policy_value": str(gate.value), "policy_rule": RULES[gate.kind]}
    onnx.helper.set_model_props(model, policy)
    content, error = model.SerializeToString(), 0.0
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    for images in _trial_images(file.config.tile):
        edited = torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
        error = max(error, float((edited - glasses(images)).abs().nan_to_num(1).max()))
    if error > TOLERANCE:
        raise UserError(
            f"the ONNX graph is {255 * error:.1f} levels from PyTorch's edit, so nothing was "
            "written; upgrade onnxruntime and onnxscript, or use ggl.load"
        )
    return Exported(content, error)
