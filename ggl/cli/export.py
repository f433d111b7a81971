"""ggl export"""

from dataclasses import dataclass
from pathlib import Path

import tyro

from ggl.cli.flags import parse
from ggl.runtime.errors import UserError
from ggl.runtime.files import replacing
from ggl.runtime.runs import LORA_FILES, glasses_path


@dataclass(frozen=True)
class Flags:
    """Write a run's LoRA in the format of diffusers."""

    run: tyro.conf.Positional[str]
    """A run folder, an adapter file or the name of shipped glasses."""
    out: Path
    """A .safetensors file, or a folder to hold pytorch_lora_weights.safetensors."""


def main(arguments: list[str]) -> None:
    flags = parse(Flags, arguments, "ggl export")
    glasses_path(flags.run)
    path = flags.out if flags.out.suffix == ".safetensors" else flags.out / LORA_FILES[0]
    if path.exists():
        raise UserError(f"{path} exists; remove it, or change --out")
    from ggl.glasses.file import read_glasses
    from ggl.priors.lora_formats import exported

    adapter = read_glasses(flags.run)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(exported(adapter.lora))
    print(f"wrote {path}, for {adapter.edit.prior}")
    if adapter.tone:
        print("It holds the UNet's LoRA alone; the tone stays in the run's adapter.")
