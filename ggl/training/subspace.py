"""Where to look for a better edit. One reward says nothing about 3,072 pixels, but it can
choose among a few directions that matter to any recogniser: contrast, colour and sharpness."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ggl.diffusion.noise import Noise
from ggl.diffusion.schedule import Gaussian
from ggl.editors.gains import details

_SHORTEST = 0.1  # an axis counts as at least this share of the image's contrast
_LEAST_CONTRAST = 0.02


def directions(edited: Tensor, originals: Tensor) -> Tensor:
    """[B, K, 3, H, W]: the edit's contrast, colour and bands of detail, and the way back."""
    centred = edited - edited.mean((2, 3), keepdim=True)
    return torch.stack([centred, *details(edited), originals - edited], 1)


class Subspace(NamedTuple):
    """An orthonormal basis for each image, and the spread of a rollout along each of its axes."""

    basis: Tensor  # [B, pixels, K]
    std: Tensor  # [B, K]

    @staticmethod
    def around(edited: Tensor, originals: Tensor, exploration: float) -> "Subspace":
        """A rollout changes each direction by about `exploration` times what the edit has of it."""
        basis, triangle = torch.linalg.qr(directions(edited, originals).flatten(2).mT.cpu())
        lengths = triangle.diagonal(dim1=1, dim2=2).abs()
        contrast = lengths[:, :1].clamp(min=_LEAST_CONTRAST * math.sqrt(basis.shape[1]))
        std = exploration * lengths.maximum(_SHORTEST * contrast)
        return Subspace(basis.to(edited.device), std.to(edited.device))

    def coordinates(self, images: Tensor) -> Tensor:
        return torch.einsum("...bp,bpk->...bk", images.flatten(-3), self.basis)

    def moves(self, group: int, noise: Noise) -> Tensor:
        """[group, B, K], in opposite pairs."""
        half = torch.stack([noise(self.std) for _ in range(group // 2)])
        return self.std * torch.cat([half, -half])

    def draw(self, edited: Tensor, group: int, noise: Noise) -> Tensor:
        """[group, B, 3, H, W] around `edited`."""
        moves = torch.einsum("gbk,bpk->gbp", self.moves(group, noise), self.basis)
        return edited + moves.view(group, *edited.shape)

    def log_prob(self, edited: Tensor, actions: Tensor) -> Tensor:
        """The Gaussian density of coordinates `actions` [group, B, K] about the mean `edited`."""
        mean, std = (t.repeat(len(actions), 1) for t in (self.coordinates(edited), self.std))
        return Gaussian(mean, std).log_prob(actions.flatten(0, 1))

    def divergence(self, edited: Tensor, other: Tensor) -> Tensor:
        """The KL divergence, for each axis, between rollouts about two edits."""
        return (self.coordinates(edited - other) / self.std).square().mean(1) / 2
