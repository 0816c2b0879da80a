from collections.abc import Sequence
from typing import Literal

from tfrio._core import Array

class Vocabulary:
    def __init__(
        self, spans: Array, masked: bool, buckets: int, salt: Sequence[int] | None = None
    ) -> None: ...
    def integers(self, values: Array, out: Array, hashed: bool) -> None: ...

class Tokenizer:
    def __init__(
        self,
        lower: bool = False,
        strip: bool = False,
        split: Literal["whitespace", "character"] | None = None,
        widths: Sequence[int] = (1,),
    ) -> None: ...
    def padded(
        self, vocabulary: Vocabulary, spans: Array, nulls: Array | None, out: Array
    ) -> None: ...
    def ragged(
        self, vocabulary: Vocabulary, spans: Array, nulls: Array | None, limit: int | None = None
    ) -> tuple[Array, Array]: ...
    def count(
        self, spans: Array, nulls: Array | None, weights: Array | None = None
    ) -> tuple[Array, Array, Array]: ...
