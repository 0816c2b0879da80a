/* Lets the AVX-512 loops run on AVX2: SIMDe's intrinsics, and plain code for those that it lacks. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#define AVX512_TARGET
