// BatchNorm in training, fused with a residual sum and the activation after it. `input` is
// rows x channels, and each group of rows is normalised by itself.
#include <cmath>
#include <vector>

#include "values.h"

enum Activation { IDENTITY, RELU, GELU, CELU };

// norm.py declares the same fields. `statistics` is 2 x groups x channels: means and variances.
// `sums` has that shape too: the gradients of the shift and of the scale.
struct Job {
  long channels, groups, activation, threads;
  double eps, alpha;
  const long* first_rows;  // Of each group, and the end.
  Values input, residual, output, input_grad, residual_grad;  // The residual may be null.
  float *scale, *shift, *statistics, *sums;
};

namespace {

// Sums are taken in floats over so many rows, and then in doubles, whatever the threads.
constexpr long CHUNK_ROWS = 128;

// The hardware's own prefetch stops at the end of each page.
template <class... Tensors>
INLINE void fetch_ahead(long at, Tensors... tensors) {
  (tensors.fetch(at + 1024), ...);
}

INLINE Vec with_residual(Vec z, const Job& job, long at, long left) {
  if (!job.residual) return z;
  fetch_ahead(at, job.residual);
  return z + job.residual.get(at, left);
}

// e^x for x <= 0, to a relative 2e-7.
INLINE Vec exponential(Vec x) {
  x = x < -30.f ? splat(-30.f) : x;  // Or products with it are denormal, and slow.
  const Ints power = __builtin_convertvector(x * 1.44269504f - 0.5f, Ints);
  const Vec rest = x - __builtin_convertvector(power, Vec) * 0.693147181f;
  Vec series = splat(1.f / 720);
  UNROLL for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = series * rest + term;
  return series * (Vec)((power + 127) << 23);
}

struct Activated {
  Vec value, slope;
};

template <int KIND>
INLINE Activated activate(Vec z, float alpha) {
  if (KIND == RELU) return {z < 0.f ? Vec{} : z, z > 0.f ? splat(1) : Vec{}};
  if (KIND == CELU) {
    const Vec slope = exponential((z > 0.f ? Vec{} : z) * (1 / alpha));
    return {z > 0.f ? z : alpha * (slope - 1.f), slope};
  }
  if (KIND == GELU) {  // Abramowitz and Stegun, 26.2.17: the normal distribution to 8e-8.
    const Vec density = 0.39894228f * exponential(-0.5f * z * z);
    const Vec t = 1.f / (1.f + 0.2316419f * (z < 0.f ? -z : z));
    Vec series = splat(1.330274429f);
    UNROLL for (float term : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f})
      series = series * t + term;
    const Vec tail = density * series * t, below = z < 0.f ? tail : 1.f - tail;
    return {z * below, below + z * density};
  }
  return {z, splat(1)};
}

struct Group {
  const Job& job;
  const long number, channels = job.channels, strips = divide_up(channels, LANES);
  const long first = job.first_rows[number], rows = job.first_rows[number + 1] - first;
  float* const mean = job.statistics + number * channels;
  float* const variance = mean + job.groups * channels;

  // `visit(offset, channel, channels left, two running sums)` for each vector. Returns the totals.
  template <class Visit>
  std::vector<double> sweep(Visit visit) const {
    const long chunks = divide_up(rows, CHUNK_ROWS);
    std::vector<Vec> parts(chunks * strips * 2);
#pragma omp parallel for num_threads(job.threads) schedule(static)
    for (long chunk = 0; chunk < chunks; chunk++) {
      const Visit own = visit;  // A copy on the stack, which no store can alias.
      const long width = channels, end = first + std::min(rows, (chunk + 1) * CHUNK_ROWS);
      Vec* sums = &parts[chunk * strips * 2];
      for (long row = first + chunk * CHUNK_ROWS; row < end; row++)
        for (long channel = 0; channel < width; channel += LANES)
          own(row * width + channel, channel, width - channel, sums + channel / LANES * 2);
    }
    std::vector<double> totals(strips * LANES * 2);
    for (long chunk = 0; chunk < chunks; chunk++)
      for (long strip = 0; strip < strips; strip++)
        for (int which = 0; which < 2; which++)
          for (int lane = 0; lane < LANES; lane++)
            totals[(which * strips + strip) * LANES + lane] +=
                parts[(chunk * strips + strip) * 2 + which][lane];
    return totals;
  }

  std::vector<float> inverse_deviations() const {
    std::vector<float> inverses(channels);
    for (long c = 0; c < channels; c++) inverses[c] = 1 / std::sqrt(variance[c] + job.eps);
    return inverses;
  }

  void measure() const {
    // Measured from the first row, so that a large mean does not swallow the variance.
    const Values input = job.input, origin = input + first * channels;
    const auto totals = sweep([=](long at, long channel, long left, Vec* sums) {
      fetch_ahead(at, input);
      const Vec offset = input.get(at, left) - origin.get(channel, left);
      sums[0] += offset, sums[1] += offset * offset;
    });
    for (long c = 0; c < channels; c++) {
      const double offset = totals[c] / rows;
      mean[c] = origin.get(c - c % LANES, channels - c + c % LANES)[c % LANES] + offset;
      variance[c] = std::max(totals[strips * LANES + c] / rows - offset * offset, 0.);
    }
  }

  template <int KIND>
  void forward() const {
    const auto inverses = inverse_deviations();
    const float *inverse = inverses.data(), *centre = mean;
    sweep([=, job = job](long at, long channel, long left, Vec*) {
      fetch_ahead(at, job.input, job.output);
      const auto of = [&](const float* values) { return load(values + channel, left); };
      const Vec normal = (job.input.get(at, left) - of(centre)) * of(inverse);
      const Vec z = with_residual(normal * of(job.scale) + of(job.shift), job, at, left);
      job.output.set(at, left, activate<KIND>(z, job.alpha).value);
    });
  }

  template <int KIND>
  void backward() const {
    const auto inverses = inverse_deviations();
    const float *inverse = inverses.data(), *centre = mean, share = 1.f / rows;
    // Behind an activation, the first sweep leaves its gradient for the second. That is also the
    // residual's gradient.
    const bool stores = KIND != IDENTITY || job.residual;
    const Values grads = job.residual ? job.residual_grad : stores ? job.input_grad : job.output;
    const auto totals = sweep([=, job = job](long at, long channel, long left, Vec* sums) {
      fetch_ahead(at, job.input, job.output, grads);
      const auto of = [&](const float* values) { return load(values + channel, left); };
      const Vec normal = (job.input.get(at, left) - of(centre)) * of(inverse);
      const Vec z = with_residual(normal * of(job.scale) + of(job.shift), job, at, left);
      const Vec grad = job.output.get(at, left) * activate<KIND>(z, job.alpha).slope;
      if (stores) grads.set(at, left, grad);
      sums[0] += grad, sums[1] += grad * normal;
    });
    float* shift_grad = job.sums + number * channels;
    float* scale_grad = shift_grad + job.groups * channels;
    std::copy_n(&totals[0], channels, shift_grad);
    std::copy_n(&totals[strips * LANES], channels, scale_grad);
    sweep([=, job = job](long at, long channel, long left, Vec*) {
      fetch_ahead(at, job.input, job.input_grad, grads);
      const auto of = [&](const float* values) { return load(values + channel, left); };
      const Vec normal = (job.input.get(at, left) - of(centre)) * of(inverse);
      const Vec through_statistics = (of(shift_grad) + normal * of(scale_grad)) * share;
      const Vec centred = grads.get(at, left) - through_statistics;
      job.input_grad.set(at, left, centred * of(inverse) * of(job.scale));
    });
  }
};

constexpr void (Group::*FORWARDS[])() const = {&Group::forward<IDENTITY>, &Group::forward<RELU>,
                                               &Group::forward<GELU>, &Group::forward<CELU>};
constexpr void (Group::*BACKWARDS[])() const = {&Group::backward<IDENTITY>, &Group::backward<RELU>,
                                                &Group::backward<GELU>, &Group::backward<CELU>};

}  // namespace

extern "C" void forward(const Job& job) {
  for (long number = 0; number < job.groups; number++) {
    const Group group{job, number};
    group.measure();
    (group.*FORWARDS[job.activation])();
  }
}

// `output` holds the output's gradient.
extern "C" void backward(const Job& job) {
  for (long number = 0; number < job.groups; number++)
    (Group{job, number}.*BACKWARDS[job.activation])();
}
