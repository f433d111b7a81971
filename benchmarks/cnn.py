"""The control with no diffusion prior: a small restoration network, trained from scratch."""

import time
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from ggl.config import LossOptions
from ggl.editors.editor import Whole
from ggl.editors.gains import Gains
from ggl.runtime.console import say


class Residual(nn.Sequential):
    def __init__(self, width):
        first, second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        super().__init__(nn.GroupNorm(8, width), first, nn.SiLU(), second)
        nn.init.zeros_(second.weight)

    def forward(self, x):
        return x + super().forward(x)


class SmallCNN(nn.Module):
    """A three-level residual UNet. It gets the same learned gain and offset as the glasses."""

    def __init__(self, dtype, widths=(48, 96, 160)):
        super().__init__()
        self.dtype, self.gains = dtype, Gains(torch.Generator().manual_seed(0))
        pairs = list(pairwise(widths))
        self.first = nn.Conv2d(3, widths[0], 3, padding=1)
        self.encoders = nn.ModuleList(map(Residual, widths))
        self.downs = nn.ModuleList(nn.Conv2d(a, b, 2, stride=2) for a, b in pairs)
        self.ups = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, stride=2) for a, b in pairs)
        self.decoders = nn.ModuleList(map(Residual, widths))
        self.last = nn.Conv2d(widths[0], 3, 3, padding=1)
        nn.init.zeros_(self.last.weight)
        self.to(memory_format=torch.channels_last)

    def forward(self, images):
        images = self.gains.expose(images, Whole.of(images))
        with torch.autocast(images.device.type, self.dtype, self.dtype != torch.float32):
            h, skips = self.encoders[0](self.first(4 * images - 2)), []
            for down, encoder in zip(self.downs, self.encoders[1:], strict=True):
                skips.append(h)
                h = encoder(down(h))
            h = self.decoders[-1](h)
            for up, decoder in zip(self.ups[::-1], self.decoders[-2::-1], strict=True):
                h = decoder(up(h) + skips.pop())
            change = self.last(h)
        return images + 0.25 * change.float()


def train_cnn(job, minutes, lr, pixel_share):
    """Pixels alone, which is quick, for `pixel_share` of the time; then the glasses' own loss."""
    torch.manual_seed(0)
    options, classifier = LossOptions(), job.classifier
    cnn = SmallCNN(classifier.dtype).to(job.validation.device)
    optimiser = torch.optim.AdamW(cnn.parameters(), lr, foreach=True)
    started, update = time.perf_counter(), 0
    while (done := (time.perf_counter() - started) / (60 * minutes)) < 1:
        images, labels, _, clean, *_ = job.batch(update)
        edited = cnn(images)
        # Each image's root-mean-square error: plain L1 leaves the network at the identity.
        loss = (
            options.pixel_weight * ((edited - clean).square().mean((1, 2, 3)) + 1e-5).sqrt().mean()
        )
        if done >= pixel_share:
            features = classifier.features(edited.clamp(0, 1))
            with torch.no_grad():
                target = classifier.features(clean)
            loss += options.feature_weight * (1 - F.cosine_similarity(features, target).mean())
            loss += options.label_weight * F.cross_entropy(classifier.head(features), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(cnn.parameters(), 1.0)
        update += 1
        optimiser.param_groups[0]["lr"] = lr * min(1, update / 20) * (1 - done)
        optimiser.step()
        optimiser.zero_grad()
    say(f"CNN of {sum(p.numel() for p in cnn.parameters()):,} parameters: {update} updates")
    return cnn.requires_grad_(False)
