/* Packed varints to integers. vectors.h has the contract.
 *
 * The vector loops take 64 bytes at a time, from the start of a value. The bytes' top bits say
 * where the values start. Each value's bytes are gathered into a lane, those after its last are
 * cleared, and the rest are joined. A block whose values all take at most four bytes is "short",
 * and uses 32-bit lanes. */
#pragma once

#include "lanes.h"

#define DECODE_PARAMETERS \
    const uint8_t *at, const uint8_t *end, uint8_t *out, int width, int64_t low, int64_t high

/* Compiles a loop once for each width. */
#define DECODE_BY_WIDTH(loop)                             \
    (width == 4   ? loop(at, end, out, 4, low, high)      \
     : width == 8 ? loop(at, end, out, 8, low, high)      \
     : width == 2 ? loop(at, end, out, 2, low, high)      \
                  : loop(at, end, out, 1, low, high))

/* Lengths are unpredictable, so this loop does not branch on them. */
static int64_t decode_varints_portable(DECODE_PARAMETERS) {
    uint64_t value = 0, shift = 0, shifts = 0, outside = 0, span = (uint64_t)high - (uint64_t)low;
    int64_t count = 0;
    if (at == end) return 0;
    if (end[-1] > 127 || low > high) return -1;
    while (at != end) {
        uint64_t byte = *at++, more = 0 - (byte >> 7);
        shifts |= shift;
        value |= (byte & 127) << (shift & 63);
        store64(out + count * width, value);
        outside |= ~more & (value - (uint64_t)low > span);
        count += 1 + (int64_t)more;
        value &= more;
        shift = (shift + 7) & more;
    }
    return shifts > 63 || outside ? -1 : count;
}

#ifdef LANES
typedef struct {
    uint64_t starts; /* a bit for the first byte of each whole value */
    int size;        /* the bytes of those values; 0 if one takes more than ten */
    int is_short;
} VarintBlock;

/* `more` has the top bits of a block's bytes, and `present` says which of them exist. */
LANES_INLINE VarintBlock varint_block(uint64_t more, uint64_t present) {
    VarintBlock block = {0, 0, 0};
    uint64_t twos = more & more >> 1, fours = twos & twos >> 2, stops = ~more & present;
    if (fours && fours & fours >> 4 & twos >> 8) return block;
    unsigned last = top_bit(stops);
    block.starts = (stops ^ 1ull << last) << 1 | 1;
    block.size = last + 1;
    block.is_short = !fours;
    return block;
}

/* For each set of starts among eight bytes, the four bytes from each start. Spare lanes repeat
 * the first, which keeps them in range. */
static ALIGNED(64) uint8_t varint_gathers[256][32];
/* From place n on, the shuffle that drops a half's first n bytes. */
static uint8_t varint_slides[96];

static void prepare_varint_decoding(void) {
    for (int i = 0; i < 96; i++) varint_slides[i] = i < 16 ? i : 0x80;
    for (unsigned starts = 1; starts < 256; starts++)
        for (unsigned lane = 0, left = starts; lane < 8; lane++, left &= left - 1)
            store32(
                varint_gathers[starts] + 4 * lane,
                0x03020100 + 0x01010101 * low_bit(left ? left : starts)
            );
}

/* The 16 bytes from `at + offset`, with zeros for those past the end. The 16 bytes before the end
 * must be readable. */
LANES_INLINE Half window(const uint8_t *at, int64_t offset, int64_t size, int near_end) {
    if (!near_end) return load_half(at + offset);
    int64_t from = offset < size - 16 ? offset : size - 16;
    return shuffle_half(load_half(at + from), load_half(varint_slides + (offset - from)));
}

/* Stores eight lanes that are not negative, or that are cut short, as integers of `width` bytes. */
LANES_INLINE void store_from32(uint8_t *out, Vector v, int width) {
    if (width == 8) {
        store_vector(out, widen32(low_half(v), 0));
        store_vector(out + 32, widen32(high_half(v), 0));
    } else if (width == 4) {
        store_vector(out, v);
    } else {
        v = shuffle(v, all64(width == 2 ? 0x0d0c090805040100 : 0x0c080400));
        store_half(out, low_half(v));
        store_half(out + 4 * width, high_half(v));
    }
}

/* The values in four windows, in 64-bit lanes. */
LANES_INLINE Vector long_values(Half first, Half second, Half third, Half fourth) {
    Vector odd = halves(first, third), even = halves(second, fourth);
    Vector head = firsts64(odd, even), tail = seconds64(odd, even);
    /* The carry runs through the bytes that continue, and stops in the last. */
    Vector after = add64(or_bits(head, all8(127)), all64(1));
    Vector parts = join_digits32(clear_bits(and_bits(head, all8(127)), after));
    Vector upper = clear_bits(parts, all64(0xffffffff));
    /* Only the lowest bit of a tenth byte counts. It replaces the top bit of the ninth. */
    tail = and_bits(tail, or_bits(right64(tail, 1), all8(127)));
    tail = and_bits(left64(tail, 56), equal64(after, all8(0)));
    return or_bits(or_bits(xor_bits(parts, upper), right64(upper, 4)), tail);
}

typedef struct {
    Vector least, most; /* of the short blocks */
    Vector outside;     /* of the others */
} VarintRange;

/* Decodes the first block of `size` bytes, and returns the bytes that it took; 0 if malformed. */
LANES_INLINE int decode_block(
    const uint8_t *at, int64_t size, int near_end, uint8_t **cursor, int width,
    int64_t low, int64_t high, VarintRange *range
) {
#define WINDOW(offset) window(at, offset, size, near_end)
    uint8_t *out = *cursor;
    uint64_t more = signs(near_end ? halves(WINDOW(0), WINDOW(16)) : load_vector(at));
    if (size > 32)
        more |= (uint64_t)signs(near_end ? halves(WINDOW(32), WINDOW(48)) : load_vector(at + 32)) << 32;
    VarintBlock block = varint_block(more, size < 64 ? (1ull << size) - 1 : ~0ull);
    uint64_t starts = block.starts;
    *cursor += width * count_bits(starts);
    if (block.is_short) {
        for (int offset = 0; near_end ? starts != 0 : offset < 64; offset += 8, starts >>= 8) {
            Vector v = shuffle(twice(WINDOW(offset)), load_vector(varint_gathers[starts & 255]));
            Vector after = add32(or_bits(v, all8(127)), all32(1));
            v = join_digits32(clear_bits(and_bits(v, all8(127)), after));
            range->least = min32(range->least, v);
            range->most = max32(range->most, v);
            store_from32(out, v, width);
            out += width * count_bits(starts & 255);
        }
        return block.size;
    }
    /* Spare lanes repeat the last value. */
    for (uint64_t last = 1ull << top_bit(starts | 1); starts; out += 4 * width) {
        Half windows[4];
        for (int i = 0; i < 4; i++, starts &= starts - 1) windows[i] = WINDOW(low_bit(starts | last));
        Vector v = long_values(windows[0], windows[1], windows[2], windows[3]);
        Vector outside = or_bits(greater64(all64(low), v), greater64(v, all64(high)));
        range->outside = or_bits(range->outside, outside);
        if (width == 8) store_vector(out, v);
        else store_from32(out, narrow64(v, v), width);
    }
    return block.size;
#undef WINDOW
}

/* Short values compare with this as they would with the limit itself. */
static inline int32_t short_limit(int64_t limit) {
    return limit < -1 ? -1 : limit > 1 << 28 ? 1 << 28 : (int32_t)limit;
}

LANES_INLINE int64_t decode_in_lanes(DECODE_PARAMETERS) {
    uint8_t *cursor = out, padded[16];
    Vector least = all32(short_limit(low)), most = all32(short_limit(high));
    VarintRange range = {least, most, all8(0)};
    int64_t size = end - at;
    int taken;
    if (size < 16) {
        uint64_t first = load64(at) << (15 - size) * 8 << 8;
        store_half(padded, half_of(first, load64(end - 8)));
        at = padded + 16 - size;
    }
    for (; size >= 80; at += taken, size -= taken)
        if (!(taken = decode_block(at, 80, 0, &cursor, width, low, high, &range))) return -1;
    for (; size; at += taken, size -= taken)
        if (!(taken = decode_block(at, size, 1, &cursor, width, low, high, &range))) return -1;
    Vector moved = or_bits(xor_bits(range.least, least), xor_bits(range.most, most));
    return any_bits(or_bits(moved, range.outside), all8(255)) ? -1 : (cursor - out) / width;
}

LANES_TARGET static int64_t decode_varints_lanes(DECODE_PARAMETERS) {
    if (end - at < 8) return decode_varints_portable(at, end, out, width, low, high);
    return end[-1] > 127 ? -1 : DECODE_BY_WIDTH(decode_in_lanes);
}
#endif

#ifdef X86_64
/* The numbers 0 to 63, in bytes. */
AVX512_INLINE __m512i byte_places(void) {
    const int64_t first = 0x0706050403020100, step = 0x0808080808080808;
    return _mm512_set_epi64(
        first + 7 * step, first + 6 * step, first + 5 * step, first + 4 * step,
        first + 3 * step, first + 2 * step, first + step, first
    );
}

/* The indices that fill lane i, of 2 ^ `shift` bytes, with byte i. */
AVX512_INLINE __m512i lane_numbers(int shift) {
    return _mm512_and_si512(_mm512_srli_epi16(byte_places(), shift), _mm512_set1_epi8(63 >> shift));
}

/* The low seven bits of the bytes of `v` that `after` does not cover, joined in 32-bit lanes. */
AVX512_INLINE __m512i join_digits512(__m512i v, __m512i after) {
    v = _mm512_andnot_si512(after, _mm512_and_si512(v, _mm512_set1_epi8(127)));
    v = _mm512_maddubs_epi16(_mm512_set1_epi16((short)0x8001), v);
    return _mm512_madd_epi16(v, _mm512_set1_epi32(0x40000001));
}

/* `places` has, in each byte of a lane, the place of that lane's value in `bytes`. */
AVX512_INLINE __m512i short_values512(__m512i bytes, __m512i places) {
    __m512i v = _mm512_permutexvar_epi8(_mm512_add_epi8(places, _mm512_set1_epi32(0x03020100)), bytes);
    __m512i filled = _mm512_or_si512(v, _mm512_set1_epi8(127));
    return join_digits512(v, _mm512_add_epi32(filled, _mm512_set1_epi32(1)));
}

AVX512_INLINE __m512i long_values512(__m512i bytes, __m512i places) {
    const __m512i digits = _mm512_set1_epi8(127);
    places = _mm512_add_epi8(places, _mm512_set1_epi64(0x0706050403020100));
    __m512i head = _mm512_permutexvar_epi8(places, bytes);
    __m512i tail = _mm512_permutexvar_epi8(_mm512_add_epi8(places, _mm512_set1_epi8(8)), bytes);
    __m512i after = _mm512_add_epi64(_mm512_or_si512(head, digits), _mm512_set1_epi64(1));
    __m512i parts = join_digits512(head, after);
    __m512i lower = _mm512_and_si512(parts, _mm512_set1_epi64(0xffffffff));
    __m512i v = _mm512_or_si512(lower, _mm512_slli_epi64(_mm512_srli_epi64(parts, 32), 28));
    tail = _mm512_and_si512(tail, _mm512_or_si512(_mm512_srli_epi64(tail, 1), digits));
    __mmask8 has_tail = _mm512_cmpeq_epi64_mask(after, _mm512_setzero_si512());
    return _mm512_mask_or_epi64(v, has_tail, v, _mm512_slli_epi64(tail, 56));
}

/* Stores lanes of 2 ^ `shift` bytes as integers of `width` bytes, which is no wider. */
AVX512_INLINE void store_narrowed512(uint8_t *out, __m512i v, int shift, int width) {
    if (width < 1 << shift) {
        __m512i within = _mm512_and_si512(byte_places(), _mm512_set1_epi8((char)(width - 1)));
        __m512i lanes = _mm512_slli_epi16(lane_numbers(width / 2), shift);
        v = _mm512_permutexvar_epi8(_mm512_or_si512(lanes, within), v);
    }
    _mm512_storeu_si512(out, v);
}

AVX512_INLINE int64_t decode_in_avx512(DECODE_PARAMETERS) {
    const __m512i least = _mm512_set1_epi32(short_limit(low));
    const __m512i most = _mm512_set1_epi32(short_limit(high));
    int64_t count = 0;
    uint64_t outside = 0;
    while (at != end) {
        uint64_t present = end - at < 64 ? (1ull << (end - at)) - 1 : ~0ull;
        __m512i bytes = _mm512_maskz_loadu_epi8(present, at);
        VarintBlock block = varint_block(_mm512_movepi8_mask(bytes), present);
        if (!block.size) return -1;
        /* Spare lanes get the place 0, and so repeat the first value. */
        __m512i starts = _mm512_maskz_compress_epi8(block.starts, byte_places());
        int values = count_bits(block.starts);
        uint8_t *to = out + count * width;
        if (block.is_short) {
            __m512i lanes = lane_numbers(2);
            for (int i = 0; i < values; i += 16, to += 16 * width) {
                __m512i v = short_values512(bytes, _mm512_permutexvar_epi8(lanes, starts));
                outside |= _mm512_cmpgt_epi32_mask(least, v) | _mm512_cmpgt_epi32_mask(v, most);
                lanes = _mm512_add_epi8(lanes, _mm512_set1_epi8(16));
                if (width == 8) {
                    _mm512_storeu_si512(to, _mm512_cvtepu32_epi64(_mm512_castsi512_si256(v)));
                    _mm512_storeu_si512(to + 64, _mm512_cvtepu32_epi64(_mm512_extracti64x4_epi64(v, 1)));
                } else {
                    store_narrowed512(to, v, 2, width);
                }
            }
        } else {
            __m512i lanes = lane_numbers(3);
            for (int i = 0; i < values; i += 8, to += 8 * width) {
                __m512i v = long_values512(bytes, _mm512_permutexvar_epi8(lanes, starts));
                outside |= _mm512_cmpgt_epi64_mask(_mm512_set1_epi64(low), v) |
                           _mm512_cmpgt_epi64_mask(v, _mm512_set1_epi64(high));
                lanes = _mm512_add_epi8(lanes, _mm512_set1_epi8(8));
                store_narrowed512(to, v, 3, width);
            }
        }
        count += values;
        at += block.size;
    }
    return outside ? -1 : count;
}

AVX512_TARGET static int64_t decode_varints_avx512(DECODE_PARAMETERS) {
    if (at == end) return 0;
    return end[-1] > 127 ? -1 : DECODE_BY_WIDTH(decode_in_avx512);
}
#endif
