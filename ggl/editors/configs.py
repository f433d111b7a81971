"""What each editor needs besides its weights. A glasses file stores one of these, by name."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any, ClassVar

from ggl.config import Side
from ggl.runtime.records import Count, Share, Weight

RESTORER_TILE = 224


@dataclass(frozen=True, kw_only=True)
class DiffusionConfig:
    name: ClassVar[str]
    squashes: ClassVar[bool] = False  # whether images are resized to a square before the edit

    prior: str
    size: Side  # at which the prior works; 0 stands for its own size
    steps: Count
    strength: Share
    eta: Share
    guidance: Weight
    prompt: str = ""
    tile: Side = 0  # input pixels a side, resized to `size`; 0 edits the image whole
    exposure_gains: bool = False

    def cost_side(self, side: int) -> int:
        """Editing an image of this side costs about one pass of a prior at the side returned."""
        return max(self.size, side * self.size // self.tile) if self.tile else self.size

    def __str__(self) -> str:
        return f"{self.name}, with {self.prior} at {self.size} px"

    def untuned(self) -> DiffusionConfig:
        """The same way of editing, with the prior alone."""
        kind = SDEditConfig if isinstance(self, SDEditConfig) else DenoiseConfig
        shared = {field.name: getattr(self, field.name) for field in fields(DiffusionConfig)}
        return replace(kind(**shared), exposure_gains=False)


@dataclass(frozen=True, kw_only=True)
class SDEditConfig(DiffusionConfig):
    name: ClassVar[str] = "sdedit"
    squashes: ClassVar[bool] = True


@dataclass(frozen=True, kw_only=True)
class DenoiseConfig(DiffusionConfig):
    name: ClassVar[str] = "denoise"

    detail_gains: bool = False
    fine_detail: bool = False  # a network for the detail that shrinking a tile loses


@dataclass(frozen=True, kw_only=True)
class CascadeConfig(DenoiseConfig):
    name: ClassVar[str] = "cascade"


@dataclass(frozen=True, kw_only=True)
class RestorerConfig:
    name: ClassVar[str] = "restorer"
    size: ClassVar[int] = 0  # it never resizes
    squashes: ClassVar[bool] = False

    tile: Side = RESTORER_TILE

    def __str__(self) -> str:
        return self.name

    def cost_side(self, side: int) -> int:
        return max(1, side // 4)


EditorConfig = DiffusionConfig | RestorerConfig
CONFIGS: dict[str, type[EditorConfig]] = {
    kind.name: kind for kind in (SDEditConfig, DenoiseConfig, CascadeConfig, RestorerConfig)
}


def described(config: EditorConfig) -> dict[str, Any]:
    return {"editor": config.name, **asdict(config)}
