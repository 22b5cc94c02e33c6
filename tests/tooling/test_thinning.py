"""The markers that choose a usual run's cases."""

from types import SimpleNamespace

import pytest

from tests.support import thinning


class Case:
    def __init__(self, marker, **values):
        self.name = f"test[{'-'.join(values.values())}]"
        self.callspec = SimpleNamespace(params=values)
        self.markers = [marker.mark, *(pytest.mark.parametrize(x, ()).mark for x in values)]

    def iter_markers(self, name=None):
        return [marker for marker in self.markers if name in (None, marker.name)]


def usual_run(marker):
    cases = [
        Case(marker, backend=backend, size=size, mask=mask)
        for backend in ("cpu", "xla")
        for size in ("1", "16", "64")
        for mask in ("full", "causal")
    ]
    return [case.callspec.params for case in cases if case not in thinning.spare_cases(cases)]


@pytest.mark.parametrize("wanted", ["cpu", "xla"])
def test_a_covering_set_has_every_value_on_each_back_end(wanted):
    cases = [case for case in usual_run(pytest.mark.covering) if case["backend"] == wanted]
    assert sorted(case["size"] for case in cases) == ["1", "16", "64"]
    assert {case["mask"] for case in cases} == {"full", "causal"}


def test_a_marker_for_one_back_end_leaves_the_others_whole():
    cases = usual_run(pytest.mark.usual("1-causal", on="xla"))
    assert cases[6:] == [dict(backend="xla", size="1", mask="causal")]
    assert usual_run(pytest.mark.exhaustive(on="xla")) == cases[:6]


def test_a_part_that_no_case_has_is_an_error():
    with pytest.raises(pytest.UsageError, match="names '6'"):
        usual_run(pytest.mark.usual("6"))
