/* Reads "offset size crc" vectors over a file's bytes, and checks crc32c.h against them. */
#include <inttypes.h>
#include <stdio.h>

#include "crc32c.h"

static uint8_t data[1 << 17];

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
            ~joined != expected) {
            printf("wrong for %zu bytes at offset %zu\n", size, offset);
            return 1;
        }
        checked++;
    }
    printf("%s %zu\n", chosen, checked);
    return 0;
}
