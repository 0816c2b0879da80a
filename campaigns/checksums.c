/* Reads "offset size crc" vectors over a file's bytes, and checks crc32c.h against them. */
#include <inttypes.h>
#include <stdio.h>

#include "crc32c.h"

static uint8_t data[1 << 17];

/* Whether the bytes give `expected` in each of the three places, and those beside them are right. */
static int good_among_three(const uint8_t *at, size_t size, uint32_t expected) {
    for (int place = 0; place < 3; place++) {
        const uint8_t *starts[3] = {data + 1, data + 2, data + 3};
        size_t sizes[3] = {size * 5 / 7, size * 6 / 7, size / 2 + 9};
        uint32_t crcs[3] = {expected, ~expected, 0}, wanted[3];
        starts[place] = at, sizes[place] = size, crcs[place] = ~0u;
        for (int i = 0; i < 3; i++) wanted[i] = crc_extend(crcs[i], starts[i], sizes[i]);
        crc_extend_three(crcs, starts, sizes);
        if (~crcs[place] != expected || memcmp(crcs, wanted, sizeof crcs)) return 0;
    }
    return 1;
}

int main(int count, char **arguments) {
    const char *chosen = crc_prepare();
    FILE *file = count == 2 ? fopen(arguments[1], "rb") : NULL;
    size_t offset, size, checked = 0;
    uint32_t expected;
    if (file == NULL || fread(data, 1, sizeof data, file) != sizeof data) return 2;
    while (scanf("%zu %zu %" SCNu32, &offset, &size, &expected) == 3) {
        const uint8_t *at = data + offset;
        uint32_t first = crc_extend(~0u, at, size / 3), rest = (uint32_t)(size - size / 3);
        uint32_t joined = crc_skip(first, rest) ^ crc_extend(0, at + size / 3, rest);
        if (~crc_extend(~0u, at, size) != expected || ~crc_portable(~0u, at, size) != expected ||
            ~joined != expected || !good_among_three(at, size, expected)) {
            printf("wrong for %zu bytes at offset %zu\n", size, offset);
            return 1;
        }
        checked++;
    }
    printf("%s %zu\n", chosen, checked);
    return 0;
}
