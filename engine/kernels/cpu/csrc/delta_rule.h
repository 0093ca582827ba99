// Gated DeltaNet, between its projections. One recurrence serves prefill and decode, so a token's
// bits do not depend on where its row was cut, or on which states were stored.
//
// A head's state matrix is stored as panels of [key size][16 value columns]. The columns never mix,
// so a panel stays in the L1 cache while all of a row's tokens pass over it.
#pragma once

#include <cmath>

#include "activation.h"
#include "ffi.h"
#include "rowwise.h"
#include "tile.h"

namespace tokenloom {
namespace delta_rule {

INLINE Floats silu(Floats x) { return activate(x, Activation::kSilu); }

// A sum over a panel's rows. Even and odd rows add up apart, which hides the latency of `fma`.
struct RowSum {
  Floats halves[2] = {0.0f, 0.0f};

  INLINE void add(int half, float weight, Floats row) {
    halves[half] = fma(weight, row, halves[half]);
  }
  INLINE Floats total() const { return halves[0] + halves[1]; }
};

// Calls `visit(row, row % 2)` in order, so that the second argument is a constant.
template <class Visit>
INLINE void for_each_panel_row(int64_t rows, const Visit& visit) {
  ROLLED for (int64_t row = 0; row + 1 < rows; row += 2) visit(row, 0), visit(row + 1, 1);
  if (rows % 2) visit(rows - 1, 0);
}

// Returns the value that a panel holds for a key.
INLINE Floats recall(const float* panel, const float* key, int64_t size) {
  RowSum sum;
  for_each_panel_row(
      size, [&](int64_t i, int half) { sum.add(half, key[i], Floats::load(panel + i * kLanes)); });
  return sum.total();
}

struct Reads {
  Floats output, recalled;
};

// Writes `decay * from + key x correction` to the panel `to`, which may be `from`, and reads the
// result with the query. Unless it is the row's last token, the same pass does the next token's
// `recall`, whose key follows this one.
template <bool kLast>
INNER_LOOP Reads update(const float* from, float* to, const float* query, const float* key,
                        int64_t size, float decay, Floats correction) {
  RowSum output, recalled;
  for_each_panel_row(size, [&](int64_t i, int half) {
    const Floats row = fma(key[i], correction, Floats::load(from + i * kLanes) * decay);
    row.store(to + i * kLanes);
    output.add(half, query[i], row);
    if (kLast) prefetch<1>(from, (size + i) * sizeof(Floats));  // the next panel
    else recalled.add(half, key[size + i], row);
  });
  return {output.total(), recalled.total()};
}

// Gives a head of queries or keys the length `length`.
inline void set_length(float* x, int64_t size, float length) {
  Floats squares = 0.0f;
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats value = Floats::load(x + i, size - i);
    squares = fma(value, value, squares);
  }
  const float scale = length / std::sqrt(sum(squares) + 1e-6f);
  for (int64_t i = 0; i < size; i += kLanes)
    (Floats::load(x + i, size - i) * scale).store(x + i, size - i);
}

// One call's arrays. delta_rule.py gives their shapes.
struct Step {
  Array qkvz, ba, convolution, log_rate, time_bias;
  Norm norm;
  const int32_t *starts, *read_entries, *write_entries;
  Array windows, matrices, out;
  Array queries, keys, values;  // scratch, by head and then by token

  int64_t channels() const { return convolution.size(1); }
  int64_t history() const { return convolution.size(0) - 1; }

  static float* head_at(Array heads, int64_t head, int64_t token) {
    return heads.floats(head) + token * heads.size(2);
  }

  // The convolution's input at a token of this row, or at one of the `history()` before the row.
  // It is null before the start of a sequence.
  const float* input(int64_t row, int64_t token) const {
    if (token >= starts[row]) return qkvz.floats(token);
    if (!read_entries[row]) return nullptr;
    return windows.floats(read_entries[row]) + (history() + token - starts[row]) * channels();
  }

  void convolve(int64_t row, int64_t token) const {
    float* mixed = thread_scratch(channels());
    std::fill_n(mixed, channels(), 0.0f);
    for (int64_t tap = 0, count = channels(); tap <= history(); ++tap) {
      const float *x = input(row, token - history() + tap), *weight = convolution.floats(tap);
      for (int64_t i = 0; x && i < count; i += kLanes) {
        auto load = [&](const float* from) { return Floats::load(from + i, count - i); };
        fma(load(x), load(weight), load(mixed)).store(mixed + i, count - i);
      }
    }
    const float lengths[] = {1 / std::sqrt(float(keys.size(2))), 1, 0};  // values keep their own
    const float* length = lengths;
    for (Array heads : {queries, keys, values}) {
      for (int64_t head = 0, size = heads.size(2); head < heads.size(0); ++head, mixed += size) {
        float* y = head_at(heads, head, token);
        for (int64_t i = 0; i < size; i += kLanes)
          silu(Floats::load(mixed + i, size - i)).store(y + i, size - i);
        if (*length) set_length(y, size, *length);
      }
      ++length;
    }
  }

  // The oldest input goes first, so a window can shift within its own entry.
  void store_windows(int64_t row) const {
    for (int64_t token = starts[row]; token < starts[row + 1]; ++token) {
      for (int64_t tap = 0; write_entries[token] && tap < history(); ++tap) {
        float* to = windows.floats(write_entries[token]) + tap * channels();
        if (const float* x = input(row, token + 1 - history() + tap))
          std::copy_n(x, channels(), to);
        else std::fill_n(to, channels(), 0.0f);
      }
    }
  }

  // Runs one value head over a row. Each token's output takes the place of its value.
  void recur(int64_t row, int64_t head) const {
    const int64_t first = starts[row], count = starts[row + 1] - first, heads = values.size(0);
    const int64_t size = keys.size(2), width = values.size(2), panel_size = size * kLanes;
    float *decays = thread_scratch(2 * count), *betas = decays + count;
    const float rate = std::exp(log_rate.floats()[head]);
    for (int64_t t = 0; t < count; ++t) {
      const float* gates = ba.floats(first + t);
      const float a = gates[heads + head] + time_bias.floats()[head];
      decays[t] = std::exp(-rate * (a > 20 ? a : std::log1p(std::exp(a))));
      betas[t] = 1 / (1 + std::exp(-gates[head]));
    }
    const int64_t key_head = head / (heads / keys.size(0));
    const float *query = head_at(queries, key_head, first), *key = head_at(keys, key_head, first);
    const int32_t* entries = write_entries + first;
    for (int64_t column = 0; column < width; column += kLanes) {
      auto panel_of = [&](int64_t entry) {
        return matrices.floats(entry) + (head * matrices.size(3) + column) * size;
      };
      float* state = panel_of(entries[count - 1]);  // it is worked on where it ends up
      const float* from = read_entries[row] ? panel_of(read_entries[row]) : state;
      if (!read_entries[row]) std::fill_n(state, panel_size, 0.0f);
      Floats recalled = recall(from, key, size);
      float* value = head_at(values, head, first) + column;
      for (int64_t t = 0; t < count; ++t, from = state, value += width) {
        const Floats error = Floats::load(value, width - column) - recalled * decays[t];
        const Reads reads =
            (t + 1 == count ? update<true> : update<false>)(from, state, query + t * size,
                                                            key + t * size, size, decays[t],
                                                            error * betas[t]);
        reads.output.store(value, width - column);
        recalled = reads.recalled;
        if (entries[t] && entries[t] != entries[count - 1])
          std::copy_n(state, panel_size, panel_of(entries[t]));
      }
    }
  }

  void gate(int64_t token, int64_t head) const {
    const int64_t width = values.size(2);
    const float* z = qkvz.floats(token) + channels() + head * width;
    float* y = out.floats(token) + head * width;
    norm(head_at(values, head, token), y, width);
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats gated = Floats::load(y + i, width - i) * silu(Floats::load(z + i, width - i));
      gated.store(y + i, width - i);
    }
  }
};

}  // namespace delta_rule

namespace kernels {

void gated_delta_rule(Options options, Array qkvz, Array ba, Array convolution, Array log_rate,
                      Array time_bias, Array norm, Array row_count, Array query_starts,
                      Array read_entries, Array write_entries, Array, Array, Array windows,
                      Array matrices, Array out, Array queries, Array keys, Array values) {
  const int32_t* starts = query_starts.ints();
  const delta_rule::Step step{qkvz,
                              ba,
                              convolution,
                              log_rate,
                              time_bias,
                              {norm.floats(), nullptr, float(options[0])},
                              starts,
                              read_entries.ints(),
                              write_entries.ints(),
                              windows,
                              matrices,
                              out,
                              queries,
                              keys,
                              values};
  const int64_t rows = *row_count.ints(), heads = values.size(0);
  parallel_for(starts[rows], [&](int64_t token) {
    step.convolve(std::upper_bound(starts, starts + rows, token) - starts - 1, token);
  });
  // Every window has been read by now, so a row may overwrite its own.
  parallel_for(rows * (heads + 1), [&](int64_t item) {
    const int64_t row = item / (heads + 1), head = item % (heads + 1);
    if (starts[row] == starts[row + 1]) return;
    if (head == heads) return step.store_windows(row);
    step.recur(row, head);
    for (int64_t token = starts[row]; token < starts[row + 1]; ++token) step.gate(token, head);
  });
}

}  // namespace kernels

EXPORT(gated_delta_rule);

}  // namespace tokenloom
