"""Which classifier, over which classes."""

from dataclasses import dataclass, field

from torch import Tensor

from ggl.config import TEMPLATE
from ggl.data.listing import Class
from ggl.data.names import prompts_for
from ggl.runtime.errors import ClassError, UserError
from ggl.runtime.hub import CLASSIFIER_NAME, check_model_name


@dataclass(frozen=True)
class ClassifierSpec:
    name: str  # KIND:ID[@PIXELS], module:function, or own:NAME for a module that a program passes
    classes: list[Class]  # the first logits are theirs, in this order
    template: str = TEMPLATE
    probe: dict[str, Tensor] = field(default_factory=dict)  # a fitted head, for the probe kind
    from_file: bool = field(default=False, compare=False)  # a file may not name code to run
    outputs: dict[str, str] = field(default_factory=dict)  # --class-outputs, by class
    among: tuple[int, ...] = ()  # the places of the only classes that compete; or all answers do
    # Of a run with another classifier. They name the outputs of the user's code if as many.
    run_classes: tuple[Class, ...] = ()
    # The data's classes, in their own order. They are the outputs of the user's code if as many.
    data_places: tuple[int, ...] = ()
    doubt: str = ""  # why that order can't be trusted
    by_place: bool = False  # a number that it returns counts the classes, as a Dataset's labels do
    has_data: bool = True  # without any, outputs that fit no class need only go unnamed
    names: tuple[str, ...] = ()  # of all the logits, once the classifier has shown them

    def _part(self, index: int) -> str:
        match = CLASSIFIER_NAME.fullmatch(self.name)
        assert match
        return match[index]

    @property
    def kind(self) -> str:
        if CLASSIFIER_NAME.fullmatch(self.name):
            return self._part(1)
        return "own" if self.name.startswith("own:") else "function"

    @property
    def model(self) -> str:
        return self._part(2)

    @property
    def pixels(self) -> int | None:
        return int(self._part(3)) if self._part(3) else None

    @property
    def needs_fitting(self) -> bool:
        return self.kind == "probe" and not self.probe

    @property
    def has_own_head(self) -> bool:
        return self.kind in ("timm", "hf")

    @property
    def is_users_code(self) -> bool:
        return self.kind in ("own", "function")

    @property
    def is_numbered(self) -> bool:
        """Whether class N is output N, as a Dataset without names promises."""
        return bool(self.outputs) and all(name == text for name, text in self.outputs.items())

    def name_of(self, logit: int) -> str:
        return self.names[logit] if self.names else str(self.classes[logit])

    def same_as(self, other: ClassifierSpec) -> bool:
        heads = zip(self.probe.values(), other.probe.values(), strict=False)
        return self.template == other.template and all(a.equal(b) for a, b in heads)

    @property
    def prompts(self) -> list[str]:
        """A zero-shot classifier's, one a class. Others have none."""
        is_zero_shot = self.kind in ("clip", "open_clip")
        return prompts_for(self.classes, self.template) if is_zero_shot else []

    def unused_flags(self) -> dict[str, str]:
        reasons = {} if self.prompts else {"template": f"{self.name} takes no prompt"}
        if not (self.has_own_head or self.is_users_code):
            reasons["class_outputs"] = f"{self.name} makes one output for each class"
        return reasons

    def check_order(self, count: int) -> None:
        """Before `count` outputs are read in the order of the data's classes."""
        if self.doubt and count == len(self.data_places):
            raise self.two_orders(self.doubt)

    def two_orders(self, doubt: str) -> ClassError:
        return ClassError(
            f"{doubt}, and the outputs of {self.name} might follow either; "
            "say which each class has with --class-outputs FILE"
        )

    def check(self) -> None:
        """Find what mistakes can be found before any weights load."""
        if self.is_users_code:
            return
        check_model_name(self.model)
        if self.pixels and self.kind != "probe":
            raise UserError(f"only probe: takes @PIXELS; drop it from {self.name}")
        if not self.classes and not self.has_own_head:
            raise UserError(
                f"{self.name} takes its classes from labels, and the data has none; "
                "give a --classifier that has its own: timm:, hf:, a run, or module:function"
            )
        if len(self.classes) < 2 and not self.has_own_head:
            raise UserError("the data has only one class; --data should hold a folder for each")
        if self.kind in ("clip", "open_clip"):
            prompts_for(self.classes, self.template)


def own_name(network: object) -> str:
    """The name of a module or function that a program passes."""
    return f"own:{getattr(network, '__name__', type(network).__name__)}"
