"""Collect Python values in typed buffers. Compiled because it visits each value of each record.

It needs the GIL, as it reads Python objects. Values are sorted into buckets by their own type
and shape, so that none is ever converted to suit its neighbours. Arrays are copied at once,
since callers reuse them; bytes and text cannot change, and are only referred to.
"""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.unicode cimport PyUnicode_AsUTF8String
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memset

from .buffers cimport Buffers, Values, take_number
from .memory cimport Growable, append, release, reserve, to_array
from .wire cimport BYTES_LIST, Span

import numpy as np

cnp.import_array()

cdef extern from "Python.h":
    bint PyUnicode_IS_COMPACT_ASCII(object text)
    void* PyUnicode_DATA(object text)
    Py_ssize_t PyUnicode_GET_LENGTH(object text)
    bint PyGC_Disable()
    void PyGC_Enable()

cdef extern from "numpy/arrayobject.h":
    cnp.dtype PyArray_DescrFromScalar(object scalar)
    void PyArray_ScalarAsCtype(object scalar, void* out)

cdef enum:
    LARGE_ROW = 1 << 14
    GATHERED_BYTES = 1 << 20
    USUAL_BYTES = 4 << 20  # what is gathered of large rows before they are taken

cdef int64_t EXACT_IN_DOUBLE = 1LL << 53
cdef object BOOL = np.dtype(np.bool_)
cdef object INT64 = np.dtype(np.int64)
cdef object FLOAT64 = np.dtype(np.float64)
cdef object SPAN = np.dtype("V16")
cdef object TEXT = "string", BYTES = "bytes", OTHER = "other"
cdef object NDARRAY = np.ndarray, GENERIC = np.generic, DOUBLE = np.float64


@cython.final
cdef class Bucket:
    """The values of one key that have one dtype, and one shape after the first dimension."""

    cdef object dtype  # a NumPy dtype, TEXT, BYTES, OTHER, or None for empty lists
    cdef object inner  # None for scalars
    cdef Growable rows, lengths, data
    cdef list objects

    def __dealloc__(self):
        release(&self.rows)
        release(&self.lengths)
        release(&self.data)

    cdef inline int put(self, const void* data, int64_t size) except -1:
        if not append(&self.data, data, size):
            raise MemoryError
        return 0

    cdef inline int64_t put_string(self, object value) except -1:
        cdef Span span
        if isinstance(value, str) and PyUnicode_IS_COMPACT_ASCII(value):
            span = Span(<uint8_t*>PyUnicode_DATA(value), PyUnicode_GET_LENGTH(value))
        else:
            if isinstance(value, str):
                value = PyUnicode_AsUTF8String(value)
            elif not isinstance(value, bytes):
                raise RuntimeError("a list was changed while it was being written")
            span = Span(<uint8_t*>PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value))
        self.objects.append(value)
        self.put(&span, sizeof(Span))
        return span.size + sizeof(Span)

    cdef int64_t shared_length(self) noexcept:
        """Return the length that all the lists have, or 0."""
        cdef int64_t i, count = self.lengths.size // 8
        cdef const int64_t* lengths = <int64_t*>self.lengths.data
        cdef int64_t length = lengths[0] if count else 0
        for i in range(count):
            length = length if lengths[i] == length else 0
        return length

    cdef object describe(self, Values* column, int64_t rows):
        """Point a column at the values, and return their type, if every row has as many."""
        cdef int64_t length = self.shared_length()
        if self.rows.size != 8 * rows or not self.data.size or (self.lengths.size and not length):
            return None
        if self.dtype is TEXT or self.dtype is BYTES:
            name, column.kind, column.itemsize = self.dtype, BYTES_LIST, sizeof(Span)
        elif (name := take_number(column, self.dtype)) is None:
            return None
        column.data, column.stride = self.data.data, self.data.size // rows
        column.width = column.stride // column.itemsize
        return name, () if self.inner is None else (length,) + self.inner

    cdef tuple result(self):
        cdef int64_t length = self.shared_length(), count = self.lengths.size // 8
        data = to_array(&self.data, self.dtype if isinstance(self.dtype, cnp.dtype) else SPAN)
        if length:
            data = cnp.PyArray_Reshape(data, (count, length, *self.inner))
        rows = to_array(&self.rows, INT64)
        return self.dtype, self.inner, rows, to_array(&self.lengths, INT64), data, self.objects


@cython.final
cdef class Slot:
    """Everything collected under one key."""

    cdef dict buckets
    cdef Bucket latest
    cdef int64_t latest_row


cpdef int64_t values_nbytes(object values, object measure, int depth=0) except -1:
    """Estimate the size of these values once collected. `measure` sizes the unusual ones."""
    cdef int64_t total = 0
    for value in values:
        kind = type(value)
        if kind is str or kind is bytes:
            total += len(value) + 8
        elif kind is int or kind is float or value is None:
            total += 8
        elif kind is NDARRAY and not cnp.PyArray_ISOBJECT(value):
            total += cnp.PyArray_NBYTES(value) + 8
        elif depth == 8 or not (kind is list or kind is tuple or kind is dict):
            total += measure(value)
        elif kind is not dict and value and (type(value[0]) is int or type(value[0]) is float):
            total += 8 * len(value)
        else:
            items = value.values() if kind is dict else value
            total += 8 + values_nbytes(items, measure, depth + 1)
    return total


cdef object dtype_of_items(object items):
    """Return the dtype of a flat list of plain values of one kind, or OTHER."""
    cdef int overflow
    cdef int seen = 0
    cdef int64_t integer
    cdef bint has_huge = False
    for item in items:
        kind = type(item)
        if kind is int:
            integer = PyLong_AsLongLongAndOverflow(item, &overflow)
            seen |= 32 if overflow else 1
            has_huge |= not -EXACT_IN_DOUBLE <= integer <= EXACT_IN_DOUBLE
        else:
            seen |= (
                2 if kind is float else 4 if kind is str else 8 if kind is bytes
                else 16 if kind is bool else 32
            )
    if has_huge and seen == 3:
        return OTHER
    return (
        None if seen == 0 else INT64 if seen == 1 else FLOAT64 if seen == 2 or seen == 3
        else TEXT if seen == 4 else BYTES if seen == 8 else BOOL if seen == 16 else OTHER
    )


cdef object plain_dtype(object value):
    """Return the dtype of a value that is stored with no Python code and no error, or OTHER."""
    cdef int overflow
    kind = type(value)
    if kind is NDARRAY:
        return (<cnp.ndarray>value).descr if cnp.PyArray_SIZE(value) else OTHER
    if kind is float or kind is DOUBLE:
        return FLOAT64
    if kind is int:
        PyLong_AsLongLongAndOverflow(value, &overflow)
        return OTHER if overflow else INT64
    if kind is str:
        return TEXT if PyUnicode_IS_COMPACT_ASCII(value) else OTHER
    if kind is list:
        dtype = dtype_of_items(value)
        return OTHER if dtype is TEXT else dtype
    if kind is bytes or kind is bool:
        return BYTES if kind is bytes else BOOL
    return PyArray_DescrFromScalar(value) if isinstance(value, GENERIC) else OTHER


@cython.final
cdef class Collector:
    """Gathers records, or the values of columns, until `take` is called.

    `simplify(value)` turns whatever is not handled here into something that is, or into a
    `deferred` instance, which is kept as it is and has an `nbytes`.
    """

    cdef readonly int64_t rows, nbytes
    cdef readonly bint surprised  # a key has had a dtype that it never had before
    cdef readonly object key      # the one being collected, for error messages
    cdef public int64_t room      # `offer` takes records while `nbytes` is under this
    cdef dict slots, dtypes_seen
    cdef object simplify, deferred

    def __init__(self, simplify, deferred):
        self.simplify, self.deferred = simplify, deferred
        self.slots, self.dtypes_seen = {}, {}

    cdef Slot slot_for(self, object key):
        self.key = key
        slot = self.slots.get(key)
        if slot is None:
            if not isinstance(key, str):
                raise ValueError(f"feature names must be str, not {type(key).__name__}")
            slot = self.slots[key] = Slot.__new__(Slot)
            (<Slot>slot).buckets = {}
            (<Slot>slot).latest_row = -1
        return <Slot>slot

    cdef Bucket open(self, Slot slot, object dtype, object inner, int64_t length):
        """Find the bucket for this row's value, and note the row in it."""
        cdef Bucket bucket = slot.latest
        if slot.latest_row == self.rows:
            raise ValueError("the name is used twice: a struct's fields are named parent/child")
        slot.latest_row = self.rows
        if bucket is None or bucket.dtype is not dtype or (
            bucket.inner is not inner and bucket.inner != inner
        ):
            # None must not meet a dtype in a comparison: NumPy takes it for float64.
            signature = (dtype is None, type(dtype), dtype)
            bucket = slot.buckets.get((signature, inner))
            if bucket is None:
                bucket = slot.buckets[signature, inner] = Bucket.__new__(Bucket)
                bucket.dtype, bucket.inner, bucket.objects = dtype, inner, []
                seen = self.dtypes_seen.setdefault(self.key, {signature})
                self.surprised |= signature not in seen
                seen.add(signature)
            slot.latest = bucket
        if not append(&bucket.rows, &self.rows, 8) or (
            inner is not None and not append(&bucket.lengths, &length, 8)
        ):
            raise MemoryError
        self.nbytes += 16
        return bucket

    cdef bint put_array(self, Slot slot, cnp.ndarray array) except -1:
        cdef int ndim = cnp.PyArray_NDIM(array)
        cdef int64_t size = cnp.PyArray_NBYTES(array)
        cdef Bucket bucket
        dtype = array.descr
        if not cnp.PyArray_ISNOTSWAPPED(array) or array.descr.kind not in b"biufc":
            return False
        if size == 0 and ndim == 1 and dtype is FLOAT64:  # np.array([]) says nothing of its type
            dtype = None
        if ndim == 0:
            bucket = self.open(slot, dtype, None, 1)
        else:
            inner = () if ndim == 1 else (<object>array).shape[1:]
            bucket = self.open(slot, dtype, inner, array.shape[0])
        if not cnp.PyArray_IS_C_CONTIGUOUS(array):
            array = cnp.PyArray_GETCONTIGUOUS(array)
        bucket.put(cnp.PyArray_DATA(array), size)
        self.nbytes += size
        return True

    cdef bint put_list(self, Slot slot, object items) except -1:
        cdef int64_t integer
        cdef double real
        cdef uint8_t flag
        dtype = dtype_of_items(items)
        if dtype is OTHER:
            return False
        cdef Bucket bucket = self.open(slot, dtype, (), len(items))
        for item in items:
            if dtype is INT64:
                integer = item
                bucket.put(&integer, 8)
            elif dtype is FLOAT64:
                real = item
                bucket.put(&real, 8)
            elif dtype is BOOL:
                flag = item is True
                bucket.put(&flag, 1)
            else:
                self.nbytes += bucket.put_string(item)
        self.nbytes += 8 * len(items)
        return True

    cdef bint put_plain(self, Slot slot, object value) except -1:
        """Store a value, or return False if it has to be simplified first."""
        cdef int64_t integer
        cdef int64_t scalar[8]
        cdef double real
        cdef uint8_t flag
        cdef int overflow
        cdef cnp.dtype dtype
        kind = type(value)
        if kind is NDARRAY:
            return self.put_array(slot, value)
        if kind is int:
            integer = PyLong_AsLongLongAndOverflow(value, &overflow)
            if overflow:
                return False
            self.open(slot, INT64, None, 1).put(&integer, 8)
        elif isinstance(value, float):
            real = PyFloat_AS_DOUBLE(value)
            self.open(slot, FLOAT64, None, 1).put(&real, 8)
        elif isinstance(value, (str, bytes)):
            text = TEXT if isinstance(value, str) else BYTES
            integer = self.open(slot, text, None, 1).put_string(value)
            self.nbytes += integer
        elif kind is bool:
            flag = value is True
            self.open(slot, BOOL, None, 1).put(&flag, 1)
        elif kind is list or kind is tuple:
            return self.put_list(slot, value)
        elif isinstance(value, GENERIC):
            dtype = PyArray_DescrFromScalar(value)
            if dtype.kind not in b"biufc":
                return False
            PyArray_ScalarAsCtype(value, scalar)
            self.open(slot, dtype, None, 1).put(scalar, dtype.itemsize)
        elif kind is self.deferred:
            self.open(slot, OTHER, None, 1).objects.append(value)
            self.nbytes += value.nbytes
        else:
            return value is None
        return True

    cdef int put(self, object key, object value, int depth) except -1:
        cdef Slot slot
        if not isinstance(value, dict):
            slot = self.slot_for(key)
            if self.put_plain(slot, value):
                return 0
            value = self.simplify(value)
            if not isinstance(value, dict):
                if not self.put_plain(slot, value):
                    raise ValueError(f"cannot store a {type(value).__name__}")
                return 0
        self.key = key
        if depth == 32:
            raise ValueError("structs are nested more than 32 deep")
        for name, child in value.items():
            if not isinstance(name, str) or not isinstance(key, str):
                raise ValueError(f"the names of a struct and its fields must be str, not {name!r}")
            self.put(f"{key}/{name}", child, depth + 1)
        return 0

    cpdef int64_t add_record(self, dict record) except -1:
        """Add a row. Returns the bytes collected so far."""
        for key, value in record.items():
            self.put(key, value, 0)
        self.rows += 1
        self.nbytes += 16
        if self.rows == 1 and self.nbytes >= LARGE_ROW:
            self.make_room(USUAL_BYTES // self.nbytes)
        elif self.rows == 64 and self.nbytes >= LARGE_ROW:
            self.make_room(GATHERED_BYTES // self.nbytes)
        return self.nbytes

    def offer(self, record):
        """Add a row whose values have the types of those before them, or else return False.

        No Python code runs meanwhile, so neither a thread nor a signal handler can come between.
        """
        if self.nbytes >= self.room or type(record) is not dict:
            return False
        cdef bint was_collecting = PyGC_Disable()  # which could run a finalizer
        try:
            for key, value in (<dict>record).items():
                slot = self.slots.get(key) if type(key) is str else None
                if slot is None or (<Slot>slot).latest is None:
                    return False
                if value is not None and (
                    (dtype := plain_dtype(value)) is OTHER or dtype is not (<Slot>slot).latest.dtype
                ):
                    return False
            self.add_record(record)
        finally:
            if was_collecting:
                PyGC_Enable()
        return True

    cdef void make_room(self, int64_t rows) noexcept:
        """Reserve room for so many times what is there. Growing would copy them all once more."""
        for slot in self.slots.values():
            if (<Slot>slot).latest is not None:
                reserve(&(<Slot>slot).latest.data, rows * (<Slot>slot).latest.data.size)

    def add_values(self, key, values):
        """Add a row for each value."""
        for value in values:
            self.put(key, value, 0)
            self.rows += 1

    def take_buffers(self):
        """Start afresh, and return the keys, and their values for the encoder to read in place."""
        cdef Buffers buffers = Buffers.__new__(Buffers)
        cdef Bucket bucket
        cdef Py_ssize_t i
        cdef list keys = list(self.slots)
        buffers.allocate(keys, self.rows, self.slots)
        memset(buffers.columns, 0, len(keys) * sizeof(Values))
        buffers.types = [None] * len(keys)
        for i, slot in enumerate(self.slots.values()):
            if (bucket := (<Slot>slot).latest) is not None:
                buffers.types[i] = bucket.describe(&buffers.columns[i], self.rows)
        self.slots, self.rows, self.nbytes, self.surprised = {}, 0, 0, False
        return keys, buffers

    def take(self):
        """Start afresh, and return for each key its buckets.

        A bucket is its dtype, its inner shape, its rows, their lengths, the values, and the
        objects that they point into. Lists of one length are rows of an array; others are flat.
        """
        slots, self.slots = self.slots, {}
        self.rows = self.nbytes = 0
        self.surprised = False
        return {
            key: [(<Bucket>bucket).result() for bucket in (<Slot>slot).buckets.values()]
            for key, slot in slots.items()
        }
