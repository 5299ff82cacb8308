// The three products of a sharded classifier's step. Each weight is used only once per sample, so
// a BLAS spends much of its time waiting for memory. These fetch the next rows while they compute,
// and take the optimizer's step while a sum is still in its register.
//
// Shapes: n rows of the weight, d features and B samples. No sum depends on the number of threads.
#include <vector>

#include "vector.h"

// A tile of sums, in registers, is HEIGHT rows by a strip of WIDTH vectors.
constexpr int HEIGHT = LANES == 16 ? 12 : 6, WIDTH = 2, STRIP = WIDTH * LANES;
// The features that are worked on at a time, so that all but the weight stays in the cache.
constexpr long PANEL = 1024;
constexpr long LINE = 16;  // Floats in a cache line.
typedef Vec Tile[HEIGHT][WIDTH];

struct Sgd {
  float lr, weight_decay, momentum;
  int nesterov;
};

// Fetches `rows` rows of `width` floats, which lie `stride` apart, a line for each call of next.
struct Fetcher {
  const float* row;
  long rows, width, stride, column = 0;

  INLINE void next() {
    if (rows <= 0) return;
    prefetch(row + column);
    if ((column += LINE) >= width) column = 0, row += stride, rows--;
  }
};

// A matrix as [strip][row][STRIP]. The odd stride spreads the strips over the cache's sets.
struct Strips {
  long stride;
  std::vector<Vec> data;

  Strips(long rows, long width)
      : stride((rows | 1) * WIDTH), data(divide_up(width, STRIP) * stride) {}
  Vec* at(long column, long row = 0) { return &data[column / STRIP * stride + row * WIDTH]; }
  void fill(const float* matrix, long rows, long width, long row_step) {
    for (long row = 0; row < rows; row++, matrix += row_step) {
      long column = 0;
      for (; column + STRIP <= width; column += STRIP)
        UNROLL for (int j = 0; j < WIDTH; j++)
          at(column, row)[j] = load(matrix + column + j * LANES, LANES);
      if (column < width)
        memcpy(at(column, row), matrix + column, (width - column) * sizeof(float));
    }
  }
};

// sums[i] += left[i * row_step + k * depth_step] * (row k of the strip), for k below depth.
template <int ROWS>
INLINE void accumulate(Tile& sums, const float* left, long row_step, long depth_step,
                       const Vec* strip, long depth) {
#pragma GCC unroll 2
  for (long k = 0; k < depth; k++, left += depth_step, strip += WIDTH)
    UNROLL for (int i = 0; i < ROWS; i++) {
      const float factor = left[i * row_step];
      UNROLL for (int j = 0; j < WIDTH; j++) sums[i][j] += factor * strip[j];
    }
}

static float squared_length(const float* row, long d) {
  Vec sums[WIDTH] = {};
  for (long k = 0; k < d; k += STRIP)
    UNROLL for (int j = 0; j < WIDTH; j++) {
      const Vec values = load(row + k + j * LANES, LANES);
      sums[j] += values * values;
    }
  float total = 0;
  for (int lane = 0; lane < LANES; lane++) total += sums[0][lane] + sums[1][lane];
  return total;
}

template <int ROWS>
static void logits_of_rows(const float* weight, Strips& inputs, float* out, long d, long B,
                           Fetcher ahead) {
  const long lines = divide_up(ROWS, divide_up(B, STRIP));
  for (long column = 0; column < B; column += STRIP) {
    Tile sums = {};
    for (long k = 0; k < d; k += LINE) {
      for (long line = 0; line < lines; line++) ahead.next();
      accumulate<ROWS>(sums, weight + k, d, 1, inputs.at(column, k), LINE);
    }
    float values[ROWS][STRIP];
    UNROLL for (int i = 0; i < ROWS; i++)
      UNROLL for (int j = 0; j < WIDTH; j++) store(values[i] + j * LANES, LANES, sums[i][j]);
    for (int i = 0; i < ROWS; i++)
      memcpy(out + i * B + column, values[i], std::min<long>(STRIP, B - column) * sizeof(float));
  }
}

template <int ROWS>
INLINE void add_to_samples(const float* gradient, const Vec* strip, Vec* totals, long depth,
                           long B) {
  Tile sums;
  UNROLL for (int i = 0; i < ROWS; i++)
    UNROLL for (int j = 0; j < WIDTH; j++) sums[i][j] = totals[i * WIDTH + j];
  accumulate<ROWS>(sums, gradient, 1, B, strip, depth);
  UNROLL for (int i = 0; i < ROWS; i++)
    UNROLL for (int j = 0; j < WIDTH; j++) totals[i * WIDTH + j] = sums[i][j];
}

static void of_inputs_in_panel(const float* gradient, const float* weight, float* out, long n,
                               long d, long B, long width) {
  constexpr long DEPTH = 64;
  Strips block(DEPTH, width), totals(B, width);
  const long lines = divide_up(DEPTH * STRIP / LINE, std::max(1L, B / HEIGHT));
  for (long row = 0; row < n; row += DEPTH) {
    const long depth = std::min(DEPTH, n - row);
    const float* left = gradient + row * B;
    Fetcher ahead = {weight + (row + depth) * d, std::min(DEPTH, n - row - depth), width, d};
    block.fill(weight + row * d, depth, width, d);
    for (long column = 0; column < width; column += STRIP) {
      const Vec* strip = block.at(column);
      long at = 0;
      for (; at + HEIGHT <= B; at += HEIGHT) {
        for (long line = 0; line < lines; line++) ahead.next();
        add_to_samples<HEIGHT>(left + at, strip, totals.at(column, at), depth, B);
      }
      for (; at + 4 <= B; at += 4)
        add_to_samples<4>(left + at, strip, totals.at(column, at), depth, B);
      for (; at < B; at++) add_to_samples<1>(left + at, strip, totals.at(column, at), depth, B);
    }
  }
  for (long sample = 0; sample < B; sample++)
    for (long column = 0; column < width; column += STRIP)
      memcpy(out + sample * d + column, totals.at(column, sample), STRIP * sizeof(float));
}

static void step_row(float* weight, float* buffer, const float* gradient, long width,
                     const Sgd sgd) {
  for (long at = 0; at < width; at += LANES) {
    const Vec old = load(weight + at, LANES);
    Vec change = load(gradient + at, LANES) + sgd.weight_decay * old;
    if (buffer) {
      const Vec velocity = sgd.momentum * load(buffer + at, LANES) + change;
      store(buffer + at, LANES, velocity);
      change = sgd.nesterov ? change + sgd.momentum * velocity : velocity;
    }
    store(weight + at, LANES, old - sgd.lr * change);
  }
}

// The rows are fetched while their gradient is computed, and then stepped.
template <int ROWS>
static void step_rows(float* weight, float* buffer, const float* left, Strips& right,
                      const float* radial, long d, long B, long width, const Sgd sgd) {
  constexpr long LINES = divide_up(ROWS * STRIP, LINE);
  float gradient[ROWS][PANEL + LINE];
  Fetcher weights = {weight, ROWS, width, d}, buffers = {buffer, buffer ? ROWS : 0, width, d};
  const long part = divide_up(B, LINES);
  for (long column = 0; column < width; column += STRIP) {
    Tile sums = {};
    for (long line = 0, k = 0; line < LINES; line++, k += part) {
      weights.next(), buffers.next();
      if (k < B) accumulate<ROWS>(sums, left + k, B, 1, right.at(column, k), std::min(part, B - k));
    }
    UNROLL for (int i = 0; i < ROWS; i++)
      UNROLL for (int j = 0; j < WIDTH; j++)
        store(gradient[i] + column + j * LANES, LANES, sums[i][j]);
  }
  for (int i = 0; i < ROWS; i++) {
    Sgd of_row = sgd;
    if (radial) of_row.weight_decay -= radial[i];
    step_row(weight + i * d, buffer ? buffer + i * d : nullptr, gradient[i], width, of_row);
  }
}

// In all three, d is a multiple of 32, and every matrix is contiguous.
extern "C" {

// out (n x B) = weight @ inputs (d x B). squares (n), unless null, get the rows' squared lengths.
void head_logits(const float* weight, const float* inputs, float* out, float* squares, long n,
                 long d, long B, int threads) {
  Strips strips(d, B);
  strips.fill(inputs, d, B, B);
#pragma omp parallel for schedule(static) num_threads(threads)
  for (long first = 0; first < n; first += HEIGHT) {
    const long end = std::min(n, first + HEIGHT);
    const Fetcher ahead = {weight + end * d, std::min<long>(HEIGHT, n - end), d, d};
    const bool is_whole = end - first == HEIGHT;
    const auto logits = is_whole ? logits_of_rows<HEIGHT> : logits_of_rows<1>;
    for (long row = first; row < end; row += is_whole ? HEIGHT : 1)
      logits(weight + row * d, strips, out + row * B, d, B, ahead);
    for (long row = first; squares && row < end; row++)
      squares[row] = squared_length(weight + row * d, d);
  }
}

// out (B x d) = the transpose of gradient (n x B) @ weight.
void head_of_inputs(const float* gradient, const float* weight, float* out, long n, long d, long B,
                    int threads) {
  const long panel = std::min(PANEL, divide_up(d / STRIP, threads) * STRIP);
#pragma omp parallel for schedule(static) num_threads(threads)
  for (long column = 0; column < d; column += panel)
    of_inputs_in_panel(gradient, weight + column, out + column, n, d, B,
                       std::min(panel, d - column));
}

// A step of SGD on the gradient left (n x B) @ right (B x d), less radial (n) times each row.
// buffer is null without momentum, and radial is null for plain rows.
void head_sgd_step(float* weight, float* buffer, const float* left, const float* right,
                   const float* radial, long n, long d, long B, const Sgd* sgd, int threads) {
  Strips strips(B, std::min(PANEL, d));
  for (long column = 0; column < d; column += PANEL) {
    const long width = std::min(PANEL, d - column);
    strips.fill(right + column, B, width, d);
#pragma omp parallel for schedule(static) num_threads(threads)
    for (long first = 0; first < n; first += HEIGHT) {
      const long end = std::min(n, first + HEIGHT);
      const bool is_whole = end - first == HEIGHT;
      const auto step = is_whole ? step_rows<HEIGHT> : step_rows<1>;
      for (long row = first; row < end; row += is_whole ? HEIGHT : 1)
        step(weight + row * d + column, buffer ? buffer + row * d + column : nullptr,
             left + row * B, strips, radial ? radial + row : nullptr, d, B, width, *sgd);
    }
  }
}
}
