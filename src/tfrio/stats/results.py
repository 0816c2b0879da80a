"""`Stats`."""

from __future__ import annotations

from tfrio.stats import report, text
from tfrio.stats.comparison import Comparison
from tfrio.stats.figures import Summary


class Stats(Summary):
    """Maps each feature's name to its `FeatureStats`. Made by `Dataset.stats`.

    It has `num_records` and `files`, prints as a table, and shows a report in a notebook.
    """

    def __repr__(self) -> str:
        return text.table(self)

    def _repr_html_(self) -> str:
        return report.fragment(self)

    def to_html(self) -> str:
        """A page with a chart for each feature. It has no script, and loads nothing."""
        return report.page(self)

    def compare(self, before: Stats, *, threshold: float = 0.1) -> Comparison:
        """What has changed since `before`, worst first.

        Args:
            before: The statistics of the earlier dataset.
            threshold: The least drift that is reported, from 0 to 1.
        """
        if not isinstance(before, Stats):
            raise TypeError(f"compare takes the result of stats(), not a {type(before).__name__}")
        if not 0 <= threshold <= 1:
            raise ValueError(f"threshold must be a number from 0 to 1, not {threshold!r}")
        return Comparison(self, before, threshold)
