"""Draw the README's before-and-after picture, from scikit-image's public-domain photos.

pip install scikit-image && python scripts/draw_pictures.py
"""

from pathlib import Path

import torch
from PIL import Image, ImageOps
from skimage import data

import ggl
from ggl.data.dataset import image_tensor
from ggl.data.degrade import degrade_each
from ggl.data.pictures import save_sheet

PHOTOS = [
    (data.chelsea, "gaussian_noise"),
    (data.coffee, "contrast"),
    (data.astronaut, "overlay"),
    (data.rocket, "compression"),
]

if __name__ == "__main__":
    glasses, pairs = ggl.load("photos"), []
    for index, (photo, kind) in enumerate(PHOTOS):
        clean = image_tensor(ImageOps.fit(Image.fromarray(photo()), (224, 224)))
        before = degrade_each(clean[None], [kind], 0, [index])
        pairs.append(torch.cat([before, glasses(before)]))
    save_sheet(Path(__file__).parents[1] / "docs/pictures/before-after.png", pairs, 224)
