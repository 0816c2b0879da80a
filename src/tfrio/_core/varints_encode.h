/* Integers to packed varints, and their size. vectors.h has the contracts.
 *
 * The vector loops spread each value's bits seven to a byte, mark the bytes that continue, and
 * drop the unused ones. A group whose values are all from 0 to 2 ^ 28 - 1 is "short", and uses
 * 32-bit lanes. */
#pragma once

#include "lanes.h"

#define INTEGERS const uint8_t *at, int64_t count, int width, int is_signed

/* Compiles a loop once for each type. The first arguments are the loop's own. */
#define BY_TYPE(loop, ...)                                                        \
    (width == 8   ? loop(__VA_ARGS__, 8, 1)                                       \
     : width == 4 ? (is_signed ? loop(__VA_ARGS__, 4, 1) : loop(__VA_ARGS__, 4, 0)) \
     : width == 2 ? (is_signed ? loop(__VA_ARGS__, 2, 1) : loop(__VA_ARGS__, 2, 0)) \
                  : (is_signed ? loop(__VA_ARGS__, 1, 1) : loop(__VA_ARGS__, 1, 0)))

ALWAYS_INLINE uint64_t load_integer(const uint8_t *at, int width, int is_signed) {
    uint16_t two;
    if (width == 8) return load64(at);
    if (width == 4) return is_signed ? (uint64_t)(int32_t)load32(at) : load32(at);
    if (width == 1) return is_signed ? (uint64_t)(int8_t)*at : *at;
    memcpy(&two, at, 2);
    return is_signed ? (uint64_t)(int16_t)two : two;
}

ALWAYS_INLINE int64_t size_of_varint(uint64_t value) { return (top_bit(value | 1) * 9 + 73) >> 6; }

/* Writes a value whose size is known, with no branch on it. Stores ten bytes. */
ALWAYS_INLINE void store_varint(uint8_t *out, uint64_t value, int64_t size) {
    static const uint64_t continued[11] = {
        0, 0, 0x80, 0x8080, 0x808080, 0x80808080, 0x8080808080, 0x808080808080, 0x80808080808080,
        0x8080808080808080, 0x8080808080808080,
    };
    uint64_t v = (value & 0xfffffff) | (value << 4 & 0x0fffffff00000000);
    v += 3 * (v & 0x0fffc0000fffc000);
    v += v & 0x3f803f803f803f80;
    store64(out, v | continued[size]);
    out[8] = (uint8_t)(value >> 56);
    out[9] = 1;
}

ALWAYS_INLINE int64_t size_one_by_one(INTEGERS) {
    int64_t size = 0;
    for (; count; count--, at += width) size += size_of_varint(load_integer(at, width, is_signed));
    return size;
}

ALWAYS_INLINE int encode_one_by_one(uint8_t *out, const uint8_t *end, INTEGERS) {
    for (; count; count--, at += width) {
        uint64_t value = load_integer(at, width, is_signed);
        if (out >= end) return 0;
        if (value >> 21) {
            store_varint(out, value, size_of_varint(value));
            out += size_of_varint(value);
            continue;
        }
        uint64_t second = (value + 0x1fff80) >> 21, third = (value + 0x1fc000) >> 21;
        value += value & 0x1fff80;
        value += value & 0x3f8000;
        store32(out, (uint32_t)(value | second << 7 | third << 15));
        out += 1 + second + third;
    }
    return out == end;
}

/* Counting bits is slow on some processors, and most values take at most three bytes. */
ALWAYS_INLINE int64_t size_if_small(INTEGERS) {
    uint64_t bits = 0, size = count;
    for (int64_t i = 0; i < count; i++) {
        uint64_t value = load_integer(at + i * width, width, is_signed);
        bits |= value;
        size += ((value + 0x1fff80) >> 21) + ((value + 0x1fc000) >> 21);
    }
    return bits >> 21 ? size_one_by_one(at, count, width, is_signed) : (int64_t)size;
}

static int64_t varints_size_portable(INTEGERS) { return BY_TYPE(size_if_small, at, count); }

static int encode_varints_portable(uint8_t *out, const uint8_t *end, INTEGERS) {
    return BY_TYPE(encode_one_by_one, out, end, at, count);
}

#ifdef LANES
/* For four short values, the shuffle that packs their bytes, and the number of those. Bit i of the
 * index says that value i takes an even number of bytes, and bit 4 + i that it takes over two. */
static ALIGNED(64) uint8_t varint_packs[256][16];
static uint8_t varint_pack_sizes[256];

static void prepare_varint_encoding(void) {
    for (int index = 0; index < 256; index++) {
        uint8_t size = 0;
        for (int i = 0; i < 4; i++)
            for (int byte = 0; byte <= (index >> i & 1) + 2 * (index >> (4 + i) & 1); byte++)
                varint_packs[index][size++] = (uint8_t)(4 * i + byte);
        varint_pack_sizes[index] = size;
    }
}

/* Eight values. The compiler computes only the form that a branch uses. */
typedef struct {
    int is_short;
    Vector narrow, wide[2];
} VarintGroup;

LANES_INLINE VarintGroup load_group(const uint8_t *at, int width, int is_signed) {
    VarintGroup group;
    if (width == 8) {
        group.wide[0] = load_vector(at), group.wide[1] = load_vector(at + 32);
        group.narrow = narrow64(group.wide[0], group.wide[1]);
        group.is_short = !any_bits(or_bits(group.wide[0], group.wide[1]), all64(~0ull << 28));
    } else {
        group.narrow = load_as32(at, width, is_signed);
        group.wide[0] = widen32(low_half(group.narrow), is_signed);
        group.wide[1] = widen32(high_half(group.narrow), is_signed);
        group.is_short = (width < 4 && !is_signed) || !any_bits(group.narrow, all32(~0u << 28));
    }
    return group;
}

/* Each 32-bit lane's 28 bits, seven to a byte. */
LANES_INLINE Vector split_digits32(Vector v) {
    v = or_bits(and_bits(v, all32(0x3fff)), and_bits(left64(v, 2), all32(0x3fff0000)));
    return add32(v, and_bits(v, all32(0x3f803f80)));
}

/* The first eight bytes of each 64-bit lane's varint. */
LANES_INLINE Vector varint_heads(Vector v) {
    Vector upper = and_bits(left64(v, 4), all64(0x0fffffff00000000));
    Vector digits = split_digits32(or_bits(and_bits(v, all64(0xfffffff)), upper));
    /* A byte continues if any after it is not zero. */
    Vector later = or_bits(right64(digits, 8), and_bits(v, all64(0xffull << 56)));
    later = or_bits(later, right64(later, 8));
    later = or_bits(later, right64(later, 16));
    later = or_bits(later, right64(later, 32));
    return or_bits(digits, clear_bits(all8(0x80), equal8(later, all8(0))));
}

LANES_INLINE int64_t size_in_lanes(INTEGERS) {
    int64_t size = 0;
    while (count >= 8) {
        /* Each lane counts down from zero, for few enough rounds that it cannot overflow. */
        int64_t groups = count / 8 < 1 << 20 ? count / 8 : 1 << 20;
        Vector extra = all8(0);
        int32_t lanes[8];
        for (int64_t i = 0; i < groups; i++, at += 8 * width) {
            VarintGroup group = load_group(at, width, is_signed);
            if (group.is_short) {
                Vector v = group.narrow;
                Vector two = add32(greater32(v, all32(0x7f)), greater32(v, all32(0x3fff)));
                extra = add32(extra, add32(two, greater32(v, all32(0x1fffff))));
                continue;
            }
            for (int j = 0; j < 2; j++) {
                Vector v = group.wide[j];
                size += count_bits(signs(varint_heads(v))) + count_bits(signs(v) & 0x80808080);
            }
        }
        store_vector((uint8_t *)lanes, extra);
        for (int i = 0; i < 8; i++) size += groups - lanes[i];
        count -= 8 * groups;
    }
    return size + size_one_by_one(at, count, width, is_signed);
}

LANES_INLINE int encode_in_lanes(uint8_t *out, const uint8_t *end, INTEGERS) {
#define PUT(half, size) do { if (out >= end) return 0; store_half(out, half); out += size; } while (0)
    for (; count >= 8; count -= 8, at += 8 * width) {
        VarintGroup group = load_group(at, width, is_signed);
        if (group.is_short) {
            Vector v = group.narrow, second = greater32(v, all32(0x7f));
            Vector third = greater32(v, all32(0x3fff)), fourth = greater32(v, all32(0x1fffff));
            uint32_t indices = truths32(xor_bits(xor_bits(second, third), fourth), third);
            uint32_t low = indices & 255, high = indices >> 16;
            v = or_bits(split_digits32(v), and_bits(second, all32(0x80)));
            v = or_bits(v, or_bits(and_bits(third, all32(0x8000)), and_bits(fourth, all32(0x800000))));
            v = shuffle(v, halves(load_half(varint_packs[low]), load_half(varint_packs[high])));
            PUT(low_half(v), varint_pack_sizes[low]);
            PUT(high_half(v), varint_pack_sizes[high]);
            continue;
        }
        for (int i = 0; i < 2; i++) {
            Vector heads = varint_heads(group.wide[i]);
            Vector tails = or_bits(right64(group.wide[i], 56), all64(0x100));
            Vector odd = firsts64(heads, tails), even = seconds64(heads, tails);
            uint32_t odd_more = signs(odd), even_more = signs(even);
            PUT(low_half(odd), 1 + count_bits(odd_more & 0xffff));
            PUT(low_half(even), 1 + count_bits(even_more & 0xffff));
            PUT(high_half(odd), 1 + count_bits(odd_more >> 16));
            PUT(high_half(even), 1 + count_bits(even_more >> 16));
        }
    }
    return encode_one_by_one(out, end, at, count, width, is_signed);
#undef PUT
}

LANES_TARGET static int64_t varints_size_lanes(INTEGERS) { return BY_TYPE(size_in_lanes, at, count); }

LANES_TARGET static int encode_varints_lanes(uint8_t *out, const uint8_t *end, INTEGERS) {
    return BY_TYPE(encode_in_lanes, out, end, at, count);
}
#endif

#ifdef X86_64
/* Sixteen values, with zeros for those past `count`. */
typedef struct {
    int is_short;
    __m512i narrow, wide[2];
} VarintGroup512;

/* A mask of the first `count` bytes of a vector: none if it is negative, and at most all. */
static inline uint64_t first_bytes(int64_t count) {
    return count >= 64 ? ~0ull : count > 0 ? (1ull << count) - 1 : 0;
}

AVX512_INLINE VarintGroup512 load_group512(INTEGERS) {
    VarintGroup512 group;
    __m512i v = _mm512_maskz_loadu_epi8(first_bytes((count < 16 ? count : 16) * width), at);
    if (width == 8) {
        const __m512i evens = _mm512_set_epi32(30, 28, 26, 24, 22, 20, 18, 16, 14, 12, 10, 8, 6, 4, 2, 0);
        __m512i next = count > 8 ? _mm512_maskz_loadu_epi8(first_bytes(8 * count - 64), at + 64)
                                 : _mm512_setzero_si512();
        group.wide[0] = v, group.wide[1] = next;
        group.narrow = _mm512_permutex2var_epi32(v, evens, next);
        group.is_short = !_mm512_test_epi64_mask(_mm512_or_si512(v, next), _mm512_set1_epi64(-(1 << 28)));
        return group;
    }
    __m128i bytes = _mm512_castsi512_si128(v);
    __m256i pairs = _mm512_castsi512_si256(v);
    if (width == 1) v = is_signed ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes);
    if (width == 2) v = is_signed ? _mm512_cvtepi16_epi32(pairs) : _mm512_cvtepu16_epi32(pairs);
    for (int i = 0; i < 2; i++) {
        __m256i half = i ? _mm512_extracti64x4_epi64(v, 1) : _mm512_castsi512_si256(v);
        group.wide[i] = is_signed ? _mm512_cvtepi32_epi64(half) : _mm512_cvtepu32_epi64(half);
    }
    group.narrow = v;
    group.is_short = !_mm512_test_epi32_mask(v, _mm512_set1_epi32(-(1 << 28)));
    return group;
}

/* Seven bits from each of the places that the bytes of `places` give, in each 64-bit lane. */
AVX512_INLINE __m512i digits512(__m512i v, int64_t places) {
    v = _mm512_multishift_epi64_epi8(_mm512_set1_epi64(places), v);
    return _mm512_and_si512(v, _mm512_set1_epi8(127));
}

/* `digits`, with the top bit set wherever `later` is not zero. */
AVX512_INLINE __m512i continued512(__m512i digits, __m512i later) {
    __m512i marks = _mm512_adds_epu8(later, _mm512_set1_epi8(127));
    return _mm512_or_si512(digits, _mm512_andnot_si512(_mm512_set1_epi8(127), marks));
}

AVX512_INLINE __m512i short_varints512(__m512i v) {
    __m512i digits = digits512(v, 0x352e2720150e0700), later = _mm512_srli_epi32(digits, 8);
    later = _mm512_or_si512(later, _mm512_srli_epi32(later, 8));
    return continued512(digits, _mm512_or_si512(later, _mm512_srli_epi32(later, 16)));
}

AVX512_INLINE __m512i varint_heads512(__m512i v) {
    __m512i digits = digits512(v, 0x312a231c150e0700);
    __m512i later = _mm512_slli_epi64(_mm512_srli_epi64(v, 56), 56);
    later = _mm512_or_si512(later, _mm512_srli_epi64(digits, 8));
    later = _mm512_or_si512(later, _mm512_srli_epi64(later, 8));
    later = _mm512_or_si512(later, _mm512_srli_epi64(later, 16));
    return continued512(digits, _mm512_or_si512(later, _mm512_srli_epi64(later, 32)));
}

AVX512_INLINE int64_t size_in_avx512(INTEGERS) {
    int64_t size = count;
    for (int64_t done = 0; done < count; done += 16) {
        VarintGroup512 group = load_group512(at + done * width, count - done, width, is_signed);
        if (group.is_short) {
            size += count_bits(_mm512_movepi8_mask(short_varints512(group.narrow)));
            continue;
        }
        for (int i = 0; i < 2; i++) {
            size += count_bits(_mm512_movepi8_mask(varint_heads512(group.wide[i])));
            size += count_bits(_mm512_movepi8_mask(group.wide[i]) & 0x8080808080808080);
        }
    }
    return size;
}

/* Writes the varints that start at the bytes in `starts`. False if they would pass `end`. */
AVX512_INLINE int put_lanes512(uint8_t **out, const uint8_t *end, __m512i v, uint64_t starts) {
    uint64_t used = starts | (uint64_t)_mm512_movepi8_mask(v) << 1;
    int size = count_bits(used);
    if (size > end - *out) return 0;
    v = _mm512_maskz_compress_epi8(used, v);
    if (end - *out >= 64) _mm512_storeu_si512(*out, v);
    else _mm512_mask_storeu_epi8(*out, first_bytes(size), v);
    *out += size;
    return 1;
}

AVX512_INLINE int encode_in_avx512(uint8_t *out, const uint8_t *end, INTEGERS) {
    for (int64_t done = 0; done < count; done += 16) {
        int64_t left = count - done;
        VarintGroup512 group = load_group512(at + done * width, left, width, is_signed);
        if (group.is_short) {
            uint64_t starts = 0x1111111111111111 & first_bytes(4 * left);
            if (!put_lanes512(&out, end, short_varints512(group.narrow), starts)) return 0;
            continue;
        }
        for (int i = 0; i < 2; i++) {
            __m512i heads = varint_heads512(group.wide[i]);
            __m512i tails = _mm512_or_si512(_mm512_srli_epi64(group.wide[i], 56), _mm512_set1_epi64(0x100));
            for (int j = 0; j < 2; j++, left -= 4) {
                __m512i order = _mm512_set_epi64(11, 3, 10, 2, 9, 1, 8, 0);
                order = _mm512_add_epi64(order, _mm512_set1_epi64(4 * j));
                __m512i v = _mm512_permutex2var_epi64(heads, order, tails);
                if (!put_lanes512(&out, end, v, 0x0001000100010001 & first_bytes(16 * left))) return 0;
            }
        }
    }
    return out == end;
}

AVX512_TARGET static int64_t varints_size_avx512(INTEGERS) { return BY_TYPE(size_in_avx512, at, count); }

AVX512_TARGET static int encode_varints_avx512(uint8_t *out, const uint8_t *end, INTEGERS) {
    return BY_TYPE(encode_in_avx512, out, end, at, count);
}
#endif
