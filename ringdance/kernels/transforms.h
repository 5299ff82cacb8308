// Between a square of SIDE x SIDE values and its values at N x N interpolation points.
//
// A table has a row of SIDE coefficients for each point. Points 1 and 2, 3 and 4, ... are mirror
// images, so their rows differ only in the signs of the odd terms, which halves the work.
#pragma once
#include "matrices.h"

constexpr bool opens_pair(int point) { return point % 2 == 1 && point + 1 < N; }

// Point 0 is zero, and with an even N the last one is infinity. Their rows are mostly zeros. In
// the inputs' table, which interpolates, so are the other rows' terms for those two points.
constexpr bool has_term(int side, int point, int k) {
  const bool is_zero = point == 0, is_infinity = point == N - 1 && N % 2 == 0;
  if (side < N) return is_zero ? k == 0 : !is_infinity || k == side - 1;
  if (is_zero || is_infinity) return k % 2 == is_infinity;
  return k > 0 && (k < N - 1 || N % 2);
}

// Hides from the compiler that each line has the same table, which it would copy for every tile.
INLINE const Vec* unknown(const Vec* table) {
  asm volatile("" : "+r"(table));
  return table;
}

template <int SIDE>
INLINE void spread_line(const Vec* table, const Vec* in, int in_step, Vec* out, int out_step) {
  Vec values[SIDE];
  UNROLL for (int k = 0; k < SIDE; k++) values[k] = in[k * in_step];
  UNROLL for (int point = 0; point < N; point++) {
    if (opens_pair(point - 1)) continue;
    Vec halves[2] = {-Vec{}, -Vec{}};  // Adding to -0 changes nothing, so the compiler drops it.
    UNROLL for (int k = 0; k < SIDE; k++)
      if (has_term(SIDE, point, k)) halves[k % 2] += table[point * SIDE + k] * values[k];
    out[point * out_step] = halves[0] + halves[1];
    if (opens_pair(point)) out[(point + 1) * out_step] = halves[0] - halves[1];
  }
}

// The transpose of spread_line.
template <int SIDE>
INLINE void gather_line(const Vec* table, const Vec* in, int in_step, Vec* out, int out_step) {
  Vec sums[SIDE];
  UNROLL for (int k = 0; k < SIDE; k++) sums[k] = -Vec{};
  UNROLL for (int point = 0; point < N; point++) {
    if (opens_pair(point - 1)) continue;
    Vec halves[2] = {in[point * in_step], in[point * in_step]};
    if (opens_pair(point)) {
      halves[0] += in[(point + 1) * in_step];
      halves[1] -= in[(point + 1) * in_step];
    }
    UNROLL for (int k = 0; k < SIDE; k++)
      if (has_term(SIDE, point, k)) sums[k] += table[point * SIDE + k] * halves[k % 2];
  }
  UNROLL for (int k = 0; k < SIDE; k++) out[k * out_step] = sums[k];
}

// Walks over a stack. All threads of a parallel region call it, and each keeps to its own strips,
// so that `visit(row, column, square)` may add to what other rows have written.
// With SPREAD, `visit` fills the square that goes into the stack. Else it gets the one from there.
template <bool SPREAD, int SIDE, class Visit>
void transform(const float* coefficients, const Stack stack, Visit visit) {
  Vec table[N * SIDE];
  for (int i = 0; i < N * SIDE; i++) table[i] = splat(coefficients[i]);
  for (long panel = 0; panel < stack.panels(); panel++) {
#pragma omp for schedule(static) nowait
    for (long strip = 0; strip < stack.strips(); strip++) {
      for (int i = 0; i < PANEL; i++) {
        Vec square[SIDE * SIDE], half[N * SIDE], *points = stack.at(panel, strip) + i;
        const Vec* next = stack.at(panel, strip + 1) + i * POSITIONS;
        if (panel * PANEL + i >= stack.rows) {
          for (int p = 0; SPREAD && p < POSITIONS; p++) points[p * PANEL] = Vec{};
        } else if constexpr (SPREAD) {
          visit(panel * PANEL + i, strip * LANES, square);
          for (int x = 0; x < SIDE; x++)
            spread_line<SIDE>(unknown(table), square + x, SIDE, half + x, SIDE);
          for (int y = 0; y < N; y++) {
            UNROLL for (int x = 0; x < N; x++) prefetch(next + y * N + x);
            spread_line<SIDE>(unknown(table), half + y * SIDE, 1, points + y * N * PANEL, PANEL);
          }
        } else {
          for (int y = 0; y < N; y++) {
            UNROLL for (int x = 0; x < N; x++) prefetch(next + y * N + x);
            gather_line<SIDE>(unknown(table), points + y * N * PANEL, PANEL, half + y * SIDE, 1);
          }
          for (int x = 0; x < SIDE; x++)
            gather_line<SIDE>(unknown(table), half + x, SIDE, square + x, SIDE);
          visit(panel * PANEL + i, strip * LANES, square);
        }
      }
    }
  }
#pragma omp barrier
}
