"""Prints results as Markdown tables."""

from statistics import median

from benchmarks.harness.rounds import RATE, median_interval


def print_figures(results):
    """Each contender's medians, with the range of its rate over the rounds."""
    figures = list(dict.fromkeys(figure for each in results.values() for figure in each))
    lines = [
        [name, *(_summary(figure, each[figure]) if figure in each else "" for figure in figures)]
        for name, each in results.items()
    ]
    print_table(["contender", *figures], lines)


def print_targets(outcomes):
    """`outcomes` holds (row name, target, the value in each round or start)."""
    lines = []
    for name, target, samples in outcomes:
        value = median(samples)
        subject = " / ".join(filter(None, [target.contender, target.against]))
        unit = "x" if target.against else ""
        sign = "<=" if target.lower_is_better else ">="
        bounds = [
            "" if bound is None else f"{sign} {bound:g}{unit}"
            for bound in (target.floor, target.goal)
        ]
        written = _ratio if target.against else _number
        shown = written(value) + unit
        if interval := median_interval(samples):
            shown += f" (95%: {' to '.join(map(written, interval))})"
        lines.append([name, subject, target.figure, shown, *bounds, _standing(target, value)])
    print_table(["row", "of", "figure", "measured", "floor", "goal", "standing"], lines)


def _standing(target, value):
    if target.misses_floor(value):
        return "FLOOR MISSED"
    if target.goal is not None and target.reaches(target.goal, value):
        return "goal met"
    return "" if target.floor is None else "floor met"


def _summary(figure, values):
    middle = _number(median(values))
    if figure != RATE or len(values) == 1:
        return middle
    return f"{middle} ({_number(min(values))} to {_number(max(values))})"


def _ratio(value):
    return f"{value:.3f}" if value < 2 else f"{value:.2f}"


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_table(head, lines):
    widths = [max(map(len, column)) for column in zip(head, *lines, strict=True)]
    print()
    for line in [head, ["-" * width for width in widths], *lines]:
        print("|", " | ".join(map(str.ljust, line, widths)), "|", flush=True)
