"""Train the small UNet from scratch, on the loop that the glasses use."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ggl.data.dataset import Batch, Dataset, Loader
from ggl.data.pictures import save_sheet
from ggl.data.readers.discover import discover
from ggl.data.splits import batch_indices, for_training
from ggl.diffusion.schedule import Schedule
from ggl.lab.denoising import psnr
from ggl.lab.options import PriorOptions
from ggl.lab.sampling import Lab
from ggl.nets.small_unet import SIZE_MULTIPLE, SmallConfig, SmallDDPM
from ggl.nets.weights import place
from ggl.priors.codec import PixelCodec
from ggl.priors.conditioning import TextConditioning, one_hot
from ggl.priors.loading import Prior
from ggl.priors.small import SmallPrior
from ggl.runtime import devices, distributed, runs
from ggl.runtime.archive import Groups
from ggl.runtime.console import say
from ggl.runtime.hub import PRIOR_FILE
from ggl.runtime.seeds import digest, generator
from ggl.training.task import Validation

SCHEDULER = {"beta_schedule": "squaredcos_cap_v2"}
SIGMAS = (0.0, 0.2, 0.4, 0.5, 0.6, 0.8, 1.0)
GUIDANCES = (0.0, 5.0, 10.0)
_LARGEST_DEFAULT = 32
_COLUMNS, _ROWS, _CELL = 10, 4, 56  # of a sheet


def _is_grey(loader: Loader) -> bool:
    return not any(batch.images.diff(dim=1).any() for batch in map(loader, loader.spans(1024)))


class PriorTask:
    best_file = PRIOR_FILE

    def __init__(self, options: PriorOptions, folder: Path) -> None:
        assert options.data
        self.options, self.folder, self.done, self.queries = options, folder, 0.0, 0
        self.device = devices.pick_device(options.device)
        self.dtype = devices.pick_dtype(self.device, options.precision, training=True)
        devices.keep_freed_memory()
        listing = discover(options.data, options.class_names, options.download)
        say(f"data: {listing}")
        split = for_training(listing, options.validation_size)
        sets = [Dataset.checked(items, options.skip_unreadable) for items in split[:2]]
        self.fingerprint = digest(*(data.fingerprint() for data in sets), str(listing.classes))
        self.image_count = len(sets[0])
        fitted = max(8, min(sets[0].side, _LARGEST_DEFAULT)) // SIZE_MULTIPLE * SIZE_MULTIPLE
        size = options.size or fitted
        names = list(dict.fromkeys(map(str, listing.classes)))
        positions = {label.id: names.index(str(label)) for label in listing.classes}
        self.train, self.held_out = (Loader(data, size, positions, self.device) for data in sets)

        classes = names if options.kind == "class" else []
        config = SmallConfig(1 if _is_grey(self.train) else 3, size, options.width, len(classes))
        self.small = SmallPrior(config, None if options.kind == "denoiser" else SCHEDULER, classes)
        self.schedule, self.codec = Schedule(SCHEDULER).to(self.device), PixelCodec(config.channels)
        with torch.random.fork_rng([]):
            torch.manual_seed(digest("weights", options.seed))
            self.network = network = self.small.network(self.schedule)
        place(network, self.device, torch.float32)
        self.predict = network.velocity if isinstance(network, SmallDDPM) else network.forward
        count = sum(p.numel() for p in network.parameters())
        say(f"{count:,} parameters, {size} px, {self.image_count:,} images; {self.device}")

    def parameters(self) -> dict[str, Tensor]:
        return self.network.state_dict(keep_vars=True)

    def constants(self) -> Groups:
        return {}

    def batch(self, update: int) -> Batch:
        draws = range(update * self.options.batch, (update + 1) * self.options.batch)
        return self.train(batch_indices(self.options.seed, draws, self.image_count))

    def compile(self) -> None:
        self.predict = devices.compiled(self.predict)

    def begin(self) -> None:
        runs.write_config(self.folder, self.options)

    def budget_used(self, queries: int) -> float:
        return 0.0

    def loss(self, images: Tensor, labels: Tensor, source: torch.Generator) -> Tensor:
        x0, options = self.codec.encode(images), self.options
        noise = torch.randn(x0.shape, generator=source).to(x0.device)
        if options.kind == "denoiser":
            target = (x0 + 1) / 2
            inputs: tuple[Tensor | None, ...] = (target + options.sigma * noise,)
        else:
            t = torch.randint(self.schedule.length, (len(x0),), generator=source).to(x0.device)
            kept = torch.rand(len(x0), 1, generator=source).to(x0.device) >= options.label_dropout
            classes = self.small.config.classes
            context = kept * F.one_hot(labels, classes) if classes else None
            # Noise is easy to predict where there is little else, and that is where the class
            # is decided. The velocity (Salimans and Ho, 2022) keeps those steps in the loss.
            alpha_bar = self.schedule.alpha_bar(t)
            target = alpha_bar.sqrt() * noise - (1 - alpha_bar).sqrt() * x0
            inputs = self.schedule.noised(x0, t).sample(noise), t, context
        with torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16):
            return F.mse_loss(self.predict(*inputs), target)  # type: ignore[arg-type]

    def update(self, batch: Batch, number: int, step: Callable[[], None]) -> dict[str, float]:
        rows = list(distributed.share(range(len(batch.ids))))
        source = generator("batch", self.options.seed, number, distributed.rank())
        loss = (
            self.loss(batch.images[rows], batch.labels[rows], source) * len(rows) / len(batch.ids)
        )
        loss.backward()
        step()
        return distributed.summed({"loss": loss.item()})

    def _sweep_sigmas(self, epoch: str) -> dict[str, float]:
        clean = (self.codec.encode(self.held_out(range(len(self.held_out.data))).images) + 1) / 2
        noise = torch.randn(clean.shape, generator=generator("validation")).to(self.device)
        figures, shown = {}, {}
        for sigma in sorted({*SIGMAS, self.options.sigma}):
            noisy = clean + sigma * noise
            denoised = torch.cat([self.network(part) for part in noisy.split(self.options.batch)])
            figures[f"psnr_at_{sigma:g}"] = psnr(denoised, clean)
            shown[sigma] = torch.stack([clean, noisy, denoised])[:, :_COLUMNS]
        self._save(f"samples-epoch-{epoch}.png", shown[self.options.sigma])
        self._save("sigmas.png", torch.stack([cells[1:, 0] for cells in shown.values()], 1))
        return figures

    def _draw_samples(self, epoch: str) -> None:
        assert isinstance(self.network, SmallDDPM)
        classes = self.small.classes
        text = TextConditioning(one_hot(classes)) if classes else None
        lab = Lab(Prior(self.network, self.schedule, self.codec, text))
        row = classes[:_COLUMNS] or [""] * _COLUMNS
        self._save(
            f"samples-epoch-{epoch}.png", lab.generate(row * _ROWS).unflatten(0, (_ROWS, -1))
        )
        if classes and self.done == 1:
            rows = [lab.guided_by(scale).generate(row) for scale in GUIDANCES]
            self._save("guidance.png", torch.stack(rows))

    def _save(self, name: str, rows: Tensor) -> None:
        if distributed.is_main():
            save_sheet(self.folder / name, rows.expand(-1, -1, 3, -1, -1).unbind(1), _CELL)

    @torch.no_grad()
    def validate(self, update: int) -> Validation:
        source, count = generator("validation"), len(self.held_out.data)
        epoch = f"{update * self.options.batch / self.image_count:05.2f}"
        self.network.eval()
        with torch.compiler.set_stance("force_eager"):
            batches = map(self.held_out, self.held_out.spans(self.options.batch))
            loss = sum(len(b.ids) * self.loss(b.images, b.labels, source).item() for b in batches)
        figures = {"n": count, "loss": loss / count}
        if self.options.kind == "denoiser":
            figures |= self._sweep_sigmas(epoch)
        else:
            self._draw_samples(epoch)
        self.network.train()
        return Validation(
            -figures["loss"],
            {f"validation_{name}": value for name, value in figures.items()},
            f"validation loss {figures['loss']:.4f} (n = {count})",
            replace(self.small, weights=self.network.state_dict()).save,
        )
