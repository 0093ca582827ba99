// The sampler's passes over one row of the vocabulary, which is padded to a multiple of `kBlock`.
//
// Each function here does what its namesake in sampling/ops/ does, with its sums in a fixed order.
#pragma once

#include <array>
#include <cmath>
#include <functional>
#include <vector>

#include "ffi.h"
#include "threads.h"

namespace tokenloom {

constexpr int kBlock = 128;  // `BLOCK` in sampling/ops/blocks.py

// Returns a block's maximum, ignoring NaN.
INLINE float block_max(const float* block) {
  Floats peaks = -kInfinity;
  UNROLLED for (int i = 0; i < kBlock; i += kLanes) peaks = max(Floats::load(block + i), peaks);
  return max(peaks);
}

// Writes each block's maximum, and returns a bound that the `k` largest logits all reach: the
// `k`th largest of those maxima. `maxima` must hold `2 * blocks` floats.
inline float find_block_maxima(const float* logits, int64_t blocks, int64_t k, float* maxima) {
  for (int64_t block = 0; block < blocks; ++block)
    maxima[block] = block_max(logits + block * kBlock);
  if (k < 1 || k > blocks) return -kInfinity;
  float* ranked = std::copy_n(maxima, blocks, maxima + blocks) - blocks;
  std::nth_element(ranked, ranked + k - 1, ranked + blocks, std::greater<>());
  return ranked[k - 1];
}

// Returns a lane mask for the 16 tokens from `first` on, from a bitmask packed as in
// sampling/bitmask.py.
INLINE Ints unpack(const int32_t* words, int64_t first) {
  static constexpr int32_t bits[] = {1,   2,   4,    8,    16,   32,   64,    128,
                                     256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
  return Ints(0) < (Ints::load(bits) & (words[first / 32] >> first % 32));
}

struct Penalties {
  float repetition, frequency, presence;
  const int32_t *counts, *prompt_mask;
};

inline void penalise_and_mask(const float* raw, int64_t size, Penalties penalties,
                              const int32_t* permitted, float* logits) {
  const bool penalised =
      penalties.repetition != 1 || penalties.frequency != 0 || penalties.presence != 0;
  for (int64_t i = 0; i < size; i += kLanes) {
    Floats logit = Floats::load(raw + i);
    if (penalised) {
      const Ints counts = Ints::load(penalties.counts + i), in_output = Ints(0) < counts;
      const Floats factor =
          where(in_output | unpack(penalties.prompt_mask, i), penalties.repetition, 1.0f);
      logit = where(Floats(0.0f) < logit, logit / factor, logit * factor);
      logit = logit - to_floats(counts) * penalties.frequency -
              where(in_output, penalties.presence, 0.0f);
    }
    where(unpack(permitted, i), logit, -kInfinity).store(logits + i);
  }
}

// Returns the argmax, the lowest index on a tie. It is 0 if none is above -infinity.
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

// Reproduces the values of `jax.random.gumbel` under `fold_in(key, position)`, one at a time.
class GumbelNoise {
 public:
  GumbelNoise(const uint32_t* key, uint32_t position)
      : key_(threefry({key[0], key[1]}, position)) {}

  float operator()(uint32_t index) const {
    const Words words = threefry(key_, index);
    const float uniform = ((words[0] ^ words[1]) >> 9) * 0x1p-23f;
    return -std::log(-std::log(std::max(uniform, std::numeric_limits<float>::min())));
  }

 private:
  using Words = std::array<uint32_t, 2>;

  // Threefry-2x32 with 20 rounds, of the counter (0, `count`).
  static Words threefry(Words key, uint32_t count) {
    constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
    const uint32_t keys[] = {key[0], key[1], key[0] ^ key[1] ^ 0x1bd11bda};
    uint32_t a = keys[0], b = keys[1] + count;
    UNROLLED for (int group = 0; group < 5; ++group) {
      UNROLLED for (int round = 0; round < 4; ++round) {
        const int bits = kRotations[group % 2 * 4 + round];
        a += b, b = (b << bits | b >> (32 - bits)) ^ a;
      }
      a += keys[(group + 1) % 3], b += keys[(group + 2) % 3] + group + 1;
    }
    return {a, b};
  }

  const Words key_;
};

struct Filters {
  float temperature;
  int32_t top_k;
  float top_p, min_p;
};

// Filters a row and draws from it. A token's gap is `(max logit - logit) / temperature`, and
// each filter is a cutoff on the gap. A block whose smallest gap exceeds the cutoff is skipped.
class Draw {
 public:
  Draw(const float* logits, int64_t size, float peak, Filters filters)
      : logits_(logits),
        blocks_(size / kBlock),
        gaps_(thread_scratch(2 * size + 2 * blocks_)),
        weights_(gaps_ + size),
        nearest_(weights_ + size) {
    auto gap = [peak, inverse = 1 / filters.temperature](auto logit) {
      return (peak - logit) * inverse;
    };
    const float by_min_p = std::abs(std::log(filters.min_p));
    float by_rank = gap(find_block_maxima(logits, blocks_, filters.top_k, nearest_));
    const float reach = filters.top_k > 0 || filters.top_p < 1 ? by_rank : by_min_p;
    for (int64_t block = 0; block < blocks_; ++block) {
      if ((nearest_[block] = gap(nearest_[block])) > reach) continue;
      for (int64_t i = block * kBlock; i < (block + 1) * kBlock; i += kLanes) {
        const Floats gaps = gap(Floats::load(logits + i));
        gaps.store(gaps_ + i), exp(0.0f - gaps).store(weights_ + i);
      }
    }
    if (filters.top_k > 0) by_rank = top_k_cutoff(filters.top_k, by_rank);
    cutoff_ = std::min(by_rank, by_min_p);
    if (filters.top_p < 1) cutoff_ = top_p_cutoff(filters.top_p * mass_within(by_rank), cutoff_);
  }

  float lowest_kept_logit() const {
    Floats lowest = kInfinity;
    for (int64_t block = 0; block < blocks_; ++block) {
      if (nearest_[block] > cutoff_) continue;
      for (int64_t i = block * kBlock; i < (block + 1) * kBlock; i += kLanes) {
        lowest =
            min(where(Floats::load(gaps_ + i) <= cutoff_, Floats::load(logits_ + i), kInfinity),
                lowest);
      }
    }
    return -max(0.0f - lowest);
  }

  // Samples by Gumbel-max twice: a block, and then a token in it. The first `kBlock` noise values
  // are for the tokens, and the rest for the blocks.
  int32_t token(const GumbelNoise& noise) const {
    float highest = -kInfinity, scores[kBlock];
    int64_t chosen = 0;
    for (int64_t block = 0; block < blocks_; ++block) {
      if (nearest_[block] > cutoff_) continue;
      const float score = std::log(sum(weights_within(block, cutoff_))) + noise(kBlock + block);
      if (score > highest) highest = score, chosen = block;
    }
    const float* gaps = gaps_ + chosen * kBlock;
    for (int i = 0; i < kBlock; ++i)
      scores[i] = gaps[i] <= cutoff_ ? noise(i) - gaps[i] : -kInfinity;
    return chosen * kBlock + best(scores, kBlock);
  }

 private:
  // Returns the `k`th smallest gap, which is known to be within `bound`.
  float top_k_cutoff(size_t k, float bound) const {
    std::vector<float> gaps;
    each_token_near(bound, [&](float gap, float) {
      if (gap <= bound) gaps.push_back(gap);
    });
    if (gaps.size() < k) return bound;
    std::nth_element(gaps.begin(), gaps.begin() + k - 1, gaps.end());
    return gaps[k - 1];
  }

  // Returns the least gap within which the probability mass reaches `target`, or else `ceiling`. A
  // histogram finds the narrow range of gaps that holds it, and only that range is sorted.
  float top_p_cutoff(float target, float ceiling) const {
    if (ceiling < kInfinity && mass_within(ceiling) < target) return ceiling;
    constexpr int kBins = 1024, kBinsPerUnit = 32;
    auto bin_of = [](float gap) { return int(std::min<float>(kBins - 1, gap * kBinsPerUnit)); };
    double masses[kBins] = {}, mass = 0;
    each_token_near(ceiling, [&](float gap, float weight) { masses[bin_of(gap)] += weight; });
    int bin = 0;
    for (; bin < bin_of(ceiling) && mass + masses[bin] < target; ++bin) mass += masses[bin];
    std::vector<std::pair<float, float>> tokens;
    // A gap is never negative, so its bits order as integers do, and one comparison tests a range.
    const float low = float(bin) / kBinsPerUnit,
                high = bin + 1 < kBins ? low + 1.0f / kBinsPerUnit : kInfinity;
    const uint32_t first = read<uint32_t>(&low), span = read<uint32_t>(&high) - first;
    each_token_near(std::min(ceiling, high), [&](float gap, float weight) {
      if (read<uint32_t>(&gap) - first < span) tokens.push_back({gap, weight});
    });
    std::sort(tokens.begin(), tokens.end());
    for (const auto& [gap, weight] : tokens) {
      if ((mass += weight) >= target) return std::min(gap, ceiling);
    }
    return tokens.empty() || bin + 1 == kBins ? ceiling : std::min(tokens.back().first, ceiling);
  }

  // Calls `visit(gap, weight)` for every token of each block that has one within the cutoff.
  template <class Visit>
  INLINE void each_token_near(float cutoff, const Visit& visit) const {
    const float *gaps = gaps_, *weights = weights_;
    for (int64_t block = 0; block < blocks_; ++block) {
      if (nearest_[block] > cutoff) continue;
      for (int64_t i = block * kBlock; i < (block + 1) * kBlock; ++i) visit(gaps[i], weights[i]);
    }
  }

  float mass_within(float cutoff) const {
    Floats sums = 0.0f;
    for (int64_t block = 0; block < blocks_; ++block) {
      if (nearest_[block] <= cutoff) sums = sums + weights_within(block, cutoff);
    }
    return sum(sums);
  }

  INLINE Floats weights_within(int64_t block, float cutoff) const {
    Floats sums = 0.0f;
    for (int64_t i = block * kBlock; i < (block + 1) * kBlock; i += kLanes) {
      sums = sums + where(Floats::load(gaps_ + i) <= cutoff, Floats::load(weights_ + i), 0.0f);
    }
    return sums;
  }

  const float* const logits_;
  const int64_t blocks_;
  float *const gaps_, *const weights_, *const nearest_;
  float cutoff_;  // the largest gap that survives top-k, then top-p, then min-p
};

// Returns the logprob of `token`, and writes the top `count` ids and logprobs in descending order.
// Ties go to the lowest id.
inline float score(const float* logits, int64_t size, int32_t token, int64_t count, int32_t* ids,
                   float* top) {
  float* maxima = thread_scratch(2 * size / kBlock);
  const float bound = find_block_maxima(logits, size / kBlock, count, maxima);
  int64_t held = 0;
  for (int64_t first = 0; first < size; first += kBlock) {
    if (maxima[first / kBlock] < bound) continue;
    for (int64_t id = first; id < first + kBlock; ++id) {
      if (logits[id] < bound || (held == count && !(logits[id] > top[count - 1]))) continue;
      int64_t place = held < count ? held++ : count - 1;
      for (; place > 0 && logits[id] > top[place - 1]; --place)
        top[place] = top[place - 1], ids[place] = ids[place - 1];
      top[place] = logits[id], ids[place] = id;
    }
  }
  const float peak = top[0];
  Floats total = 0.0f;
  for (int64_t first = 0; first < size; first += kBlock) {
    Floats of_block = 0.0f;
    for (int64_t i = first; i < first + kBlock; i += kLanes)
      of_block = of_block + exp(Floats::load(logits + i) - peak);
    total = total + of_block;
  }
  // The token and the top list share one expression, since evals compare their logprobs exactly.
  auto logprob = [peak, log_total = std::log(sum(total))](float logit) {
    return logit - peak - log_total;
  };
  std::transform(top, top + count, top, logprob);
  return logprob(logits[std::clamp<int64_t>(token, 0, size - 1)]);
}

namespace kernels {

void penalise_and_mask(Options, Array raw, Array counts, Array slots, Array prompt_mask,
                       Array repetition, Array frequency, Array presence, Array permitted,
                       Array logits) {
  parallel_for(raw.size(0), [&](int64_t row) {
    const Penalties penalties{*repetition.floats(row), *frequency.floats(row),
                              *presence.floats(row), counts.ints(*slots.ints(row)),
                              prompt_mask.ints(row)};
    tokenloom::penalise_and_mask(raw.floats(row), raw.size(1), penalties, permitted.ints(row),
                                 logits.floats(row));
  });
}

void best(Options, Array logits, Array raw, Array peaks, Array tokens, Array broken) {
  parallel_for(logits.size(0), [&](int64_t row) {
    *tokens.ints(row) = tokenloom::best(logits.floats(row), logits.size(1));
    // A penalty may overflow to infinity, which a ban then turns into NaN. Such a row must fail,
    // and not be sampled from.
    const bool failed = is_broken(logits.floats(row), logits.size(1));
    *peaks.floats(row) = failed ? kInfinity : logits.floats(row)[*tokens.ints(row)];
    *broken.as<bool>(row) = is_broken(raw.floats(row), raw.size(1));
  });
}

void filter_and_draw(Options, Array logits, Array peaks, Array random, Array temperature,
                     Array top_k, Array top_p, Array min_p, Array keys, Array positions,
                     Array tokens, Array floors) {
  parallel_for(logits.size(0), [&](int64_t row) {
    if (!*random.as<bool>(row)) return;
    const Filters filters{*temperature.floats(row), *top_k.ints(row), *top_p.floats(row),
                          *min_p.floats(row)};
    const Draw draw(logits.floats(row), logits.size(1), *peaks.floats(row), filters);
    *tokens.ints(row) = draw.token(GumbelNoise(keys.as<uint32_t>(row), *positions.ints(row)));
    *floors.floats(row) = draw.lowest_kept_logit();
  });
}

void score(Options, Array logits, Array tokens, Array logprobs, Array top_ids, Array top_logprobs) {
  parallel_for(logits.size(0), [&](int64_t row) {
    *logprobs.floats(row) =
        tokenloom::score(logits.floats(row), logits.size(1), *tokens.ints(row), top_ids.size(1),
                         top_ids.ints(row), top_logprobs.floats(row));
  });
}

}  // namespace kernels

EXPORT(penalise_and_mask);
EXPORT(best);
EXPORT(filter_and_draw);
EXPORT(score);

}  // namespace tokenloom
