// 3 x 3 convolution with padding 1 by Winograd's method, for tiles of TILE x TILE outputs, with
// an optional 2 x 2 max-pool. All tensors are float32 and channels-last.
#include "transforms.h"

// winograd.py declares the same fields. The gradients and `winners` may be null.
struct Job {
  long images, height, width, channels, filters, pools, block, threads;
  const float *input_table, *filter_table, *output_table;
  float *input, *weight, *output, *input_grad, *weight_grad;  // `output` is its gradient, backward.
  int8_t* winners;  // Of each pooled value: which of its four it is. Padded to 16 filters.
  Vec* scratch;
};

namespace {

struct Place {
  long image, y, x;
};

struct Tiling {
  const Job& job;
  const int shrink = job.pools ? 2 : 1;
  const long out_height = job.height / shrink, out_width = job.width / shrink;
  const int across = divide_up(out_width * shrink, TILE);
  const int per_image = divide_up(out_height * shrink, TILE) * across;
  const long count = job.images * per_image;

  Place place(unsigned tile) const {
    const unsigned within = tile % per_image;
    return {tile / per_image, within / across * TILE, within % across * TILE};
  }

  // `visit(index in the square, offset in the tensor)` for the input pixels that a tile reads.
  template <class Visit, class Outside>
  INLINE void inputs(long tile, long channel, Visit visit, Outside outside) const {
    const auto [image, top, left] = place(tile);
    const long height = job.height, width = job.width, channels = job.channels;
    for (int y = 0; y < N; y++) {
      const size_t row = top + y - 1, end = row < size_t(height) ? width : 0;
      const long start = ((image * height + row) * width + left - 1) * channels + channel;
      UNROLL for (int x = 0; x < N; x++) {
        if (size_t(left + x - 1) < end) visit(y * N + x, start + x * channels);
        else outside(y * N + x);
      }
    }
  }

  // `visit(index in the square, pixel)` for a tile's outputs, or the corners of its pooled ones.
  template <int SHRINK, class Visit, class Outside>
  INLINE void outputs(long tile, Visit visit, Outside outside) const {
    const auto [image, top, left] = place(tile);
    for (int y = 0; y < TILE / SHRINK; y++) {
      const long row = top / SHRINK + y, end = row < out_height ? out_width : 0;
      const long start = (image * out_height + row) * out_width + left / SHRINK;
      UNROLL for (int x = 0; x < TILE / SHRINK; x++) {
        if (left / SHRINK + x < end) visit((y * TILE + x) * SHRINK, start + x);
        else outside((y * TILE + x) * SHRINK);
      }
    }
  }

  Bytes* winners(long pixel, long filter) const {
    return (Bytes*)(job.winners + pixel * divide_up(job.filters, 16) * 16 + filter);
  }
};

constexpr int CORNERS[] = {0, 1, TILE, TILE + 1};
constexpr auto nothing = [](int) {};

Stack take(Vec*& scratch, long rows, long columns) {
  const Stack stack{scratch, rows, columns};
  scratch += stack.size();
  return stack;
}

void spread_inputs(const Tiling& tiling, long first, const Stack& stack) {
  const float* input = tiling.job.input;
  transform<true, N>(tiling.job.input_table, stack, [&](long row, long channel, Vec* square) {
    const long left = stack.columns - channel;
    const auto read = [&](int i, long at) {
      square[i] = load(input + at, left);
      prefetch(input + at + LANES);
    };
    tiling.inputs(first + row, channel, read, [&](int i) { square[i] = Vec{}; });
  });
}

void gather_outputs(const Tiling& tiling, long first, const Stack& stack) {
  const Job& job = tiling.job;
  transform<false, TILE>(job.output_table, stack, [&](long row, long filter, Vec* square) {
    const long filters = job.filters, left = filters - filter;
    float* output = job.output + filter;
    const auto write = [&](int i, long pixel) {
      store(output + pixel * filters, left, square[i]);
      prefetch(output + pixel * filters + LANES);
    };
    const auto pool = [&](int i, long pixel) {
      Ints winner{};
      UNROLL for (int corner = 1; corner < 4; corner++) {
        const Ints wins = square[i + CORNERS[corner]] > square[i];
        square[i] = wins ? square[i + CORNERS[corner]] : square[i];
        winner = wins ? Ints{} + corner : winner;
      }
      write(i, pixel);
      *tiling.winners(pixel, filter) = __builtin_convertvector(winner, Bytes);
    };
    if (job.pools) tiling.outputs<2>(first + row, pool, nothing);
    else tiling.outputs<1>(first + row, write, nothing);
  });
}

void spread_output_grads(const Tiling& tiling, long first, const Stack& stack) {
  const Job& job = tiling.job;
  transform<true, TILE>(job.output_table, stack, [&](long row, long filter, Vec* square) {
    const long filters = job.filters, left = filters - filter;
    const float* grads = job.output + filter;
    const auto read = [&](int i, long pixel) {
      square[i] = load(grads + pixel * filters, left);
      prefetch(grads + pixel * filters + LANES);
    };
    const auto unpool = [&](int i, long pixel) {
      read(i, pixel);
      const Vec grad = square[i];
      const Ints winner = widen(*tiling.winners(pixel, filter));
      UNROLL for (int corner = 0; corner < 4; corner++)
        square[i + CORNERS[corner]] = winner == corner ? grad : Vec{};
    };
    const auto clear_four = [&](int i) {
      UNROLL for (int corner : CORNERS) square[i + corner] = Vec{};
    };
    if (job.pools) tiling.outputs<2>(first + row, unpool, clear_four);
    else tiling.outputs<1>(first + row, read, [&](int i) { square[i] = Vec{}; });
  });
}

void gather_input_grads(const Tiling& tiling, long first, const Stack& stack) {
  const Job& job = tiling.job;
  const long pixels = job.height * job.width, channels = job.channels;
  float* grads = job.input_grad;
  transform<false, N>(job.input_table, stack, [&](long row, long channel, Vec* square) {
    const long left = channels - channel, tile = first + row;
    if (tile % tiling.per_image == 0) {  // Cleared only now, so that the sums find it in the cache.
      float* image = grads + tile / tiling.per_image * pixels * channels + channel;
      for (long pixel = 0; pixel < pixels; pixel++) {
        store(image + pixel * channels, left, Vec{});
        prefetch(image + pixel * channels + LANES);
      }
    }
    const auto add = [&](int i, long at) {
      store(grads + at, left, load(grads + at, left) + square[i]);
    };
    tiling.inputs(tile, channel, add, nothing);
  });
}

}  // namespace

// In bytes: the filters and their gradient, and a block of inputs and of outputs.
extern "C" long scratch_size(const Job& job) {
  const auto size = [](long rows, long columns) { return Stack{nullptr, rows, columns}.size(); };
  const long filters = std::max(size(job.channels, job.filters), size(job.filters, job.channels));
  return sizeof(Vec) * (2 * filters + size(job.block, job.channels) + size(job.block, job.filters));
}

extern "C" void forward(const Job& job) {
  const Tiling tiling{job};
#pragma omp parallel num_threads(job.threads)
  {
    Vec* scratch = job.scratch;
    const Stack filters = take(scratch, job.channels, job.filters);
    Stack inputs = take(scratch, job.block, job.channels);
    Stack outputs = take(scratch, job.block, job.filters);
    transform<true, 3>(job.filter_table, filters, [&](long channel, long filter, Vec* square) {
      const long count = std::min<long>(LANES, job.filters - filter);
      if (count < LANES) std::fill_n(square, 9, Vec{});
      for (long lane = 0; lane < count; lane++) {
        const float* weight = job.weight + (filter + lane) * 9 * job.channels + channel;
        UNROLL for (int i = 0; i < 9; i++) ((float*)(square + i))[lane] = weight[i * job.channels];
      }
    });
    for (long first = 0; first < tiling.count; first += job.block) {
      inputs.rows = outputs.rows = std::min(job.block, tiling.count - first);
      spread_inputs(tiling, first, inputs);
      multiply<false>(inputs, filters, outputs);
      gather_outputs(tiling, first, outputs);
    }
  }
}

// The forward pass, transposed. Both gradients share the transform of the output's gradient.
extern "C" void backward(const Job& job) {
  const Tiling tiling{job};
  const long channels = job.channels;
#pragma omp parallel num_threads(job.threads)
  {
    Vec* scratch = job.scratch;
    const Stack filters = take(scratch, job.filters, channels);
    const Stack sums = take(scratch, job.filters, channels);
    Stack inputs = take(scratch, job.block, channels);
    Stack outputs = take(scratch, job.block, job.filters);
    if (job.input_grad)
      transform<true, 3>(job.filter_table, filters, [&](long filter, long channel, Vec* square) {
        const float* weight = job.weight + filter * 9 * channels + channel;
        for (int i = 0; i < 9; i++) square[i] = load(weight + i * channels, channels - channel);
      });
    for (long first = 0; first < tiling.count; first += job.block) {
      inputs.rows = outputs.rows = std::min(job.block, tiling.count - first);
      spread_output_grads(tiling, first, outputs);
      if (job.weight_grad) {
        spread_inputs(tiling, first, inputs);
        multiply<true>(outputs, inputs, sums, first > 0);
      }
      if (job.input_grad) {
        multiply<false>(outputs, filters, inputs);
        gather_input_grads(tiling, first, inputs);
      }
    }
    if (job.weight_grad)
      transform<false, 3>(job.filter_table, sums, [&](long filter, long channel, Vec* square) {
        float* grad = job.weight_grad + filter * 9 * channels + channel;
        for (int i = 0; i < 9; i++) store(grad + i * channels, channels - channel, square[i]);
      });
  }
}
