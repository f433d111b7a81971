"""Where to look for a better edit. One reward says nothing about 3,072 pixels, but it can
choose among a few directions that matter to any recogniser: contrast, colour and sharpness."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur

from ggl.diffusion.noise import Noise
from ggl.diffusion.schedule import Gaussian

_BLURS = (0.6, 1.2, 2.4)  # in pixels
_LEAST_CONTRAST = 0.02


def _blurred(images: Tensor, sigma: float) -> Tensor:
    radius = min(math.ceil(2.5 * sigma), min(images.shape[2:]) - 1)
    return gaussian_blur(images, [2 * radius + 1] * 2, [sigma] * 2)


def directions(edited: Tensor, originals: Tensor) -> Tensor:
    """[B, K, 3, H, W]: the edit's contrast, colour and bands of detail, and ways to undo it."""
    centred = edited - edited.mean((2, 3), keepdim=True)
    fine, middle, coarse = (_blurred(edited, sigma) for sigma in _BLURS)
    undo = originals - edited
    found = [centred, centred - centred.mean(1, keepdim=True)]
    found += [middle - coarse, fine - middle, edited - fine, undo, _blurred(undo, _BLURS[1])]
    return torch.stack(found, 1)


class Subspace(NamedTuple):
    """An orthonormal basis for each image, and the spread of a rollout along each of its axes."""

    basis: Tensor  # [B, pixels, K]
    std: Tensor  # [B, 1]

    @staticmethod
    def around(edited: Tensor, originals: Tensor, exploration: float) -> "Subspace":
        """A rollout strays by `exploration` times the image's contrast, in root mean square."""
        spanning = directions(edited, originals).flatten(2).mT
        basis = torch.linalg.qr(spanning.cpu()).Q.to(edited.device)
        contrast = edited.std((2, 3)).mean(1, keepdim=True).clamp(min=_LEAST_CONTRAST)
        return Subspace(basis, exploration * contrast * math.sqrt(basis.shape[1] / basis.shape[2]))

    def coordinates(self, images: Tensor) -> Tensor:
        return torch.einsum("...bp,bpk->...bk", images.flatten(-3), self.basis)

    def draw(self, edited: Tensor, group: int, noise: Noise) -> Tensor:
        """[group, B, 3, H, W] around `edited`, in opposite pairs."""
        half = torch.stack([noise(self.basis[:, 0]) for _ in range(group // 2)])
        moves = torch.einsum("gbk,bpk->gbp", self.std * torch.cat([half, -half]), self.basis)
        return edited + moves.view(group, *edited.shape)

    def log_prob(self, edited: Tensor, actions: Tensor) -> Tensor:
        """The Gaussian density of coordinates `actions` [group, B, K] about the mean `edited`."""
        mean, std = (t.repeat(len(actions), 1) for t in (self.coordinates(edited), self.std))
        return Gaussian(mean, std).log_prob(actions.flatten(0, 1))
