// The KV cache's dtypes and layout, and the write of a step's tokens.
#pragma once

#include <cmath>
#include <numeric>

#include "ffi.h"
#include "simd.h"
#include "threads.h"

namespace tokenloom {

// The dtypes of the KV cache. A new one needs a struct here and a line in `with_cache_dtype`.
// `narrow` rounds to nearest, ties to even. `stays_finite` tells whether its result is finite.
struct Float32Cache {
  using Element = float;
  static INLINE Floats load(const Element* from) { return Floats::load(from); }
  static INLINE Element narrow(float x) { return x; }
  static INLINE bool stays_finite(float x) { return std::abs(x) < kInfinity; }
};

struct Bfloat16Cache {
  using Element = uint16_t;
  static INLINE Floats load(const Element* from) { return load_bfloat16(from); }
  static INLINE Element narrow(float x) {
    const uint32_t bits = read<uint32_t>(&x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  static INLINE bool stays_finite(float x) { return std::abs(x) < 0x1.ffp127f; }
};

// E4M3 has a sign, four bits of exponent and three of mantissa. Seven ones are NaN.
struct Float8Cache {
  using Element = uint8_t;
  // Moved into a float16, the bits stand for 1/256 of their value, subnormals included. Only NaN's
  // seven ones carry into the exponent's top bit, which makes the float16 a NaN too.
  static INLINE Floats load(const Element* from) {
    int16_t halves[kLanes];
    ROLLED for (int i = 0; i < kLanes; ++i) {  // the compiler makes one vector of this
      const int16_t half = static_cast<int8_t>(from[i]) * 128 & ~0x4000;
      halves[i] = half | ((half + 0x80) & 0x4000);
    }
    return load_float16(halves) * 256.0f;
  }
  static INLINE Element narrow(float x) {  // finite values saturate
    if (!stays_finite(x)) return 0x7f;
    const float magnitude = std::min(std::abs(x), 448.0f);
    const uint32_t sign = read<uint32_t>(&x) >> 24 & 0x80, bits = read<uint32_t>(&magnitude);
    if (magnitude < 0x1p-6f) return sign | static_cast<int>(magnitude * 512 + kRounder - kRounder);
    return sign | (((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3));
  }
  static INLINE bool stays_finite(float x) { return std::abs(x) < kInfinity; }
};

template <class Body>
void with_cache_dtype(const Array& cache, const Body& body) {
  if (cache.type == ffi::U32) body(Float32Cache());
  else if (cache.type == ffi::U16) body(Bfloat16Cache());
  else body(Float8Cache());
}

// A cache is [pages][kv_heads][parts * page_size * width]. Each head of a page is stored as strips
// of `strip` tokens. A strip holds their keys, transposed to [width][strip], and then their values
// as [strip][width]. A latent cache has only the second part, whose rows are its keys.
template <class Element>
struct Pages {
  Element* data;
  int64_t kv_heads, parts, page_size, width, strip;

  explicit Pages(const Array& cache)
      : data(cache.as<Element>()),
        kv_heads(cache.size(1)),
        parts(cache.size(2)),
        page_size(cache.size(3)),
        width(cache.size(4)),
        strip(std::gcd(page_size, kLanes)) {}

  bool latent() const { return parts == 1; }
  Element* strip_at(int64_t page, int64_t kv_head, int64_t offset) const {
    return data + ((page * kv_heads + kv_head) * page_size + offset) * parts * width;
  }
  int64_t values_offset() const { return (parts - 1) * strip * width; }  // within a strip
};

// As in attention/storage.py, a value that is not finite becomes 0, and puts NaN in its key.
template <class Cache>
void write_token(const Pages<typename Cache::Element>& pages, int64_t page, int64_t kv_head,
                 int64_t offset, const float* key, const float* value, int64_t size,
                 int64_t value_size) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  const int64_t lane = offset % pages.strip, width = pages.width, stride = pages.strip;
  auto* strip = pages.strip_at(page, kv_head, offset - lane);
  auto* row = strip + pages.values_offset() + lane * width;
  if (pages.latent()) {
    const bool sound = std::all_of(key, key + value_size, Cache::stays_finite);
    for (int64_t i = 0; i < width; ++i)
      row[i] = Cache::narrow(i >= size ? 0 : sound ? key[i] : i < value_size ? 0 : kNan);
    return;
  }
  for (int64_t i = 0; i < width; ++i) {
    const float k = i < size ? key[i] : 0, v = i < size ? value[i] : 0;
    const bool sound = Cache::stays_finite(v);
    strip[i * stride + lane] = Cache::narrow(sound ? k : kNan);
    row[i] = Cache::narrow(sound ? v : 0);
  }
}

namespace kernels {

// The cache is updated in place: its argument and its result alias one buffer.
void write_cache(Options options, Array /* cache */, Array keys, Array values, Array positions,
                 Array write_pages, Array row_count, Array query_starts, Array cache) {
  const int64_t tokens = query_starts.ints()[*row_count.ints()], size = keys.size(2);
  with_cache_dtype(cache, [&](auto dtype) {
    using Cache = decltype(dtype);
    const Pages<typename Cache::Element> pages(cache);
    parallel_for(tokens * pages.kv_heads, [&](int64_t item) {
      const int64_t token = item / pages.kv_heads;
      write_token<Cache>(pages, write_pages.ints()[token], item % pages.kv_heads,
                         positions.ints()[token] % pages.page_size, keys.floats() + item * size,
                         pages.latent() ? nullptr : values.floats() + item * size, size,
                         options[0]);
    });
  });
}

}  // namespace kernels

EXPORT(write_cache);

}  // namespace tokenloom
