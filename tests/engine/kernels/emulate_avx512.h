// Included first, this builds the kernels' AVX-512 code for an AVX2 processor, through SIMDe.
#include <immintrin.h>
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// SIMDe 0.7 gives this alias the wrong arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// It lacks these widenings. Each is its 256-bit form on both halves.
#undef _mm512_cvtph_ps
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#define ON_HALVES(widen, x)                                                         \
  simde_mm512_inserti64x4(                                                          \
      simde_mm512_inserti64x4(simde__m512i{}, (__m256i)widen(_mm256_castsi256_si128(x)), 0), \
      (__m256i)widen(_mm256_extracti128_si256(x, 1)), 1)
#define _mm512_cvtph_ps(x) (simde__m512) ON_HALVES(_mm256_cvtph_ps, x)
#define _mm512_cvtepu16_epi32(x) ON_HALVES(_mm256_cvtepu16_epi32, x)
#define _mm512_cvtepi8_epi32(x) ON_HALVES(_mm256_cvtepi16_epi32, _mm256_cvtepi8_epi16(x))

#define __AVX512BW__ 1
#ifdef EMULATE_VNNI
#define __AVX512VNNI__ 1
#endif

// The kernels' x86 `asm volatile(...)` are empty, and one asks for a register that AVX2 lacks.
#define asm
#define volatile(...)
