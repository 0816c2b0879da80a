"""Kills writers, fills their disk and fails their I/O, then checks what is left and resumes it."""

import argparse
import collections
import errno
import functools
import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

from crashing import blows
from crashing.scenarios import SCENARIOS
from crashing.trial import Broken, Trial, expect
from hardening.operations import CHANGES

from tfrio.writing.sinks import spill

# A job that is stopped by step can be tiny. One stopped by the clock needs several chunks.
FEW_ROWS, MANY_ROWS = 90, 12_000


class Campaign:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.outcomes = collections.defaultdict(collections.Counter)
        self.failures = 0

    def strike(self, trial, kind, where, blow):
        """Returns whether the blow landed."""
        trial.reset()
        try:
            if not blow():
                return False
            found = trial.inspect()
            trial.finish(found)
        except Exception as error:
            problem = error if isinstance(error, Broken) else repr(error)
            print(f"FAILED {trial.scenario.name}: {kind} {where}: {problem}", flush=True)
            self.failures += 1
            found = "FAILED"
        self.outcomes[kind][found] += 1
        return True

    def each_step(self, trial, share):
        for step, operation in enumerate(blows.operations(trial)):
            kinds = {"I/O error": functools.partial(blows.fail_at, trial, step, errno.EIO)}
            if operation.kind in blows.NEEDS_SPACE:
                kinds["full disk"] = functools.partial(blows.fail_at, trial, step, errno.ENOSPC)
            if operation.kind in CHANGES:
                kinds["kill at a step"] = functools.partial(blows.kill_at, trial, step)
            for kind, blow in kinds.items():
                if self.random.random() < share:
                    where = f"{step} ({operation.kind} {operation.target or operation.path})"
                    expect(self.strike(trial, kind, where, blow), f"there is no step {where}")

    def at_random(self, trial, kills):
        trial.reset()
        start = time.perf_counter()
        blows.kill_after(trial, None)
        span = time.perf_counter() - start
        while kills:
            delays = [self.random.random() * span for _ in range(self.random.choice([1, 1, 2]))]
            where = f"after {delays} s"
            if self.strike(trial, "kill at random", where, lambda d=delays: _killed(trial, *d)):
                kills -= 1
            else:
                span *= 0.9


def _killed(trial, delay, resume_delay=None):
    """Kill the job, and perhaps its first resume as well."""
    if not blows.kill_after(trial, delay):
        return False
    if resume_delay is not None and (
        trial.scenario.appends
        or trial.scenario.changes
        or trial.inspect() != "old"
        or any(trial.folder.rglob("*.staged/job"))
    ):
        blows.kill_after(trial, resume_delay, **trial.scenario.again)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=200, help="at random moments")
    parser.add_argument("--share", type=float, default=1, help="of the steps, from 0 to 1")
    parser.add_argument("--only", default="", help="the scenarios whose names have this text")
    options = parser.parse_args()
    spill.RUN_BYTES = 1 << 13  # so that shuffles and partitions go through their temporary files
    campaign = Campaign(options.seed)
    scenarios = [scenario for scenario in SCENARIOS if options.only in scenario.name]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "out")
        for index, scenario in enumerate(scenarios):
            campaign.each_step(Trial(scenario, folder, FEW_ROWS), options.share)
            if kills := len(range(index, options.kills, len(scenarios))):
                campaign.at_random(Trial(scenario, folder, MANY_ROWS), kills)
    for kind, found in sorted(campaign.outcomes.items()):
        counts = ", ".join(f"{count} {outcome}" for outcome, count in sorted(found.items()))
        print(f"{kind}: {found.total()} trials; readers found {counts}")
    print(f"{campaign.failures} failures")
    return bool(campaign.failures or not campaign.outcomes)


if __name__ == "__main__":
    sys.exit(main())
