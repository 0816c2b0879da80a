"""The one allocator. Compiled because buffers must grow while the GIL is released.

Touching fresh pages costs more than encoding into them, so freed blocks are kept for reuse. A
block is freed when the last array that views it dies, which makes reuse safe for every caller.
"""

cimport cython
cimport numpy as cnp
from cpython cimport pythread
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy, memmove

from .wire cimport REUSE_MEMORY

import numpy as np

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        type cls, cnp.dtype descr, int ndim, cnp.npy_intp* dims, cnp.npy_intp* strides,
        void* data, int flags, void* parent,
    )

cdef extern from *:
    """
    #include <stdlib.h>
    #ifdef __linux__
    #include <sys/mman.h>
    #endif

    /* Records are picked at random from large blocks, and small pages would overflow the TLB. */
    static void *allocate_block(size_t size) {
    #ifdef MADV_HUGEPAGE
        void *block;
        if (size >= 4 << 20 && posix_memalign(&block, 2 << 20, size) == 0) {
            madvise(block, size >> 21 << 21, MADV_HUGEPAGE);
            return block;
        }
    #endif
        return malloc(size);
    }

    /* glibc gives back its free pages once they pass twice the largest block that it has freed,
     * counting blocks of under 32 MiB. This one is never touched, so it takes no memory. */
    static void free_large_block(void) {
        void *volatile block = malloc(31 << 20);
        free(block);
    }
    """
    void* allocate_block(size_t size) noexcept nogil
    void free_large_block() noexcept nogil

cdef enum:
    SMALLEST_KEPT = 1 << 15
    LARGEST_KEPT = 1 << 24
    KEPT_BYTES = 48 << 20
    KEPT_BLOCKS = 128

cdef Growable kept[KEPT_BLOCKS]  # oldest first
cdef int kept_count = 0
cdef int64_t kept_bytes = 0
cdef bint keeps_pages = False
# Never waited for, so a fork while another thread holds it costs only the reuse.
cdef pythread.PyThread_type_lock lock = pythread.PyThread_allocate_lock()

BOOL, BYTE, UINT16, INT32, UINT32, INT64 = map(np.dtype, ["?", "u1", "u2", "i4", "u4", "i8"])


cdef int no_memory() except -1 nogil:
    raise MemoryError


cdef Growable take_kept(int index) noexcept nogil:
    global kept_count, kept_bytes
    cdef Growable block = kept[index]
    kept_count -= 1
    kept_bytes -= block.capacity
    memmove(&kept[index], &kept[0] + index + 1, (kept_count - index) * sizeof(Growable))
    return block


cdef Growable new_block(int64_t capacity) noexcept nogil:
    cdef Growable block = Growable(NULL, 0, capacity)
    cdef int i
    if REUSE_MEMORY and SMALLEST_KEPT <= capacity <= LARGEST_KEPT:
        # A little more, so that it fits the next request of about this size, and can be kept.
        block.capacity = min(capacity + capacity // 8, <int64_t>LARGEST_KEPT)
        if pythread.PyThread_acquire_lock(lock, pythread.NOWAIT_LOCK):
            for i in range(kept_count - 1, -1, -1):
                if capacity <= kept[i].capacity <= capacity + capacity // 2:
                    block = take_kept(i)
                    break
            pythread.PyThread_release_lock(lock)
    if block.data == NULL:
        block.data = <uint8_t*>allocate_block(block.capacity)
    return block


cdef void release(Growable* buffer) noexcept nogil:
    global kept_count, kept_bytes
    if (
        REUSE_MEMORY
        and SMALLEST_KEPT <= buffer.capacity <= LARGEST_KEPT
        and pythread.PyThread_acquire_lock(lock, pythread.NOWAIT_LOCK)
    ):
        while kept_count == KEPT_BLOCKS or kept_bytes + buffer.capacity > KEPT_BYTES:
            free(take_kept(0).data)
        kept[kept_count] = buffer[0]
        kept_count += 1
        kept_bytes += buffer.capacity
        pythread.PyThread_release_lock(lock)
    else:
        free(buffer.data)
    buffer[0] = Growable(NULL, 0, 0)


cdef bint grow(Growable* buffer, int64_t extra) noexcept nogil:
    cdef Growable block
    if extra < 0 or extra >> 56:
        return False
    block.capacity = max(buffer.size + extra, 2 * buffer.capacity, 1)
    if buffer.capacity > LARGEST_KEPT:
        block.data = <uint8_t*>realloc(buffer.data, block.capacity)
    else:
        block = new_block(block.capacity)
    if block.data == NULL:
        return False
    block.size = buffer.size
    if buffer.capacity <= LARGEST_KEPT:
        if buffer.size:
            memcpy(block.data, buffer.data, buffer.size)
        release(buffer)
    buffer[0] = block
    return True


@cython.final
cdef class Buffer:
    """Frees its memory when it dies. It is also the base of each array that is made here."""

    def __dealloc__(self):
        release(&self.memory)


cdef object to_array(Growable* buffer, object dtype):
    """Hand the contents over to a new array, and leave the buffer empty."""
    cdef cnp.npy_intp count = buffer.size // (<cnp.dtype?>dtype).itemsize
    if buffer.data == NULL:
        return np.empty(0, dtype)
    cdef Buffer base = Buffer.__new__(Buffer)
    base.memory = buffer[0]
    buffer[0] = Growable(NULL, 0, 0)
    Py_INCREF(dtype)  # the call takes this reference
    array = PyArray_NewFromDescr(
        cnp.ndarray, dtype, 1, &count, NULL, base.memory.data, cnp.NPY_ARRAY_CARRAY, NULL
    )
    cnp.set_array_base(array, base)
    return array


cdef object empty(int64_t count, object dtype):
    cdef Growable buffer = Growable(NULL, 0, 0)
    cdef int64_t size = count * (<cnp.dtype?>dtype).itemsize
    if not grow(&buffer, size):
        raise MemoryError(f"cannot allocate {size} bytes")
    buffer.size = size
    return to_array(&buffer, dtype)


cdef object new_array(int64_t count, object dtype):
    """Allocate an array that owns its memory, as one that users keep should."""
    cdef cnp.npy_intp length = count
    Py_INCREF(dtype)
    return PyArray_NewFromDescr(cnp.ndarray, dtype, 1, &length, NULL, NULL, 0, NULL)


cdef object output(int64_t size, object allocate):
    """Allocate bytes by `allocate(size)`, or from here if that is None."""
    if allocate is None:
        return empty(size, BYTE)
    array = allocate(size)
    if array is None or not cnp.PyArray_ISWRITEABLE(<cnp.ndarray?>array):
        raise ValueError("the output must be a writable array")
    return array


cdef bytes large_bytes(int64_t size):
    """Make bytes to be filled in, such as a frame, whose pages the next batch will use again."""
    global keeps_pages
    if not keeps_pages:
        keeps_pages = True
        free_large_block()
    return PyBytes_FromStringAndSize(NULL, size)


cdef void* data_of(object array, int64_t itemsize, int64_t count) except? NULL:
    """Return the memory of a contiguous array, checked to hold `count` items of this size."""
    cdef cnp.ndarray checked = <cnp.ndarray?>array
    if (
        array is None
        or not cnp.PyArray_ISCARRAY_RO(checked)
        or cnp.PyArray_ITEMSIZE(checked) != itemsize
        or cnp.PyArray_SIZE(checked) != count
    ):
        raise ValueError(f"expected {count} contiguous items of {itemsize} bytes")
    return cnp.PyArray_DATA(checked)


def allocate(int64_t size):
    """Allocate an uninitialised uint8 array."""
    return empty(size, BYTE)
