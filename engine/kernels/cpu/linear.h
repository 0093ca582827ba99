// y = residual + activate(norm(x) W + bias), for one matrix or for each row's own expert.
//
// W is [experts][panels], in a format of `formats.h`. In a gated matrix, the first half
// of the panels are the gates of the second half.
#pragma once

#include <vector>

#include "activation.h"
#include "ffi.h"
#include "formats.h"
#include "rowwise.h"
#include "tile.h"

namespace tokenloom {

struct Linear {
  const float* x;  // [rows / copies][inputs]
  int64_t rows, inputs, outputs;
  int64_t copies;          // this many consecutive rows read the same row of `x`
  const int32_t* experts;  // [rows], or null
  Norm norm;
  int input_bits;  // the integer formats quantize activations to this many bits
  const char* weight;
  int64_t expert_count, panels, lines;  // `lines` excludes a panel's footer
  const float* bias;                    // [experts][panels][16], or null
  Activation activation;
  bool gated;
  const float* residual;  // [rows][outputs], or null
  float* y;               // [rows][outputs]
  float* packed;          // scratch: [rows][lines * terms]
};

template <class Format>
class Product {
 public:
  explicit Product(const Linear& job)
      : job_(job), words_(job.lines * Format::kTerms), order_(job.rows), scales_(job.rows) {
    // A counting sort, which puts the rows of each expert side by side.
    auto expert_of = [&](int64_t row) { return job.experts ? job.experts[row] : 0; };
    std::vector<int64_t> starts(job.expert_count + 1);
    for (int64_t row = 0; row < job.rows; ++row) ++starts[expert_of(row) + 1];
    for (int64_t expert = 0; expert < job.expert_count; ++expert) {
      add_blocks(expert, starts[expert], starts[expert + 1]);
      starts[expert + 1] += starts[expert];
    }
    for (int64_t row = 0; row < job.rows; ++row) order_[starts[expert_of(row)]++] = row;
  }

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
  static constexpr int kTileRows = kRegisters == 1 ? 12 : 6;
  static constexpr int kBlockTiles = 8;  // few enough that their packed rows stay in the L2 cache
  static constexpr int kShortRows = kAccumulators / 4;  // the most that fit beside four panels

  struct Rows {
    int64_t first, count;  // in `order_`
  };
  struct Block {
    int64_t expert, first_tile, tiles;
  };

  void add_blocks(int64_t expert, int64_t start, int64_t rows) {
    const int64_t before = tiles_.size();
    for_each_run(rows, kTileRows,
                 [&](int64_t first, int64_t count) { tiles_.push_back({start + first, count}); });
    for_each_run(tiles_.size() - before, kBlockTiles, [&](int64_t first, int64_t count) {
      blocks_.push_back({expert, before + first, count});
    });
  }

  void pack(Rows tile) {
    const int64_t padded = job_.lines * Format::kDepth;
    float *row = thread_scratch(padded), *packed = job_.packed + tile.first * words_;
    std::fill(row + job_.inputs, row + padded, 0.0f);
    for (int r = 0; r < tile.count; ++r) {
      job_.norm(job_.x + order_[tile.first + r] / job_.copies * job_.inputs, row, job_.inputs);
      scales_[tile.first + r] =
          Format::pack(row, padded, job_.input_bits, [&](int64_t word, Ints words) {
            words.store(packed_vector(packed, tile.count, r, word));
          });
    }
  }

  // A work item multiplies a block of rows by `Streams` panels, which are evenly spaced in the
  // matrix. A thread takes consecutive items, so it reads `Streams` sequential streams of memory.
  template <int Streams, int MostRows>
  void multiply() const {
    const int64_t gap = job_.panels / Streams;
    const int64_t panel_bytes = (job_.lines + Format::kFooterLines) * Format::kLineBytes;
    parallel_for(blocks_.size() * gap, [&](int64_t item) {
      const Block block = blocks_[item / gap];
      const int64_t panel = item % gap, first_panel = block.expert * job_.panels;
      const char* weights = job_.weight + (first_panel + panel) * panel_bytes;
      // Each of several tiles prefetches its share of the next panel, so that reading overlaps the
      // arithmetic. A lone tile prefetches a little way ahead.
      const int64_t stride = ceil_div(Format::kLineBytes, block.tiles);
      for (int64_t t = 0; t < block.tiles; ++t) {
        const Rows tile = tiles_[block.first_tile + t];
        const int64_t ahead =
            block.tiles == 1 ? 2048 / Streams : panel_bytes + t * stride * job_.lines;
        prefetch_outputs(tile, panel, gap, job_.gated ? Streams / 2 : Streams);
        Sum sums[MostRows][Streams];
        with_constant<MostRows>(tile.count, [&](auto rows) {
          constexpr int kRows = decltype(rows)::value, kWidth = tile_width(kRows, Streams);
          for (int v = 0; v < Streams; v += kWidth) {
            accumulate<kRows, kWidth, Streams>(job_.packed + tile.first * words_,
                                               weights + v * gap * panel_bytes, job_.lines,
                                               gap * panel_bytes, ahead, stride, &sums[0][v]);
          }
        });
        finish(sums, tile, first_panel, panel, gap);
      }
    });
  }

  // `out` is [Rows][Streams]. With each line, the prefetch moves `stride` bytes on.
  template <int Rows, int Width, int Streams>
  INNER_LOOP static void accumulate(const float* x, const char* line, int64_t lines, int64_t gap,
                                    int64_t ahead, int64_t stride, Sum* out) {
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

  // The outputs are often in another core's cache, which is as slow to reach as memory.
  INLINE void prefetch_outputs(Rows tile, int64_t panel, int64_t gap, int count) const {
    for (int64_t index = tile.first; index < tile.first + tile.count; ++index) {
      for (int v = 0; v < count; ++v) {
        const int64_t at = order_[index] * job_.outputs + (panel + v * gap) * kLanes;
        prefetch_to_write(job_.y, at * sizeof(float));
        if (job_.residual) prefetch<1>(job_.residual, at * sizeof(float));
      }
    }
  }

  // The epilogue: applies the scales, bias, activation and residual to a tile, and stores it.
  template <int Streams>
  INNER_LOOP void finish(const Sum (*sums)[Streams], Rows tile, int64_t first_panel, int64_t panel,
                         int64_t gap) const {
    const Linear job = job_;  // a copy, which the stores below cannot alias
    auto value = [&](int r, int v) {
      const int64_t own = first_panel + panel + v * gap;
      const char* footer =
          job.weight + (own * (job.lines + Format::kFooterLines) + job.lines) * Format::kLineBytes;
      const Floats y = Format::scaled(Sum::load(&sums[r][v]), scales_[tile.first + r], footer);
      return job.bias ? y + Floats::load(job.bias + own * kLanes) : y;
    };
    for (int v = 0; v < (job.gated ? Streams / 2 : Streams); ++v) {
      const int64_t column = (panel + v * gap) * kLanes, count = job.outputs - column;
      for (int r = 0; r < tile.count && count > 0; ++r) {
        const int64_t at = order_[tile.first + r] * job.outputs + column;
        Floats y = activate(value(r, v), job.activation);
        if (job.gated) y = y * value(r, v + Streams / 2);
        if (job.residual) y = Floats::load(job.residual + at, count) + y;
        y.store(job.y + at, count);
      }
    }
  }

  const Linear& job_;
  const int64_t words_;  // 32-bit words in a packed row
  std::vector<int32_t> order_;
  std::vector<RowScale> scales_;
  std::vector<Rows> tiles_;
  std::vector<Block> blocks_;
};

namespace kernels {

void linear(Options options, Array x, Array num_valid, Array experts, Array norm_weight,
            Array norm_bias, Array weight, Array bias, Array residual, Array y, Array packed) {
  const int64_t choices = experts.data ? experts.size(1) : 1, input_bits = options[3];
  Linear job;
  job.x = x.floats(), job.inputs = x.size(-1), job.copies = x.rank == 2 ? choices : 1;
  job.rows = *num_valid.ints() * choices, job.experts = experts.ints();
  job.norm = {norm_weight.floats(), norm_bias.floats(), float(options[0])};
  job.weight = weight.as<char>(), job.expert_count = experts.data ? weight.size(0) : 1;
  job.panels = weight.size(-4), job.lines = weight.size(-3) / kLanes * kLanes;
  job.bias = bias.floats(), job.activation = Activation(options[1]), job.gated = options[2];
  job.residual = residual.floats(), job.y = y.floats(), job.outputs = y.size(-1);
  job.input_bits = input_bits, job.packed = packed.floats();
  if (weight.type == ffi::F32) Product<Float32>(job).run();
  else if (weight.type == ffi::F16) Product<Float16>(job).run();
  else if (weight.type == ffi::BF16) Product<Bfloat16>(job).run();
  else if (input_bits == 8) Product<Int8ByInt8>(job).run();
  else if (input_bits == 16) Product<Int8ByInt16>(job).run();
  else Product<Int8ByFloats>(job).run();
}

}  // namespace kernels

EXPORT(linear);

}  // namespace tokenloom
