"""Which of a test's CPU cases run only under `--exhaustive`.

Nearly every case costs a compilation, so these markers thin the large cross products. Each thins
the cases of one back end if it is given one, as in `on="xla"`, and otherwise all of them.

| Marker | A usual run takes |
|---|---|
| `covering` | For each back end, a few cases that between them have every value of every argument |
| `usual(*parts)` | The cases whose ids have one of these parts, such as "causal" or "cpu-float32" |
| `exhaustive` | None |
"""

import collections
import re

import pytest


def has_part(item, part):
    return bool(re.search(rf"[-[]{re.escape(part)}[]-]", item.name))


def settings(item):
    """Each `parametrize` of the test, with the value that it has in this case."""
    values = item.callspec.params
    axes = [mark.args[0] for mark in item.iter_markers("parametrize")]
    axes = [tuple(re.findall(r"\w+", x) if isinstance(x, str) else x) for x in axes]
    return {(axis, repr([values[name] for name in axis])) for axis in axes}


def covering(items):
    """Each next case is the one with the most new settings, and then with the rarest."""
    left, chosen, seen = {item: settings(item) for item in items}, [], collections.Counter()

    def novelty(item):
        counts = [seen[setting] for setting in left[item]]
        return counts.count(0), -sum(counts)

    while any(novelty(item)[0] for item in left):
        chosen.append(max(reversed(left), key=novelty))
        seen.update(left.pop(chosen[-1]))
    return chosen


def kept_by(marker, items):
    if marker.name == "covering":
        by_route = ([x for x in items if has_part(x, "xla") == on] for on in (False, True))
        return [item for own in by_route for item in covering(own)]
    for part in marker.args:
        if not any(has_part(item, part) for item in items):
            raise pytest.UsageError(f"{marker} names {part!r}, which no CPU case has")
    return [item for item in items if any(has_part(item, part) for part in marker.args)]


def spare_cases(items):
    """Of all the CPU cases of one test, those that a usual run leaves out."""
    spare = set()
    for marker in items[0].iter_markers() if items else ():
        if marker.name in ("covering", "usual", "exhaustive"):
            backend = marker.kwargs.get("on")
            own = [item for item in items if not backend or has_part(item, backend)]
            spare |= {*own} - {*kept_by(marker, own)}
    return spare
