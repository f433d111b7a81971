"""ggl sample"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ggl.cli.flags import parse
from ggl.lab.options import SamplingConfig
from ggl.runtime.errors import UserError
from ggl.runtime.files import locked
from ggl.runtime.outputs import check_writable
from ggl.runtime.records import Positive, Share, refuse_unused

if TYPE_CHECKING:
    from torch import Tensor

STRENGTHS = (0.1, 0.2, 0.4, 0.6, 0.8)
GRID = "grid.png"


@dataclass(frozen=True, kw_only=True)
class Flags(SamplingConfig):
    """Generate, edit or inpaint images, or make illusions: one PNG an image, and grid.png."""

    image: Path | None = None
    """Edit this image by SDEdit, at each of --strengths."""
    strengths: tuple[Share, ...] = STRENGTHS
    """SDEdit's noise levels, from 0 to 1."""
    mask: Path | None = None
    """Redraw --image only where this picture is white."""
    compare: bool = False
    """Noise --image, and compare blur, one-step and iterative denoising."""
    anagram: str | None = None
    """A second prompt, to be seen in --view."""
    view: Literal["flip", "mirror", "rotate90", "rotate180", "rotate270"] = "flip"
    """flip is top to bottom; rotations are anticlockwise."""
    hybrid: str | None = None
    """A second prompt, to be seen from afar."""
    sigma: Positive | None = None
    """The blur, in pixels, that parts a hybrid's two images; by default an 18th of the side."""

    @property
    def sdedits(self) -> bool:
        return bool(self.image and not self.mask and not self.compare)

    def names(self) -> list[str]:
        ends = [f"-strength-{value:g}" for value in self.strengths] if self.sdedits else [""]
        return [f"{n:04d}{end}.png" for end in ends for n in range(self.count * (not self.compare))]

    def check(self) -> None:
        super().check()
        illusions = [prompt for prompt in (self.anagram, self.hybrid) if prompt is not None]
        if len(illusions) + bool(self.image) > 1 or (self.mask and self.compare):
            raise UserError("that asks for two kinds of picture; make them one at a time")
        if (self.mask or self.compare or self.strengths != STRENGTHS) and not self.image:
            raise UserError("--mask, --compare and --strengths work on a picture; add --image FILE")
        if illusions and not (self.prompt and all(illusions)):
            raise UserError("an illusion needs two prompts; give the first in --prompt")
        if not self.strengths:
            raise UserError("--strengths takes numbers from 0 to 1; give one or more")
        reasons = {} if self.anagram else {"view": "it is for --anagram"}
        reasons |= {} if self.hybrid else {"sigma": "it is for --hybrid"}
        reasons |= {} if self.prompt else {"guidance": "there is no --prompt"}
        reasons |= {} if self.sdedits else {"strengths": "--mask and --compare take no strength"}
        refuse_unused(self, Flags(prior=self.prior, out=self.out), reasons)


def _draw(flags: Flags) -> tuple[Tensor, list[Tensor]] | None:
    """The images, and the columns of their grid."""
    import torch

    from ggl.data.dataset import image_tensor
    from ggl.data.images import open_image, open_mask
    from ggl.data.pictures import as_columns
    from ggl.diffusion.illusions import VIEWS
    from ggl.lab.denoising import compare_denoising, save_comparison
    from ggl.lab.sampling import open_lab

    image = image_tensor(open_image(str(flags.image), 16)) if flags.image else None
    mask = torch.from_numpy(open_mask(str(flags.mask))) if flags.mask else None
    lab, prompt, count = open_lab(flags), flags.prompt, flags.count
    if flags.anagram:
        images = lab.anagram(prompt, flags.anagram, flags.view, count)
        return images, as_columns(images, VIEWS[flags.view].show(images))
    if flags.hybrid:
        images = lab.hybrid(flags.hybrid, prompt, flags.sigma, count)
        return images, as_columns(images, lab.from_afar(images, flags.sigma))
    if image is None:
        images = lab.generate(prompt, count)
        return images, as_columns(images)
    if flags.compare:
        rows = compare_denoising(lab, image, prompt)
        save_comparison(flags.out / GRID, rows)
        for t, row in rows.items():
            print(f"t = {t}:", ", ".join(f"{name} {db:.1f} dB" for name, (_, db) in row.items()))
        return None
    if mask is not None:
        images = lab.inpaint(image, mask, prompt, count)
        masked = torch.where(mask, 0.5, image)
        return images, as_columns(torch.cat([image[None], masked[None], images]))
    edits = [lab.sdedit(image, strength, prompt, count) for strength in flags.strengths]
    return torch.cat(edits), [column[:10] for column in (image.expand_as(edits[0]), *edits)]


def main(arguments: list[str]) -> None:
    flags = parse(Flags, arguments, "ggl sample")
    flags.check()
    paths = [flags.out / name for name in flags.names()]
    inputs = flags.image, flags.mask, flags.embeddings
    check_writable([*paths, flags.out / GRID], inputs, lambda path: flags.overwrite)
    with locked(flags.out):
        from ggl.data.pictures import save_image, save_sheet

        if drawn := _draw(flags):
            for path, image in zip(paths, drawn[0], strict=True):
                save_image(path, image)
            save_sheet(flags.out / GRID, drawn[1], cell=None)
    print(f"wrote {flags.out / GRID}" + (f" and {len(paths):,} images" if paths else ""))
