"""The one rule that ties the data's classes to a classifier's outputs, or refuses."""

import re
from collections.abc import Sequence

from torch import Tensor

from ggl.classifiers.labels import BACKGROUND, head_labels
from ggl.classifiers.order import number_doubt
from ggl.classifiers.spec import ClassifierSpec
from ggl.data.listing import Class
from ggl.data.names import WORDNET_ID, match_classes
from ggl.runtime.errors import ClassError, UserError

_RULED_OUT = -1e4  # finite, so that logits can still be mixed
_NUMBERS = re.compile(r"\d+(-\d+)?(\s+\d+(-\d+)?)*")
_REMEDY = "say which outputs each class has with --class-outputs FILE"


def _listed(spec: ClassifierSpec, head: Sequence[Class], text: str) -> list[int]:
    """The outputs in a line of --class-outputs, such as "151-268 275, tabby"."""
    outputs = set[int]()
    for part in map(str.strip, text.split(",")):
        if _NUMBERS.fullmatch(part):
            spans = [[int(end) for end in span.split("-")] for span in part.split()]
            exists = all(span[0] <= span[-1] < len(head) for span in spans)
            found = [i for span in spans if exists for i in range(span[0], span[-1] + 1)]
        else:
            found = list(match_classes([Class(part, part)], head, synonyms=True).values())
        if not found:
            raise UserError(
                f"'{part}' picks out none of the {len(head):,} outputs of {spec.name}; "
                "give outputs by their numbers from 0, or by names that are unique"
            )
        outputs.update(found)
    return sorted(outputs)


def _numbered(classes: Sequence[Class], head: Sequence[Class]) -> dict[str, int]:
    """A bare number counts a pretrained head's classes, unless their names are numbers too."""
    if any(str(label).isdecimal() or label.id.isdecimal() for label in head):
        return {}
    first, has_names = int(head[0].id == BACKGROUND.id), any(label.name for label in head)
    numbers = [c.id for c in classes if c.id.isdecimal() and not (c.name and has_names)]
    return {n: first + int(n) for n in numbers if first + int(n) < len(head)}


def _tie(spec: ClassifierSpec, head: Sequence[Class]) -> list[tuple[str, list[int]]]:
    """Each logit's name and outputs: the classes first, then whatever else the head knows."""
    stated = [(name, _listed(spec, head, text)) for name, text in spec.outputs.items()]
    lines = match_classes(spec.classes, [Class(name, None) for name in spec.outputs])
    found = match_classes(spec.classes, head, synonyms=True)
    found |= {} if spec.is_users_code else _numbered(spec.classes, head)  # "78" is a record too
    logits = []
    for label in spec.classes:
        if label.id in lines:
            logits.append((str(label), stated[lines[label.id]][1]))
        elif label.id in found:
            logits.append((str(label), [found[label.id]]))
        elif spec.is_users_code:
            raise ClassError(
                f"{spec.name} returns {len(head):,} scores for {len(spec.classes):,} classes, and "
                f"nothing says which is '{label}'; return one a class, or {_REMEDY}"
            )
        else:
            raise ClassError(
                f"{spec.name} has no output for class '{label}', or several; rename it with "
                f"--class-names, {_REMEDY}, or use probe:{spec.model}"
            )
    logits += [line for place, line in enumerate(stated) if place not in lines.values()]
    owners: dict[int, str] = {}
    for name, outputs in logits:
        if shared := owners.keys() & outputs:
            raise ClassError(
                f"'{owners[min(shared)]}' and '{name}' both have output {min(shared)} of "
                f"{spec.name}; merge or rename them, or {_REMEDY}"
            )
        owners |= dict.fromkeys(outputs, name)
    return logits + [(_short(label), [i]) for i, label in enumerate(head) if i not in owners]


def _short(label: Class) -> str:
    return str(label).partition(",")[0] if WORDNET_ID.fullmatch(label.id) else str(label)


class Outputs:
    """From a classifier's outputs to logits, whose first are those of `spec.classes`.

    `head` is what a pretrained head's outputs stand for. Of the user's own code we know only how
    many there are, once it has answered. As many as the data's classes, or the run's, are theirs.
    """

    def __init__(self, spec: ClassifierSpec, head: Sequence[Class] = ()) -> None:
        self.spec, self.width = spec, len(head)
        self.names = [str(label) for label in spec.classes or spec.run_classes]  # of the logits
        self._columns = [[place] for place in range(len(spec.classes))]
        self._head = head
        if head:
            self._set(_tie(spec, head))

    def _set(self, logits: list[tuple[str, list[int]]]) -> None:
        logits = logits[: len(self.spec.classes)] if self.spec.among else logits
        self.names, self._columns = [name for name, _ in logits], [each for _, each in logits]

    def _learn(self, width: int) -> None:
        spec = self.spec
        if width == len(spec.data_places):  # a class that only the run had gets no output
            spec.check_order(width)
            outputs = {place: [output] for output, place in enumerate(spec.data_places)}
            self._columns = [outputs.get(place, []) for place in range(len(spec.classes))]
        elif width != len(spec.classes) or spec.outputs:
            is_runs = width == len(spec.run_classes) and not spec.outputs
            if is_runs and (doubt := number_doubt(spec.run_classes)):
                if spec.classes:
                    raise spec.two_orders(doubt)
                is_runs = False  # with no data to score, the outputs need only go unnamed
            head = spec.run_classes if is_runs else head_labels([None] * width)
            try:
                self._set(_tie(spec, head))
            except UserError:
                if spec.has_data or spec.among:
                    raise
                self._set([(_short(label), [output]) for output, label in enumerate(head)])
        self.width = width

    def __call__(self, scores: Tensor) -> Tensor:
        """A class with several outputs scores their log-sum-exp, so probabilities add up."""
        if not self.width:
            self._learn(scores.shape[1])
        if scores.shape[1] != self.width:
            raise UserError(
                f"{self.spec.name} returned {scores.shape[1]:,} scores an image, where "
                f"{self.width:,} were expected; have it return one for each of its outputs"
            )
        logits = scores[:, [outputs[0] if outputs else 0 for outputs in self._columns]]
        for place, outputs in enumerate(self._columns):
            if len(outputs) != 1:
                logits[:, place] = scores[:, outputs].logsumexp(1) if outputs else _RULED_OUT
        return logits

    def stated_places(self) -> dict[int, int]:
        """The class of each output that --class-outputs lists, for code that returns only one."""
        numbers = re.findall(r"\d+", " ".join(self.spec.outputs.values()))
        head = head_labels([None] * (1 + max(map(int, numbers), default=0)))
        logits = _tie(self.spec, head)[: len(self.spec.classes)]
        return {output: place for place, (_, outputs) in enumerate(logits) for output in outputs}

    def among(self, logits: Tensor) -> Tensor:
        """Under --score-among data, no other answer can be given."""
        if not self.spec.among:
            return logits
        offsets = logits.new_full(logits.shape[1:], _RULED_OUT)
        offsets[list(self.spec.among)] = 0
        return logits + offsets

    def __str__(self) -> str:
        """For start-up: which answers compete, and how a pretrained head was matched."""
        among = self.spec.among
        if among:
            text = f"among the data's {len(among):,} classes only (--score-among data)"
        else:
            count = f"{len(self.names):,} " * (bool(self.width) or not self.spec.is_users_code)
            text = f"among all {count}answers of the classifier (--score-among all)"
        ties = []
        for place in (among or range(len(self.spec.classes)))[:3] if self._head else ():
            first, *more = self._columns[place]
            tie = f"{self.spec.classes[place].id} = {_short(self._head[first])}"
            ties.append(tie + f" and {len(more)} more" * bool(more))
        return f"{text}; {', '.join(ties)}" if ties else text
