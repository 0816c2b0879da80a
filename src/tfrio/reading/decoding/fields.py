"""The former home of the resolver."""

from tfrio.reading.decoding.plan import located
from tfrio.reading.decoding.resolver import Resolver as Fields

__all__ = ["Fields", "located"]
