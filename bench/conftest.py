"""Races between leverage and its peers: `pytest bench` ends with one table of ratios."""

import time

import pytest

from leverage.data.tables import text

RESULTS = []


def seconds(job, budget):
    """The times of at least three calls, unless one takes over five seconds."""
    time.sleep(0.12)  # for the other side's BLAS threads to stop spinning
    times = []
    while not times or sum(times) < (5 if len(times) < 3 else budget):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return times


@pytest.fixture
def race(benchmark):
    """race(job, ours, {peer's name: callable}, target): note the ratios of their best times.

    A test checks beforehand that all reach equal accuracy. Call it once a test.
    """

    def run(job, ours, peers, target=2.0, budget=0.5):
        time.sleep(0.12)
        benchmark.pedantic(ours)
        if (own := benchmark.stats.stats.min) < 5:
            own = min(own, *seconds(ours, budget))
        for name, peer in peers.items():
            other = min(seconds(peer, budget))
            goal = target[name] if isinstance(target, dict) else target
            RESULTS.append((job, name, 1e3 * own, 1e3 * other, other / own, goal))

    return run


def pytest_terminal_summary(terminalreporter):
    if RESULTS:
        names = ("job", "against", "ours (ms)", "theirs (ms)", "ratio", "target")
        columns = dict(zip(names, zip(*RESULTS, strict=True), strict=True))
        terminalreporter.write_line(text(columns, limit=None))
