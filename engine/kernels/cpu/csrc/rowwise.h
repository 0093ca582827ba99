// Norms, scaling, and the loop of every kernel that works on one token at a time.
#pragma once

#include <cmath>

#include "ffi.h"
#include "threads.h"

namespace tokenloom {

// Runs `body(row)` for each row, in parallel. Rows are short, so a work item is several of them.
template <class Body>
void for_each_row(int64_t rows, const Body& body) {
  constexpr int64_t kRun = 8;
  parallel_for(ceil_div(rows, kRun), [&](int64_t run) {
    for (int64_t row = run * kRun; row < std::min(rows, (run + 1) * kRun); ++row) body(row);
  });
}

// LayerNorm if there is a bias, or else RMSNorm. Without a weight it copies. `x` may alias `y`.
struct Norm {
  const float *weight, *bias;
  float eps;

  void operator()(const float* x, float* y, int64_t size) const {
    if (!weight) return void(std::memmove(y, x, size * sizeof(float)));
    Floats total = 0.0f, squares = 0.0f;
    for (int64_t i = 0; bias && i < size; i += kLanes)
      total = total + Floats::load(x + i, size - i);
    const float mean = sum(total) / size;
    auto centred = [&](int64_t i) { return Floats::load(x + i, size - i) - mean; };
    for (int64_t i = 0; i < size; i += kLanes) {
      const Floats value = where(lane_numbers() < Ints(size - i), centred(i), 0.0f);
      squares = fma(value, value, squares);
    }
    const float scale = 1 / std::sqrt(sum(squares) / size + eps);
    for (int64_t i = 0; i < size; i += kLanes) {
      const Floats scaled = centred(i) * scale * Floats::load(weight + i, size - i);
      (bias ? scaled + Floats::load(bias + i, size - i) : scaled).store(y + i, size - i);
    }
  }
};

namespace kernels {

void norm(Options options, Array x, Array num_valid, Array weight, Array bias, Array y) {
  const Norm norm{weight.floats(), bias.floats(), float(options[0])};
  for_each_row(*num_valid.ints(),
               [&](int64_t row) { norm(x.floats(row), y.floats(row), x.size(1)); });
}

void multiply_add(Options, Array x, Array factor, Array addend, Array num_valid, Array y) {
  const int64_t size = x.size(1);
  for_each_row(*num_valid.ints(), [&](int64_t row) {
    for (int64_t i = 0; i < size; i += kLanes) {
      Floats value = Floats::load(x.floats(row) + i, size - i) * *factor.floats();
      if (addend.data) value = value + Floats::load(addend.floats(row) + i, size - i);
      value.store(y.floats(row) + i, size - i);
    }
  });
}

}  // namespace kernels

EXPORT(norm);
EXPORT(multiply_add);

}  // namespace tokenloom
