"""The paper's tables, measured."""

from ggl.data.corruptions import STANDARD
from ggl.runtime.console import say
from ggl.runtime.files import write_json
from ggl.runtime.hub import CLASSIFIER_NAME
from ggl.runtime.runs import glasses_path
from ggl.runtime.seeds import digest
from ggl.studies import published
from ggl.studies.study import SETTINGS, WITH_BASE, Row, Study, TableOptions, checked_settings

Lines = list[list[str]]
_HEADS = ["", "n", "top-1", "top-3", "top-5", "published"]
_LEAK = "oracle, told the class (LEAKS THE LABEL)"


def _line(name: str, row: Row, theirs: tuple[float, ...] = ()) -> list[str]:
    scores = [f"{row[key]:.2f}" for key in ("top1", "top3", "top5")]
    return [name, str(row["n"]), *scores, " / ".join(f"{score:.2f}" for score in theirs)]


def _probe(options: TableOptions) -> str | None:
    """A linear probe on the classifier's features, if one can be fitted."""
    from ggl.data.readers.discover import discover  # loads torch, which --help must not wait for
    from ggl.data.splits import untaught

    named = CLASSIFIER_NAME.fullmatch(options.classifier or "")
    if not named or named[1] == "open_clip":
        return None
    if missing := untaught(discover(options.data)):
        say(f"no linear probe: class '{missing[0][1]}' has no training image")
        return None
    return f"probe:{named[0].partition(':')[2]}"


def _camouflage(study: Study, alone: Row) -> Lines:
    options, theirs = study.options, published.TABLE_1
    lines, others = [_HEADS, _line("classifier alone", alone, theirs["classifier"])], []
    for lora in options.loras:  # first, so that one that doesn't fit stops us before training
        name = f"lora-{digest(glasses_path(lora).read_bytes()):x}"
        others.append(_line(str(lora), study.evaluate(name, lora)[-1]))
    if probe := _probe(options):
        lines.append(_line("linear probe", study.evaluate("probe", classifier=probe)[0]))
    for name in study.runs:
        has_base = name in WITH_BASE
        rows = study.evaluate(name, study.train(name), base=has_base)
        if name == "paper-sft":  # there, the original has been to the prior's size and back
            lines.append(_line("resize only", rows[0]))
        if has_base:
            lines.append(_line(f"base for {name}", rows[1], theirs["base"] * (name in theirs)))
        lines.append(_line(name, rows[-1], theirs.get(name, ())))
    return [*lines, *others]


def _told_the_class(study: Study, run: str) -> list[str]:
    return _line(_LEAK, study.evaluate("oracle-told", study.train(run), prompt="oracle")[-1])


def _prompts(study: Study, alone: Row) -> Lines:
    lines = [_HEADS, _line("classifier alone", alone, published.TABLE_1["classifier"])]
    for name, prompt in published.PROMPTS.items():
        theirs = () if prompt else published.TABLE_1["paper-sft"]
        lines.append(_line(name, study.evaluate(name, study.train(name))[-1], theirs))
    return [*lines, _told_the_class(study, "oracle")]


def _digits(study: Study, alone: Row) -> Lines:
    """The paper's experiments, at a scale that needs no GPU and has no published figure."""
    lines = [_HEADS]
    for name in study.runs:
        has_base = name in WITH_BASE
        rows = study.evaluate(name, study.train(name), base=has_base)
        if name == "sft":  # with the runs' probe, which never met their validation images
            lines.append(_line("classifier alone", rows[0]))
        lines += [_line(f"base for {name}", rows[1])] if has_base else []
        lines.append(_line(name, rows[-1]))
    return [line[:-1] for line in (*lines, _told_the_class(study, "sft-oracle"))]


def _corruptions(table: str, alone: Row) -> Lines:
    lines, theirs = [_HEADS], published.AT_SEVERITY_5[table]
    for cell in alone["corruptions"]:
        name = cell["corruption"]
        lines.append(_line(name, cell, (theirs[name],) if name in theirs else ()))
    present = {cell["corruption"] for cell in alone["corruptions"]}
    mean = (published.MEAN_OF_15[table],) * (STANDARD.keys() <= present)
    return [*lines, _line(f"mean of {len(present & STANDARD.keys() or present)}", alone, mean)]


def measure(options: TableOptions) -> Lines:
    settings = checked_settings(options)
    study = Study(options)
    alone = study.evaluate("classifier")[0]
    write_json(options.out / SETTINGS, settings)  # only now, so that a mistake can be put right
    if options.table in published.AT_SEVERITY_5:
        return _corruptions(options.table, alone)
    tables = {"cod10k": _camouflage, "prompts": _prompts, "mnist": _digits}
    return tables[options.table](study, alone)
