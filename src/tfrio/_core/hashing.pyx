"""Hash strings and integers to bins, as Keras's Hashing layer does.

Compiled because it reads every byte. Strings are spans, so they are hashed where they lie in the
records, and the GIL is free meanwhile.
"""

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcmp

from .fingerprint cimport decimal_text, fingerprint64, siphash
from .memory cimport data_of
from .wire cimport Span


@cython.final
cdef class Hasher:
    """FarmHash, or SipHash with a `salt` of two keys. Threads can share it.

    A `mask` has bin 0 to itself, unless there is only one bin. An integer is hashed, and compared
    with the mask, as its decimal text.
    """

    cdef uint64_t bins, k0, k1
    cdef bint salted
    cdef bytes mask_owner
    cdef Span mask  # of size -1 if there is none
    cdef int64_t first

    def __cinit__(self, int64_t bins, bytes mask, salt):
        if bins < 1:
            raise ValueError(f"bins must be at least 1, not {bins}")
        self.mask_owner = mask
        self.first = mask is not None and bins > 1
        self.mask = Span(<const uint8_t*>mask, len(mask)) if self.first else Span(NULL, -1)
        self.bins = bins - self.first
        self.salted = salt is not None
        if self.salted:
            self.k0, self.k1 = salt

    cdef inline int64_t bin_of(self, const uint8_t* text, int64_t size) noexcept nogil:
        if size == self.mask.size and (size == 0 or memcmp(text, self.mask.start, size) == 0):
            return 0
        if self.salted:
            return self.first + siphash(text, size, self.k0, self.k1) % self.bins
        return self.first + fingerprint64(text, size) % self.bins

    def strings(self, spans, int64_t[::1] out not None):
        """Fill `out` with the bin of each string."""
        cdef const Span* strings = <const Span*>data_of(spans, sizeof(Span), out.shape[0])
        cdef Py_ssize_t i
        with nogil:
            for i in range(out.shape[0]):
                out[i] = self.bin_of(strings[i].start, strings[i].size)

    def integers(self, values, int64_t[::1] out not None):
        """Fill `out` with the bin of each int64."""
        cdef const int64_t* numbers = <const int64_t*>data_of(values, 8, out.shape[0])
        cdef uint8_t digits[20]
        cdef Py_ssize_t i
        cdef size_t start
        with nogil:
            for i in range(out.shape[0]):
                start = decimal_text(numbers[i], digits)
                out[i] = self.bin_of(&digits[start], 20 - start)
