"""A scikit-learn digit reader as a black box. It learns from the 8 x 8 digits that scikit-learn
bundles (Alpaydin and Kaynak, 1998), so MNIST's thinner strokes are hard for it.

python train_rl.py --data mnist --download --prior mnist --minutes 2 \\
    --classifier examples/sklearn_digits.py:probabilities
"""

import numpy as np
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch import Tensor

pixels, digits = load_digits(return_X_y=True)
model = LogisticRegression(max_iter=1000).fit(pixels / 16, digits)


def _features(images: Tensor) -> np.ndarray:
    margin = images.shape[-1] // 7  # MNIST has one, and these digits fill their frame
    inner = images.mean(1)[:, margin:-margin, margin:-margin]
    return F.adaptive_avg_pool2d(inner, 8).flatten(1).numpy()


def probabilities(images: Tensor) -> np.ndarray:
    return model.predict_proba(_features(images))


def label_only(images: Tensor) -> np.ndarray:
    return model.predict(_features(images))
