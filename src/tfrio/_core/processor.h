/* Which instructions an x86-64 processor has, and its operating system supports. */
#pragma once

#include "machine.h"

#if defined(__x86_64__) || defined(_M_X64)
#define X86_64

/* Not __builtin_cpu_supports, which needs a run-time library that not every linker adds. */
#ifdef _MSC_VER
static inline void read_cpuid(int leaf, unsigned *out) { __cpuidex((int *)out, leaf, 0); }
static inline uint64_t saved_registers(void) { return _xgetbv(0); }
#else
#include <cpuid.h>
static inline void read_cpuid(int leaf, unsigned *out) {
    __cpuid_count(leaf, 0, out[0], out[1], out[2], out[3]);
}
static inline uint64_t saved_registers(void) {
    uint32_t low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return (uint64_t)high << 32 | low;
}
#endif

typedef struct {
    int sse42;
    int avx2;   /* with BMI1, BMI2 and POPCNT */
    int avx512; /* F, BW, VBMI and VBMI2: Ice Lake, Zen 4 and later */
} Processor;

static inline int has_all(uint64_t bits, uint64_t wanted) { return (bits & wanted) == wanted; }

static inline Processor this_processor(void) {
    enum { EAX, EBX, ECX };
    enum { SSE42 = 1 << 20, POPCNT = 1 << 23, OSXSAVE = 1 << 27, AVX = 1 << 28 };
    enum { BMI1 = 1 << 3, AVX2 = 1 << 5, BMI2 = 1 << 8, AVX512F = 1 << 16, AVX512BW = 1 << 30 };
    enum { VBMI = 1 << 1, VBMI2 = 1 << 6 };
    enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6 };
    unsigned limit[4], basic[4], extended[4] = {0};
    Processor has;
    read_cpuid(0, limit);
    read_cpuid(1, basic);
    if (limit[EAX] >= 7) read_cpuid(7, extended);
    uint64_t saved = has_all(basic[ECX], OSXSAVE) ? saved_registers() : 0;
    has.sse42 = has_all(basic[ECX], SSE42);
    has.avx2 = has_all(saved, YMM_STATE) && has_all(basic[ECX], SSE42 | POPCNT | AVX) &&
               has_all(extended[EBX], BMI1 | AVX2 | BMI2);
    has.avx512 = has.avx2 && has_all(saved, ZMM_STATE) &&
                 has_all(extended[EBX], AVX512F | AVX512BW) && has_all(extended[ECX], VBMI | VBMI2);
    return has;
}
#endif
