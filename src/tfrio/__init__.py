"""Write and read TFRecord files at disk speed, without TensorFlow.

The names here are the public API. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.3.0"

if TYPE_CHECKING:
    from tfrio.columns.tables import Batch
    from tfrio.dataset.dataset import Dataset
    from tfrio.dataset.mixture import Mixture, mix
    from tfrio.dataset.read import read
    from tfrio.errors import CorruptRecordError, SchemaError, TfrioError
    from tfrio.formats.text.options import CsvOptions
    from tfrio.reading.decoding.in_memory import decode
    from tfrio.schema.feature import Feature, Schema
    from tfrio.schema.ragged import Ragged
    from tfrio.spark.register import register_spark
    from tfrio.stats.figures import Change, FeatureStats
    from tfrio.stats.results import Comparison, Stats
    from tfrio.tools.convert import convert
    from tfrio.tools.diff import Difference, DiffResult, diff
    from tfrio.tools.repair import RepairResult, repair
    from tfrio.tools.verify import Problem, VerifyReport, verify
    from tfrio.training.loader import Loader
    from tfrio.transforms import IntegerLookup, StringLookup, TextVectorization, from_keras
    from tfrio.transforms.hashing import Hashing
    from tfrio.transforms.image import Image
    from tfrio.transforms.split import Split
    from tfrio.writing.change import compact, delete
    from tfrio.writing.encode import encode
    from tfrio.writing.groups.write_groups import write_groups
    from tfrio.writing.map.write_map import write_map
    from tfrio.writing.result import ChangeResult, WriteResult
    from tfrio.writing.write import write
    from tfrio.writing.writer import Writer
else:
    # Each is imported on first use, so that a small job or `tfrio --help` starts at once.
    _HOMES = {
        "errors": "CorruptRecordError SchemaError TfrioError",
        "dataset.dataset": "Dataset",
        "training.loader": "Loader",
        "dataset.mixture": "Mixture mix",
        "dataset.read": "read",
        "reading.decoding.in_memory": "decode",
        "stats.figures": "Change FeatureStats",
        "stats.results": "Comparison Stats",
        "schema.feature": "Feature Schema",
        "schema.ragged": "Ragged",
        "columns.tables": "Batch",
        "formats.text.options": "CsvOptions",
        "spark.register": "register_spark",
        "tools.convert": "convert",
        "tools.diff": "Difference DiffResult diff",
        "tools.repair": "RepairResult repair",
        "tools.verify": "Problem VerifyReport verify",
        "transforms": "IntegerLookup StringLookup TextVectorization from_keras",
        "transforms.hashing": "Hashing",
        "transforms.image": "Image",
        "writing.groups.write_groups": "write_groups",
        "writing.map.write_map": "write_map",
        "writing.result": "ChangeResult WriteResult",
        "writing.change": "compact delete",
        "transforms.split": "Split",
        "writing.encode": "encode",
        "writing.write": "write",
        "writing.writer": "Writer",
    }

    def __getattr__(name):
        for module, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(importlib.import_module(f"tfrio.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'tfrio' has no attribute {name!r}")

    def __dir__():
        return [*__all__, "__version__"]


__all__ = [
    "Batch",
    "Change",
    "ChangeResult",
    "Comparison",
    "CorruptRecordError",
    "CsvOptions",
    "Dataset",
    "DiffResult",
    "Difference",
    "Feature",
    "FeatureStats",
    "Hashing",
    "Image",
    "IntegerLookup",
    "Loader",
    "Mixture",
    "Problem",
    "Ragged",
    "RepairResult",
    "Schema",
    "SchemaError",
    "Split",
    "Stats",
    "StringLookup",
    "TextVectorization",
    "TfrioError",
    "VerifyReport",
    "WriteResult",
    "Writer",
    "compact",
    "convert",
    "decode",
    "delete",
    "diff",
    "encode",
    "from_keras",
    "mix",
    "read",
    "register_spark",
    "repair",
    "verify",
    "write",
    "write_groups",
    "write_map",
]
