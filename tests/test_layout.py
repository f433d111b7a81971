"""Imports point down the layout, and the package never imports its references."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "ggl"
LAYERS = """__main__ __init__ api cli studies lab training evaluation glasses editors classifiers
priors nets diffusion ops data recipes config runtime""".split()  # noqa: SIM905


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    "layer",
    sorted(
        {path.stem for path in PACKAGE.glob("*.py")}
        | {path.parent.name for path in PACKAGE.glob("*/*.py")}
    ),
)
def test_imports_point_down(layer):
    below = LAYERS[LAYERS.index(layer) :]
    for path in [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]:
        for name in imported(path):
            package, inner, *_ = [*name.split("."), None]
            assert package not in ("diffusers", "peft", "trl", "accelerate"), path
            assert package != "ggl" or inner in below, f"{path} imports {name}"
