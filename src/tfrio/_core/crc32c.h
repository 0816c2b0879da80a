/* CRC32C (Castagnoli): SSE4.2 or ARMv8 where the CPU has it, tables everywhere else.
 *
 * The functions work on the bare shift register. Callers invert it before and after. */
#pragma once

#include "processor.h"

#ifdef X86_64
#include <nmmintrin.h>
#define CRC_HARDWARE "sse4.2"
#define CRC_TARGET TARGET("sse4.2")
#define CRC_WORD(crc, word) _mm_crc32_u64(crc, word)
#define CRC_BYTE(crc, byte) _mm_crc32_u8((uint32_t)(crc), byte)
static int crc_cpu_has_it(void) { return this_processor().sse42; }

#elif defined(__aarch64__) && (defined(__linux__) || defined(__APPLE__))
#define CRC_HARDWARE "armv8"
#ifdef __clang__
#define CRC_TARGET TARGET("crc")
#define CRC_WORD(crc, word) __builtin_arm_crc32cd((uint32_t)(crc), word)
#define CRC_BYTE(crc, byte) __builtin_arm_crc32cb((uint32_t)(crc), byte)
#else
#include <arm_acle.h>
#define CRC_TARGET TARGET("+crc")
#define CRC_WORD(crc, word) __crc32cd((uint32_t)(crc), word)
#define CRC_BYTE(crc, byte) __crc32cb((uint32_t)(crc), byte)
#endif
#ifdef __APPLE__
static int crc_cpu_has_it(void) { return 1; }
#else
#include <sys/auxv.h>
static int crc_cpu_has_it(void) { return getauxval(AT_HWCAP) >> 7 & 1; /* HWCAP_CRC32 */ }
#endif
#endif

#define CRC_POLYNOMIAL 0x82f63b78u
#define CRC_LANE 512
#define CRC_AHEAD 8192

static uint32_t crc_table[8][256];
static uint32_t crc_lane_table[4][256]; /* advances the register over CRC_LANE zero bytes */
static uint32_t crc_powers[64];         /* x to the power 8 * 2^i */

static uint32_t crc_portable(uint32_t crc, const uint8_t *data, size_t size) {
    for (; size >= 8; data += 8, size -= 8) {
        uint64_t word = load64(data) ^ crc;
        crc = 0;
        for (int i = 0; i < 8; i++) crc ^= crc_table[7 - i][word >> 8 * i & 255];
    }
    while (size--) crc = crc_table[0][(crc ^ *data++) & 255] ^ crc >> 8;
    return crc;
}

static uint32_t crc_multiply(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (; a; a <<= 1) {
        if (a >> 31) product ^= b;
        b = b >> 1 ^ (b & 1 ? CRC_POLYNOMIAL : 0);
    }
    return product;
}

/* The register after `size` zero bytes, in logarithmic time. */
static uint32_t crc_skip(uint32_t crc, uint64_t size) {
    for (int i = 0; size; i++, size >>= 1)
        if (size & 1) crc = crc_multiply(crc_powers[i], crc);
    return crc;
}

#ifdef CRC_HARDWARE
static inline uint32_t crc_skip_lane(uint64_t crc) {
    return crc_lane_table[0][crc & 255] ^ crc_lane_table[1][crc >> 8 & 255] ^
           crc_lane_table[2][crc >> 16 & 255] ^ crc_lane_table[3][crc >> 24 & 255];
}

CRC_TARGET static uint32_t crc_hardware(uint32_t start, const uint8_t *data, size_t size) {
    uint64_t crc = start;
    /* The instruction takes three cycles and can start every cycle: keep three going. */
    for (; size >= 3 * CRC_LANE; data += 3 * CRC_LANE, size -= 3 * CRC_LANE) {
        uint64_t second = 0, third = 0;
        for (int i = 0; i < CRC_LANE; i += 8) {
            crc = CRC_WORD(crc, load64(data + i));
            second = CRC_WORD(second, load64(data + CRC_LANE + i));
            third = CRC_WORD(third, load64(data + 2 * CRC_LANE + i));
        }
        crc = crc_skip_lane(crc_skip_lane(crc) ^ second) ^ third;
    }
    for (; size >= 8; data += 8, size -= 8) crc = CRC_WORD(crc, load64(data));
    while (size--) crc = CRC_BYTE(crc, *data++);
    return (uint32_t)crc;
}

/* The first `size % 8` bytes of at least eight, as one word that starts with zeros: no branch. */
CRC_TARGET static inline uint64_t crc_odd_bytes(uint64_t crc, const uint8_t *data, size_t size) {
    unsigned bits = size % 8 * 8;
    return CRC_WORD(0, (load64(data) ^ crc) << 8 << (56 - bits)) ^ crc >> bits;
}

/* Most records are too short for lanes, so here three of them are kept going instead. */
CRC_TARGET static void crc_hardware_three(
    uint32_t *crcs, const uint8_t *const *data, const size_t *sizes
) {
    size_t shortest = sizes[0] < sizes[1] ? sizes[0] : sizes[1], done = 0;
    uint64_t crc[3];
    const uint8_t *words[3];
    if (sizes[2] < shortest) shortest = sizes[2];
    if (shortest < 8 || shortest >= 3 * CRC_LANE) {
        for (int i = 0; i < 3; i++) crcs[i] = crc_hardware(crcs[i], data[i], sizes[i]);
        return;
    }
    for (int i = 0; i < 3; i++) {
        crc[i] = crc_odd_bytes(crcs[i], data[i], sizes[i]);
        words[i] = data[i] + sizes[i] % 8;
    }
    for (; done + 8 <= shortest; done += 8) {
        /* Records follow one another, but three short strides hide that from the processor. */
        prefetch((const void *)((uintptr_t)data[0] + 3 * done + CRC_AHEAD));
        for (int i = 0; i < 3; i++) crc[i] = CRC_WORD(crc[i], load64(words[i] + done));
    }
    for (int i = 0; i < 3; i++) {
        size_t rest = sizes[i] / 8 * 8 - done;
        crcs[i] = rest ? crc_hardware((uint32_t)crc[i], words[i] + done, rest) : (uint32_t)crc[i];
    }
}
#endif

static void crc_portable_three(uint32_t *crcs, const uint8_t *const *data, const size_t *sizes) {
    for (int i = 0; i < 3; i++) crcs[i] = crc_portable(crcs[i], data[i], sizes[i]);
}

static uint32_t (*crc_extend)(uint32_t, const uint8_t *, size_t) = crc_portable;
/* Extends three registers, each over its own bytes. */
static void (*crc_extend_three)(uint32_t *, const uint8_t *const *, const size_t *) =
    crc_portable_three;

/* Fills the tables, points both pointers at the best code, and returns that code's name. */
static const char *crc_prepare(void) {
    crc_powers[0] = 1u << 23;
    for (int i = 1; i < 64; i++) crc_powers[i] = crc_multiply(crc_powers[i - 1], crc_powers[i - 1]);
    for (uint32_t byte = 0; byte < 256; byte++) {
        for (int i = 0; i < 8; i++) crc_table[i][byte] = crc_skip(byte, i + 1);
        for (int i = 0; i < 4; i++) crc_lane_table[i][byte] = crc_skip(byte << 8 * i, CRC_LANE);
    }
#ifdef CRC_HARDWARE
    if (crc_cpu_has_it()) {
        crc_extend = crc_hardware;
        crc_extend_three = crc_hardware_three;
        return CRC_HARDWARE;
    }
#endif
    return "portable";
}
