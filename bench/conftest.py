"""Races between leverage and its peers: `pytest bench` ends with one table of ratios."""

import time
from statistics import median

import pytest

from leverage.data.tables import text

RESULTS = []


def seconds(job, budget=1.0):
    """The median time of a job: at least three calls unless one takes over five seconds."""
    times = []
    while not times or sum(times) < (5 if len(times) < 3 else budget):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return median(times)


@pytest.fixture
def race(benchmark):
    """race(job, ours, {peer's name: callable}, target): time each in one run, and note the ratios.

    A test checks beforehand that all reach equal accuracy. Call it once a test.
    """

    def run(job, ours, peers, target=2.0):
        start = time.perf_counter()
        ours()
        rounds = int(min(max(1 / (time.perf_counter() - start), 3), 300))
        benchmark.pedantic(ours, rounds=rounds)
        own = benchmark.stats.stats.median
        for name, peer in peers.items():
            other = seconds(peer)
            goal = target[name] if isinstance(target, dict) else target
            RESULTS.append((job, name, 1e3 * own, 1e3 * other, other / own, goal))

    return run


def pytest_terminal_summary(terminalreporter):
    if RESULTS:
        names = ("job", "against", "ours (ms)", "theirs (ms)", "ratio", "target")
        columns = dict(zip(names, zip(*RESULTS, strict=True), strict=True))
        terminalreporter.write_line(text(columns, limit=None))
