/* UTF-8 validation. vectors.h has the contract.
 *
 * The vector loops judge each byte by the three before it. It must be a continuation exactly when
 * one of those calls for it; C0, C1 and F5 to FF never occur; and the byte after E0, ED, F0 or F4
 * has a narrower range, which rules out overlong forms, surrogates and values past U+10FFFF. */
#pragma once

#include "lanes.h"

/* The first place from `i` on that is not ASCII, or `size`. */
static inline int64_t skip_ascii(const uint8_t *data, int64_t i, int64_t size) {
    while (i + 8 <= size && !(load64(data + i) & 0x8080808080808080)) i += 8;
    while (i < size && data[i] < 0x80) i++;
    return i;
}

static int is_utf8_portable(const uint8_t *data, int64_t size, int *is_ascii) {
    int64_t i = skip_ascii(data, 0, size);
    *is_ascii = i == size;
    while (i < size) {
        unsigned first = data[i++];
        int extra = 1 + (first >= 0xe0) + (first >= 0xf0);
        if (first < 0xc2 || first > 0xf4 || extra > size - i) return 0;
        if (data[i] < (first == 0xe0 ? 0xa0 : first == 0xf0 ? 0x90 : 0x80)) return 0;
        if (data[i] > (first == 0xed ? 0x9f : first == 0xf4 ? 0x8f : 0xbf)) return 0;
        while (extra--)
            if (data[i++] >> 6 != 2) return 0;
        if (i < size && data[i] < 0x80) i = skip_ascii(data, i, size);
    }
    return 1;
}

#ifdef LANES
/* Whether `size` bytes, a multiple of 64, are good. Reads the three bytes before them too. */
typedef int Utf8Blocks(const uint8_t *at, int64_t size);

LANES_TARGET static int utf8_blocks_lanes(const uint8_t *at, int64_t size) {
    Vector bad = all8(0);
    for (; size; at += 32, size -= 32) {
        Vector v = load_vector(at), before = load_vector(at - 1);
        Vector due = or_bits(excess8(load_vector(at - 2), all8(0xdf)), excess8(load_vector(at - 3), all8(0xef)));
        Vector not_due = equal8(or_bits(due, excess8(before, all8(0xbf))), all8(0));
        Vector misplaced = equal8(not_due, greater8(all8(0xc0), v));
        Vector never = or_bits(excess8(v, all8(0xf4)), equal8(or_bits(v, all8(1)), all8(0xc1)));
        /* The first bytes that this one must not follow. */
        Vector three = or_bits(all8(0xe0), and_bits(greater8(v, all8(0x9f)), all8(0x0d)));
        Vector four = or_bits(all8(0xf0), and_bits(greater8(v, all8(0x8f)), all8(0x04)));
        Vector out_of_range = or_bits(equal8(before, three), equal8(before, four));
        bad = or_bits(bad, or_bits(or_bits(misplaced, never), out_of_range));
    }
    return !any_bits(bad, all8(255));
}

LANES_INLINE int is_utf8_in_blocks(const uint8_t *data, int64_t size, int *is_ascii, Utf8Blocks *good) {
    int64_t i = 0;
    while (i + 64 <= size && !any_bits(or_bits(load_vector(data + i), load_vector(data + i + 32)), all8(0x80)))
        i += 64;
    i = skip_ascii(data, i, size);
    if (size - i < 16) return is_utf8_portable(data + i, size - i, is_ascii);
    *is_ascii = 0;
    data += i, size -= i;
    /* The first and last blocks are copied between zeros, which expose a character cut short. */
    uint8_t first[3 + 64] = {0}, last[3 + 64] = {0};
    memcpy(first + 3, data, size < 64 ? size : 64);
    if (size < 64) return good(first + 3, 64);
    int64_t whole = size / 64 * 64;
    memcpy(last, data + whole - 3, size - whole + 3);
    return good(data + 64, whole - 64) && good(first + 3, 64) && good(last + 3, 64);
}

LANES_TARGET static int is_utf8_lanes(const uint8_t *data, int64_t size, int *is_ascii) {
    return is_utf8_in_blocks(data, size, is_ascii, utf8_blocks_lanes);
}
#endif

#ifdef X86_64
AVX512_TARGET static int utf8_blocks_avx512(const uint8_t *at, int64_t size) {
#define ALL(byte) _mm512_set1_epi8((char)(byte))
    uint64_t bad = 0;
    for (; size; at += 64, size -= 64) {
        __m512i v = _mm512_loadu_si512(at), before = _mm512_loadu_si512(at - 1);
        __m512i due = _mm512_or_si512(
            _mm512_subs_epu8(_mm512_loadu_si512(at - 2), ALL(0xdf)),
            _mm512_subs_epu8(_mm512_loadu_si512(at - 3), ALL(0xef))
        );
        due = _mm512_or_si512(due, _mm512_subs_epu8(before, ALL(0xbf)));
        __m512i three = _mm512_mask_blend_epi8(_mm512_cmpgt_epi8_mask(v, ALL(0x9f)), ALL(0xe0), ALL(0xed));
        __m512i four = _mm512_mask_blend_epi8(_mm512_cmpgt_epi8_mask(v, ALL(0x8f)), ALL(0xf0), ALL(0xf4));
        bad |= _mm512_test_epi8_mask(due, due) ^ _mm512_cmpgt_epi8_mask(ALL(0xc0), v);
        bad |= _mm512_cmpgt_epu8_mask(v, ALL(0xf4));
        bad |= _mm512_cmpeq_epi8_mask(_mm512_or_si512(v, ALL(1)), ALL(0xc1));
        bad |= _mm512_cmpeq_epi8_mask(before, three) | _mm512_cmpeq_epi8_mask(before, four);
    }
    return !bad;
#undef ALL
}

AVX512_TARGET static int is_utf8_avx512(const uint8_t *data, int64_t size, int *is_ascii) {
    return is_utf8_in_blocks(data, size, is_ascii, utf8_blocks_avx512);
}
#endif
