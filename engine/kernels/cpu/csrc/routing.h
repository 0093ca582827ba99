// Chooses each token's experts, and sums their outputs.
#pragma once

#include "activation.h"
#include "ffi.h"
#include "rowwise.h"

namespace tokenloom {

// routing.py explains the fields.
struct Router {
  int64_t experts, count;
  bool renormalize;
  float scale;
  int64_t groups, chosen_groups;
  const float *correction, *expert_scales;  // [experts], or null

  // Writes the ids and routing weights of a token's top `count` experts. Ties go to the lowest id.
  // A logit that is NaN makes every routing weight NaN.
  void operator()(const float* logits, float* topk_weights, int32_t* topk_ids) const {
    const int64_t padded = ceil_div(experts, kLanes) * kLanes;
    float *scores = thread_scratch(2 * padded + groups), *ranked = scores + padded;
    const float peak = *std::max_element(logits, logits + experts);
    for (int64_t i = 0; i < experts; i += kLanes) {
      const Floats logit = Floats::load(logits + i, experts - i);
      const Floats score = correction ? sigmoid(logit) : exp(logit - peak);
      score.store(scores + i);
      (correction ? score + Floats::load(correction + i, experts - i) : score).store(ranked + i);
    }
    if (chosen_groups < groups) keep_best_groups(ranked, ranked + padded);

    float of_all = 0, of_chosen = 0;
    for (int64_t i = 0; i < experts; ++i) of_all += scores[i];
    for (int64_t i = 0; i < count; ++i) {
      topk_ids[i] = std::max_element(ranked, ranked + experts) - ranked;
      of_chosen += topk_weights[i] = scores[topk_ids[i]];
      ranked[topk_ids[i]] = -INFINITY;
    }
    float total = renormalize ? of_chosen + 1e-20f : correction ? 1 : of_all;
    if (std::isnan(of_all)) total = of_all;
    for (int64_t i = 0; i < count; ++i) {
      topk_weights[i] = topk_weights[i] / total * scale;
      if (expert_scales) topk_weights[i] *= expert_scales[topk_ids[i]];
    }
  }

  // A group's score is the sum of its best two. `group_scores` is scratch.
  void keep_best_groups(float* ranked, float* group_scores) const {
    const int64_t size = experts / groups;
    for (int64_t group = 0; group < groups; ++group) {
      float best = -INFINITY, second = -INFINITY;
      for (int64_t i = group * size; i < (group + 1) * size; ++i) {
        second = std::max(second, std::min(best, ranked[i]));
        best = std::max(best, ranked[i]);
      }
      group_scores[group] = best + second;
    }
    for (int64_t group = 0; group < groups; ++group) {
      int64_t ahead = 0;
      for (int64_t other = 0; other < groups; ++other) {
        const float own = group_scores[group], theirs = group_scores[other];
        ahead += theirs > own || (theirs == own && other < group);
      }
      if (ahead >= chosen_groups) std::fill_n(ranked + group * size, size, -INFINITY);
    }
  }
};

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

// y = routed + sigmoid(x . gate + offset) * shared
inline void add_gated(const float* routed, const float* shared, const float* x, const float* gate,
                      float offset, int64_t size, float* y) {
  auto load = [&](const float* from, int64_t i) { return Floats::load(from + i, size - i); };
  Floats products = 0.0f;
  for (int64_t i = 0; i < size; i += kLanes) products = fma(load(x, i), load(gate, i), products);
  const Floats weight = sigmoid(sum(products) + offset);
  for (int64_t i = 0; i < size; i += kLanes) {
    fma(load(shared, i), weight, load(routed, i)).store(y + i, size - i);
  }
}

namespace kernels {

void route(Options options, Array logits, Array num_valid, Array correction, Array expert_scales,
           Array topk_weights, Array topk_ids) {
  Router router;
  router.experts = logits.size(1), router.count = topk_ids.size(1);
  router.renormalize = options[0], router.scale = options[1];
  router.groups = options[2], router.chosen_groups = options[3];
  router.correction = correction.floats(), router.expert_scales = expert_scales.floats();
  for_each_row(*num_valid.ints(), [&](int64_t row) {
    router(logits.floats(row), topk_weights.floats(row), topk_ids.ints(row));
  });
}

void mix(Options, Array outputs, Array topk_weights, Array num_valid, Array y) {
  for_each_row(*num_valid.ints(), [&](int64_t row) {
    tokenloom::mix(outputs.floats(row), topk_weights.floats(row), topk_weights.size(1), y.size(1),
                   y.floats(row));
  });
}

void add_gated(Options, Array routed, Array shared, Array x, Array gate, Array offsets,
               Array num_valid, Array y) {
  for_each_row(*num_valid.ints(), [&](int64_t row) {
    tokenloom::add_gated(routed.floats(row), shared.floats(row), x.floats(row), gate.floats(),
                         offsets.data ? *offsets.floats(row) : 0.0f, y.size(1), y.floats(row));
  });
}

}  // namespace kernels

EXPORT(route);
EXPORT(mix);
EXPORT(add_gated);

}  // namespace tokenloom
