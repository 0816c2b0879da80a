/* The operations of lanes.h in NEON, each on a pair of registers. lanes_avx2.h describes them. */
#include <arm_neon.h>

#define LANES "neon"
#define LANES_TARGET
#define LANES_INLINE ALWAYS_INLINE

typedef uint8x16_t Half;
typedef struct { Half low, high; } Vector;

/* The same bits as other lanes, and back. */
#define AS_u8(v) (v)
#define AS_s8 vreinterpretq_s8_u8
#define AS_u16 vreinterpretq_u16_u8
#define AS_u32 vreinterpretq_u32_u8
#define AS_s32 vreinterpretq_s32_u8
#define AS_u64 vreinterpretq_u64_u8
#define AS_s64 vreinterpretq_s64_u8
#define FROM_u8(v) (v)
#define FROM_u32 vreinterpretq_u8_u32
#define FROM_s32 vreinterpretq_u8_s32
#define FROM_u64 vreinterpretq_u8_u64
#define FROM_s64 vreinterpretq_u8_s64

LANES_INLINE Half half_of(uint64_t low, uint64_t high) {
    return vcombine_u8(vcreate_u8(low), vcreate_u8(high));
}
LANES_INLINE Half low_half(Vector v) { return v.low; }
LANES_INLINE Half high_half(Vector v) { return v.high; }
LANES_INLINE Vector halves(Half low, Half high) { Vector v = {low, high}; return v; }
LANES_INLINE Vector twice(Half v) { return halves(v, v); }

LANES_INLINE Half load_half(const uint8_t *at) { return vld1q_u8(at); }
LANES_INLINE Vector load_vector(const uint8_t *at) { return halves(vld1q_u8(at), vld1q_u8(at + 16)); }
LANES_INLINE void store_half(uint8_t *at, Half v) { vst1q_u8(at, v); }
LANES_INLINE void store_vector(uint8_t *at, Vector v) { vst1q_u8(at, v.low), vst1q_u8(at + 16, v.high); }

LANES_INLINE Vector all8(uint8_t v) { return twice(vdupq_n_u8(v)); }
LANES_INLINE Vector all32(uint32_t v) { return twice(FROM_u32(vdupq_n_u32(v))); }
LANES_INLINE Vector all64(uint64_t v) { return twice(FROM_u64(vdupq_n_u64(v))); }

#define BINARY(name, intrinsic, in, out)                                       \
    LANES_INLINE Vector name(Vector a, Vector b) {                             \
        return halves(                                                         \
            FROM_##out(intrinsic##_##in(AS_##in(a.low), AS_##in(b.low))),      \
            FROM_##out(intrinsic##_##in(AS_##in(a.high), AS_##in(b.high)))     \
        );                                                                     \
    }
BINARY(and_bits, vandq, u8, u8)
BINARY(or_bits, vorrq, u8, u8)
BINARY(xor_bits, veorq, u8, u8)
BINARY(clear_bits, vbicq, u8, u8)
BINARY(add32, vaddq, u32, u32)
BINARY(add64, vaddq, u64, u64)
BINARY(excess8, vqsubq, u8, u8)
BINARY(equal8, vceqq, u8, u8)
BINARY(equal64, vceqq, u64, u64)
BINARY(greater8, vcgtq, s8, u8)
BINARY(greater32, vcgtq, s32, u32)
BINARY(greater64, vcgtq, s64, u64)
BINARY(min32, vminq, s32, s32)
BINARY(max32, vmaxq, s32, s32)
BINARY(firsts64, vzip1q, u64, u64)
BINARY(seconds64, vzip2q, u64, u64)
BINARY(shuffle, vqtbl1q, u8, u8)
BINARY(shift64, vshlq, s64, s64)
#undef BINARY

LANES_INLINE Half shuffle_half(Half v, Half indices) { return vqtbl1q_u8(v, indices); }
LANES_INLINE Vector left64(Vector v, int bits) { return shift64(v, all64(bits)); }
LANES_INLINE Vector right64(Vector v, int bits) {
    int64x2_t by = vdupq_n_s64(-bits);
    return halves(FROM_u64(vshlq_u64(AS_u64(v.low), by)), FROM_u64(vshlq_u64(AS_u64(v.high), by)));
}

LANES_INLINE int any_bits(Vector v, Vector bits) {
    v = and_bits(v, bits);
    return vmaxvq_u32(AS_u32(vorrq_u8(v.low, v.high))) != 0;
}

LANES_INLINE uint32_t signs(Vector v) {
    v = and_bits(greater8(all8(0), v), all64(0x8040201008040201));
    Half sums = vpaddq_u8(v.low, v.high);
    sums = vpaddq_u8(sums, sums);
    return vgetq_lane_u32(AS_u32(vpaddq_u8(sums, sums)), 0);
}

LANES_INLINE uint32_t truths32(Vector a, Vector b) {
    Vector weights = twice(half_of(1 | 2ull << 32, 4 | 8ull << 32));
    Vector v = or_bits(and_bits(a, weights), and_bits(b, left64(weights, 4)));
    return vaddvq_u32(AS_u32(v.low)) | vaddvq_u32(AS_u32(v.high)) << 16;
}

LANES_INLINE Half join_half(Half v) {
    uint32x4_t pairs = vreinterpretq_u32_u16(vsliq_n_u16(AS_u16(v), vshrq_n_u16(AS_u16(v), 8), 7));
    return FROM_u32(vsliq_n_u32(pairs, vshrq_n_u32(pairs, 16), 14));
}
LANES_INLINE Vector join_digits32(Vector v) { return halves(join_half(v.low), join_half(v.high)); }

LANES_INLINE Half narrow_halves(Vector v) { return FROM_u32(vuzp1q_u32(AS_u32(v.low), AS_u32(v.high))); }
LANES_INLINE Vector narrow64(Vector a, Vector b) { return halves(narrow_halves(a), narrow_halves(b)); }

LANES_INLINE Vector widen32(Half v, int is_signed) {
    uint32x4_t fill = is_signed ? vcltzq_s32(AS_s32(v)) : vdupq_n_u32(0);
    return halves(FROM_u32(vzip1q_u32(AS_u32(v), fill)), FROM_u32(vzip2q_u32(AS_u32(v), fill)));
}

LANES_INLINE Vector load_as32(const uint8_t *at, int width, int is_signed) {
    if (width == 4) return load_vector(at);
    if (is_signed) {
        int16x8_t v = width == 2 ? vreinterpretq_s16_u8(vld1q_u8(at))
                                 : vmovl_s8(vreinterpret_s8_u8(vld1_u8(at)));
        return halves(FROM_s32(vmovl_s16(vget_low_s16(v))), FROM_s32(vmovl_high_s16(v)));
    }
    uint16x8_t v = width == 2 ? AS_u16(vld1q_u8(at)) : vmovl_u8(vld1_u8(at));
    return halves(FROM_u32(vmovl_u16(vget_low_u16(v))), FROM_u32(vmovl_high_u16(v)));
}

LANES_INLINE Half load_as_floats(const uint8_t *at) {
    float32x2_t low = vcvt_f32_f64(vreinterpretq_f64_u8(vld1q_u8(at)));
    return vreinterpretq_u8_f32(vcvt_high_f32_f64(low, vreinterpretq_f64_u8(vld1q_u8(at + 16))));
}
