/* The loops that use vector instructions: AVX-512, AVX2 or NEON where the processor has them, and
 * portable code everywhere else. Each pointer here is set to the best form of its loop.
 *
 * No loop reads outside its input, and none needs anything aligned. */
#pragma once

#include <stdlib.h>

#include "floats.h"
#include "utf8.h"
#include "varints_decode.h"
#include "varints_encode.h"
#include "zeros.h"

#define VECTOR_SLACK 128

/* Decodes the packed varints in [at, end) to integers of `width` bytes: 1, 2, 4 or 8. Returns how
 * many, or -1 if they are malformed or one, as an int64, is outside [low, high]. `out` must have
 * room for `end - at` values and VECTOR_SLACK more bytes, any of which may be overwritten. */
static int64_t (*decode_varints)(DECODE_PARAMETERS) = decode_varints_portable;

/* The bytes that `count` integers of `width` bytes take as varints. A negative one takes ten. */
static int64_t (*varints_size)(INTEGERS) = varints_size_portable;

/* Writes them to [out, end), and may overwrite 15 bytes more. False unless they fill it exactly,
 * as they do if nobody has changed them since they were sized. */
static int (*encode_varints)(uint8_t *out, const uint8_t *end, INTEGERS) = encode_varints_portable;

/* Whether the bytes are UTF-8. Also says whether they are all ASCII. */
static int (*is_utf8_text)(const uint8_t *data, int64_t size, int *is_ascii) = is_utf8_portable;

/* The first offset at which four zero bytes start, or -1. */
static int64_t (*find_zeros)(const uint8_t *data, int64_t size) = find_zeros_portable;

/* Copies floats, and quiets signalling NaNs, as TensorFlow's detour through a double does. */
static void (*copy_floats)(uint8_t *out, const uint8_t *at, int64_t count) = copy_floats_portable;

/* Rounds doubles to floats. True if any result is a NaN or has a magnitude of 2 ^ 24 or more. */
static int (*round_doubles)(uint8_t *out, const uint8_t *at, int64_t count) = round_doubles_portable;

#define USE_FORM(form)                         \
    decode_varints = decode_varints_##form;    \
    varints_size = varints_size_##form;        \
    encode_varints = encode_varints_##form;    \
    is_utf8_text = is_utf8_##form

/* Chooses the best code and returns its name. Each module that includes this file calls it once.
 * The environment variable TFRIO_SIMD names the best that may be chosen. */
static inline const char *vectors_prepare(void) {
#ifdef LANES
    const char *cap = getenv("TFRIO_SIMD");
    if (cap && !strcmp(cap, "portable")) return "portable";
#ifdef X86_64
    Processor has = this_processor();
    if (!has.avx2) return "portable";
#endif
    prepare_varint_decoding();
    prepare_varint_encoding();
    USE_FORM(lanes);
    find_zeros = find_zeros_lanes;
    copy_floats = copy_floats_lanes;
    round_doubles = round_doubles_lanes;
#ifdef X86_64
    if (has.avx512 && !(cap && (!strcmp(cap, "avx2") || !strcmp(cap, "neon")))) {
        USE_FORM(avx512);
        return "avx512";
    }
#endif
    return LANES;
#else
    return "portable";
#endif
}
