"""DDPO's compressibility reward (Black et al., 2023): smaller JPEG files are better.

python train_rl.py --reward examples/jpeg_reward.py:compressibility --policy always
"""

import io

from PIL import Image
from torch import Tensor


def compressibility(edited: Tensor, originals: Tensor, labels: Tensor) -> list[float]:
    """Minus each edit's size in kilobytes."""
    scores = []
    for pixels in (edited * 255).round().byte().permute(0, 2, 3, 1).numpy():
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=95)
        scores.append(-file.tell() / 1000)
    return scores
