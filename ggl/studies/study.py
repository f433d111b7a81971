"""The runs and evaluations behind a table. Whatever --out already holds is not done again."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import tyro

from ggl.config import CLIP, Config, EvaluateConfig, HardwareOptions, RlConfig, SftConfig
from ggl.recipes import RECIPES, Settings
from ggl.runtime.console import say
from ggl.runtime.errors import UserError
from ggl.runtime.hub import absolute_classifier, absolute_name, read_json
from ggl.runtime.outputs import NOT_EMPTY, check_writable
from ggl.runtime.records import Count, flattened, updated
from ggl.runtime.runs import CONFIG, FORMAT, glasses_path
from ggl.studies import published
from ggl.training.settings import resolve

Row = dict[str, Any]
SETTINGS = "settings.json"
# Each other run has the sampler, and so the base, of one of these.
WITH_BASE = ("paper-sft", "paper-rl", "restore", "sft", "ppo")
_ROLLOUTS = 4
_DIGITS_PROBE = "probe:timm/resnet18.a1_in1k@32"
_MAY_CHANGE = ("out", "data", "loras", "device", "precision", "micro_batch", "compile", "dry_run")
_READING = ("class_names", "skip_unreadable")  # as in a resumed run, these may change too


@dataclass(frozen=True, kw_only=True)
class TableOptions(Config):
    """Train and evaluate all that one of the paper's tables needs. Run it again to resume."""

    table: tyro.conf.Positional[Literal["cod10k", "prompts", "cifar10-c", "imagenet-c", "mnist"]]
    data: Path
    """COD10K for cod10k and prompts, MNIST for mnist; otherwise the corruption benchmark."""
    out: Path
    """The folder for the runs, their reports and table.csv."""
    class_names: Path | None = None
    """A file of id,name lines, or of one name a line."""
    skip_unreadable: bool = False
    """Leave out broken images, and count them."""
    loras: tuple[Path, ...] = ()
    """For cod10k, other LoRA files to score too, such as the authors'."""
    classifier: str | None = None
    """By default the paper's CLIP; for mnist, a probe on ResNet-18."""
    prior: str | None = None
    """A hub name, a diffusers folder or an SD 1.x .safetensors file."""
    limit: Count | None = None
    """Score a seeded, stratified subset of this many images."""
    updates: Count | None = None
    """Train each run for this many batches; by default, as long as its recipe says."""
    batch: Count | None = None
    """Images an update; by default each recipe's."""
    seed: int = 0
    dry_run: bool = False
    """Check everything, estimate each row's hours and memory, and save nothing."""
    hardware: HardwareOptions = HardwareOptions()

    def with_models(self) -> TableOptions:
        classifier, prior = (_DIGITS_PROBE, "mnist") if self.table == "mnist" else (CLIP, None)
        return replace(self, classifier=self.classifier or classifier, prior=self.prior or prior)

    def check(self) -> None:
        models = {"data": self.data, "prior": self.prior, "classifier": self.classifier}
        updated(EvaluateConfig(), models).check()
        if self.loras and self.table != "cod10k":
            raise UserError(f"the {self.table} table has no row for a LoRA; drop --loras")
        for lora in self.loras:
            glasses_path(lora)


def checked_settings(options: TableOptions) -> dict[str, Any]:
    """Finished evaluations are reused, so they must have been made for the same table."""
    free = _MAY_CHANGE + _READING
    given = {name: value for name, value in flattened(options).items() if name not in free}
    given |= {
        "classifier": absolute_classifier(options.classifier or ""),
        "data": options.data.resolve().name,
    }
    given |= {"prior": options.prior and absolute_name(options.prior), "format": FORMAT}
    if (path := options.out / SETTINGS).exists():
        saved = read_json(path)
        if changed := [
            name for name in given if name != "format" and saved.get(name) != given[name]
        ]:
            was = f"{changed[0]} {saved.get(changed[0])}"
            raise UserError(f"{options.out} was started with {was}; match that, or change --out")
    else:
        others = [path for path in options.out.glob("[!.]*") if path.name != "results"]
        check_writable(others, refusal=NOT_EMPTY)
    return given


Run = tuple[type[SftConfig | RlConfig], Settings]


def _camouflage_runs(batch: int | None) -> dict[str, Run]:
    # As many rollouts as the paper's, without SD 1.5's two quietest steps.
    images = max(1, (batch or RECIPES["rl", "paper"]["batch"]) // _ROLLOUTS)
    grouped = {"recipe": "paper", "min_std": 0.05, "rollouts": _ROLLOUTS, "batch": images}
    return {
        "paper-sft": (SftConfig, {"recipe": "paper"}),
        "paper-rl": (RlConfig, {"recipe": "paper"}),
        "restore": (SftConfig, {"recipe": "restore"}),
        "grouped-rl": (RlConfig, grouped),
    }


def _digit_runs(batch: int | None, updates: int | None) -> dict[str, Run]:
    """The prior has no attention, and the runs are short, hence the LoRA and the rate."""
    shared = {"recipe": "paper", "steps": 10, "augment": False, "validation_size": 500}
    shared |= {"targets": "wide", "rank": 16, "lr": 2e-3, "lr_decay": True}
    sft = shared | {"updates": updates or 200, "validations": 1}
    rl = shared | {"updates": updates or 420, "validations": 6}
    rl |= {"reward": "log-prob", "batch": batch or 64}
    grouped = rl | {"min_std": 0.02, "rollouts": 8, "batch": max(1, (batch or 64) // 8)}
    return {
        "sft": (SftConfig, sft),
        "sft-oracle": (SftConfig, sft | {"prompt": "oracle"}),
        "sft-annealed": (SftConfig, sft | {"prompt": "oracle", "anneal": True}),
        "ppo": (RlConfig, rl),
        "grouped-ppo": (RlConfig, grouped),
    }


@dataclass
class Study:
    options: TableOptions

    @property
    def runs(self) -> dict[str, Run]:
        options = self.options
        prompted: dict[str, Run] = {
            name: (SftConfig, {"recipe": "paper", "prompt": prompt})
            for name, prompt in published.PROMPTS.items()
        }
        return {
            "cod10k": _camouflage_runs(options.batch),
            "prompts": prompted,
            "mnist": _digit_runs(options.batch, options.updates),
        }.get(options.table, {})

    def _settings(self, *names: str) -> Settings:
        shared = ("data", "classifier", "seed", *_READING, *vars(self.options.hardware))
        settings = flattened(self.options)
        given = {name: settings[name] for name in (*shared, *names) if settings[name] is not None}
        return given | ({"degrade": ("haze",)} if self.options.table == "mnist" else {})

    def is_scored(self, name: str) -> bool:
        return (self.options.out / "results" / name / "results.json").exists()

    def training(self, name: str) -> SftConfig | RlConfig:
        (kind, own), folder = self.runs[name], self.options.out / "runs" / name
        settings = self._settings("prior", "updates", "batch") | own
        settings |= {} if (folder / CONFIG).exists() else {"editor": "diffusion"}
        return resolve(kind, settings | {"out": folder, "resume": True})

    def evaluation(self, name: str, run: Path | None = None, **settings: Any) -> EvaluateConfig:
        shared = self._settings("limit", "prior") if run else self._settings("limit")
        shared |= {"severities": (5,)} if self.options.table in published.AT_SEVERITY_5 else {}
        folder = self.options.out / "results" / name
        return updated(EvaluateConfig(out=folder, base=False), shared | settings)

    def train(self, name: str) -> Path:
        from ggl.training.train import train

        if not self.is_scored(name):
            say(f"\n== training {name}")
            train(self.training(name))
        return self.options.out / "runs" / name

    def evaluate(self, name: str, run: Path | None = None, **settings: Any) -> list[Row]:
        """The rows: `original` first, then any `base`, and the run's last."""
        from ggl.evaluation.evaluate import evaluate

        if not ((self.options.out / SETTINGS).exists() and self.is_scored(name)):
            say(f"\n== evaluating {name}")
            evaluate([str(run)] if run else [], self.evaluation(name, run, **settings))
        return read_json(self.options.out / "results" / name / "results.json")["rows"]
