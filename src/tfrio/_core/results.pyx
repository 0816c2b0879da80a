"""Hand a decoded batch to Python: as columns, as one Arrow struct, or as a dict for each record.

Compiled so that a batch costs one call, however many features it has. Each function uses the
batch up, and returns None if it is not complete.
"""

cimport cython
cimport numpy as cnp
from cpython.dict cimport PyDict_SetItem
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from tfrio._core.typed cimport Batch
from tfrio._core.values cimport STRINGS, VARYING, Field

from .memory cimport BOOL, BYTE, INT32, INT64, Growable, new_array, release, reserve, to_array
from .spans cimport to_object
from .wire cimport Span, load64

import numpy as np

cdef extern from "numpy/arrayobject.h":
    object PyArray_Scalar(void* data, cnp.dtype descr, void* base)

cnp.import_array()

cdef object OBJECT = np.dtype(object)


cdef bint claim(Batch batch) noexcept:
    cdef bint is_complete = batch.is_complete
    batch.is_complete = False
    return is_complete


def columns(Batch batch not None, list dtypes not None, make_column, make_text, owners):
    """Return each feature's column by name, as results.pyi describes."""
    cdef int64_t i
    cdef Field* field
    cdef dict result = {}
    cdef tuple spec, shape
    if len(dtypes) != batch.count or not claim(batch):
        return None
    present = to_array(&batch.present, BOOL)
    for i in range(batch.count):
        field, spec = &batch.fields[i], batch.decoder.specs[i]
        values, shape = to_array(&field.values, spec[2]), spec[3]
        splits, valid, text = (), None, None
        if field.count == VARYING:
            splits = (to_array(&field.splits, INT64),)
        if field.rank:
            values = values.reshape((-1, *shape[field.count == VARYING :]))
        if field.present:
            valid = present[i * batch.stride : i * batch.stride + batch.rows]
        if field.offsets.size:
            offsets = to_array(&field.offsets, INT32)
            text = make_text(to_array(&field.copies, BYTE), None, values, offsets)
        elif field.form == STRINGS:
            text = make_text(to_array(&field.copies, BYTE), owners)
        result[spec[0]] = make_column(dtypes[i], values, splits, valid, text)
    return result


def records(Batch batch not None):
    """Return each record as a dict of NumPy scalars, arrays, str, bytes and None."""
    cdef int64_t i, row
    cdef Field* field
    cdef tuple spec
    if not claim(batch):
        return None
    cdef list result = [{} for _ in range(batch.rows)]
    for i in range(batch.count):
        field, spec = &batch.fields[i], batch.decoder.specs[i]
        for row in range(batch.rows):
            if field.present and not field.present[row]:
                value = None
            else:
                value = value_in(field, row, <cnp.dtype>spec[2], <tuple>spec[3])
            PyDict_SetItem(result[row], spec[0], value)
    return result


cdef object value_in(const Field* field, int64_t row, cnp.dtype dtype, tuple shape):
    cdef int64_t i, first = row * field.count, count = field.count
    cdef const int64_t* splits = <int64_t*>field.splits.data
    if field.count == VARYING:
        first = splits[row] * field.multiple
        count = splits[row + 1] * field.multiple - first
    cdef const uint8_t* at = field.values.data + first * field.width if count else NULL
    if field.form == STRINGS:
        if not shape:
            return to_object((<Span*>at)[0], field.is_text)
        array = np.empty(count, OBJECT)
        for i in range(count):
            array[i] = to_object((<Span*>at)[i], field.is_text)
    elif not shape:
        return PyArray_Scalar(<void*>at, dtype, NULL)
    else:
        array = new_array(count, dtype)
        if count:
            memcpy(cnp.PyArray_DATA(array), at, count * field.width)
    if len(shape) > 1:
        rows = count // field.multiple if field.count == VARYING else shape[0]
        return array.reshape(rows, *shape[1:])
    return array


# Arrow's C data interface. The root owns all the nodes, and pyarrow releases only the root.

cdef struct ArrowArray:
    int64_t length, null_count, offset, n_buffers, n_children
    const void** buffers
    ArrowArray** children
    ArrowArray* dictionary
    void (*release)(ArrowArray*) noexcept nogil
    void* private_data

cdef struct Node:
    ArrowArray array
    const void* buffers[3]  # validity, and then offsets or values
    Growable memory[3]
    ArrowArray* child


cdef void release_child(ArrowArray* array) noexcept nogil:
    array.release = NULL


cdef void release_root(ArrowArray* array) noexcept nogil:
    cdef Node* nodes = <Node*>array.private_data
    cdef int64_t j, i = 1
    while nodes[i].array.n_buffers:
        for j in range(3):
            release(&nodes[i].memory[j])
        i += 1
    free(array.children)
    array.release = NULL
    free(nodes)


cdef Node* add_node(Node* parent, int64_t length, int buffers, bint is_child) noexcept nogil:
    """Start the node that follows `parent` in memory."""
    cdef Node* node = parent + 1
    node.array.length, node.array.n_buffers = length, buffers
    node.array.buffers, node.array.release = node.buffers, release_child
    if is_child:
        parent.child, parent.array.n_children = &node.array, 1
        parent.array.children = &parent.child
    return node


cdef void give(Node* node, int slot, Growable* buffer) noexcept nogil:
    node.memory[slot], node.buffers[slot] = buffer[0], buffer.data
    buffer[0] = Growable(NULL, 0, 0)


cdef bint give_bits(Node* node, int slot, const uint8_t* flags, int64_t count) noexcept nogil:
    """Pack bytes that are 0 or 1 into a bitmap."""
    cdef int64_t i
    cdef Growable bits = Growable(NULL, 0, 0)
    if not reserve(&bits, count // 8 + 1):
        return False
    for i in range(count // 8):
        bits.data[i] = load64(flags + 8 * i) * 0x0102040810204080ULL >> 56
    bits.data[count // 8] = 0
    for i in range(count // 8 * 8, count):
        bits.data[i // 8] |= flags[i] << i % 8
    give(node, slot, &bits)
    return True


cdef Node* add_field(Node* node, Field* field, int64_t rows) noexcept nogil:
    """Add a list node for each dimension, and one of values. Return the last, or NULL."""
    cdef Node* first = node + 1
    cdef int64_t i, split, length = rows
    cdef int32_t narrow
    if field.count == VARYING:
        node, length = add_node(node, rows, 2, False), (<int64_t*>field.splits.data)[rows]
        if length > INT32_MAX:
            return NULL
        for i in range(rows + 1):
            memcpy(&split, field.splits.data + 8 * i, 8)
            narrow = <int32_t>split
            memcpy(field.splits.data + 4 * i, &narrow, 4)
        give(node, 1, &field.splits)
    for i in range(field.rank):
        node = add_node(node, length, 1, node >= first)
        length *= field.dims[i]
    node = add_node(node, length, 3 if field.form == STRINGS else 2, node >= first)
    if field.form == STRINGS:
        if not field.offsets.size:
            return NULL
        give(node, 1, &field.offsets)
        give(node, 2, &field.copies)
    elif field.is_bool:
        if not give_bits(node, 1, field.values.data, length):
            return NULL
    elif reserve(&field.values, 1):  # even an empty buffer needs an address
        give(node, 1, &field.values)
    else:
        return NULL
    if field.present:
        first.array.null_count = -1
        if not give_bits(first, 0, field.present, rows):
            return NULL
    return node


@cython.final
cdef class Export:
    """An Arrow struct array, which is released here unless pyarrow has taken it."""

    cdef ArrowArray root

    def __dealloc__(self):
        if self.root.release != NULL:
            self.root.release(&self.root)

    cdef bint fill(self, Field* fields, int64_t count, int64_t rows) noexcept nogil:
        cdef int64_t i, total = 2  # the root's buffers, and an empty node that marks the end
        for i in range(count):
            total += 1 + fields[i].rank + (fields[i].count == VARYING)
        cdef Node* node = <Node*>calloc(total, sizeof(Node))
        if node == NULL:
            return False
        self.root.length, self.root.n_buffers, self.root.buffers = rows, 1, node.buffers
        self.root.private_data, self.root.release = node, release_root
        self.root.children = <ArrowArray**>calloc(count, sizeof(ArrowArray*))
        self.root.n_children = count
        for i in range(count if self.root.children else 0):
            self.root.children[i] = &node[1].array
            node = add_field(node, &fields[i], rows)
            if node == NULL:
                return False
        return self.root.children != NULL


def arrow(Batch batch not None, take):
    """Return `take(address)` for the address of an ArrowArray, as results.pyi describes."""
    cdef Export export = Export.__new__(Export)
    if not (claim(batch) and export.fill(batch.fields, batch.count, batch.rows)):
        return None
    return take(<size_t>&export.root)
