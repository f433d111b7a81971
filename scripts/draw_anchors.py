"""Put scikit-image's public-domain photos side by side, as the good pictures of anchors.py.

pip install scikit-image && python scripts/draw_anchors.py
"""

import numpy as np
from PIL import Image
from skimage import data

from ggl.training.anchors import PHOTOS

NAMES = ["astronaut", "chelsea", "coffee", "rocket", "camera", "grass", "gravel", "brick"]

if __name__ == "__main__":
    photos = [Image.fromarray(getattr(data, name)()).convert("RGB") for name in NAMES]
    Image.fromarray(np.hstack([x.resize((384, 384)) for x in photos])).save(PHOTOS, quality=92)
