/* Only the work that no reader or writer can avoid: system calls, checksums and one copy. */
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "crc32c.h"

void prepare(void) { crc_prepare(); }

/* Reads and checksums (offset, size) pairs, end to end if `keeps`, else each over the last. With
 * `out`, it also copies each, as decoding must. */
uint32_t read_places(
    int64_t file, const int64_t *places, int64_t count, uint8_t *buffer, int64_t keeps, uint8_t *out
) {
    uint32_t crc = 0;
    for (int64_t i = 0; i < count; i++) {
        int64_t size = pread(file, buffer, places[2 * i + 1], places[2 * i]);
        if (size < 0) abort();
        crc ^= crc_extend(0, buffer, size);
        if (out) out = (uint8_t *)memcpy(out, buffer, size) + size;
        buffer += keeps ? size : 0;
    }
    return crc;
}

void advise_places(int64_t file, const int64_t *places, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        posix_fadvise(file, places[2 * i], places[2 * i + 1], POSIX_FADV_WILLNEED);
}

/* Copies `size` bytes from each of these rows. */
void copy_rows(
    uint8_t *out, const uint8_t *in, const int64_t *rows, int64_t count, int64_t stride, int64_t size
) {
    for (int64_t i = 0; i < count; i++) {
        for (int64_t at = 0; at < size && i + 16 < count; at += 64)
            prefetch(in + rows[i + 16] * stride + at);
        memcpy(out + i * size, in + rows[i] * stride, size);
    }
}

/* Halves the width of doubles or of int32, a cacheful at a time, and checksums the result. */
uint32_t narrow(uint8_t *restrict out, const uint8_t *restrict in, int64_t size, int64_t width) {
    uint32_t crc = 0;
    for (int64_t step = 24 << 10; size >= step; size -= step, in += step, out += step / 2) {
        for (int64_t i = 0; width == 8 && i < step / 8; i++)
            ((float *)out)[i] = ((const double *)in)[i];
        for (int64_t i = 0; width == 4 && i < step / 4; i++)
            ((int16_t *)out)[i] = ((const int32_t *)in)[i];
        crc ^= crc_extend(0, out, step / 2);
    }
    return crc;
}
