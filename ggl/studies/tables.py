"""The paper's tables, measured. Whatever --out already holds is not done again."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

from ggl.config import CLIP, Config, EvaluateConfig, HardwareOptions, RlConfig, SftConfig
from ggl.data.corruptions import STANDARD
from ggl.recipes import RECIPES
from ggl.runtime.console import say
from ggl.runtime.errors import UserError
from ggl.runtime.files import write_json
from ggl.runtime.hub import CLASSIFIER_NAME, absolute_classifier, absolute_name, read_json
from ggl.runtime.outputs import NOT_EMPTY, check_writable
from ggl.runtime.records import Count, flattened, updated
from ggl.runtime.runs import CONFIG, FORMAT, glasses_path
from ggl.runtime.seeds import digest
from ggl.studies import published
from ggl.training.settings import resolve

Row = dict[str, Any]
Lines = list[list[str]]
SETTINGS = "settings.json"
_HEADS = ["", "n", "top-1", "top-3", "top-5", "published"]
_ROLLOUTS = 4
_MAY_CHANGE = ("out", "data", "loras", "device", "precision", "micro_batch", "compile")
_READING = ("class_names", "skip_unreadable")  # as in a resumed run, these may change too


@dataclass(frozen=True, kw_only=True)
class TableOptions(Config):
    """Train and evaluate all that one of the paper's tables needs. Run it again to resume."""

    table: tyro.conf.Positional[Literal["cod10k", "prompts", "cifar10-c", "imagenet-c"]]
    data: Path
    """COD10K for cod10k and prompts; otherwise the corruption benchmark."""
    out: Path
    """The folder for the runs, their reports and table.csv."""
    class_names: Path | None = None
    """A file of id,name lines, or of one name a line."""
    skip_unreadable: bool = False
    """Leave out broken images, and count them."""
    loras: tuple[Path, ...] = ()
    """For cod10k, other LoRA files to score too, such as the authors'."""
    classifier: str = CLIP
    prior: str | None = None
    """A hub name, a diffusers folder or an SD 1.x .safetensors file."""
    limit: Count | None = None
    """Score a seeded, stratified subset of this many images."""
    updates: Count | None = None
    """Train each run for this many batches; by default, as long as its recipe says."""
    batch: Count | None = None
    """Images an update; by default each recipe's."""
    seed: int = 0
    hardware: HardwareOptions = HardwareOptions()

    def check(self) -> None:
        models = {"data": self.data, "prior": self.prior, "classifier": self.classifier}
        updated(EvaluateConfig(), models).check()
        if self.loras and self.table != "cod10k":
            raise UserError(f"the {self.table} table has no row for a LoRA; drop --loras")
        for lora in self.loras:
            glasses_path(lora)


def _checked_settings(options: TableOptions) -> dict[str, Any]:
    """Finished evaluations are reused, so they must have been made for the same table."""
    free = _MAY_CHANGE + _READING
    given = {name: value for name, value in flattened(options).items() if name not in free}
    given |= {
        "classifier": absolute_classifier(options.classifier),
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


@dataclass
class _Study:
    options: TableOptions

    def _settings(self, *names: str) -> dict[str, Any]:
        shared = ("data", "classifier", "seed", *_READING, *vars(self.options.hardware))
        settings = flattened(self.options)
        return {name: settings[name] for name in (*shared, *names) if settings[name] is not None}

    def train(self, name: str, kind: type[SftConfig | RlConfig], **settings: Any) -> Path:
        from ggl.training.train import train

        folder = self.options.out / "runs" / name
        if not (self.options.out / "results" / name / "results.json").exists():
            say(f"\n== training {name}")
            settings = self._settings("prior", "updates", "batch") | settings
            settings |= {} if (folder / CONFIG).exists() else {"editor": "diffusion"}
            train(resolve(kind, settings | {"out": folder, "resume": True}))
        return folder

    def evaluate(self, name: str, run: Path | None = None, **settings: Any) -> list[Row]:
        """The rows: `original` first, then any `base`, and the run's last."""
        from ggl.evaluation.evaluate import evaluate

        folder = self.options.out / "results" / name
        if not ((self.options.out / SETTINGS).exists() and (folder / "results.json").exists()):
            say(f"\n== evaluating {name}")
            shared = self._settings("limit", "prior") if run else self._settings("limit")
            config = updated(EvaluateConfig(out=folder, base=False), shared | settings)
            evaluate([str(run)] if run else [], config)
        return read_json(folder / "results.json")["rows"]


def _line(name: str, row: Row, theirs: tuple[float, ...] = ()) -> list[str]:
    scores = [f"{row[key]:.2f}" for key in ("top1", "top3", "top5")]
    return [name, str(row["n"]), *scores, " / ".join(f"{score:.2f}" for score in theirs)]


def _can_probe(options: TableOptions) -> bool:
    from ggl.data.readers.discover import discover  # loads torch, which --help must not wait for
    from ggl.data.splits import untaught

    if not (named := CLASSIFIER_NAME.fullmatch(options.classifier)) or named[1] == "open_clip":
        return False
    if missing := untaught(discover(options.data)):
        say(f"no linear probe: class '{missing[0][1]}' has no training image")
    return not missing


def _camouflage(study: _Study, alone: Row) -> Lines:
    options, theirs = study.options, published.TABLE_1
    lines, others = [_HEADS, _line("classifier alone", alone, theirs["classifier"])], []
    for lora in options.loras:  # first, so that one that doesn't fit stops us before training
        name = f"lora-{digest(glasses_path(lora).read_bytes()):x}"
        others.append(_line(str(lora), study.evaluate(name, lora)[-1]))
    if _can_probe(options):
        probe = study.evaluate("probe", classifier=f"probe:{options.classifier.partition(':')[2]}")
        lines.append(_line("linear probe", probe[0]))
    for name, trainer, recipe in (
        ("paper-sft", SftConfig, "paper"),
        ("paper-rl", RlConfig, "paper"),
        ("restore", SftConfig, "restore"),
    ):
        rows = study.evaluate(name, study.train(name, trainer, recipe=recipe), base=True)
        if name == "paper-sft":  # there, the original has been to the prior's size and back
            lines.append(_line("resize only", rows[0]))
        lines.append(_line(f"base for {name}", rows[1], theirs["base"] * (recipe == "paper")))
        lines.append(_line(name, rows[-1], theirs.get(name, ())))
    # As many rollouts as the paper's, without SD 1.5's two quietest steps.
    batch = max(1, (options.batch or RECIPES["rl", "paper"]["batch"]) // _ROLLOUTS)
    flags = {"recipe": "paper", "min_std": 0.05, "rollouts": _ROLLOUTS, "batch": batch}
    grouped = study.evaluate("grouped-rl", study.train("grouped-rl", RlConfig, **flags))
    return [*lines, _line("grouped-rl", grouped[-1]), *others]


def _prompts(study: _Study, alone: Row) -> Lines:
    lines = [_HEADS, _line("classifier alone", alone, published.TABLE_1["classifier"])]
    for name, prompt in published.PROMPTS.items():
        run = study.train(name, SftConfig, recipe="paper", prompt=prompt)
        theirs = () if prompt else published.TABLE_1["paper-sft"]
        lines.append(_line(name, study.evaluate(name, run)[-1], theirs))
    leaky = study.evaluate("oracle-told", run, prompt="oracle")[-1]
    return [*lines, _line("oracle, told the class (LEAKS THE LABEL)", leaky)]


def _corruptions(table: str, alone: Row) -> Lines:
    lines, theirs = [_HEADS], published.AT_SEVERITY_5[table]
    for cell in alone["corruptions"]:
        name = cell["corruption"]
        lines.append(_line(name, cell, (theirs[name],) if name in theirs else ()))
    present = {cell["corruption"] for cell in alone["corruptions"]}
    mean = (published.MEAN_OF_15[table],) * (STANDARD.keys() <= present)
    return [*lines, _line(f"mean of {len(present & STANDARD.keys() or present)}", alone, mean)]


def measure(options: TableOptions) -> Lines:
    settings = _checked_settings(options)
    study, is_benchmark = _Study(options), options.table in published.AT_SEVERITY_5
    alone = study.evaluate("classifier", severities=(5,) if is_benchmark else ())[0]
    write_json(options.out / SETTINGS, settings)  # only now, so that a mistake can be put right
    if is_benchmark:
        return _corruptions(options.table, alone)
    return {"cod10k": _camouflage, "prompts": _prompts}[options.table](study, alone)
