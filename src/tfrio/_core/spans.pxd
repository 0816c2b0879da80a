from .wire cimport Span


cdef object to_object(Span span, bint text)
