from collections.abc import Sequence
from typing import Literal, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

_Spans: TypeAlias = NDArray[np.void]
_Ints: TypeAlias = NDArray[np.int64]
_Nulls: TypeAlias = NDArray[np.uint8] | NDArray[np.bool_] | None

@final
class Vocabulary:
    @property
    def nbytes(self) -> int: ...
    def __init__(
        self,
        spans: _Spans,
        masked: bool,
        buckets: int,
        salt: Sequence[int] | None = None,
    ) -> None: ...
    def integers(self, values: _Ints, out: _Ints, hashed: bool) -> None: ...

@final
class Tokenizer:
    def __init__(
        self,
        lower: bool = False,
        strip: bool = False,
        split: Literal["whitespace", "character"] | None = None,
        widths: Sequence[int] = (1,),
    ) -> None: ...
    def padded(self, vocabulary: Vocabulary, spans: _Spans, nulls: _Nulls, out: _Ints) -> None: ...
    def ragged(
        self,
        vocabulary: Vocabulary,
        spans: _Spans,
        nulls: _Nulls,
        limit: int | None = None,
    ) -> tuple[_Ints, _Ints]: ...
    def count(
        self, spans: _Spans, nulls: _Nulls, weights: _Ints | None = None
    ) -> tuple[NDArray[np.uint8], _Ints, _Ints]: ...
