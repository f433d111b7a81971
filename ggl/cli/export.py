"""ggl export"""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import tyro

from ggl.cli.flags import parse
from ggl.runtime.errors import UserError
from ggl.runtime.files import replacing
from ggl.runtime.outputs import check_writable
from ggl.runtime.runs import LORA_FILES, glasses_path

if TYPE_CHECKING:
    from ggl.glasses.file import GlassesFile

_FORMATS = {".onnx": "onnx", ".safetensors": "lora"}


@dataclass(frozen=True)
class Flags:
    """Write glasses as an ONNX file, or their LoRA in the format of diffusers."""

    run: tyro.conf.Positional[str]
    """A run folder, an adapter file or the name of shipped glasses."""
    out: Path
    """A .onnx or .safetensors file, or a folder to hold one."""
    format: Literal["onnx", "lora"] | None = None
    """By default what --out ends in; or else onnx for a restorer, and lora for a prior."""
    policy: Literal["always"] | None = None
    """For ONNX: use the edit whatever validation chose."""


def _check_free(path: Path, run: str) -> None:
    check_writable([path], [glasses_path(run)], refusal="{} exists; remove it, or change --out")


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(content)


def _export_lora(flags: Flags, glasses: GlassesFile, path: Path) -> None:
    from ggl.editors.configs import CascadeConfig, RestorerConfig
    from ggl.priors.lora_formats import exported

    if isinstance(glasses.config, RestorerConfig | CascadeConfig):
        raise UserError(
            f"a restorer does the work of {flags.run}, and diffusers has no place for one; "
            "export it as a .onnx file"
        )
    if flags.policy:
        raise UserError("--policy would have no effect: a LoRA file holds none; drop it")
    _write(path, exported(glasses.lora))
    print(f"wrote {path}, for {glasses.config.prior}")
    if glasses.weights:
        print("It holds the UNet's LoRA alone; the run's other small networks are not in it.")


def _export_onnx(flags: Flags, glasses: GlassesFile, path: Path) -> None:
    from ggl.glasses.gate import Gate
    from ggl.glasses.onnx_file import exported

    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise UserError("ONNX needs more packages; run pip install onnx onnxruntime onnxscript")
    glasses = replace(glasses, gate=Gate(flags.policy)) if flags.policy else glasses
    content, error = exported(glasses)
    _write(path, content)
    print(f"wrote {path}: {len(content) / 1e6:.1f} MB, within {255 * error:.2g}/255 of PyTorch")
    print(f"It always edits. The policy, {glasses.gate}, is in its metadata.")


def main(arguments: list[str]) -> None:
    flags = parse(Flags, arguments, "ggl export")
    named = _FORMATS.get(flags.out.suffix.lower())
    if named and flags.format not in (None, named):
        raise UserError(f"--out {flags.out} is no name for --format {flags.format}; change one")
    if named:
        _check_free(flags.out, flags.run)
    glasses_path(flags.run)  # a missing run is named before torch loads
    from ggl.editors.configs import CascadeConfig, RestorerConfig
    from ggl.glasses.file import read_glasses

    glasses = read_glasses(flags.run)
    usual = "onnx" if isinstance(glasses.config, RestorerConfig | CascadeConfig) else "lora"
    is_onnx = (named or flags.format or usual) == "onnx"
    path = flags.out if named else flags.out / ("glasses.onnx" if is_onnx else LORA_FILES[0])
    _check_free(path, flags.run)
    (_export_onnx if is_onnx else _export_lora)(flags, glasses, path)
