"""The fast decoder for known features, against the general one."""

from core.typed import agrees, spec
from fuzzing import examples

DTYPES = ["int64", "int32", "uint16", "int8", "bool", "float32", "string", "bytes"]
SHAPES = [(), (None,), (3,), (None, 2)]
KEYS = ["a", "b", "a_long_key_a_long_key_"]


def seeds():
    for number, seed in enumerate(examples.seeds()):
        yield bytes([number % 64, 5, 13]) + seed


def check(data):
    features = [
        spec(key, DTYPES[choice & 7], SHAPES[choice >> 3 & 3], unset_is_empty=choice >= 128)
        for key, choice in zip(KEYS, data)
    ]
    if payloads := features and examples.payloads_in(data[3:]):
        agrees(payloads, features, skip_unknown=bool(data[0] & 32))
