# The two hashes with which Keras picks the bucket of an unknown token. They are not Python
# because the tokenizer calls them for each such token, without the GIL.
# Neither reads outside s[0:n].

from libc.stdint cimport int64_t, uint8_t, uint64_t

from .wire cimport load32, load64


cdef extern from *:  # an enum cannot hold 64 bits
    const uint64_t K0 "0xc3a5c85c97cb3127ULL"
    const uint64_t K1 "0xb492b66fbe98f273ULL"
    const uint64_t K2 "0x9ae16a3b2f90404fULL"


cdef inline uint64_t _right(uint64_t x, int bits) noexcept nogil:
    return x >> bits | x << (64 - bits)


cdef inline uint64_t _fold(uint64_t x) noexcept nogil:
    return x ^ x >> 47


cdef inline uint64_t _mix(uint64_t u, uint64_t v, uint64_t m) noexcept nogil:
    return _fold((v ^ _fold((u ^ v) * m)) * m) * m


cdef inline void _absorb(uint64_t* pair, const uint8_t* s, uint64_t a, uint64_t b) noexcept nogil:
    """Reduce 32 bytes and two seeds to a pair of words."""
    cdef uint64_t first = a + load64(s), last = load64(s + 24)
    cdef uint64_t total = first + load64(s + 8) + load64(s + 16)
    pair[0] = total + last
    pair[1] = _right(b + first + last, 21) + _right(total, 44) + first


cdef inline uint64_t _farm_long(const uint8_t* s, size_t n) noexcept nogil:
    cdef uint64_t x = 81 * K2 + load64(s), y = 81 * K1 + 113
    cdef uint64_t z = _fold(y * K2 + 113) * K2, m = K1, weight = 1
    cdef uint64_t v[2]
    cdef uint64_t w[2]
    cdef size_t block, whole = (n - 1) // 64
    cdef const uint8_t* p
    v[0] = v[1] = w[0] = w[1] = 0
    for block in range(whole + 1):
        p = s + 64 * block
        if block == whole:
            # The last round takes the final 64 bytes, overlapping the round before.
            p = s + n - 64
            m = K1 + 2 * (z & 255)
            weight = 9
            w[0] += (n - 1) & 63
            v[0] += w[0]
            w[0] += v[0]
        x = (_right(x + y + v[0] + load64(p + 8), 37) * m) ^ (w[1] * weight)
        y = _right(y + v[1] + load64(p + 48), 42) * m + v[0] * weight + load64(p + 40)
        z = _right(z + w[0], 33) * m
        _absorb(v, p, v[1] * m, x + w[0])
        _absorb(w, p + 32, z + w[1], y + load64(p + 16))
        x, z = z, x
    return _mix(_mix(v[0], w[0], m) + _fold(y) * K0 + z, _mix(v[1], w[1], m) + x, m)


cdef inline uint64_t fingerprint64(const uint8_t* s, size_t n) noexcept nogil:
    """FarmHash Fingerprint64."""
    cdef uint64_t m = K2 + 2 * <uint64_t>n, a, b, c, d, y, z
    if n == 0:
        return K2
    if n < 4:
        a = s[0] + (<uint64_t>s[n // 2] << 8)
        b = n + (<uint64_t>s[n - 1] << 2)
        return _fold((a * K2) ^ (b * K0)) * K2
    if n < 8:
        return _mix(n + (<uint64_t>load32(s) << 3), load32(s + n - 4), m)
    if n <= 16:
        a = load64(s) + K2
        b = load64(s + n - 8)
        return _mix(_right(b, 37) * m + a, (_right(a, 25) + b) * m, m)
    if n > 64:
        return _farm_long(s, n)
    a = load64(s) * (K1 if n <= 32 else K2)
    b = load64(s + 8)
    c = load64(s + n - 8) * m
    y = _right(a + b, 43) + _right(c, 30) + load64(s + n - 16) * K2
    z = _mix(y, a + _right(b + K2, 18) + c, m)
    if n <= 32:
        return z
    b = load64(s + 16) * m
    c = load64(s + 24)
    d = (y + load64(s + n - 32)) * m
    y = _right(b + c, 43) + _right(d, 30) + (z + load64(s + n - 24)) * m
    return _mix(y, b + _right(c + a, 18) + d, m)


cdef inline void _sip_rounds(uint64_t* v, int rounds) noexcept nogil:
    for _ in range(rounds):
        v[0] += v[1]
        v[2] += v[3]
        v[1] = _right(v[1], 64 - 13) ^ v[0]
        v[3] = _right(v[3], 64 - 16) ^ v[2]
        v[0] = _right(v[0], 32) + v[3]
        v[2] += v[1]
        v[1] = _right(v[1], 64 - 17) ^ v[2]
        v[3] = _right(v[3], 64 - 21) ^ v[0]
        v[2] = _right(v[2], 32)


cdef inline uint64_t siphash(const uint8_t* s, size_t n, uint64_t k0, uint64_t k1) noexcept nogil:
    """SipHash-2-4."""
    cdef uint64_t v[4]
    cdef uint64_t word
    cdef size_t block, i
    v[0] = k0 ^ 0x736f6d6570736575ULL
    v[1] = k1 ^ 0x646f72616e646f6dULL
    v[2] = k0 ^ 0x6c7967656e657261ULL
    v[3] = k1 ^ 0x7465646279746573ULL
    for block in range(n // 8 + 1):
        if block < n // 8:
            word = load64(s + 8 * block)
        else:
            word = <uint64_t>n << 56
            for i in range(n % 8):
                word |= <uint64_t>s[8 * block + i] << (8 * i)
        v[3] ^= word
        _sip_rounds(v, 2)
        v[0] ^= word
    v[2] ^= 255
    _sip_rounds(v, 4)
    return v[0] ^ v[1] ^ v[2] ^ v[3]


cdef inline size_t decimal_text(int64_t value, uint8_t* text) noexcept nogil:
    """Write the value in decimal at the end of 20 bytes, and return where it starts."""
    cdef uint64_t rest = 0 - <uint64_t>value if value < 0 else <uint64_t>value
    cdef size_t at = 20
    while rest or at == 20:
        at -= 1
        text[at] = 48 + rest % 10
        rest //= 10
    if value < 0:
        at -= 1
        text[at] = 45
    return at
