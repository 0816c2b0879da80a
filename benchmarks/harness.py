"""Times the sides of a comparison in turn, and reports ratios of their medians."""

import dataclasses
import gc
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path

ROWS = {}
NAME = "out.tfrecord"
BARE = "a bare trial"  # the side that shows what limits a row; see bare.py


def row(function):
    """Registers a benchmark under its function's name."""
    ROWS[function.__name__] = function
    return function


class Discard:
    """A file that keeps nothing."""

    def write(self, content):
        pass


@dataclasses.dataclass
class Side:
    """`run(folder)` does the work, in a new folder. It may return its own time, as a float."""

    name: str
    run: Callable
    fraction: float = 1  # of the rows that a slow peer runs on; its time is scaled up
    temporary_bytes: int = 0  # that it writes to files which are gone when it ends


@dataclasses.dataclass
class Bench:
    folder: Path
    scale: float
    rounds: int
    alone: bool = False  # time only tfrio, and keep its times in `own_times`
    take_turns: Callable = lambda: None  # lets another Bench run, between two rounds
    own_times: dict = dataclasses.field(default_factory=dict)
    results: list = dataclasses.field(default_factory=list)

    def size(self, full, least=1):
        return max(least, int(full * self.scale))

    def width(self, full):
        """A second dimension, which only shrinks: ten times the size must not be a hundred."""
        return min(full, self.size(full))

    def output(self, folder):
        """Where tfrio writes. At ten times the size the disk would set the pace, so nowhere."""
        return Discard() if self.alone else folder / NAME

    def fresh(self, warm_bytes=0):
        """An empty folder, after writing and removing so many bytes there.

        A virtual machine hands idle memory back to its host, and whichever side came after a slow
        one would pay several times its own cost to get that memory again.
        """
        folder, piece = self.folder / "run", bytes(1 << 20)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        with open(folder / "warm", "wb") as file:
            file.writelines([piece] * (warm_bytes * 5 // 4 >> 20))
        (folder / "warm").unlink()
        return folder

    def time(self, *sides, check=None):
        """Each side's median. In the warm-up, `check(name, folder, result)` sees its output."""
        sides = [side for side in sides if side.name.startswith("tfrio") or not self.alone]
        times = {side.name: [] for side in sides}
        written = dict.fromkeys(times, 0)
        for number in range(self.rounds + 1):
            for side in sides:
                gc.collect()
                folder = self.fresh(written[side.name] + side.temporary_bytes)
                time.sleep(0.05 * min(self.scale, 1))  # for the last side's threads to wind down
                start = time.perf_counter()
                result = side.run(folder)
                elapsed = result if type(result) is float else time.perf_counter() - start
                written[side.name] = sum(file.stat().st_size for file in folder.iterdir())
                if number:
                    times[side.name].append(elapsed / side.fraction)
                elif check is not None and not self.alone and side.name != BARE:
                    check(side.name, folder, result)
                del result
            self.take_turns()
        self.fresh()
        self._scaled = {side.name for side in sides if side.fraction < 1}
        return {name: statistics.median(each) for name, each in times.items()}

    def faster(self, title, times, peer, target):
        self._ratio(title, times, peer, least=target)

    def within(self, title, times, peer, limit):
        self._ratio(title, times, peer, most=limit, is_time=True)

    def _ratio(self, title, times, peer, least=None, most=None, is_time=False):
        ours = self.own_times[title] = times["tfrio"]
        if not self.alone:
            ratio = ours / times[peer] if is_time else times[peer] / ours
            words = f"{'the time of' if is_time else 'faster than'} {peer}"
            scaled = ", scaled" if peer in self._scaled else ""
            text = f"{ours:.3f} s, {ratio:.2f}x {words} ({times[peer]:.3f} s{scaled})"
            if BARE in times:
                best = times[BARE] / times[peer] if is_time else times[peer] / times[BARE]
                text += f"; {BARE}: {best:.2f}x"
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
