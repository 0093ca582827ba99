// The product of `product.h` for the matrices of `quantized.py`. Activations stay float32.
//
// A row is cut into spans, each within one group. An output is the sum, span by span, of
//   scale * (x . values - zero * sum(x))
// so a weight is only widened, and never scaled or shifted on its own.
//
// A panel is a run of lines, and a line holds `kDepth` neighbouring inputs of its 16 outputs.
// Scales and zero points are [experts][panels][groups][16]. A format has:
//   reader         makes a function that gives one input's values from a line, times 2^exponent
//   exponent       which the activations make up for, as that is exact and costs no work per weight
//   kSumExponent   the sums are kept times 2 to this power, so that the activations stay in range
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "product.h"

namespace tokenloom {

// Each lane of a line is a word of unsigned fields. A field is masked where it lies, which saves a
// shift. The top one is shifted, which needs no mask.
//
// As a float, an integer below 2^24 is itself times 2^-149. Where denormals are fast, that saves
// the conversion too. The sums round alike, for activations from about 2^-60 to 2^43.
template <int Bits>
struct UnsignedFields {
  static constexpr int kDepth = 32 / Bits, kLineBytes = 64;
  static constexpr int kSumExponent = kFastDenormals ? -64 : 0;

  static constexpr bool is_shifted(int input) {
    return kFastDenormals ? Bits * input >= 24 : input == kDepth - 1;
  }
  static INLINE auto reader(int input) {
    static constexpr int32_t kNibbles[] = {0xf, 0xf0, 0xf00, 0xf000, 0xf0000, 0xf00000, 0xf000000};
    static constexpr int32_t kBytes[] = {0xff, 0xff00, 0xff0000};
    const bool top = input == kDepth - 1, shifted = is_shifted(input);
    const int32_t mask =
        top ? 0 : opaque(Bits == 4 ? &kNibbles[0] : &kBytes[0])[shifted ? 0 : input];
    return [=](const char* line) {
      const Ints words = shift_in_zeros(Ints::load(line), shifted ? Bits * input : 0);
      const Ints field = top ? words : words & mask;
      return kFastDenormals ? from_bits(field) : to_floats(field);
    };
  }
  static int exponent(int input) {
    return (is_shifted(input) ? 0 : Bits * input) - (kFastDenormals ? 149 : 0);
  }
};

// Each lane of a line is 16 bits of small floats. With zeros put before its exponent and after its
// mantissa, one of them is a float16 that is too small by a power of two, even if it is denormal.
template <int Bits, int ExponentBits>
struct SmallFloats {
  static constexpr int kDepth = 16 / Bits, kLineBytes = 32, kSumExponent = 0;

  static INLINE auto reader(int input) {
    constexpr int kGap = 5 - ExponentBits;
    constexpr int16_t kMask = INT16_MIN | ((1 << (Bits - 1)) - 1) << (16 - Bits - kGap);
    const int left = 16 - Bits * (input + 1);
    return [=](const char* line) { return load_float16_field(line, left, kGap, kMask); };
  }
  static int exponent(int) { return (1 << (ExponentBits - 1)) - 16; }
};

// Values of any format, which have been widened already.
struct Widened {
  static constexpr int kDepth = 1, kLineBytes = 64;

  static INLINE auto reader(int) {
    return [](const char* line) { return Floats::load(line); };
  }
};

class QuantizedProduct : Product {
 public:
  enum class Kind { kInt8, kFp8, kInt4, kFp4 };  // in the order of `KINDS` in linear.py

  // `zero` is added to every zero point.
  QuantizedProduct(const Linear& job, Kind kind, int64_t group, float zero, Array scales,
                   Array zeros)
      : Product(job, job.rows <= kDirectRows * kDirectTiles ? kDirectRows : kTileRows),
        format_(kind == Kind::kInt8   ? describe<UnsignedFields<8>>()
                : kind == Kind::kFp8  ? describe<SmallFloats<8, 4>>()
                : kind == Kind::kInt4 ? describe<UnsignedFields<4>>()
                                      : describe<SmallFloats<4, 2>>()),
        scales_(scales),
        zeros_(zeros),
        zero_(zero),
        padded_(round_up(job.inputs, kLanes)),
        span_(group ? std::gcd(group, kLongestSpan) : kLongestSpan),
        spans_(ceil_div(padded_, span_)),
        spans_in_group_(group ? group / span_ : spans_),
        row_sums_(job.rows * spans_) {}

  void run() {
    parallel_for(tiles_.size(), [&](int64_t tile) { pack(tiles_[tile]); });
    for_each_item(kStreams, [&](Block block, Panels panels) { multiply(block, panels); });
  }

 private:
  static constexpr int kStreams = 4;
  static constexpr int64_t kLongestSpan = 128;  // two panels of it, widened, fill half an L1 cache
  static constexpr int kDirectRows = 6, kDirectTiles = 2;  // the most that widen in registers
  static constexpr int kAhead = 512;                       // how far those prefetch, in bytes

  // What the spans of a work item's panels are scaled and shifted by. Both are [spans][kStreams].
  struct SpanScales {
    const Floats *scales, *negated_zeros;
    int64_t zeros_stride;  // 0 if all spans share their zero points

    SpanScales from(int64_t span, int stream) const {
      return {scales + span * kStreams + stream, negated_zeros + span * zeros_stride + stream,
              zeros_stride};
    }
  };

  // A tile of rows times some panels, over whole spans. Each pointer is to the first span.
  struct Pass {
    const float* x;
    const float* row_sums;  // [spans][rows]
    const char* lines;
    int64_t gap;  // bytes from one panel to the next
    int64_t inputs, span;
    SpanScales scales;
    int streams;
    Floats* totals;  // [rows][kStreams]
  };

  // A format's loops are reached through these pointers, so that all else is compiled only once.
  struct Format {
    void (*accumulate)(int rows, const Pass&);
    void (*widen)(const char* lines, int64_t inputs, int64_t ahead, Floats* columns);
    int64_t input_bytes;  // of a panel
    float sum_factor, factors[kLanes];
  };

  template <class Stored>
  static Format describe() {
    Format format{accumulate<Stored, kDirectRows>, widen<Stored>,
                  Stored::kLineBytes / Stored::kDepth, std::ldexp(1.0f, Stored::kSumExponent)};
    UNROLLED for (int i = 0; i < kLanes; ++i) {
      format.factors[i] =
          std::ldexp(1.0f, Stored::kSumExponent - Stored::exponent(i % Stored::kDepth));
    }
    return format;
  }

  void pack(Rows tile) {
    float *packed = job_.packed + tile.first * padded_, *sums = &row_sums_[tile.first * spans_];
    const Floats factors = Floats::load(format_.factors);
    for (int r = 0; r < tile.count; ++r) {
      const float* row = normed_row(tile.first + r, padded_);
      for (int64_t span = 0, i = 0; span < spans_; ++span) {
        Floats total = 0.0f;
        for (const int64_t end = std::min(padded_, i + span_); i < end; i += kLanes) {
          total = total + Floats::load(row + i);
          (Floats::load(row + i) * factors).store(packed_vector(packed, tile.count, r, i));
        }
        sums[span * tile.count + r] = sum(total) * format_.sum_factor;
      }
    }
  }

  // A few rows widen each weight in a register. More rows share a span that is widened once, into
  // the L1 cache. Both ways do the same arithmetic.
  void multiply(Block block, Panels panels) const {
    const Rows* tiles = &tiles_[block.first_tile];
    const int64_t panel_bytes = padded_ * format_.input_bytes, gap = panels.gap * panel_bytes;
    const char* weights = job_.weight + panels.first * panel_bytes;
    const SpanScales scales = widen_scales(panels);
    Floats totals[kBlockTiles][kTileRows * kStreams];
    for (int t = 0; t < block.tiles; ++t) {
      std::fill_n(totals[t], tiles[t].count * kStreams, Floats(0.0f));
      prefetch_outputs(tiles[t], panels);
    }
    auto x = [&](int t, int64_t span) {
      return job_.packed + tiles[t].first * padded_ + span * span_ * tiles[t].count;
    };
    auto row_sums = [&](int t, int64_t span) {
      return &row_sums_[tiles[t].first * spans_ + span * tiles[t].count];
    };
    read_denormals(true);
    if (block.tiles <= kDirectTiles && tiles[0].count <= kDirectRows) {
      for (int t = 0; t < block.tiles; ++t) {
        format_.accumulate(tiles[t].count, {x(t, 0), row_sums(t, 0), weights, gap, padded_, span_,
                                            scales, kStreams, totals[t]});
      }
    } else {
      Floats columns[2][kLongestSpan];
      const char* widened = reinterpret_cast<const char*>(columns);
      for (int64_t span = 0; span < spans_; ++span) {
        const int64_t first = span * span_, inputs = std::min(span_, padded_ - first);
        for (int v = 0; v < kStreams; v += 2) {
          for (int half = 0; half < 2; ++half) {
            const char* lines = weights + (v + half) * gap + first * format_.input_bytes;
            format_.widen(lines, inputs, panel_bytes, columns[half]);
          }
          for (int t = 0; t < block.tiles; ++t) {
            accumulate<Widened, kTileRows>(
                tiles[t].count, {x(t, span), row_sums(t, span), widened, sizeof columns[0], inputs,
                                 span_, scales.from(span, v), 2, totals[t] + v});
          }
        }
      }
    }
    read_denormals(false);
    const float inverse = 1 / format_.sum_factor;
    for (int t = 0; t < block.tiles; ++t) {
      for (int i = 0; i < tiles[t].count * kStreams; ++i) totals[t][i] = totals[t][i] * inverse;
      finish(totals[t], tiles[t], panels);
    }
  }

  // The result is in this thread's scratch. It prefetches the next item's scales.
  INNER_LOOP SpanScales widen_scales(Panels panels) const {
    auto* scales = reinterpret_cast<Floats*>(thread_scratch(2 * spans_ * kStreams * kLanes));
    Floats* zeros = scales + spans_ * kStreams;
    const int64_t groups = scales_.size(-2), spans = spans_, spans_in_group = spans_in_group_;
    // `load` widens one panel's group, which is `bytes` long.
    auto widen_all = [&](const char* stored, int64_t bytes, Floats* out, auto load) {
      const int64_t gap = panels.gap * groups * bytes;
      stored += panels.first * groups * bytes;
      for (int64_t span = 0, left = spans_in_group; span < spans; ++span) {
        UNROLLED for (int v = 0; v < kStreams; ++v) {
          prefetch<1>(stored, v * gap + groups * bytes);
          load(stored + v * gap).store(out++);
        }
        if (--left == 0) stored += bytes, left = spans_in_group;
      }
    };
    auto widen_as = [&](int64_t size, auto load) {
      widen_all(scales_.as<char>(), size * kLanes, scales, load);
    };
    if (scales_.type == ffi::BF16) widen_as(2, [](auto at) { return load_bfloat16(at); });
    else if (scales_.type == ffi::F16) widen_as(2, [](auto at) { return load_float16(at); });
    else if (scales_.type == ffi::F32) widen_as(4, [](auto at) { return Floats::load(at); });
    else widen_as(1, [](auto at) { return from_bits((load_int8(at) & 255) << 23); });

    const Floats shared = -zero_;
    if (zeros_.data) {
      widen_all(zeros_.as<char>(), kLanes, zeros,
                [&](auto at) { return shared - to_floats(load_int8(at)); });
    } else {
      for (int v = 0; v < kStreams; ++v) shared.store(zeros + v);
    }
    return {scales, zeros, zeros_.data ? kStreams : 0};
  }

  template <class Stored>
  INNER_LOOP static void widen(const char* line, int64_t inputs, int64_t ahead, Floats* columns) {
    ROLLED for (const Floats* end = columns + inputs; columns < end; line += Stored::kLineBytes) {
      prefetch<2>(line, ahead);
      UNROLLED for (int i = 0; i < Stored::kDepth; ++i) Stored::reader(i)(line).store(columns++);
    }
  }

  template <class Stored, int MostRows>
  static void accumulate(int count, const Pass& pass) {
    with_constant<MostRows>(count, [&](auto rows) {
      constexpr int kRows = decltype(rows)::value;
      // Widening takes a few registers, which leaves room for one row less.
      constexpr int kWidth = std::is_same_v<Stored, Widened> ? tile_width(kRows, 2)
                             : kRows == 1 ? kStreams
                                          : tile_width(kRows + (kRegisters > 1), kStreams);
      for (int v = 0; v < pass.streams; v += kWidth) add_spans<Stored, kRows, kWidth>(pass, v);
    });
  }

  template <class Stored, int Rows, int Width>
  INNER_LOOP static void add_spans(const Pass& pass, int panel) {
    const int64_t length = pass.span;
    const float *x = pass.x, *row_sums = pass.row_sums;
    const char* lines[Width];
    UNROLLED for (int v = 0; v < Width; ++v) lines[v] = pass.lines + (panel + v) * pass.gap;
    SpanScales span = pass.scales.from(0, panel);
    Floats* totals = pass.totals + panel;
    for (int64_t left = pass.inputs; left > 0; left -= length, row_sums += Rows) {
      Tile<FloatArithmetic, Rows, Width> tile;
      tile.each([&](Floats& sum, int r, int v) {
        sum = Floats::load(span.negated_zeros + v) * row_sums[r];
      });
      for (const float* end = x + std::min(left, length) * Rows; x < end;
           x += (Rows - 1) * kLanes) {
        ROLLED for (const float* stop = x + kLanes; x < stop;) {
          if constexpr (!std::is_same_v<Stored, Widened>) {
            for (int v = 0; v < Width; ++v) prefetch<1>(lines[v], kAhead);
          }
          UNROLLED for (int i = 0; i < Stored::kDepth; ++i) {
            // GCC would apply an UNROLLED on the loops over `lines` to an outer loop.
            if constexpr (Stored::kDepth > 1) {
              for (int v = 0; v < Width; ++v) lines[v] = opaque(lines[v]);
            }
            const auto column = Stored::reader(i);
            tile.add(x++, kLanes, [&](int v) { return column(lines[v]); });
          }
          for (int v = 0; v < Width; ++v) lines[v] += Stored::kLineBytes;
        }
      }
      totals = opaque(totals);
      tile.each([&](Floats sum, int r, int v) {
        Floats* total = totals + r * kStreams + v;
        fma(sum, Floats::load(span.scales + v), Floats::load(total)).store(total);
      });
      span = span.from(1, 0);
    }
  }

  const Format format_;
  const Array scales_, zeros_;
  const float zero_;
  const int64_t padded_, span_, spans_, spans_in_group_;
  std::vector<float> row_sums_;  // for each tile, [spans][rows]
};

namespace kernels {

void quantized_linear(Options options, Array x, Array num_valid, Array experts, Array norm_weight,
                      Array norm_bias, Array residual, Array values, Array scales, Array zeros,
                      Array bias, Array y, Array packed) {
  const Linear job(options, x, num_valid, experts, norm_weight, norm_bias, values, bias, residual,
                   y, packed);
  const double* own = &options[Linear::kOptions];
  QuantizedProduct(job, QuantizedProduct::Kind(own[0]), own[1], own[2], scales, zeros).run();
}

}  // namespace kernels

EXPORT(quantized_linear);

}  // namespace tokenloom
