"""Write and read TFRecord files at disk speed, without TensorFlow.

The names here are the public API. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.3.0"

if TYPE_CHECKING:
    from tfrio.columns.tables import Batch as Batch
    from tfrio.dataset.dataset import Dataset as Dataset
    from tfrio.dataset.mixture import Mixture as Mixture
    from tfrio.dataset.mixture import mix as mix
    from tfrio.dataset.read import read as read
    from tfrio.errors import CorruptRecordError as CorruptRecordError
    from tfrio.errors import SchemaError as SchemaError
    from tfrio.errors import TfrioError as TfrioError
    from tfrio.formats.text.options import CsvOptions as CsvOptions
    from tfrio.reading.decoding.in_memory import decode as decode
    from tfrio.schema.feature import Feature as Feature
    from tfrio.schema.feature import Schema as Schema
    from tfrio.schema.ragged import Ragged as Ragged
    from tfrio.spark.register import register_spark as register_spark
    from tfrio.stats.figures import Change as Change
    from tfrio.stats.figures import FeatureStats as FeatureStats
    from tfrio.stats.results import Comparison as Comparison
    from tfrio.stats.results import Stats as Stats
    from tfrio.tools.convert import convert as convert
    from tfrio.tools.diff import Difference as Difference
    from tfrio.tools.diff import DiffResult as DiffResult
    from tfrio.tools.diff import diff as diff
    from tfrio.tools.repair import RepairResult as RepairResult
    from tfrio.tools.repair import repair as repair
    from tfrio.tools.verify import Problem as Problem
    from tfrio.tools.verify import VerifyReport as VerifyReport
    from tfrio.tools.verify import verify as verify
    from tfrio.training.loader import Loader as Loader
    from tfrio.transforms import IntegerLookup as IntegerLookup
    from tfrio.transforms import StringLookup as StringLookup
    from tfrio.transforms import TextVectorization as TextVectorization
    from tfrio.transforms import from_keras as from_keras
    from tfrio.transforms.hashing import Hashing as Hashing
    from tfrio.transforms.image import Image as Image
    from tfrio.transforms.split import Split as Split
    from tfrio.writing.change import compact as compact
    from tfrio.writing.change import delete as delete
    from tfrio.writing.encode import encode as encode
    from tfrio.writing.groups.write_groups import write_groups as write_groups
    from tfrio.writing.map.write_map import write_map as write_map
    from tfrio.writing.result import ChangeResult as ChangeResult
    from tfrio.writing.result import WriteResult as WriteResult
    from tfrio.writing.write import write as write
    from tfrio.writing.writer import Writer as Writer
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
    __all__ = sorted(name for names in _HOMES.values() for name in names.split())

    def __getattr__(name):
        for module, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(importlib.import_module(f"tfrio.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'tfrio' has no attribute {name!r}")

    def __dir__():
        return [*__all__, "__version__"]
