// The operations that work on one token at a time: norms, activations, rotary and routing.
#pragma once

#include <cmath>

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

// The order is that of `ACTIVATIONS` in ops.py.
enum class Activation : int32_t { kNone, kSilu, kGelu, kGeluTanh };

INLINE Floats activate(Floats x, Activation activation) {
  switch (activation) {
    case Activation::kSilu:
      return x / (1.0f + exp(0.0f - x));
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is the sigmoid of 2u.
      return x / (1.0f + exp(x * fma(x * x, 0.044715f, 1.0f) * -1.59576912f));
    case Activation::kGelu: {  // The normal tail is Abramowitz and Stegun's formula 7.1.26.
      const Floats t = 1.0f / fma(abs(x), 0.3275911f * 0.70710678f, 1.0f);
      Floats series = 1.061405429f;
      for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0.0f}) {
        series = fma(series, t, term);
      }
      const Floats tail = series * exp(x * x * -0.5f) * 0.5f;
      return x * where(x < 0.0f, tail, 1.0f - tail);
    }
    default:
      return x;
  }
}

// Writes one head of queries or keys: normed, rotated if there is a `cos`, and scaled.
inline void rotate_head(const float* x, float* y, int64_t size, const Norm& norm, const float* cos,
                        const float* sin, float scale) {
  if (norm.weight) norm(x, y, size), x = y;
  if (!cos) {
    for (int64_t i = 0; i < size; ++i) y[i] = x[i] * scale;
    return;
  }
  for (int64_t half = size / 2, i = 0; i < half; i += kLanes) {
    auto load = [&](const float* from) { return Floats::load(from + i, half - i); };
    const Floats first = load(x), second = load(x + half), c = load(cos), s = load(sin);
    ((first * c - second * s) * scale).store(y + i, half - i);
    ((second * c + first * s) * scale).store(y + half + i, half - i);
  }
}

// Writes the ids and routing weights of a token's top `count` experts. Ties go to the lowest id.
inline void route(const float* logits, int64_t experts, int64_t count, bool renormalize,
                  float* topk_weights, int32_t* topk_ids) {
  float* weights = thread_scratch(experts);
  const float peak = *std::max_element(logits, logits + experts);
  for (int64_t i = 0; i < experts; i += kLanes) {
    exp(Floats::load(logits + i, experts - i) - peak).store(weights + i);
  }
  float of_all = 0, of_chosen = 0;
  for (int64_t i = 0; i < experts; ++i) of_all += weights[i];
  for (int64_t i = 0; i < count; ++i) {
    topk_ids[i] = std::max_element(weights, weights + experts) - weights;
    of_chosen += topk_weights[i] = weights[topk_ids[i]];
    weights[topk_ids[i]] = -1;
  }
  // A logit that is NaN makes every routing weight NaN.
  const float total = renormalize && !std::isnan(of_all) ? of_chosen : of_all;
  for (int64_t i = 0; i < count; ++i) topk_weights[i] /= total;
}

// Sums a token's `count` expert outputs, each times its routing weight, in top-k order.
inline void mix(const float* outputs, const float* topk_weights, int64_t count, int64_t size,
                float* y) {
  for (int64_t i = 0; i < size; i += kLanes) {
    Floats total = 0.0f;
    for (int64_t e = 0; e < count; ++e) {
      total = fma(Floats::load(outputs + e * size + i, size - i), topk_weights[e], total);
    }
    total.store(y + i, size - i);
  }
}

}  // namespace tokenloom
