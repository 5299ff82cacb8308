// 3 x 3 convolution with padding 1 by Winograd's method, for tiles of TILE x TILE outputs, with
// an optional 2 x 2 max-pool. All tensors are channels-last, and the arithmetic is in float32.
#include "transforms.h"
#include "values.h"

// winograd.py declares the same fields. The gradients and `winners` may be null.
struct Job {
  long images, height, width, channels, filters, pools, block, threads;
  const float *input_table, *filter_table, *output_table;
  Values input, output, input_grad;  // `output` is its gradient, backward.
  float *weight, *weight_grad;
  int8_t* winners;  // Of each pooled value: which of its four it is. Padded to 16 filters.
  Vec* scratch;
};

namespace {

// A pool's window must not span two tiles. Tiles of an odd size are therefore pooled in patches of
// 2 x 2, which are neighbours in a panel. A patch of even tiles is a single one.
constexpr int PATCH_ACROSS = 1 + TILE % 2, PATCH_TILES = PATCH_ACROSS * PATCH_ACROSS;
constexpr int PATCH = PATCH_ACROSS * TILE;
constexpr int CORNERS[] = {0, 1, PATCH, PATCH + 1};

struct Place {
  long image, y, x;
};

struct Tiling {
  const Job& job;
  const int shrink = job.pools ? 2 : 1;
  const long out_height = job.height / shrink, out_width = job.width / shrink;
  const int joined = job.pools ? PATCH_ACROSS : 1, side = joined * TILE;
  const int across = divide_up(out_width * shrink, side);
  const int per_image = divide_up(out_height * shrink, side) * across * joined * joined;
  const long count = job.images * per_image;

  // From a value to about the same one in the next panel of tiles, which is fetched meanwhile.
  long ahead(long height, long width, long channels, int shrink = 1) const {
    const long rows = divide_up(PANEL, across * joined * joined) * side / shrink;
    return (per_image > PANEL ? rows : divide_up(PANEL, per_image) * height) * width * channels;
  }
  const long input_ahead = ahead(job.height, job.width, job.channels);
  const long output_ahead = ahead(out_height, out_width, job.filters, shrink);

  Place place(unsigned tile) const {
    const unsigned patch = tile % per_image >> 2 * (joined - 1), part = joined > 1 ? tile % 4 : 0;
    const long top = patch / across * side, left = patch % across * side;
    return {tile / per_image, top + part / 2 * TILE, left + part % 2 * TILE};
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

  // `visit(index in the square, pixel)` for a tile's outputs. With a SHRINK of 2, it is for the
  // corners of the pooled ones in the patch that begins with this tile.
  template <int SHRINK, class Visit, class Outside>
  INLINE void outputs(long tile, Visit visit, Outside outside) const {
    const auto [image, top, left] = place(tile);
    constexpr int SIDE = SHRINK == 2 ? PATCH : TILE;
    for (int y = 0; y < SIDE / SHRINK; y++) {
      const long row = top / SHRINK + y, end = row < out_height ? out_width : 0;
      const long start = (image * out_height + row) * out_width + left / SHRINK;
      UNROLL for (int x = 0; x < SIDE / SHRINK; x++) {
        if (left / SHRINK + x < end) visit((y * SIDE + x) * SHRINK, start + x);
        else outside((y * SIDE + x) * SHRINK);
      }
    }
  }

  Bytes* winners(long pixel, long filter) const {
    return (Bytes*)(job.winners + pixel * divide_up(job.filters, 16) * 16 + filter);
  }
};

constexpr auto nothing = [](int) {};

// `visit(index in the tile's square, index in its patch)` for each output of the tile in `row`.
template <class Visit>
INLINE void within_patch(long row, Visit visit) {
  const int part = row % PATCH_TILES, corner = (part / 2 * PATCH + part % 2) * TILE;
  for (int y = 0; y < TILE; y++)
    UNROLL for (int x = 0; x < TILE; x++) visit(y * TILE + x, corner + y * PATCH + x);
}

Stack take(Vec*& scratch, long rows, long columns) {
  const Stack stack{scratch, rows, columns};
  scratch += stack.size();
  return stack;
}

void spread_inputs(const Tiling& tiling, long first, const Stack& stack) {
  transform<true, N>(tiling.job.input_table, stack, [&](long row, long channel, Vec* square) {
    const Values input = tiling.job.input;
    const long left = stack.columns - channel, ahead = tiling.input_ahead;
    const auto read = [&](int i, long at) {
      square[i] = input.get(at, left);
      input.fetch(at + ahead);
    };
    tiling.inputs(first + row, channel, read, [&](int i) { square[i] = Vec{}; });
  });
}

void gather_outputs(const Tiling& tiling, long first, const Stack& stack) {
  const Job& job = tiling.job;
  Vec joined[PATCH * PATCH];
  transform<false, TILE>(job.output_table, stack, [&](long row, long filter, Vec* square) {
    const long filters = job.filters, left = filters - filter;
    const Values output = job.output + filter;
    Vec* patch = PATCH_TILES > 1 ? joined : square;
    const auto write = [&](Vec value, long pixel) {
      output.set(pixel * filters, left, value);
      output.fetch(pixel * filters + tiling.output_ahead);
    };
    const auto pool = [&](int i, long pixel) {
      Ints winner{};
      Vec best = patch[i];
      UNROLL for (int corner = 1; corner < 4; corner++) {
        const Ints wins = patch[i + CORNERS[corner]] > best;
        best = wins ? patch[i + CORNERS[corner]] : best;
        winner = wins ? Ints{} + corner : winner;
      }
      write(best, pixel);
      prefetch((char*)tiling.winners(pixel, filter) + tiling.output_ahead);
      *tiling.winners(pixel, filter) = narrow(winner);
    };
    const auto plain = [&](int i, long pixel) { write(square[i], pixel); };
    if (!job.pools) return tiling.outputs<1>(first + row, plain, nothing);
    if (PATCH_TILES > 1) within_patch(row, [&](int i, int at) { joined[at] = square[i]; });
    if ((row + 1) % PATCH_TILES == 0)
      tiling.outputs<2>(first + row + 1 - PATCH_TILES, pool, nothing);
  });
}

void spread_output_grads(const Tiling& tiling, long first, const Stack& stack) {
  const Job& job = tiling.job;
  Vec joined[PATCH * PATCH];
  transform<true, TILE>(job.output_table, stack, [&](long row, long filter, Vec* square) {
    const long filters = job.filters, left = filters - filter;
    const Values grads = job.output + filter;
    Vec* patch = PATCH_TILES > 1 ? joined : square;
    const auto read = [&](long pixel) {
      grads.fetch(pixel * filters + tiling.output_ahead);
      return grads.get(pixel * filters, left);
    };
    const auto unpool = [&](int i, long pixel) {
      const Vec grad = read(pixel);
      prefetch((char*)tiling.winners(pixel, filter) + tiling.output_ahead);
      const Ints winner = widen(*tiling.winners(pixel, filter));
      UNROLL for (int corner = 0; corner < 4; corner++)
        patch[i + CORNERS[corner]] = winner == corner ? grad : Vec{};
    };
    const auto clear_four = [&](int i) {
      UNROLL for (int corner : CORNERS) patch[i + corner] = Vec{};
    };
    const auto plain = [&](int i, long pixel) { square[i] = read(pixel); };
    if (!job.pools) return tiling.outputs<1>(first + row, plain, [&](int i) { square[i] = Vec{}; });
    if (row % PATCH_TILES == 0) tiling.outputs<2>(first + row, unpool, clear_four);
    if (PATCH_TILES > 1) within_patch(row, [&](int i, int at) { square[i] = joined[at]; });
  });
}

void gather_input_grads(const Tiling& tiling, long first, const Stack& stack) {
  const Job& job = tiling.job;
  const long pixels = job.height * job.width, channels = job.channels;
  const Values grads = job.input_grad;
  transform<false, N>(job.input_table, stack, [&](long row, long channel, Vec* square) {
    const long left = channels - channel, tile = first + row;
    if (tile % tiling.per_image == 0) {  // Cleared only now, so that the sums find it in the cache.
      const Values image = grads + (tile / tiling.per_image * pixels * channels + channel);
      for (long pixel = 0; pixel < pixels; pixel++) {
        image.set(pixel * channels, left, Vec{});
        image.fetch((pixel + pixels * divide_up(PANEL, tiling.per_image)) * channels);
      }
    }
    const auto add = [&](int i, long at) { grads.set(at, left, grads.get(at, left) + square[i]); };
    tiling.inputs(tile, channel, add, nothing);
  });
}

// The columns of the filters that are transformed at once. A single block of tiles uses each of
// them once, so they are best used while they are still in the cache.
long slice_width(const Tiling& tiling, long columns) {
  const bool is_single = tiling.count <= tiling.job.block;
  return is_single ? std::min(columns, 3 * LANES * tiling.job.threads) : columns;
}

// Rows are channels, and columns are the filters from `first` on.
void spread_filters_by_channel(const Job& job, long first, const Stack& stack) {
  // A whole panel is transposed at once, since the lines that it reads crowd a few cache sets.
  float turned[PANEL][9][LANES] = {};
  transform<true, 3>(job.filter_table, stack, [&](long channel, long column, Vec* square) {
    const long count = std::min<long>(LANES, stack.columns - column);
    for (long lane = 0; channel % PANEL == 0 && lane < count; lane++)
      for (int i = 0; i < 9; i++) {
        const float* weight = job.weight + ((first + column + lane) * 9 + i) * job.channels;
        prefetch(weight + channel + 16);
        UNROLL for (int k = 0; k < PANEL; k++) turned[k][i][lane] = weight[channel + k];
      }
    memcpy(square, turned[channel % PANEL], sizeof turned[0]);
  });
}

// In these two, rows are filters, and columns are the channels from `first` on.
void spread_filters(const Job& job, long first, const Stack& stack) {
  transform<true, 3>(job.filter_table, stack, [&](long filter, long column, Vec* square) {
    const float* weight = job.weight + filter * 9 * job.channels + first + column;
    for (int i = 0; i < 9; i++) {
      square[i] = load(weight + i * job.channels, stack.columns - column);
      prefetch(weight + (9 * PANEL + i) * job.channels);
    }
  });
}

void gather_filter_grads(const Job& job, long first, const Stack& stack) {
  transform<false, 3>(job.filter_table, stack, [&](long filter, long column, Vec* square) {
    float* grad = job.weight_grad + filter * 9 * job.channels + first + column;
    for (int i = 0; i < 9; i++) {
      store(grad + i * job.channels, stack.columns - column, square[i]);
      prefetch(grad + (9 * PANEL + i) * job.channels);
    }
  });
}

}  // namespace

// In bytes: the filters and their gradient, and a block of inputs and of outputs.
extern "C" long scratch_size(const Job& job) {
  const Tiling tiling{job};
  const auto size = [](long rows, long columns) { return Stack{nullptr, rows, columns}.size(); };
  const long filters = std::max(size(job.channels, slice_width(tiling, job.filters)),
                                size(job.filters, slice_width(tiling, job.channels)));
  return sizeof(Vec) * (2 * filters + size(job.block, job.channels) + size(job.block, job.filters));
}

extern "C" void forward(const Job& job) {
  const Tiling tiling{job};
  const long width = slice_width(tiling, job.filters);
#pragma omp parallel num_threads(job.threads)
  {
    Vec* scratch = job.scratch;
    Stack filters = take(scratch, job.channels, width);
    Stack inputs = take(scratch, job.block, job.channels);
    Stack outputs = take(scratch, job.block, job.filters);
    for (long first = 0; first < tiling.count; first += job.block) {
      inputs.rows = outputs.rows = std::min(job.block, tiling.count - first);
      spread_inputs(tiling, first, inputs);
      for (long column = 0; column < job.filters; column += width) {
        filters.columns = std::min(width, job.filters - column);
        if (first == 0) spread_filters_by_channel(job, column, filters);
        multiply<false>(inputs, filters, outputs.slice(column, filters.columns));
      }
      gather_outputs(tiling, first, outputs);
    }
  }
}

// The forward pass, transposed. Both gradients share the transform of the output's gradient.
extern "C" void backward(const Job& job) {
  const Tiling tiling{job};
  const long width = slice_width(tiling, job.channels);
#pragma omp parallel num_threads(job.threads)
  {
    Vec* scratch = job.scratch;
    Stack filters = take(scratch, job.filters, width);
    Stack sums = take(scratch, job.filters, width);
    Stack inputs = take(scratch, job.block, job.channels);
    Stack outputs = take(scratch, job.block, job.filters);
    for (long first = 0; first < tiling.count; first += job.block) {
      inputs.rows = outputs.rows = std::min(job.block, tiling.count - first);
      spread_output_grads(tiling, first, outputs);
      if (job.weight_grad) spread_inputs(tiling, first, inputs);
      for (long column = 0; column < job.channels; column += width) {
        filters.columns = sums.columns = std::min(width, job.channels - column);
        const Stack channels = inputs.slice(column, filters.columns);
        if (job.weight_grad) {
          multiply<true>(outputs, channels, sums, first > 0);
          if (first + job.block >= tiling.count) gather_filter_grads(job, column, sums);
        }
        if (job.input_grad) {
          if (first == 0) spread_filters(job, column, filters);
          multiply<false>(outputs, filters, channels);
        }
      }
      if (job.input_grad) gather_input_grads(tiling, first, inputs);
    }
  }
}
