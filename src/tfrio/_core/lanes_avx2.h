/* The operations of lanes.h in AVX2. */
#include <immintrin.h>

#define LANES "avx2"
#define LANES_TARGET TARGET("avx2,bmi,bmi2,popcnt")
#define LANES_INLINE LANES_TARGET ALWAYS_INLINE

typedef __m256i Vector;
typedef __m128i Half;

LANES_INLINE Half load_half(const uint8_t *at) { return _mm_loadu_si128((const Half *)at); }
LANES_INLINE Vector load_vector(const uint8_t *at) { return _mm256_loadu_si256((const Vector *)at); }
LANES_INLINE void store_half(uint8_t *at, Half v) { _mm_storeu_si128((Half *)at, v); }
LANES_INLINE void store_vector(uint8_t *at, Vector v) { _mm256_storeu_si256((Vector *)at, v); }

LANES_INLINE Half half_of(uint64_t low, uint64_t high) { return _mm_set_epi64x(high, low); }
LANES_INLINE Half low_half(Vector v) { return _mm256_castsi256_si128(v); }
LANES_INLINE Half high_half(Vector v) { return _mm256_extracti128_si256(v, 1); }
LANES_INLINE Vector twice(Half v) { return _mm256_broadcastsi128_si256(v); }
LANES_INLINE Vector halves(Half low, Half high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(low), high, 1);
}

LANES_INLINE Vector all8(uint8_t v) { return _mm256_set1_epi8((char)v); }
LANES_INLINE Vector all32(uint32_t v) { return _mm256_set1_epi32((int)v); }
LANES_INLINE Vector all64(uint64_t v) { return _mm256_set1_epi64x((int64_t)v); }

#define BINARY(name, intrinsic) \
    LANES_INLINE Vector name(Vector a, Vector b) { return intrinsic(a, b); }
BINARY(and_bits, _mm256_and_si256)
BINARY(or_bits, _mm256_or_si256)
BINARY(xor_bits, _mm256_xor_si256)
BINARY(add32, _mm256_add_epi32)
BINARY(add64, _mm256_add_epi64)
BINARY(excess8, _mm256_subs_epu8) /* a - b, or zero if b is larger */
BINARY(equal8, _mm256_cmpeq_epi8)
BINARY(equal64, _mm256_cmpeq_epi64)
BINARY(greater8, _mm256_cmpgt_epi8) /* these five are signed */
BINARY(greater32, _mm256_cmpgt_epi32)
BINARY(greater64, _mm256_cmpgt_epi64)
BINARY(min32, _mm256_min_epi32)
BINARY(max32, _mm256_max_epi32)
BINARY(firsts64, _mm256_unpacklo_epi64) /* in each half, a's first lane and then b's */
BINARY(seconds64, _mm256_unpackhi_epi64)
BINARY(shuffle, _mm256_shuffle_epi8) /* within each half; an index of 0x80 gives zero */
#undef BINARY

LANES_INLINE Half shuffle_half(Half v, Half indices) { return _mm_shuffle_epi8(v, indices); }
LANES_INLINE Vector clear_bits(Vector v, Vector bits) { return _mm256_andnot_si256(bits, v); }
LANES_INLINE Vector left64(Vector v, int bits) { return _mm256_slli_epi64(v, bits); }
LANES_INLINE Vector right64(Vector v, int bits) { return _mm256_srli_epi64(v, bits); }

LANES_INLINE int any_bits(Vector v, Vector bits) { return !_mm256_testz_si256(v, bits); }
/* The top bit of each byte. */
LANES_INLINE uint32_t signs(Vector v) { return (uint32_t)_mm256_movemask_epi8(v); }

/* Of two comparisons of 32-bit lanes: for each half, four bits of a and then four of b. The low
 * half's are in the first byte, and the high half's in the third. */
LANES_INLINE uint32_t truths32(Vector a, Vector b) {
    return signs(_mm256_packs_epi16(_mm256_packs_epi32(a, b), all8(0)));
}

/* Each 32-bit lane's four bytes, all below 128, as the digits of one number in base 128. */
LANES_INLINE Vector join_digits32(Vector v) {
    return _mm256_madd_epi16(_mm256_maddubs_epi16(all32(0x80018001), v), all32(0x40000001));
}

/* The low 32 bits of each 64-bit lane of a, and then of b. */
LANES_INLINE Vector narrow64(Vector a, Vector b) {
    __m256 mixed = _mm256_shuffle_ps(_mm256_castsi256_ps(a), _mm256_castsi256_ps(b), 0x88);
    return _mm256_permute4x64_epi64(_mm256_castps_si256(mixed), 0xd8);
}

LANES_INLINE Vector widen32(Half v, int is_signed) {
    return is_signed ? _mm256_cvtepi32_epi64(v) : _mm256_cvtepu32_epi64(v);
}

/* Eight integers of 1, 2 or 4 bytes, in 32-bit lanes. */
LANES_INLINE Vector load_as32(const uint8_t *at, int width, int is_signed) {
    if (width == 4) return load_vector(at);
    Half v = width == 2 ? load_half(at) : _mm_loadl_epi64((const Half *)at);
    if (width == 2) return is_signed ? _mm256_cvtepi16_epi32(v) : _mm256_cvtepu16_epi32(v);
    return is_signed ? _mm256_cvtepi8_epi32(v) : _mm256_cvtepu8_epi32(v);
}

/* Four doubles, rounded to floats. */
LANES_INLINE Half load_as_floats(const uint8_t *at) {
    return _mm_castps_si128(_mm256_cvtpd_ps(_mm256_castsi256_pd(load_vector(at))));
}
