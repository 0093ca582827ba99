// The sampler's searches and sums over one row of the vocabulary, whose size is whole blocks.
//
// Each function here does what its namesake in sampling/ does, with its sums in a fixed order.
#pragma once

#include <cmath>

#include "threads.h"

namespace tokenloom {

constexpr int kBlock = 128;  // `BLOCK` in sampling/blocks.py

// NaN is passed over.
INLINE float block_max(const float* block) {
  Floats peaks = -kInfinity;
  UNROLLED for (int i = 0; i < kBlock; i += kLanes) peaks = max(Floats::load(block + i), peaks);
  return max(peaks);
}

// The index of the largest value, the lowest on a tie. It is 0 if none is above -infinity.
inline int64_t best(const float* values, int64_t size) {
  float peak = -kInfinity;
  int64_t first = 0;
  for (int64_t i = 0; i < size; i += kBlock) {
    if (const float top = block_max(values + i); top > peak) peak = top, first = i;
  }
  return peak == -kInfinity ? 0 : std::find(values + first, values + size, peak) - values;
}

// Whether any logit is NaN or +infinity.
inline bool is_broken(const float* logits, int64_t size) {
  Ints sound = -1;
  for (int64_t i = 0; i < size; i += kLanes) sound = sound & (Floats::load(logits + i) < kInfinity);
  return sum(to_floats(sound)) != -kLanes;
}

struct Filters {
  float temperature;
  int32_t top_k;
  float top_p, min_p;
};

// Filters a row and draws from it. A gap is how far a logit lies below the best, over the
// temperature. Blocks whose nearest gap is beyond a cutoff hold nothing within it, and are skipped.
class Draw {
 public:
  // `kept` holds the gaps at first, and in the end the unnormalised logprobs that were drawn from.
  Draw(const float* logits, float peak, Filters filters, int64_t size, float* kept)
      : filters_(filters), blocks_(size / kBlock), gaps_(kept),
        weights_(thread_scratch(size + blocks_)), nearest_(weights_ + size) {
    for (int64_t block = 0; block < blocks_; ++block) {
      nearest_[block] = (peak - block_max(logits + block * kBlock)) / filters.temperature;
      for (int64_t i = block * kBlock; i < (block + 1) * kBlock; i += kLanes) {
        ((peak - Floats::load(logits + i)) / filters.temperature).store(gaps_ + i);
      }
    }
  }

  // `noise` is Gumbel noise for a block's tokens, and then for the blocks.
  int32_t operator()(const float* noise) {
    const float cutoff = find_cutoff();
    float highest = -kInfinity;
    int64_t chosen = 0;
    for (int64_t block = 0; block < blocks_; ++block) {
      if (nearest_[block] > cutoff) continue;
      const float score = std::log(sum(within(block, cutoff, weights_))) + noise[kBlock + block];
      if (score > highest) highest = score, chosen = block;
    }
    for (int64_t i = 0; i < blocks_ * kBlock; i += kLanes) {
      const Floats gap = Floats::load(gaps_ + i);
      where(gap <= cutoff, 0.0f - gap, -kInfinity).store(gaps_ + i);
    }
    float scores[kBlock];
    for (int i = 0; i < kBlock; ++i) scores[i] = gaps_[chosen * kBlock + i] + noise[i];
    return chosen * kBlock + best(scores, kBlock);
  }

 private:
  // The largest gap that survives top-k, then top-p, then min-p. It fills `weights_` up to there.
  float find_cutoff() {
    const float by_rank = filters_.top_k > 0 ? bisect(nullptr, filters_.top_k, kInfinity) : kInfinity;
    const float ceiling = std::min(by_rank, std::abs(std::log(filters_.min_p)));
    const float reach = filters_.top_p < 1 ? by_rank : ceiling;
    for (int64_t block = 0; block < blocks_; ++block) {
      if (nearest_[block] > reach) continue;
      for (int64_t i = block * kBlock; i < (block + 1) * kBlock; i += kLanes) {
        exp(0.0f - Floats::load(gaps_ + i)).store(weights_ + i);
      }
    }
    if (filters_.top_p >= 1) return ceiling;
    return bisect(weights_, filters_.top_p * total(by_rank, weights_), ceiling);
  }

  // The least gap within which the weights reach `target`, or else `ceiling`. A gap is never
  // negative, so its bits order as integers do.
  float bisect(const float* weights, float target, float ceiling) const {
    int32_t low = 0, high = read<int32_t>(&ceiling);
    // Where another filter has set the ceiling, it is usually the answer, and one probe proves that.
    for (int32_t probe = high - 1; low < high; probe = low + (high - low) / 2) {
      if (total(read<float>(&probe), weights) >= target) high = probe;
      else low = probe + 1;
    }
    return read<float>(&high);
  }

  float total(float cutoff, const float* weights) const {
    Floats sums = 0.0f;
    for (int64_t block = 0; block < blocks_; ++block) {
      if (nearest_[block] <= cutoff) sums = sums + within(block, cutoff, weights);
    }
    return sum(sums);
  }

  // The weights of a block's tokens up to the cutoff. Without `weights`, each counts as 1.
  INLINE Floats within(int64_t block, float cutoff, const float* weights) const {
    Floats sums = 0.0f;
    UNROLLED for (int lane = 0; lane < kBlock; lane += kLanes) {
      const int64_t i = block * kBlock + lane;
      sums = sums + where(Floats::load(gaps_ + i) <= cutoff, weights ? Floats::load(weights + i) : 1.0f, 0.0f);
    }
    return sums;
  }

  const Filters filters_;
  const int64_t blocks_;
  float *const gaps_, *const weights_, *const nearest_;
};

// Returns the logprob of `token`, and writes the `count` best, best first and the lowest id on a tie.
inline float score(const float* logits, int64_t size, int32_t token, int64_t count, int32_t* ids, float* top) {
  int64_t held = 0;
  for (int64_t first = 0; first < size; first += kBlock) {
    if (held == count && block_max(logits + first) <= top[count - 1]) continue;
    for (int64_t id = first; id < first + kBlock; ++id) {
      if (held == count && !(logits[id] > top[count - 1])) continue;
      int64_t place = held < count ? held++ : count - 1;
      for (; place > 0 && logits[id] > top[place - 1]; --place) top[place] = top[place - 1], ids[place] = ids[place - 1];
      top[place] = logits[id], ids[place] = id;
    }
  }
  const float peak = top[0];
  Floats total = 0.0f;
  for (int64_t first = 0; first < size; first += kBlock) {
    Floats of_block = 0.0f;
    for (int64_t i = first; i < first + kBlock; i += kLanes) of_block = of_block + exp(Floats::load(logits + i) - peak);
    total = total + of_block;
  }
  // One expression for both, since evals compare the token's value with the top one exactly.
  auto logprob = [peak, log_total = std::log(sum(total))](float logit) { return logit - peak - log_total; };
  std::transform(top, top + count, top, logprob);
  return logprob(logits[std::clamp<int64_t>(token, 0, size - 1)]);
}

}  // namespace tokenloom
