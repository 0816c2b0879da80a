/* The search for four zero bytes. vectors.h has the contract. */
#pragma once

#include "lanes.h"

static int64_t find_zeros_from(const uint8_t *data, int64_t i, int64_t size) {
    while (i + 4 <= size) {
        if (data[i + 3]) i += 4; /* which rules out four places */
        else if (load32(data + i)) i++;
        else return i;
    }
    return -1;
}

static int64_t find_zeros_portable(const uint8_t *data, int64_t size) {
    return find_zeros_from(data, 0, size);
}

#ifdef LANES
LANES_TARGET static int64_t find_zeros_lanes(const uint8_t *data, int64_t size) {
    int64_t i = 0;
    for (; i + 35 <= size; i += 32) {
        const uint8_t *at = data + i;
        Vector first = or_bits(load_vector(at), load_vector(at + 1));
        Vector second = or_bits(load_vector(at + 2), load_vector(at + 3));
        uint32_t found = signs(equal8(or_bits(first, second), all8(0)));
        if (found) return i + low_bit(found);
    }
    return find_zeros_from(data, i, size);
}
#endif
