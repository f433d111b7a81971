"""Glasses in front of an ONNX classifier that takes [B, 3, 224, 224] in [0, 1]. No PyTorch.

python examples/onnx_pipeline.py glasses.onnx classifier.onnx photo.jpg
"""

import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

glasses, classifier = map(onnxruntime.InferenceSession, sys.argv[1:3])
about = glasses.get_modelmeta().custom_metadata_map
policy, value = about["policy"], float(about["policy_value"])


def logits(image):
    planes = [Image.fromarray(x).resize((224, 224), Image.Resampling.BILINEAR) for x in image]
    return classifier.run(None, {classifier.get_inputs()[0].name: np.stack(planes)[None]})[0][0]


photo = ImageOps.exif_transpose(Image.open(sys.argv[3])).convert("RGB")
image = np.asarray(photo, np.float32).transpose(2, 0, 1) / 255
scores = logits(image)
if policy != "gate" or 1 / np.exp(scores - scores.max()).sum() < value:
    edited = logits(glasses.run(None, {"images": image[None]})[0][0])
    scores = (1 - value) * scores + value * edited if policy == "fuse" else edited
print(scores.argmax(), scores.max())
