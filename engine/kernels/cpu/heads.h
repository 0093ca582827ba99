// Splits a fused projection into heads, with their norms and rotary embeddings.
#pragma once

#include "ffi.h"
#include "rowwise.h"

namespace tokenloom {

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

namespace kernels {

void split_heads(Options options, Array qkv, Array num_valid, Array query_norm, Array key_norm,
                 Array cos, Array sin, Array queries, Array keys, Array values) {
  const float eps = options[0], query_scale = options[1];
  const int64_t size = queries.size(2);
  for_each_row(*num_valid.ints(), [&](int64_t token) {
    const float* x = qkv.floats(token);
    auto rotate = [&](Array heads, Array norm, float scale) {
      for (int64_t head = 0; head < heads.size(1); ++head, x += size) {
        rotate_head(x, heads.floats(token) + head * size, size, {norm.floats(), nullptr, eps},
                    cos.floats(token), sin.floats(token), scale);
      }
    };
    rotate(queries, query_norm, query_scale);
    rotate(keys, key_norm, 1);
    std::copy_n(x, values.size(1) * size, values.floats(token));
  });
}

}  // namespace kernels

EXPORT(split_heads);

}  // namespace tokenloom
