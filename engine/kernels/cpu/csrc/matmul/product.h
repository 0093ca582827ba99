// What every matmul shares, whatever its weights' format: the order of its rows, and its epilogue.
//
// y = residual + activate(norm(x) W + bias), for one matrix or for each row's own expert.
//
// W is [experts][panels], and a panel is 16 outputs. In a gated matrix, the first half of the
// panels are the gates of the second half.
#pragma once

#include <vector>

#include "../activation.h"
#include "../ffi.h"
#include "../rowwise.h"
#include "../tile.h"

namespace tokenloom {

struct Linear {
  static constexpr int kOptions = 5;  // how many it reads; those of the format follow

  const float* x;  // [rows / copies][inputs]
  int64_t rows, inputs, outputs;
  int64_t copies;          // this many consecutive rows read the same row of `x`
  const int32_t* experts;  // [rows], or null
  Norm norm;
  const char* weight;
  int64_t expert_count, panels;
  const float* bias;  // [experts][panels][16], or null
  Activation activation;
  Clamp clamp;
  bool gated;
  const float* residual;  // [rows][outputs], or null
  float* y;               // [rows][outputs]
  float* packed;          // scratch for the rows, as the format wants them

  Linear(Options options, Array x, Array num_valid, Array experts, Array norm_weight,
         Array norm_bias, Array weight, Array bias, Array residual, Array y, Array packed)
      : x(x.floats()),
        inputs(x.size(-1)),
        outputs(y.size(-1)),
        experts(experts.ints()),
        norm{norm_weight.floats(), norm_bias.floats(), float(options[0])},
        weight(weight.as<char>()),
        expert_count(experts.data ? weight.size(0) : 1),
        panels(weight.size(-4)),
        bias(bias.floats()),
        activation(Activation(options[1])),
        clamp{float(options[2]), float(options[3])},
        gated(options[4]),
        residual(residual.floats()),
        y(y.floats()),
        packed(packed.floats()) {
    const int64_t choices = experts.data ? experts.size(1) : 1;
    rows = *num_valid.ints() * choices, copies = x.rank == 2 ? choices : 1;
  }
};

class Product {
 protected:
  static constexpr int kTileRows = kRegisters == 1 ? 12 : 6;
  static constexpr int kBlockTiles = 8;  // few enough that their packed rows stay in the L2 cache

  struct Rows {
    int64_t first, count;  // in `order_`
  };
  struct Block {
    int64_t expert, first_tile, tiles;
  };
  // A work item multiplies a block of rows by `count` panels, which are evenly spaced in the
  // matrix. A thread takes consecutive items, so it reads that many sequential streams of memory.
  struct Panels {
    int64_t first, in_expert;  // the first one's index among all panels, and among its expert's
    int64_t gap;
    int count;
  };

  __attribute__((noinline)) Product(const Linear& job, int tile_rows)
      : job_(job), order_(job.rows) {
    // A counting sort, which puts the rows of each expert side by side.
    auto expert_of = [&](int64_t row) { return job.experts ? job.experts[row] : 0; };
    std::vector<int64_t> starts(job.expert_count + 1);
    for (int64_t row = 0; row < job.rows; ++row) ++starts[expert_of(row) + 1];
    for (int64_t expert = 0; expert < job.expert_count; ++expert) {
      add_blocks(expert, starts[expert], starts[expert + 1], tile_rows);
      starts[expert + 1] += starts[expert];
    }
    for (int64_t row = 0; row < job.rows; ++row) order_[starts[expert_of(row)]++] = row;
  }

  // Calls `body(block, panels)` for each work item, in parallel.
  template <class Body>
  void for_each_item(int streams, const Body& body) const {
    const int64_t gap = job_.panels / streams;
    parallel_for(blocks_.size() * gap, [&](int64_t item) {
      const Block block = blocks_[item / gap];
      body(block, Panels{block.expert * job_.panels + item % gap, item % gap, gap, streams});
    });
  }

  // Returns a row of `x` after the norm, padded with zeros, in this thread's scratch.
  __attribute__((noinline)) const float* normed_row(int64_t index, int64_t padded) const {
    float* row = thread_scratch(padded);
    job_.norm(job_.x + order_[index] / job_.copies * job_.inputs, row, job_.inputs);
    std::fill(row + job_.inputs, row + padded, 0.0f);
    return row;
  }

  // The outputs are often in another core's cache, which is as slow to reach as memory.
  INLINE void prefetch_outputs(Rows tile, Panels panels) const {
    for (int64_t index = tile.first; index < tile.first + tile.count; ++index) {
      for (int v = 0; v < (job_.gated ? panels.count / 2 : panels.count); ++v) {
        const int64_t at =
            order_[index] * job_.outputs + (panels.in_expert + v * panels.gap) * kLanes;
        prefetch_to_write(job_.y, at * sizeof(float));
        if (job_.residual) prefetch<1>(job_.residual, at * sizeof(float));
      }
    }
  }

  // The epilogue: applies the bias, activation and residual to a tile, and stores it.
  // `sums` is [rows][panels].
  INNER_LOOP void finish(const Floats* sums, Rows tile, Panels panels) const {
    const Linear job = job_;  // a copy, which the stores below cannot alias
    auto value = [&](int r, int v) {
      const Floats y = Floats::load(sums + r * panels.count + v);
      return job.bias ? y + Floats::load(job.bias + (panels.first + v * panels.gap) * kLanes) : y;
    };
    for (int v = 0; v < (job.gated ? panels.count / 2 : panels.count); ++v) {
      const int64_t column = (panels.in_expert + v * panels.gap) * kLanes;
      const int64_t count = job.outputs - column;
      for (int r = 0; r < tile.count && count > 0; ++r) {
        const int64_t at = order_[tile.first + r] * job.outputs + column;
        Floats y = job.gated ? activate_gated(value(r, v), value(r, v + panels.count / 2),
                                              job.activation, job.clamp)
                             : activate(value(r, v), job.activation);
        if (job.residual) y = Floats::load(job.residual + at, count) + y;
        y.store(job.y + at, count);
      }
    }
  }

  const Linear& job_;
  std::vector<int32_t> order_;
  std::vector<Rows> tiles_;
  std::vector<Block> blocks_;

 private:
  void add_blocks(int64_t expert, int64_t start, int64_t rows, int tile_rows) {
    const int64_t before = tiles_.size();
    for_each_run(rows, tile_rows,
                 [&](int64_t first, int64_t count) { tiles_.push_back({start + first, count}); });
    for_each_run(tiles_.size() - before, kBlockTiles, [&](int64_t first, int64_t count) {
      blocks_.push_back({expert, before + first, count});
    });
  }
};

}  // namespace tokenloom
