"""What the protobuf runtime makes of a payload, with messages built here from descriptors."""

import math

import numpy as np
from core import plain
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

# A field is "name number type", with * for repeated and | for part of the one oneof.
_MESSAGES = {
    "BytesList": "*value 1 bytes",
    "FloatList": "*value 1 float",
    "Int64List": "*value 1 int64",
    "Feature": "|bytes_list 1 BytesList, |float_list 2 FloatList, |int64_list 3 Int64List",
    "FeatureList": "*feature 1 Feature",
    "Features": "*feature 1 Features.FeatureEntry",
    "Features.FeatureEntry": "key 1 string, value 2 Feature",
    "FeatureLists": "*feature_list 1 FeatureLists.FeatureListEntry",
    "FeatureLists.FeatureListEntry": "key 1 string, value 2 FeatureList",
    "Example": "features 1 Features",
    "SequenceExample": "context 1 Features, feature_lists 2 FeatureLists",
    "Dim": "size 1 int64",
    "Shape": "*dim 2 Dim",
    "Tensor": (
        "dtype 1 int32, shape 2 Shape, content 4 bytes, *f5 5 fixed32, *f6 6 fixed64, *f7 7 int32, "
        "*f8 8 bytes, *f9 9 fixed32, *f10 10 int64, *f11 11 bool, *f12 12 fixed64, *f13 13 int32, "
        "*f16 16 uint32, *f17 17 uint64"
    ),
}


def _classes():
    file = descriptor_pb2.FileDescriptorProto(name="oracle.proto", syntax="proto3")
    messages = {}
    for name, fields in _MESSAGES.items():
        parent, _, short = name.rpartition(".")
        siblings = messages[parent].nested_type if parent else file.message_type
        message = messages[name] = siblings.add(name=short)
        message.options.map_entry = bool(parent)
        for text in fields.split(", "):
            label, number, kind = text.split()
            field = message.field.add(name=label.lstrip("*|"), number=int(number))
            field.label = field.LABEL_REPEATED if label[0] == "*" else field.LABEL_OPTIONAL
            if kind.islower():
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            else:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            if label[0] == "|":
                field.oneof_index = 0
    messages["Feature"].oneof_decl.add(name="kind")
    found = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    types = found.message_types_by_name
    return {name: message_factory.GetMessageClass(types[name]) for name in types}


_CLASSES = _classes()


def _parse(name, payload):
    try:
        return _CLASSES[name].FromString(payload)
    except DecodeError:
        return None


def _cell(feature):
    name = feature.WhichOneof("kind")
    if name is None:
        return plain.NO_KIND, []
    values = list(getattr(feature, name).value)
    if name == "float_list":
        return plain.FLOATS, np.array(values, np.float32).view(np.uint32).tolist()
    return plain.BYTES if name == "bytes_list" else plain.INTS, values


def record(payload):
    """The context and the lists. The lists are None if it is only an Example; both, if neither."""
    if (message := _parse("SequenceExample", payload)) is not None:
        features, steps = message.context, message.feature_lists.feature_list
        lists = {key.encode(): list(map(_cell, value.feature)) for key, value in steps.items()}
    elif (message := _parse("Example", payload)) is not None:
        features, lists = message.features, None
    else:
        return None, None
    return {key.encode(): _cell(value) for key, value in features.feature.items()}, lists


def tensor(payload):
    """The parsed TensorProto and its shape, or None."""
    message = _parse("Tensor", payload)
    return None if message is None else (message, [dim.size for dim in message.shape.dim])


def tensor_values(message, shape, itemsize, field, fixed):
    """Each element's bytes, by the rules of `tf.io.parse_tensor`; None if it would refuse."""
    count, content, given = math.prod(shape), message.content, list(getattr(message, f"f{field}"))
    if count == 0:
        return []
    if content and field == 8:
        return _packed_strings(content, count)
    if content:
        if len(content) != count * itemsize or (field == 11 and max(content) > 1):
            return None
    elif field != 8:
        size = fixed or itemsize
        content = b"".join((value % 256**size).to_bytes(size, "little") for value in given)
    if field != 8:
        given = [content[i : i + itemsize] for i in range(0, len(content) - itemsize + 1, itemsize)]
    filler = given[-1] if given else b"" if field == 8 else bytes(itemsize)
    return (given + [filler] * count)[:count]


def _packed_strings(content, count):
    lengths, at = [], 0
    for _ in range(count):
        size = next((i + 1 for i, byte in enumerate(content[at : at + 5]) if byte < 128), None)
        if size is None:
            return None
        lengths.append(sum((byte & 127) << 7 * i for i, byte in enumerate(content[at : at + size])))
        at += size
    if at + sum(lengths) != len(content):
        return None
    return [content[at : (at := at + length)] for length in lengths]
