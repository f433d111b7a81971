"""ggl export"""

from dataclasses import dataclass
from pathlib import Path

import tyro

from ggl.cli.flags import parse
from ggl.runtime.errors import UserError
from ggl.runtime.files import replacing
from ggl.runtime.outputs import check_writable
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
    path = flags.out if flags.out.suffix == ".safetensors" else flags.out / LORA_FILES[0]
    refusal = "{} exists; remove it, or change --out"
    check_writable([path], [glasses_path(flags.run)], refusal=refusal)
    from ggl.editors.configs import CascadeConfig, RestorerConfig
    from ggl.glasses.file import read_glasses
    from ggl.priors.lora_formats import exported

    glasses = read_glasses(flags.run)
    if isinstance(glasses.config, RestorerConfig | CascadeConfig):
        raise UserError(
            f"a restorer does the work of {flags.run}, and diffusers has no place for one; "
            "use it through ggl.load or ggl edit"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(exported(glasses.lora))
    print(f"wrote {path}, for {glasses.config.prior}")
    if glasses.weights:
        print("It holds the UNet's LoRA alone; the run's other small networks are not in it.")
