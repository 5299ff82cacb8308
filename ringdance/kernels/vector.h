// The machine's widest vector of floats, through the extensions of GCC and Clang.
#pragma once
#include <algorithm>
#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#if defined(__AVX512BW__) && defined(__AVX512VL__)
#include <immintrin.h>
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef int8_t Bytes __attribute__((vector_size(LANES)));

// Channel counts are multiples of 8, so only a vector of 16 can reach past the last channel.
// `left` counts the channels from `at` to the end.
#if defined(__AVX512BW__) && defined(__AVX512VL__)
INLINE __mmask16 mask(long left) { return left < LANES ? 0x00ff : 0xffff; }
INLINE Vec load(const float* at, long left) { return _mm512_maskz_loadu_ps(mask(left), at); }
INLINE void store(float* at, long left, Vec v) { _mm512_mask_storeu_ps(at, mask(left), v); }
INLINE Ints widen(Bytes bytes) { return (Ints)_mm512_cvtepi8_epi32((__m128i)bytes); }
INLINE Bytes narrow(Ints ints) { return (Bytes)_mm512_cvtepi32_epi8((__m512i)ints); }
#else
INLINE Vec load(const float* at, long) {
  Vec v;
  memcpy(&v, at, sizeof v);
  return v;
}
INLINE void store(float* at, long, Vec v) { memcpy(at, &v, sizeof v); }
INLINE Ints widen(Bytes bytes) { return __builtin_convertvector(bytes, Ints); }
INLINE Bytes narrow(Ints ints) { return __builtin_convertvector(ints, Bytes); }
#endif

INLINE Vec splat(float value) { return value - Vec{}; }
INLINE void prefetch(const void* at) { __builtin_prefetch(at, 0, 2); }
constexpr long divide_up(long a, long b) { return (a + b - 1) / b; }
