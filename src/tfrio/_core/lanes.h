/* A 32-byte `Vector` of two 16-byte halves, so that one loop serves both AVX2 and NEON.
 *
 * LANES names the instructions, and is undefined where there are none. A number in a function's
 * name is the bits in a lane. A comparison fills a lane with ones where it holds. */
#pragma once

#include "processor.h"

#ifdef X86_64
#include "lanes_avx2.h"
/* AVX-512 has loops of its own, as its masks and its compression change the method. */
#define AVX512_TARGET TARGET("avx2,bmi,bmi2,popcnt,avx512f,avx512bw,avx512vbmi,avx512vbmi2")
#define AVX512_INLINE AVX512_TARGET ALWAYS_INLINE
#elif defined(__aarch64__)
#include "lanes_neon.h"
#endif
