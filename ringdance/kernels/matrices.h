// A stack of matrices, one for each position of a transformed tile, and their products.
#pragma once
#include <vector>

#include "vector.h"

// A tile of TILE x TILE outputs, which the compiler is told, reads N x N inputs.
constexpr int N = TILE + 2, POSITIONS = N * N;
// The rows that one pass of the product holds in registers, beside up to three vectors of columns.
constexpr int PANEL = LANES == 16 ? 8 : 4;
// An odd count keeps the strips of one position from falling into the same cache set.
constexpr long STRIP_STRIDE = (POSITIONS | 1) * PANEL;

// Laid out as [panel of rows][strip of columns][position][row][lane], so that a transform fills
// one stretch of memory and a product reads whole cache lines.
struct Stack {
  Vec* data;
  long rows, columns;
  long stride = divide_up(columns, LANES) * STRIP_STRIDE;  // From one panel to the next.

  long panels() const { return divide_up(rows, PANEL); }
  long strips() const { return divide_up(columns, LANES); }
  long size() const { return panels() * stride; }
  Stack slice(long first_column, long count) const {
    return {at(0, first_column / LANES), rows, count, stride};
  }
  Vec* at(long panel, long strip, long position = 0) const {
    return data + panel * stride + strip * STRIP_STRIDE + position * PANEL;
  }
};

// What a product will read next. The hardware cannot guess it, and without prefetching, the
// product waits for memory about as long as it computes.
struct Lookahead {
  std::vector<const Vec*> chunks;
  size_t done = 0;

  void add(const Stack& stack, long position, long first_strip, long end_strip) {
    for (long panel = 0; position < POSITIONS && panel < stack.panels(); panel++)
      for (long strip = first_strip; strip < end_strip; strip++)
        chunks.push_back(stack.at(panel, strip, position));
  }
  INLINE const Vec* next_or(const Vec* cached) {
    return done < chunks.size() ? chunks[done++] : cached;
  }
};

// One panel by WIDTH strips of c = a b, or of c = aT b.
template <bool TRANSPOSED, int WIDTH>
INLINE void multiply_block(const Stack& a, const Stack& b, const Stack& c, long position,
                           long panel, long strip, bool add, Lookahead& ahead) {
  Vec sums[PANEL][WIDTH], *out = c.at(panel, strip, position);
  const long b_panel = b.stride;
  UNROLL for (int j = 0; j < WIDTH; j++)
    UNROLL for (int i = 0; i < PANEL; i++) sums[i][j] = add ? out[j * STRIP_STRIDE + i] : Vec{};
  const long first = panel * PANEL, a_step = TRANSPOSED ? a.stride : STRIP_STRIDE;
  const Vec* lefts = TRANSPOSED ? a.at(0, first / LANES, position) : a.at(panel, 0, position);
  const Vec* rights = b.at(0, strip, position);
  for (size_t depth = 0, end = b.panels(); depth < end; depth++, rights += b_panel) {
    const float* left =
        TRANSPOSED ? (const float*)(lefts + depth * a_step) + first % LANES
                   : (const float*)(lefts + depth * PANEL / LANES * a_step) + depth * PANEL % LANES;
    const Vec* wanted = ahead.next_or(rights);
    // Unrolled further, the sums no longer stay in their registers.
#pragma GCC unroll 2
    for (int k = 0; k < PANEL; k++) {
      prefetch(wanted + k);
      Vec right[WIDTH];
      UNROLL for (int j = 0; j < WIDTH; j++) right[j] = rights[j * STRIP_STRIDE + k];
      UNROLL for (int i = 0; i < PANEL; i++) {
        const float factor = TRANSPOSED ? left[k * LANES + i] : left[i * LANES + k];
        UNROLL for (int j = 0; j < WIDTH; j++) sums[i][j] += factor * right[j];
      }
    }
  }
  UNROLL for (int j = 0; j < WIDTH; j++)
    UNROLL for (int i = 0; i < PANEL; i++) out[j * STRIP_STRIDE + i] = sums[i][j];
}

constexpr long width_at(long strip, long strips) {
  return strips - strip == 4 ? 2 : std::min(strips - strip, 3L);
}

// All threads of a parallel region call it. Each sum has one order, whatever their number.
template <bool TRANSPOSED>
void multiply(const Stack a, const Stack b, const Stack c, bool add = false) {
  Lookahead ahead;
  const long strips = c.strips();
#pragma omp for schedule(static)
  for (long position = 0; position < POSITIONS; position++) {
    for (long strip = 0, width; strip < strips; strip += width) {
      width = width_at(strip, strips);
      // Only the next strips of b and c, or large ones would push each other out of the cache.
      const long end = strip + width, next = end % strips;
      ahead.chunks.clear(), ahead.done = 0;
      for (const Stack* stack : {&b, &c})
        ahead.add(*stack, position + (next == 0), next, next + width_at(next, strips));
      ahead.add(a, position + 1, a.strips() * strip / strips, a.strips() * end / strips);
      for (long panel = 0; panel < c.panels(); panel++) {
        if (width == 3) multiply_block<TRANSPOSED, 3>(a, b, c, position, panel, strip, add, ahead);
        if (width == 2) multiply_block<TRANSPOSED, 2>(a, b, c, position, panel, strip, add, ahead);
        if (width == 1) multiply_block<TRANSPOSED, 1>(a, b, c, position, panel, strip, add, ahead);
      }
    }
  }
}
