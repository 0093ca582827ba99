// Chooses each token's experts, and sums their outputs.
#pragma once

#include "ffi.h"
#include "rowwise.h"

namespace tokenloom {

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

namespace kernels {

void route(Options options, Array logits, Array num_valid, Array topk_weights, Array topk_ids) {
  const bool renormalize = options[0];
  for_each_row(*num_valid.ints(), [&](int64_t row) {
    tokenloom::route(logits.floats(row), logits.size(1), topk_ids.size(1), renormalize,
                     topk_weights.floats(row), topk_ids.ints(row));
  });
}

void mix(Options, Array outputs, Array topk_weights, Array num_valid, Array y) {
  for_each_row(*num_valid.ints(), [&](int64_t row) {
    tokenloom::mix(outputs.floats(row), topk_weights.floats(row), topk_weights.size(1), y.size(1),
                   y.floats(row));
  });
}

}  // namespace kernels

EXPORT(route);
EXPORT(mix);

}  // namespace tokenloom
