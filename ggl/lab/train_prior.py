"""Train the small UNet from scratch, on the loop that the glasses use."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.amp import GradScaler

from ggl.config import DamageOptions
from ggl.data.dataset import Batch
from ggl.data.loader import Loader
from ggl.data.pictures import save_sheet
from ggl.data.readers.discover import read_data
from ggl.diffusion.schedule import Schedule
from ggl.lab.denoising import psnr
from ggl.lab.options import NetworkOptions, PriorConfig
from ggl.lab.sampling import Lab
from ggl.nets.small_unet import SIZE_MULTIPLE, SmallConfig, SmallDDPM, SmallUNet
from ggl.nets.weights import place
from ggl.priors.codec import PixelCodec
from ggl.priors.conditioning import TextConditioning, one_hot
from ggl.priors.loading import Prior
from ggl.priors.small import SmallPrior
from ggl.runtime import devices, distributed, runs
from ggl.runtime.console import say
from ggl.runtime.hub import PRIOR_FILE
from ggl.runtime.records import refuse_unused
from ggl.runtime.seeds import digest, generator
from ggl.training.batches import Batches, checked_sets
from ggl.training.checkpoint import read_checkpoint
from ggl.training.loop import Loop, Validation
from ggl.training.objective import Metrics, Progress, UpdateBatch
from ggl.training.optimiser import UNSCALED, Optimiser, loss_scaler
from ggl.training.settings import claimed, write_config

SCHEDULER = {"beta_schedule": "squaredcos_cap_v2"}
SIGMAS = (0.0, 0.2, 0.4, 0.5, 0.6, 0.8, 1.0)
GUIDANCES = (0.0, 5.0, 10.0)
_LARGEST_DEFAULT = 32
_COLUMNS, _ROWS, _CELL = 10, 4, 56  # of a sheet


def _is_grey(loader: Loader) -> bool:
    return not any(batch.images.diff(dim=1).any() for batch in map(loader, loader.spans(1024)))


def train_prior(config: PriorConfig) -> None:
    with claimed(config) as folder:
        assemble(config, folder).fit()


def assemble(config: PriorConfig, folder: Path) -> Loop:
    run, dataset, options, hardware = config.run, config.dataset, config.network, config.hardware
    assert dataset.data
    if not (folder / runs.CONFIG).exists():
        refuse_unused(options, NetworkOptions(), options.unused_flags())
    device, dtype, compiler = devices.set_up(
        hardware.device, hardware.precision, hardware.compile, training=True
    )
    listing = read_data(dataset)
    sets = checked_sets(listing, run.validation_size, dataset)
    fitted = max(8, min(sets.train.side, _LARGEST_DEFAULT)) // SIZE_MULTIPLE * SIZE_MULTIPLE
    size, batch = options.size or fitted, config.optimiser.batch
    names = list(dict.fromkeys(map(str, listing.classes)))
    positions = {label.id: names.index(str(label)) for label in listing.classes}
    loader, held_out = (Loader(data, size, positions, device) for data in sets[:2])

    classes = names if options.kind == "class" else []
    shape = SmallConfig(1 if _is_grey(loader) else 3, size, options.width, len(classes))
    small = SmallPrior(shape, None if options.kind == "denoiser" else SCHEDULER, classes)
    schedule = Schedule(SCHEDULER).to(device)
    with torch.random.fork_rng([]):
        torch.manual_seed(digest("weights", run.seed))
        network = small.network(schedule)
    place(network, device, torch.float32)
    say(f"{sum(p.numel() for p in network.parameters()):,} parameters, {size} px; {device}")

    predict = network.velocity if isinstance(network, SmallDDPM) else network.forward
    codec = PixelCodec(shape.channels)
    scaler = loss_scaler(device, dtype)
    objective = Denoising(predict, schedule, codec, options, len(classes), dtype, run.seed, scaler)
    weights, updates_per_epoch = network.state_dict(keep_vars=True), len(sets.train) / batch

    def compile_network() -> None:
        objective.predict = compiler(predict)

    return Loop(
        folder=folder,
        options=run,
        batch=Batches(loader, batch, run.seed, DamageOptions()),
        updates_per_epoch=updates_per_epoch,
        objective=objective,
        weights=weights,
        optimiser=Optimiser(weights, config.optimiser, scaler=scaler),
        validate=Validator(small, network, objective, held_out, batch, updates_per_epoch, folder),
        checkpoint=read_checkpoint(folder, sets.fingerprint),
        compiler=compiler,
        compile=compile_network,
        write_settings=partial(write_config, folder, config),
        best_file=PRIOR_FILE,
    )


@dataclass
class Denoising:
    """The objective: the squared error of the clean image or, for a DDPM, of the velocity."""

    predict: Callable[..., Tensor]
    schedule: Schedule
    codec: PixelCodec
    options: NetworkOptions
    classes: int
    dtype: torch.dtype
    seed: int
    scaler: GradScaler = UNSCALED

    def loss(self, images: Tensor, labels: Tensor, source: torch.Generator) -> Tensor:
        x0, options = self.codec.encode(images), self.options
        noise = torch.randn(x0.shape, generator=source).to(x0.device)
        if options.kind == "denoiser":
            target = (x0 + 1) / 2
            inputs: tuple[Tensor | None, ...] = (target + options.sigma * noise,)
        else:
            t = torch.randint(self.schedule.length, (len(x0),), generator=source).to(x0.device)
            kept = torch.rand(len(x0), 1, generator=source).to(x0.device) >= options.label_dropout
            context = kept * F.one_hot(labels, self.classes) if self.classes else None
            # Noise is easy to predict where there is little else, and that is where the class
            # is decided. The velocity (Salimans and Ho, 2022) keeps those steps in the loss.
            alpha_bar = self.schedule.alpha_bar(t)
            target = alpha_bar.sqrt() * noise - (1 - alpha_bar).sqrt() * x0
            inputs = self.schedule.noised(x0, t).sample(noise), t, context
        with torch.autocast(x0.device.type, self.dtype, self.dtype != torch.float32):
            return F.mse_loss(self.predict(*inputs), target)

    def update(self, batch: UpdateBatch, progress: Progress, step: Callable[[], None]) -> Metrics:
        assert isinstance(batch, Batch)  # its images are all of one size
        rows = list(distributed.share(range(len(batch.ids))))
        source = generator("batch", self.seed, progress.update, distributed.rank())
        share = len(rows) / len(batch.ids)
        loss = share * self.loss(batch.images[rows], batch.labels[rows], source)
        self.scaler.scale(loss).backward()
        step()
        return distributed.summed({"loss": loss.item()})


@dataclass
class Validator:
    """The loss on held-out images, and pictures of what the network makes."""

    small: SmallPrior
    network: SmallUNet | SmallDDPM
    objective: Denoising
    held_out: Loader
    batch: int
    updates_per_epoch: float
    folder: Path

    @torch.no_grad()
    def __call__(self, progress: Progress) -> Validation:
        source, count, loss = generator("validation"), len(self.held_out.data), self.objective.loss
        epoch = f"{progress.update / self.updates_per_epoch:05.2f}"
        self.network.eval()
        with torch.compiler.set_stance("force_eager"):
            batches = map(self.held_out, self.held_out.spans(self.batch))
            total = sum(len(b.ids) * loss(b.images, b.labels, source).item() for b in batches)
        metrics = {"n": count, "loss": total / count}
        if self.small.scheduler is None:
            metrics |= self._sweep_sigmas(epoch)
        else:
            self._draw_samples(epoch, is_last=progress.share == 1)
        self.network.train()
        return Validation(
            -metrics["loss"],
            {f"validation_{name}": value for name, value in metrics.items()},
            f"validation loss {metrics['loss']:.4f} (n = {count})",
            replace(self.small, weights=self.network.state_dict()).save,
        )

    def _sweep_sigmas(self, epoch: str) -> dict[str, float]:
        images = self.held_out(range(len(self.held_out.data))).images
        clean = (self.objective.codec.encode(images) + 1) / 2
        noise = torch.randn(clean.shape, generator=generator("validation")).to(clean.device)
        metrics, shown = {}, {}
        for sigma in sorted({*SIGMAS, self.objective.options.sigma}):
            noisy = clean + sigma * noise
            denoised = torch.cat([self.network(part) for part in noisy.split(self.batch)])
            metrics[f"psnr_at_{sigma:g}"] = psnr(denoised, clean)
            shown[sigma] = torch.stack([clean, noisy, denoised])[:, :_COLUMNS]
        self._save(f"samples-epoch-{epoch}.png", shown[self.objective.options.sigma])
        self._save("sigmas.png", torch.stack([cells[1:, 0] for cells in shown.values()], 1))
        return metrics

    def _draw_samples(self, epoch: str, is_last: bool) -> None:
        assert isinstance(self.network, SmallDDPM)
        classes = self.small.classes
        text = TextConditioning(one_hot(classes)) if classes else None
        lab = Lab(Prior(self.network, self.objective.schedule, self.objective.codec, text))
        row = classes[:_COLUMNS] or [""] * _COLUMNS
        self._save(
            f"samples-epoch-{epoch}.png", lab.generate(row * _ROWS).unflatten(0, (_ROWS, -1))
        )
        if classes and is_last:
            rows = [lab.guided_by(scale).generate(row) for scale in GUIDANCES]
            self._save("guidance.png", torch.stack(rows))

    def _save(self, name: str, rows: Tensor) -> None:
        if distributed.is_main():
            save_sheet(self.folder / name, rows.expand(-1, -1, 3, -1, -1).unbind(1), _CELL)
