/* Floats and doubles to the floats that a record holds. vectors.h has the contracts. */
#pragma once

#include "lanes.h"

#define FLOAT_MAGNITUDE 0x7fffffff
#define FLOAT_INFINITY 0x7f800000
#define FLOAT_QUIET 0x00400000
#define FLOAT_BELOW_2_TO_24 0x4b7fffff

static inline void copy_floats_portable(uint8_t *out, const uint8_t *at, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits = load32(at + 4 * i);
        int is_nan = (int32_t)(bits & FLOAT_MAGNITUDE) > FLOAT_INFINITY;
        store32(out + 4 * i, bits | is_nan * FLOAT_QUIET);
    }
}

static inline int round_doubles_portable(uint8_t *out, const uint8_t *at, int64_t count) {
    int32_t bits, large = 0;
    for (int64_t i = 0; i < count; i++) {
        double wide;
        memcpy(&wide, at + 8 * i, 8);
        float narrow = (float)wide;
        memcpy(&bits, &narrow, 4);
        store32(out + 4 * i, bits);
        large |= FLOAT_BELOW_2_TO_24 - (bits & FLOAT_MAGNITUDE);
    }
    return large < 0;
}

#ifdef LANES
/* In both loops, the last eight values overlap those before them. */

LANES_INLINE void copy_eight_floats(uint8_t *out, const uint8_t *at) {
    Vector v = load_vector(at);
    Vector is_nan = greater32(and_bits(v, all32(FLOAT_MAGNITUDE)), all32(FLOAT_INFINITY));
    store_vector(out, or_bits(v, and_bits(is_nan, all32(FLOAT_QUIET))));
}

LANES_TARGET static void copy_floats_lanes(uint8_t *out, const uint8_t *at, int64_t count) {
    if (count < 8) {
        copy_floats_portable(out, at, count);
        return;
    }
    for (int64_t i = 0; i < count - 8; i += 8) copy_eight_floats(out + 4 * i, at + 4 * i);
    copy_eight_floats(out + 4 * (count - 8), at + 4 * (count - 8));
}

/* Returns the floats' magnitudes. */
LANES_INLINE Vector round_eight_doubles(uint8_t *out, const uint8_t *at) {
    Vector v = halves(load_as_floats(at), load_as_floats(at + 32));
    store_vector(out, v);
    return and_bits(v, all32(FLOAT_MAGNITUDE));
}

LANES_TARGET static int round_doubles_lanes(uint8_t *out, const uint8_t *at, int64_t count) {
    if (count < 8) return round_doubles_portable(out, at, count);
    Vector most = all8(0);
    for (int64_t i = 0; i < count - 8; i += 8)
        most = max32(most, round_eight_doubles(out + 4 * i, at + 8 * i));
    most = max32(most, round_eight_doubles(out + 4 * (count - 8), at + 8 * (count - 8)));
    return any_bits(greater32(most, all32(FLOAT_BELOW_2_TO_24)), all8(255));
}
#endif
