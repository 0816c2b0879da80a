"""Times the sides of a comparison in turn, and reports ratios of their medians."""

import dataclasses
import gc
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path

ROWS = {}


def row(function):
    """Registers a benchmark under its function's name."""
    ROWS[function.__name__] = function
    return function


@dataclasses.dataclass
class Side:
    """`run(folder)` does the work, in a new folder. It may return its own time, as a float."""

    name: str
    run: Callable
    fraction: float = 1  # of the rows that a slow peer runs on; its time is scaled up


@dataclasses.dataclass
class Bench:
    folder: Path
    scale: float
    rounds: int
    results: list = dataclasses.field(default_factory=list)

    def size(self, full, least=1):
        return max(least, int(full * self.scale))

    def fresh(self):
        # Removed between runs, so that every side writes into memory that is equally warm.
        shutil.rmtree(self.folder / "run", ignore_errors=True)
        (self.folder / "run").mkdir()
        return self.folder / "run"

    def time(self, *sides, check=None):
        """Each side's median. In the warm-up, `check(name, folder, result)` sees its output."""
        times = {side.name: [] for side in sides}
        for number in range(self.rounds + 1):
            for side in sides:
                folder = self.fresh()
                gc.collect()
                start = time.perf_counter()
                result = side.run(folder)
                elapsed = result if type(result) is float else time.perf_counter() - start
                if number:
                    times[side.name].append(elapsed / side.fraction)
                elif check is not None:
                    check(side.name, folder, result)
                del result
        self.fresh()
        self._scaled = {side.name for side in sides if side.fraction < 1}
        return {name: statistics.median(each) for name, each in times.items()}

    def faster(self, title, times, peer, target, ours="tfrio"):
        self._ratio(
            title, times, ours, peer, times[peer] / times[ours], "faster than", target, None
        )

    def within(self, title, times, peer, limit, ours="tfrio"):
        self._ratio(title, times, ours, peer, times[ours] / times[peer], "the time of", None, limit)

    def _ratio(self, title, times, ours, peer, ratio, words, least, most):
        scaled = ", scaled" if peer in self._scaled else ""
        text = f"{times[ours]:.3f} s, {ratio:.2f}x {words} {peer} ({times[peer]:.3f} s{scaled})"
        self.report(title, text, ratio, least, most)

    def report(self, title, text, value, least=None, most=None):
        verdict = ""
        if least is not None or most is not None:
            reached = value >= least if least is not None else value <= most
            bound = f"at least {least:g}" if least is not None else f"at most {most:g}"
            verdict = f"  [{bound}: {'reached' if reached else 'MISSED'}]"
        self.results.append(
            {"title": title, "text": text, "value": value, "least": least, "most": most}
        )
        print(f"{title:<30} {text}{verdict}", flush=True)
