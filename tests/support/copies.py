"""Large batches that cost the reference little."""

import numpy as np

from tests.support.cases import F32, TOKENS, assert_all_close, cotangents, expect, run


def check_copies(backend, count, inputs, wrt=TOKENS, **options):
    """Checks a batch of `count` entries, drawn from the few that the reference computes."""
    order = np.random.default_rng(0).integers(len(inputs[0]), size=count)
    options["cotangent"] = cotangents(inputs[0], inputs[2])[0]
    copied = {name: x[order] if isinstance(x, np.ndarray) else x for name, x in options.items()}
    actual = run(backend, *(array[order] for array in inputs), wrt=wrt, **copied)
    expected = expect(*inputs, **options)
    copies = [np.flatnonzero(order == entry) for entry in range(len(inputs[0]))]
    try:  # If the least and the greatest of each element's copies are right, all are.
        for extreme in (np.min, np.max):
            bounds = {
                name: np.stack([extreme(x[each].astype(F32), 0) for each in copies]).astype(x.dtype)
                for name, x in actual.items()
            }
            assert_all_close(bounds, expected)
    except AssertionError:  # Say which copies are wrong.
        assert_all_close(actual, {name: expected[name].map(lambda x: x[order]) for name in actual})
