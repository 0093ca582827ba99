// The product of `product.h` for the formats of `formats.h`, whose sums run over a whole row.
#pragma once

#include <vector>

#include "formats.h"
#include "product.h"

namespace tokenloom {

template <class Format>
class RowProduct : Product {
 public:
  // `lines` excludes a panel's footer. The integer formats quantize activations to `input_bits`.
  RowProduct(const Linear& job, int64_t lines, int input_bits)
      : Product(job, kTileRows),
        lines_(lines),
        words_(lines * Format::kTerms),
        input_bits_(input_bits),
        scales_(job.rows) {}

  void run() {
    parallel_for(tiles_.size(), [&](int64_t tile) { pack(tiles_[tile]); });
    // With few rows the matmul is memory-bound, and reading four streams of weights is a third
    // faster than reading two.
    auto is_short = [](Rows tile) { return tile.count <= kShortRows; };
    if (std::all_of(tiles_.begin(), tiles_.end(), is_short)) multiply<4, kShortRows>();
    else multiply<2, kTileRows>();
  }

 private:
  using Sum = typename Format::Sum;
  static constexpr int kShortRows = kAccumulators / 4;  // the most that fit beside four panels

  // A tile's widened columns need registers too. Where those are few, a wide tile that used every
  // accumulator would spill, and three rows would take longer than five.
  static constexpr int width_for(int rows, int streams) {
    const int width = tile_width(rows, streams);
    return kRegisters > 1 && width > 1 && rows * width == kAccumulators ? width / 2 : width;
  }

  void pack(Rows tile) {
    const int64_t padded = lines_ * Format::kDepth;
    float* packed = job_.packed + tile.first * words_;
    for (int r = 0; r < tile.count; ++r) {
      scales_[tile.first + r] = Format::pack(
          normed_row(tile.first + r, padded), padded, input_bits_, [&](int64_t word, Ints words) {
            words.store(packed_vector(packed, tile.count, r, word));
          });
    }
  }

  template <int Streams, int MostRows>
  void multiply() const {
    const int64_t panel_bytes = (lines_ + Format::kFooterLines) * Format::kLineBytes;
    for_each_item(Streams, [&](Block block, Panels panels) {
      const char* weights = job_.weight + panels.first * panel_bytes;
      const int64_t gap = panels.gap * panel_bytes;
      // Each of several tiles prefetches its share of the next panel, so that reading overlaps the
      // arithmetic. A lone tile prefetches a little way ahead.
      const int64_t stride = ceil_div(Format::kLineBytes, block.tiles);
      for (int64_t t = 0; t < block.tiles; ++t) {
        const Rows tile = tiles_[block.first_tile + t];
        prefetch_outputs(tile, panels);
        Floats sums[MostRows * Streams];
        with_constant<MostRows>(tile.count, [&](auto rows) {
          constexpr int kRows = decltype(rows)::value, kWidth = width_for(kRows, Streams);
          const int64_t ahead =
              block.tiles == 1 ? 2048 / kWidth : panel_bytes + t * stride * lines_;
          for (int v = 0; v < Streams; v += kWidth) {
            accumulate<kRows, kWidth, Streams>(job_.packed + tile.first * words_, weights + v * gap,
                                               lines_, gap, ahead, stride, sums + v);
          }
        });
        if (Format::kFooterLines) {
          scale(sums, tile, Streams, weights + lines_ * Format::kLineBytes, gap);
        }
        finish(sums, tile, panels);
      }
    });
  }

  // `out` is [Rows][Streams], and gets the bits of each `Sum`. With each line, the prefetch moves
  // `stride` bytes on.
  template <int Rows, int Width, int Streams>
  INNER_LOOP static void accumulate(const float* x, const char* line, int64_t lines, int64_t gap,
                                    int64_t ahead, int64_t stride, Floats* out) {
    Tile<Format, Rows, Width> tile;
    for (const char* end = line + lines * Format::kLineBytes; line < end;
         x += (Rows - 1) * kLanes) {
      ROLLED for (const float* stop = x + kLanes; x < stop;) {
        UNROLLED for (int v = 0; v < Width; ++v)
            prefetch<Streams == 4 ? 1 : 2>(line, v * gap + ahead);
        UNROLLED for (int term = 0; term < Format::kTerms; ++term) {
          tile.add(x++, kLanes, [&](int v) { return Format::column(line + v * gap, term); });
        }
        line += Format::kLineBytes, ahead += stride - Format::kLineBytes;
      }
    }
    tile.each([&](Sum sum, int r, int v) { sum.store(out + r * Streams + v); });
  }

  // Dequantizes a tile's sums in place.
  INNER_LOOP void scale(Floats* sums, Rows tile, int streams, const char* footer,
                        int64_t gap) const {
    for (int r = 0; r < tile.count; ++r) {
      for (int v = 0; v < streams; ++v, ++sums) {
        Format::scaled(Sum::load(sums), scales_[tile.first + r], footer + v * gap).store(sums);
      }
    }
  }

  const int64_t lines_;
  const int64_t words_;  // 32-bit words in a packed row
  const int input_bits_;
  std::vector<RowScale> scales_;
};

namespace kernels {

void linear(Options options, Array x, Array num_valid, Array experts, Array norm_weight,
            Array norm_bias, Array residual, Array weight, Array bias, Array y, Array packed) {
  const Linear job(options, x, num_valid, experts, norm_weight, norm_bias, weight, bias, residual,
                   y, packed);
  const int64_t lines = weight.size(-3) / kLanes * kLanes;
  const int bits = options[Linear::kOptions];
  if (weight.type == ffi::F32) RowProduct<Float32>(job, lines, bits).run();
  else if (weight.type == ffi::F16) RowProduct<Float16>(job, lines, bits).run();
  else if (weight.type == ffi::BF16) RowProduct<Bfloat16>(job, lines, bits).run();
  else if (bits == 8) RowProduct<Int8ByInt8>(job, lines, bits).run();
  else if (bits == 16) RowProduct<Int8ByInt16>(job, lines, bits).run();
  else RowProduct<Int8ByFloats>(job, lines, bits).run();
}

}  // namespace kernels

EXPORT(linear);

}  // namespace tokenloom
