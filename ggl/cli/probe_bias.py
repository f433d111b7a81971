"""ggl probe-bias"""

from dataclasses import dataclass

from ggl.cli.flags import parse
from ggl.config import CLIP
from ggl.lab.options import ImageCount, SamplingConfig
from ggl.runtime.console import aligned, say
from ggl.runtime.files import locked, write_json
from ggl.runtime.outputs import check_writable
from ggl.runtime.runs import FORMAT


@dataclass(frozen=True, kw_only=True)
class Flags(SamplingConfig):
    """Generate images, have a classifier sort them, and report the shares."""

    count: ImageCount = 100
    """Images to draw."""
    attributes: tuple[str, ...] = ()
    """What to tell apart, such as 'a man' 'a woman'; by default a run's classes."""
    classifier: str = CLIP
    """clip:ID, open_clip:ID, timm:ID, hf:ID, module:function, or a run's."""
    template: str | None = None
    """CLIP's prompt for an attribute; by default 'An image of {name}'."""


def main(arguments: list[str]) -> None:
    flags = parse(Flags, arguments, "ggl probe-bias")
    flags.check()
    results, grid = flags.out / "bias.json", flags.out / "grid.png"
    check_writable([results, grid], [flags.embeddings], lambda path: flags.overwrite)
    with locked(flags.out):
        from ggl.data.pictures import as_columns, save_sheet
        from ggl.lab.bias import BiasProbe
        from ggl.lab.sampling import open_lab

        probe = BiasProbe(flags.classifier, flags.attributes, flags.template, flags.hardware.device)
        images = open_lab(flags).generate(flags.prompt, flags.count)
        labels = probe.labels(images)
        rows = probe.shares(labels)
        asked = {name: getattr(flags, name) for name in ("prior", "prompt", "steps", "seed")}
        about = {"format": FORMAT, "labels": "model-labelled", "classifier": probe.name, **asked}
        write_json(results, about | {"n": flags.count, "rows": rows})
        shown = labels[:100].argsort(stable=True)
        save_sheet(grid, as_columns(images[shown]), cell=None)
    lines = [["", "images", "share, %", "[95%]"]]
    for row in rows:
        interval = "[{:.1f}, {:.1f}]".format(*row["interval"])
        lines.append([row["attribute"], str(row["count"]), f"{row['share']:.1f}", interval])
    say(f"{aligned(lines)}\n\nn = {flags.count:,}, model-labelled by {probe.name}.")
    say(f"The intervals don't count its mistakes or its own bias. Wrote {results} and grid.png")
