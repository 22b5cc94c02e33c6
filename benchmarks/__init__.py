"""Times jaxflash beside its peers, and writes docs/performance.md's figures.

Each line uses only those above it. Those with a star are commands: `python -m benchmarks.NAME`.

    core/            contenders, the timer, the limits on errors, and the records that runs write
    activations/ *   a trained model's queries, keys and values
    dense/  paged/   each one's cases, how to call its contenders, and how to measure a case
    report/ *        the tables, the summary and the plot, from records alone
    model/ *         times a whole training step
    ring/ *          times one device's share of a ring
    run.py *         times the suites of dense/ and paged/
"""
