from tfrio._core import Array

def resize(
    image: Array, out: Array, top: float, left: float, height: float, width: float, flip: bool
) -> None: ...
