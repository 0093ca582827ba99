// The weight formats. Each struct says how to multiply a row of activations by a panel of weights.
//
// A panel is 16 outputs, stored as a run of lines. A line holds `kDepth` neighbouring inputs of
// each output, and gives `kTerms` terms of the sum. An int8 panel ends in a footer of two lines:
// each output's scale, and the sum of its weights. A format has:
//   Sum      the type of its accumulators
//   column   one term's weights from a line, ready for `multiply_add`
//   pack     turns a row of activations into one 32-bit word for each term, and passes each 16
//            words to `store(first_word, words)`
//   scaled   dequantizes a finished accumulator
// A new weight format needs a struct here and a line in `linear.h`'s binding.
#pragma once

#include <cmath>

#include "../tile.h"

namespace tokenloom {

// A packed row stands for `scale * (words + zero_point)`.
struct RowScale {
  float scale = 1;
  int32_t zero_point = 0;
};

// The activations stay float32, and each weight is widened exactly.
template <class Stored, int Depth>
struct InFloats : FloatArithmetic {
  static constexpr int kDepth = Depth, kTerms = Depth, kLineBytes = kLanes * Depth * sizeof(Stored);
  static constexpr int kFooterLines = sizeof(Stored) == 1 ? 2 : 0;

  static INLINE Floats scaled(Floats sum, RowScale, const char* footer) {
    return kFooterLines ? sum * Floats::load(footer) : sum;
  }

  template <class Store>
  static RowScale pack(const float* row, int64_t size, int /* bits */, const Store& store) {
    for (int64_t i = 0; i < size; i += kLanes) store(i, bits_of(Floats::load(row + i)));
    return {};
  }
};

struct Float32 : InFloats<float, 1> {
  static INLINE Floats column(const char* line, int) { return Floats::load(line); }
};

struct Float16 : InFloats<uint16_t, 1> {
  static INLINE Floats column(const char* line, int) { return load_float16(line); }
};

struct Bfloat16 : InFloats<uint16_t, 2> {
  static INLINE Floats column(const char* line, int term) {
    return from_bits(term == 0 ? Ints::load(line) << 16 : Ints::load(line) & ~0xffff);
  }
};

struct Int8ByFloats : InFloats<int8_t, 4> {
  static INLINE Floats column(const char* line, int term) {
    return to_floats(Ints::load(line) << (24 - 8 * term) >> 24);
  }
};

// Rounds a row to integers: `round(x * inverse) - zero_point`, within [low, high].
struct Quantizer {
  RowScale row;
  float inverse, low, high;

  // With 8 bits the range is asymmetric, as in `quantize_activations`. With 16 it is symmetric,
  // and narrowed if a row's dot product could overflow int32. The scale is NaN if the row is not
  // finite.
  Quantizer(const float* x, int64_t size, int bits) {
    Floats highest = 0.0f, lowest = 0.0f, nan_unless_finite = 0.0f;
    for (int64_t i = 0; i < size; i += kLanes) {
      const Floats value = Floats::load(x + i);
      highest = max(value, highest), lowest = min(value, lowest);
      nan_unless_finite = nan_unless_finite + value * 0.0f;
    }
    const float above = max(highest), below = max(0.0f - lowest), tiny = 1e-30f;
    high = bits == 8 ? 127 : std::min<int64_t>(INT16_MAX, INT32_MAX / (128 * size));
    low = bits == 8 ? -128 : -high;
    const float range = bits == 8 ? above + below : 2 * std::max(above, below);
    row.scale = std::max(range, tiny) / (2 * high) + sum(nan_unless_finite);
    inverse = 1 / row.scale;
    if (bits == 8 && std::isfinite(row.scale)) {
      row.zero_point = std::nearbyint((above - below) / (2 * row.scale));
    }
  }

  // Rounds `Count` vectors of `x`, and adds `bias` to them.
  template <int Count, class Integer>
  INLINE void operator()(const float* x, int32_t bias, Integer* out) const {
    int32_t wide[Count * kLanes];
    const float zero = row.zero_point;
    for (int i = 0; i < Count * kLanes; i += kLanes) {
      const Floats bounded = min(max(Floats::load(x + i) * inverse, low + zero), high + zero);
      (round_to_ints(bounded) + (bias - row.zero_point)).store(wide + i);
    }
    for (int i = 0; i < Count * kLanes; ++i) out[i] = wide[i];
  }
};

// The activations are quantized, and the int32 accumulation is exact.
struct InIntegers {
  using Sum = Ints;
  static constexpr int kDepth = 4, kLineBytes = 64, kFooterLines = 2;

  static INLINE Floats scaled(Ints sum, RowScale row, const char* footer) {
    return to_floats(sum + Ints::load(footer + kLineBytes) * row.zero_point) * row.scale *
           Floats::load(footer);
  }
};

// The activations are rounded to 8 or 16 bits, and held as int16.
struct Int8ByInt16 : InIntegers {
  static constexpr int kTerms = 2;

  static INLINE Ints column(const char* line, int term) {
    return widen_bytes(Ints::load(line), term);
  }
  static INLINE Ints multiply_add(Ints x, Ints w, Ints sum) { return dot_int16(x, w, sum); }

  template <class Store>
  static RowScale pack(const float* row, int64_t size, int bits, const Store& store) {
    const Quantizer quantize(row, size, bits);
    for (int64_t i = 0; i < size; i += 2 * kLanes) {
      int16_t values[2 * kLanes], paired[2 * kLanes];
      quantize.operator()<2>(row + i, quantize.row.zero_point, values);
      // The terms take a line's inputs 0 and 2, and then 1 and 3.
      for (int j = 0; j < 2 * kLanes; j += 4) {
        paired[j] = values[j], paired[j + 1] = values[j + 2];
        paired[j + 2] = values[j + 1], paired[j + 3] = values[j + 3];
      }
      store(i / 2, Ints::load(paired));
    }
    return {quantize.row.scale, 0};
  }
};

#ifdef HAS_DOT_INT8
// Gives the same integers as `Int8ByInt16` does for 8 bits, in half as many instructions.
struct Int8ByInt8 : InIntegers {
  static constexpr int kTerms = 1;

  static INLINE Ints column(const char* line, int) { return Ints::load(line); }
  static INLINE Ints multiply_add(Ints x, Ints w, Ints sum) { return dot_int8(x, w, sum); }

  template <class Store>
  static RowScale pack(const float* row, int64_t size, int bits, const Store& store) {
    const Quantizer quantize(row, size, bits);
    for (int64_t i = 0; i < size; i += 4 * kLanes) {
      uint8_t values[4 * kLanes];
      quantize.operator()<4>(row + i, kInt8Bias, values);
      store(i / 4, Ints::load(values));
    }
    return {quantize.row.scale, quantize.row.zero_point - kInt8Bias};
  }
};
#else
using Int8ByInt8 = Int8ByInt16;
#endif

}  // namespace tokenloom
