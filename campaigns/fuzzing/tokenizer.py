"""Any bytes through every setting of the tokenizer, against plain Python."""

from core import native

SEPARATOR = b"\xfe\xfe"


def seeds():
    texts = [b"The old, old cat.", "é€😀\t\xe2".encode() + b"\xe2\x82", b"w" * 70 + b" a b" * 80]
    return [bytes([n, n // 2, 5]) + SEPARATOR.join(texts[: n % 3 + 1]) for n in range(24)]


def check(data):
    options, widths, length = data[:3].ljust(3, b"\0")
    split = [None, "whitespace", "character"][(options >> 2) % 3]
    widths = [1 + (widths & 3), 1 + (widths >> 2 & 7)][: 1 + (widths >> 7)]
    texts = [None if text == b"\xff" else text for text in data[3:].split(SEPARATOR)]
    native.check_tokenizer(texts, (bool(options & 1), bool(options & 2), split, widths), length)
