/* Checks the loops that vectors.h chooses against their portable forms, and those against the
 * plainest code. Built with -DFUZZ it is a libFuzzer target; otherwise it makes its own inputs.
 *
 * Inputs and outputs lie against pages that cannot be touched, so that an overrun crashes even
 * under an emulator, where there are no sanitizers. */
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <sys/mman.h>

#include "vectors.h"

#define LIMIT 4096      /* the longest input */
#define ROOM (1 << 16)  /* a whole number of pages, of any size */
#define REQUIRE(truth) ((truth) ? (void)0 : fail(#truth, __LINE__))

static uint8_t *inputs, *outputs;

static void fail(const char *what, int line) {
    fprintf(stderr, "line %d: %s\n", line, what);
    abort();
}

static uint8_t *guarded(void) {
    uint8_t *pages = mmap(NULL, 3 * ROOM, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(pages != MAP_FAILED && !mprotect(pages + ROOM, ROOM, PROT_READ | PROT_WRITE));
    return pages + ROOM;
}

static const char *prepare(void) {
    const char *chosen = vectors_prepare();
    inputs = guarded(), outputs = guarded();
    return chosen;
}

static int64_t plain_decode(const uint8_t *at, const uint8_t *end, int64_t *values) {
    int64_t count = 0;
    while (at != end) {
        uint64_t value = 0, byte = 128;
        for (int shift = 0; byte > 127; shift += 7) {
            if (at == end || shift > 63) return -1;
            byte = *at++;
            value |= (byte & 127) << shift;
        }
        values[count++] = (int64_t)value;
    }
    return count;
}

static int64_t plain_encode(uint8_t *out, uint64_t value) {
    int64_t size = 0;
    for (; value > 127; value >>= 7) out[size++] = (uint8_t)(value | 128);
    out[size] = (uint8_t)value;
    return size + 1;
}

static int plain_is_utf8(const uint8_t *at, const uint8_t *end) {
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    while (at != end) {
        int size = 0;
        while (*at << size & 128) size++;
        if (size == 1 || size > 4 || size > end - at) return 0;
        uint32_t point = *at++ & 127 >> size;
        for (int i = 1; i < size; i++) {
            if (*at >> 6 != 2) return 0;
            point = point << 6 | (*at++ & 63);
        }
        if (point < least[size] || point > 0x10ffff || point >> 11 == 0xd800 >> 11) return 0;
    }
    return 1;
}

static void check_decoding(const uint8_t *at, int64_t size, int width) {
    static int64_t values[LIMIT];
    int64_t count = plain_decode(at, at + size, values), low = INT64_MAX, high = INT64_MIN;
    uint8_t *out = outputs + ROOM - size * width - VECTOR_SLACK;
    for (int64_t i = 0; i < count; i++) {
        if (values[i] < low) low = values[i];
        if (values[i] > high) high = values[i];
    }
    for (int form = 0; form < 2; form++) {
        int64_t (*decode)(DECODE_PARAMETERS) = form ? decode_varints : decode_varints_portable;
        REQUIRE(decode(at, at + size, out, width, INT64_MIN, INT64_MAX) == count);
        if (count <= 0) continue;
        REQUIRE(low == INT64_MAX || decode(at, at + size, out, width, low + 1, high) < 0);
        REQUIRE(high == INT64_MIN || decode(at, at + size, out, width, low, high - 1) < 0);
        memset(out, 0xa5, count * width);
        REQUIRE(decode(at, at + size, out, width, low, high) == count);
        for (int64_t i = 0; i < count; i++) REQUIRE(!memcmp(out + i * width, values + i, width));
    }
}

static void check_encoding(const uint8_t *at, int64_t count, int width, int is_signed) {
    static uint8_t expected[10 * LIMIT];
    uint8_t *end = outputs + ROOM - 15;
    int64_t size = 0;
    for (int64_t i = 0; i < count; i++) {
        uint64_t value = is_signed && at[(i + 1) * width - 1] > 127 ? ~0ull : 0;
        memcpy(&value, at + i * width, width);
        size += plain_encode(expected + size, value);
    }
    for (int form = 0; form < 2; form++) {
        int (*encode)(uint8_t *, const uint8_t *, INTEGERS) = form ? encode_varints : encode_varints_portable;
        REQUIRE((form ? varints_size : varints_size_portable)(at, count, width, is_signed) == size);
        /* As if the values had changed since they were sized. */
        REQUIRE(!encode(end - size - 1, end, at, count, width, is_signed));
        REQUIRE(!size || !encode(end - size + 1, end, at, count, width, is_signed));
        REQUIRE(!size || !encode(end - size / 2, end, at, count, width, is_signed));
        memset(end - size, 0xa5, size);
        REQUIRE(encode(end - size, end, at, count, width, is_signed));
        REQUIRE(!memcmp(end - size, expected, size));
    }
}

static void check_text(const uint8_t *at, int64_t size) {
    int valid = plain_is_utf8(at, at + size), ascii = 1;
    for (int64_t i = 0; i < size; i++) ascii &= at[i] < 128;
    for (int form = 0; form < 2; form++) {
        int said = -1;
        REQUIRE((form ? is_utf8_text : is_utf8_portable)(at, size, &said) == valid && said == ascii);
    }
}

static void check_zeros(const uint8_t *at, int64_t size) {
    int64_t first = -1;
    for (int64_t i = size - 4; i >= 0; i--)
        if (!load32(at + i)) first = i;
    REQUIRE(find_zeros(at, size) == first && find_zeros_portable(at, size) == first);
}

static void check_floats(const uint8_t *at, int64_t size) {
    static uint8_t expected[LIMIT];
    uint8_t *end = outputs + ROOM;
    int64_t count = size / 4;
    copy_floats_portable(expected, at + size % 4, count);
    copy_floats(end - 4 * count, at + size % 4, count);
    REQUIRE(!memcmp(end - 4 * count, expected, 4 * count));
    count = size / 8;
    int large = round_doubles_portable(expected, at + size % 8, count);
    REQUIRE(round_doubles(end - 4 * count, at + size % 8, count) == large);
    REQUIRE(!memcmp(end - 4 * count, expected, 4 * count));
}

/* A copy that starts or ends at a guard page. */
static const uint8_t *placed(const uint8_t *data, int64_t size, int at_end) {
    return memcpy(at_end ? inputs + ROOM - size : inputs, data, size);
}

/* Gives the bytes to every loop. The bits of `choice` pick their place and an integer type. */
static void check(const uint8_t *data, int64_t size, unsigned choice) {
    const uint8_t *at = placed(data, size, choice & 1);
    int width = 1 << (choice >> 1 & 3);
    check_decoding(at, size, width);
    check_encoding(at + size % width, size / width, width, choice >> 3 & 1);
    check_text(at, size);
    check_zeros(at, size);
    check_floats(at, size);
}

#ifdef FUZZ
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!inputs) prepare();
    if (size && size <= LIMIT) check(data + 1, size - 1, data[0]);
    return 0;
}
#else
static uint64_t random_bits(void) {
    static uint64_t state = 1;
    state ^= state << 13, state ^= state >> 7, state ^= state << 17;
    return state;
}

static unsigned below(unsigned limit) { return (random_bits() >> 16) % limit; }

/* A value of `least` to `most` bits, often at the edge of its length, and rarely of any length. */
static uint64_t some_value(unsigned least, unsigned most) {
    unsigned bits = below(200) ? least + below(most - least + 1) : below(65), style = below(4);
    uint64_t value = style == 0 ? ~0ull : style == 1 ? 1ull << 63 : random_bits() | 1ull << 63;
    return bits ? value >> (64 - bits) : 0;
}

static int64_t some_character(uint8_t *out, unsigned longest) {
    static const uint32_t edges[] = {0, 0x80, 0x800, 0x10000, 0x110000};
    unsigned size = 1 + below(longest);
    uint32_t point = edges[size - 1] + below(edges[size] - edges[size - 1]);
    if (point >> 11 == 0xd800 >> 11) point = below(2) ? 0xd7ff : 0xe000;
    for (unsigned i = size - 1; i; i--, point >>= 6) out[i] = 0x80 | (point & 63);
    out[0] = (uint8_t)(point | (size > 1 ? 0xff00 >> size : 0));
    return size;
}

/* Varints, integers, text or doubles, with a little damage to every other input. */
static void check_random_input(void) {
    static uint8_t data[LIMIT];
    unsigned choice = below(16), kind = below(4), most = below(2) ? below(29) : below(65);
    unsigned least = below(2) ? below(most + 1) : 0;
    int64_t size = 0, wanted = below(20) ? below(300) : below(LIMIT - 16);
    while (size < wanted) {
        uint64_t value = some_value(least, most);
        double real = (double)value;
        if (kind == 0) size += plain_encode(data + size, value);
        if (kind == 1) store64(data + size, value), size += 1 << (choice >> 1 & 3);
        if (kind == 2) size += some_character(data + size, size < 4 * least ? 1 : 1 + most % 4);
        if (kind == 3) memcpy(data + size, &real, 8), size += 8;
    }
    if (size && below(2)) {
        int64_t place = below(size), run = below(2) ? 1 : below(12);
        int byte = below(3) ? below(256) : 0;
        memset(data + place, byte, run < size - place ? run : size - place);
    }
    check(data, size, choice);
}

/* Every first byte with each kind of byte after it, across the edge of a block and at the end. */
static void check_characters(void) {
    static const uint8_t seconds[] = {0x7f, 0x80, 0x8f, 0x90, 0x9f, 0xa0, 0xbf, 0xc0, 0xc2, 0xff};
    uint8_t data[140];
    for (int first = 0x7f; first < 256; first++)
        for (unsigned i = 0; i < sizeof seconds; i++)
            for (int length = 1; length <= 5; length++)
                for (int place = 124; place <= 128; place++) {
                    memset(data, 'a', sizeof data);
                    memcpy(data, "\xc3\xa9", 2);
                    memset(data + place, 0x80, length);
                    data[place] = (uint8_t)first;
                    if (length > 1) data[place + 1] = seconds[i];
                    check_text(placed(data, place + length, 1), place + length);
                    check_text(data, sizeof data);
                }
}

int main(int count, char **arguments) {
    const char *chosen = prepare();
    long rounds = count == 2 ? atol(arguments[1]) : 0, done = 0;
    check_characters();
    for (; done < rounds; done++) check_random_input();
    printf("%s %ld\n", chosen, done);
    return 0;
}
#endif
