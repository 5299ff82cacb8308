// 1 x 1 convolution of channels-last tensors, which is a product of matrices. With activations in
// bfloat16 the weights are rounded to it too, and all sums are in float32.
//
// The products work on words of 32 bits: one float32, or two bfloat16 that are neighbours in the
// sum. No sum depends on the number of threads.
#include <vector>

#include "values.h"

// pointwise.py declares the same fields. Both widths are multiples of 32.
struct Job {
  long pixels, channels, filters, threads;
  Values input, output, input_grad;  // `output` is its gradient, backward.
  float *weight, *weight_grad;       // filters x channels
  Bits* scratch;
};

namespace {

// A tile of sums, in registers, is HEIGHT rows by a strip of WIDTH vectors.
constexpr int HEIGHT = LANES == 16 ? 12 : 6, WIDTH = 2, STRIP = WIDTH * LANES;
// The words of the right factor that stay in the cache while the rows of the left one pass by.
constexpr long CACHED_WORDS = LANES == 16 ? 1 << 16 : 1 << 15;
// The most words of pixels that the weights' gradient takes at a time.
constexpr long DEPTH = 256;
constexpr long LINE = 16;  // Words in a cache line.
typedef uint32_t __attribute__((may_alias)) Word;

template <bool HALF>
INLINE Vec add_product(Vec sum, Word word, Bits right) {
  const Bits left = Bits{} + word;
  if (!HALF) return sum + (Vec)left * (Vec)right;
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, (__m512bh)left, (__m512bh)right);
#else
  sum += (Vec)(left << 16) * (Vec)(right << 16);
  return sum + (Vec)(left & 0xffff0000) * (Vec)(right & 0xffff0000);
#endif
}

// Fetches a stretch of memory, a line for each call of next.
struct Fetcher {
  const Word *at = nullptr, *end = nullptr;

  INLINE void next() {
    if (at < end) prefetch(at), at += LINE;
  }
};

// out[i] = (with `add`, +=) the sum of left[i * row_step + k * depth_step] * (row k of `strip`).
template <bool HALF, int ROWS>
INLINE void multiply_tile(const Word* left, long row_step, long depth_step, const Bits* strip,
                          long depth, Values out, long out_step, bool add, Fetcher& ahead) {
  Vec sums[ROWS][WIDTH] = {};
  UNROLL for (int i = 0; i < ROWS; i++)
    UNROLL for (int j = 0; j < WIDTH; j++) out.fetch(i * out_step + j * LANES);
#pragma GCC unroll 2
  for (long k = 0; k < depth; k++, left += depth_step, strip += WIDTH) {
    ahead.next();
    UNROLL for (int i = 0; i < ROWS; i++)
      UNROLL for (int j = 0; j < WIDTH; j++)
        sums[i][j] = add_product<HALF>(sums[i][j], left[i * row_step], strip[j]);
  }
  UNROLL for (int i = 0; i < ROWS; i++)
    UNROLL for (int j = 0; j < WIDTH; j++) {
      const long at = i * out_step + j * LANES;
      out.set(at, LANES, add ? out.get(at, LANES) + sums[i][j] : sums[i][j]);
    }
}

INLINE Bits rounded_bits(Vec v) {
  const Halves halves = to_halves(v);
  return load_halves((const uint16_t*)&halves, LANES);
}

// Lays out `rows` of a matrix as [strip][word of rows][STRIP]. The strips lie `stride` apart.
template <bool HALF>
void pack_rows(Values matrix, long rows, long columns, Bits* packed, long stride) {
  const auto bits = [&](long row, long column) {
    if (row >= rows) return Bits{};
    const long at = row * columns + column;
    matrix.fetch(at + 4 * columns);
    if (!HALF) return (Bits)matrix.get(at, LANES);
    if (matrix.is_half) return load_halves((const uint16_t*)matrix.address(at), LANES);
    return rounded_bits(matrix.get(at, LANES));
  };
#pragma omp for schedule(static)
  for (long row = 0; row < rows; row += 1 + HALF)
    for (long column = 0; column < columns; column += LANES) {
      const Bits words = HALF ? bits(row, column) | bits(row + 1, column) << 16 : bits(row, column);
      packed[column / STRIP * stride + (row >> HALF) * WIDTH + column / LANES % WIDTH] = words;
    }
}

// As pack_rows, for the transpose of the weight.
template <bool HALF>
void pack_transposed(const Job& job, Bits* packed, long stride) {
#pragma omp for schedule(static)
  for (long first = 0; first < job.filters; first += STRIP)
    for (long channel = 0; channel < job.channels; channel += 32) {
      Word block[STRIP][32];
      for (long filter = 0; filter < STRIP; filter++) {
        const float* row = job.weight + (first + filter) * job.channels + channel;
        prefetch(row + 32), prefetch(row + 48);
        for (long at = 0; at < 32; at += LANES)
          Values{(char*)block[filter], HALF}.set(at, LANES, load(row + at, LANES));
      }
      Word* words = (Word*)(packed + first / STRIP * stride) + (channel >> HALF) * STRIP;
      for (long k = 0; k < 32 >> HALF; k++)
        UNROLL for (long filter = 0; filter < STRIP; filter++)
          words[k * STRIP + filter] = block[filter][k];
    }
}

// An odd count of rows spreads the strips over the cache's sets.
constexpr long strip_stride(long depth) { return (depth | 1) * WIDTH; }

// out (pixels x columns) = left (pixels x depth words) @ packed.
template <bool HALF>
void multiply_pixels(const Word* left, long pixels, long depth, const Bits* packed, Values out,
                     long columns) {
  const long at_once = std::max(1L, CACHED_WORDS / depth / STRIP) * STRIP;
  for (long first = 0; first < columns; first += at_once) {
#pragma omp for schedule(static) nowait
    for (long top = 0; top < pixels; top += HEIGHT) {
      const long end = std::min(pixels, top + HEIGHT);
      Fetcher ahead = {left + end * depth, left + std::min(pixels, end + HEIGHT) * depth};
      for (long column = first; column < std::min(columns, first + at_once); column += STRIP) {
        const Bits* strip = packed + column / STRIP * strip_stride(depth);
        const auto tile = [&](auto rows, long row) {
          multiply_tile<HALF, rows>(left + row * depth, depth, 1, strip, depth,
                                    out + (row * columns + column), columns, false, ahead);
        };
        long row = top;
        if (end - top == HEIGHT) tile(std::integral_constant<int, HEIGHT>{}, row), row = end;
        for (; row + 4 <= end; row += 4) tile(std::integral_constant<int, 4>{}, row);
        for (; row < end; row++) tile(std::integral_constant<int, 1>{}, row);
      }
    }
  }
#pragma omp barrier
}

template <bool HALF>
void weight_gradient(const Job& job) {
  constexpr int ROWS = LANES / 2;  // They divide a strip.
  constexpr long stride = strip_stride(DEPTH);
  Bits *inputs = job.scratch, *grads = inputs + job.channels / STRIP * stride;
  const long at_once = CACHED_WORDS / DEPTH / STRIP * STRIP;
  const Values out{(char*)job.weight_grad, false};
  const long part = divide_up(job.pixels, divide_up(job.pixels, DEPTH << HALF));
  for (long top = 0; top < job.pixels; top += part) {
    const long rows = std::min(part, job.pixels - top), depth = divide_up(rows, 1 + HALF);
    pack_rows<HALF>(job.input + top * job.channels, rows, job.channels, inputs, stride);
    pack_rows<HALF>(job.output + top * job.filters, rows, job.filters, grads, stride);
    for (long first = 0; first < job.channels; first += at_once) {
#pragma omp for schedule(static)
      for (long filter = 0; filter < job.filters; filter += ROWS) {
        const Word* left = (const Word*)(grads + filter / STRIP * stride) + filter % STRIP;
        Fetcher nothing;
        for (long at = first; at < std::min(job.channels, first + at_once); at += STRIP)
          multiply_tile<HALF, ROWS>(left, 1, STRIP, inputs + at / STRIP * stride, depth,
                                    out + (filter * job.channels + at), job.channels, top > 0,
                                    nothing);
      }
    }
  }
}

template <bool HALF>
void forward_as(const Job& job) {
  const long depth = job.channels >> HALF;
  pack_transposed<HALF>(job, job.scratch, strip_stride(depth));
  multiply_pixels<HALF>((const Word*)job.input.data, job.pixels, depth, job.scratch, job.output,
                        job.filters);
}

template <bool HALF>
void backward_as(const Job& job) {
  if (job.weight_grad) weight_gradient<HALF>(job);
  if (!job.input_grad) return;
  const long depth = job.filters >> HALF;
  const Values weight{(char*)job.weight, false};
  pack_rows<HALF>(weight, job.filters, job.channels, job.scratch, strip_stride(depth));
  multiply_pixels<HALF>((const Word*)job.output.data, job.pixels, depth, job.scratch,
                        job.input_grad, job.channels);
}

}  // namespace

// In bytes: the packed weights, or some pixels of both activations.
extern "C" long scratch_size(const Job& job) {
  const long weights = (job.channels + 1) * (job.filters + 1);
  return sizeof(Word) * std::max(weights, (DEPTH + 1) * (job.channels + job.filters));
}

extern "C" void forward(const Job& job) {
#pragma omp parallel num_threads(job.threads)
  job.input.is_half ? forward_as<true>(job) : forward_as<false>(job);
}

extern "C" void backward(const Job& job) {
#pragma omp parallel num_threads(job.threads)
  job.input.is_half ? backward_as<true>(job) : backward_as<false>(job);
}
