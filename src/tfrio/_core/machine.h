/* The few things that compilers spell differently: unaligned access, bit counts, prefetch. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "tfrio needs a little-endian machine"
#endif

static inline uint32_t load32(const uint8_t *at) { uint32_t v; memcpy(&v, at, 4); return v; }
static inline uint64_t load64(const uint8_t *at) { uint64_t v; memcpy(&v, at, 8); return v; }
static inline void store32(uint8_t *at, uint32_t v) { memcpy(at, &v, 4); }
static inline void store64(uint8_t *at, uint64_t v) { memcpy(at, &v, 8); }

#if SIZE_MAX < UINT64_MAX
#error "tfrio needs a 64-bit machine"
#endif

#ifdef _MSC_VER
#include <intrin.h>
static inline unsigned top_bit(uint64_t v) { unsigned long i; _BitScanReverse64(&i, v); return i; }
static inline unsigned low_bit(uint64_t v) { unsigned long i; _BitScanForward64(&i, v); return i; }
#define count_bits(v) ((int)__popcnt64(v))
#define prefetch(at) ((void)(at))
#define ALWAYS_INLINE static __forceinline
#define ALIGNED(bytes) __declspec(align(bytes))
#else
static inline unsigned top_bit(uint64_t v) { return 63 ^ __builtin_clzll(v); }
static inline unsigned low_bit(uint64_t v) { return __builtin_ctzll(v); }
#define count_bits(v) __builtin_popcountll(v)
#define prefetch(at) __builtin_prefetch(at)
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#endif

/* Lets one function use instructions that the rest of the program may not. */
#if defined(__GNUC__) || defined(__clang__)
#define TARGET(features) __attribute__((target(features)))
#else
#define TARGET(features)
#endif

/* Reused blocks would hide overruns and use after free from AddressSanitizer. */
#if defined(__SANITIZE_ADDRESS__)
#define REUSE_MEMORY 0
#elif defined(__has_feature)
#define REUSE_MEMORY (!__has_feature(address_sanitizer))
#else
#define REUSE_MEMORY 1
#endif
