"""Mutation testing on a uniform sample: `python -m bench.mutate --seed 0 --size 100`, on Linux.

Pytest collects once. Each mutant is then swapped into a forked process, so no file is changed.
Coverage and verdicts are kept under build/mutate, and a run that was stopped resumes.
"""

import argparse
import ast
import gc
import hashlib
import json
import os
import random
import resource
import signal
import sys
import time
import traceback
from collections import Counter
from pathlib import Path
from types import CodeType, FunctionType

import pytest
from _pytest.runner import runtestprotocol

from bench.mutants import instrumented, mutants, mutated

PACKAGES = ("linalg", "models", "methods", "analysis")
FILES = sorted(file for name in PACKAGES for file in Path("leverage", name).rglob("*.py"))
MEMORY = 2**31  # bytes that a forked process may add


def folder(files):
    """Where results are kept that hold as long as these files do not change."""
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    return Path("build/mutate", digest[:12])


def forked(job, *arguments):
    """What job returns in a child process, or None if the child was stopped by a signal."""
    read, write = os.pipe()
    if not (child := os.fork()):
        try:
            held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (held + MEMORY,) * 2)
            with open(write, "w") as pipe:
                json.dump(job(*arguments), pipe)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(write)
    with open(read) as pipe:
        answer = pipe.read()
    return None if os.WIFSIGNALED(os.waitpid(child, 0)[1]) else json.loads(answer)


def kept(file, job, *arguments):
    """The result of a forked job, computed once."""
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(forked(job, *arguments)))
    return json.loads(file.read_text())


def passes(item, following):
    return item.ihook.pytest_runtest_protocol(item=item, nextitem=following)


class Mutation:
    """A pytest plugin that replaces the loop over the tests."""

    def __init__(self, options):
        self.options = options
        self.sources = {str(file): file.read_text() for file in FILES}

    def pytest_configure(self):
        from hypothesis import Phase, given, settings, strategies  # only after pytest has

        phases = (Phase.explicit, Phase.generate, Phase.target)  # a failure need not be shrunk
        settings.register_profile("mutate", settings(), phases=phases, report_multiple_bugs=False)
        settings.load_profile("mutate")
        self.warm_up = given(strategies.floats())(lambda _: None)  # it scans every module once

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        return not any(report.failed for report in runtestprotocol(item, False, nextitem))

    def install(self, file, tree, **names):
        """Give every live function of a file its code from the tree."""
        codes = [compile(ast.fix_missing_locations(tree), os.path.abspath(file), "exec")]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        new = {(c.co_filename, c.co_qualname, c.co_firstlineno): c for c in codes}
        for function in self.functions:
            old = function.__code__
            if code := new.get((old.co_filename, old.co_qualname, old.co_firstlineno)):
                function.__code__ = code
                function.__globals__.update(names)

    def cover(self, items):
        """For each test: whether it passes, its processor seconds, and the statements it runs."""
        seen, result = set(), {}
        for file, source in self.sources.items():
            self.install(file, instrumented(source, file), _reached=seen.add)
        for item, following in zip(items, [*items[1:], None], strict=True):
            seen.clear()
            start = time.process_time()
            result[item.nodeid] = passes(item, following), time.process_time() - start, [*seen]
        return result

    def chosen(self, mutant):
        """The tests that reach a mutant: cheap ones, on its file, of different functions first."""
        costs, turns = {}, Counter()
        for name, (seconds, reached, files) in self.tests.items():
            if f"{mutant.file}:{mutant.statement}" in reached:
                costs[name] = (seconds + 0.02) * len(reached) / files[mutant.file]
        for name in sorted(costs, key=costs.get):
            turns[function := name.partition("[")[0]] += 1
            costs[name] *= turns[function]
        return sorted(costs, key=costs.get)

    def judge(self, mutant):
        """The first test that fails. One that takes ten times too long ends the process."""
        self.install(mutant.file, mutated(self.sources[mutant.file], mutant))
        names = self.chosen(mutant)
        for count, (name, following) in enumerate(zip(names, [*names[1:], None], strict=False)):
            if time.process_time() > self.options.seconds:
                return f"survived {count} of {len(names)} tests"
            signal.setitimer(signal.ITIMER_PROF, 10 + 10 * self.tests[name][0])
            if not passes(self.items[name], self.items.get(following)):
                return f"killed by {name}"
        return f"survived all {len(names)} tests"

    def pytest_runtestloop(self, session):
        assert not session.testsfailed, "the tests could not be collected"
        self.functions = [
            f
            for f in gc.get_objects()
            if type(f) is FunctionType and str(f.__module__).startswith("leverage")
        ]
        self.warm_up()
        gc.freeze()  # or each child's collector would copy the whole heap
        self.items, self.tests = {item.nodeid: item for item in session.items}, {}
        home, paths = folder(FILES), sorted({item.path for item in session.items})
        for path in paths:
            items = [item for item in session.items if item.path == path]
            found = kept(home / "coverage" / folder([path]).name, self.cover, items)
            for name, (passed, seconds, reached) in found.items():
                if passed and name in self.items:
                    files = Counter(place.partition(":")[0] for place in reached)
                    self.tests[name] = seconds, set(map(sys.intern, reached)), files
                elif not passed:
                    print("fails with no mutant, and is left out:", name)
        everything = [m for file, source in self.sources.items() for m in mutants(source, file)]
        random.Random(self.options.seed).shuffle(everything)
        home /= f"{folder(paths).name}-{self.options.seconds:g}s"
        numbers, killed = self.options.only or range(self.options.size), 0
        for number in numbers:
            mutant = everything[number]
            file = home / f"{self.options.seed}-{number}"
            verdict = kept(file, self.judge, mutant) or "killed by a timeout or a crash"
            killed += verdict.startswith("killed")
            print(number, mutant, verdict, sep="\t", flush=True)
        print(f"{killed} of {len(numbers)} killed, drawn from {len(everything)} mutants")
        return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--size", type=int, default=100, help="mutants to draw")
    parser.add_argument("--only", type=int, nargs="+", help="judge just these, by number")
    parser.add_argument("--seconds", type=float, default=10, help="of tests for each mutant")
    options, rest = parser.parse_known_args()
    sys.exit(pytest.main(["-q", "--tb=no", *rest], plugins=[Mutation(options)]))
