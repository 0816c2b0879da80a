/* The search for four zero bytes. vectors.h has the contract. */
#pragma once

#include "lanes.h"

static int64_t find_zeros_portable(const uint8_t *data, int64_t size) {
    for (int64_t i = 0; i + 4 <= size;) {
        if (data[i + 3]) i += 4; /* which rules out four places */
        else if (load32(data + i)) i++;
        else return i;
    }
    return -1;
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
    int64_t later = find_zeros_portable(data + i, size - i);
    return later < 0 ? -1 : i + later;
}
#endif
