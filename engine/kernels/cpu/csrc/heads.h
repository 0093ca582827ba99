// Splits a fused projection into heads, with their norms and rotary embeddings, and gates them.
#pragma once

#include "ffi.h"
#include "rowwise.h"

namespace tokenloom {

// Writes one head: normed, rotated in its first `2 * half` columns, and scaled.
inline void rotate_head(const float* x, float* y, int64_t size, const Norm& norm, int64_t half,
                        const float* cos, const float* sin, float scale) {
  if (norm.weight) norm(x, y, size), x = y;
  for (int64_t i = 0; i < half; i += kLanes) {
    auto load = [&](const float* from) { return Floats::load(from + i, half - i); };
    const Floats first = load(x), second = load(x + half), c = load(cos), s = load(sin);
    ((first * c - second * s) * scale).store(y + i, half - i);
    ((second * c + first * s) * scale).store(y + half + i, half - i);
  }
  for (int64_t i = 2 * half; i < size; i += kLanes)
    (Floats::load(x + i, size - i) * scale).store(y + i, size - i);
}

namespace kernels {

void split_heads(Options options, Array qkv, Array num_valid, Array query_norm, Array key_norm,
                 Array value_norm, Array cos, Array sin, Array queries, Array keys, Array values) {
  const float eps = options[0], query_scale = options[1];
  const bool keys_as_values = options[2];
  const int64_t size = queries.size(2), half = cos.size(-1);
  for_each_row(*num_valid.ints(), [&](int64_t token) {
    auto write = [&](Array heads, int64_t first, Array norm, int64_t half, float scale) {
      for (int64_t head = 0; head < heads.size(1); ++head) {
        rotate_head(qkv.floats(token) + (first + head) * size, heads.floats(token) + head * size,
                    size, {norm.floats(), nullptr, eps}, half, cos.floats(token), sin.floats(token),
                    scale);
      }
    };
    write(queries, 0, query_norm, half, query_scale);
    write(keys, queries.size(1), key_norm, half, 1);
    write(values, queries.size(1) + (keys_as_values ? 0 : keys.size(1)), value_norm, 0, 1);
  });
}

void gate_heads(Options, Array x, Array projected, Array num_valid, Array y) {
  const int64_t size = x.size(1);
  for_each_row(*num_valid.ints(), [&](int64_t token) {
    const float* gates = projected.floats(token) + projected.size(1) - size;
    for (int64_t i = 0; i < size; i += kLanes) {
      const Floats divisor = 1.0f + exp(0.0f - Floats::load(gates + i, size - i));
      (Floats::load(x.floats(token) + i, size - i) / divisor).store(y.floats(token) + i, size - i);
    }
  });
}

}  // namespace kernels

EXPORT(split_heads);
EXPORT(gate_heads);

}  // namespace tokenloom
