"""Any short strings become objects that keep their values, however many of them repeat."""

from core import native

from tfrio._core import spans


def seeds():
    return [bytes([n]) + b" ".join(b"ab"[k % 2 :] * (k % 11) for k in range(n)) for n in (3, 90)]


def check(data):
    words = data[1:].split(b" ") * (1 + sum(data[:1]) % 32)
    held = native.Strings(words)
    assert spans.to_object_array(held.spans, False).tolist() == words
