// A tensor of activations, which is stored as float32 or as bfloat16. Arithmetic is in float32.
#pragma once
#include "vector.h"

typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

#if defined(__AVX512BW__) && defined(__AVX512VL__)
INLINE Bits load_halves(const uint16_t* at, long left) {
  return (Bits)_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(mask(left), at));
}
INLINE void store_halves(uint16_t* at, long left, Halves halves) {
  _mm256_mask_storeu_epi16(at, mask(left), (__m256i)halves);
}
#else
INLINE Bits load_halves(const uint16_t* at, long) {
  Halves halves;
  memcpy(&halves, at, sizeof halves);
  return __builtin_convertvector(halves, Bits);
}
INLINE void store_halves(uint16_t* at, long, Halves halves) { memcpy(at, &halves, sizeof halves); }
#endif

// To the nearest bfloat16, and in a tie to the even one.
INLINE Halves to_halves(Vec v) {
#if defined(__AVX512BF16__)
  return (Halves)_mm512_cvtneps_pbh(v);
#else
  const Bits bits = (Bits)v, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(v == v ? rounded : Bits{} + 0x7fc0, Halves);
#endif
}

// library.py declares the same fields. `data` is null for a tensor that is not given.
struct Values {
  char* data;
  long is_half;

  explicit operator bool() const { return data; }
  INLINE char* address(long at) const { return data + (at << (2 - is_half)); }
  INLINE Values operator+(long at) const { return {address(at), is_half}; }
  INLINE void fetch(long at) const { prefetch(address(at)); }
  INLINE Vec get(long at, long left) const {
    if (is_half) return (Vec)(load_halves((const uint16_t*)data + at, left) << 16);
    return load((const float*)data + at, left);
  }
  INLINE void set(long at, long left, Vec v) const {
    if (is_half) store_halves((uint16_t*)data + at, left, to_halves(v));
    else store((float*)data + at, left, v);
  }
};
