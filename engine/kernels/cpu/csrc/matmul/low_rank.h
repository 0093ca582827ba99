// LoRA: y = residual + activate(base + (x A) B), where each row has the A and B of its adapter.
//
// `base` is the output of one to four fused projections, the parts, each with factors of its own.
// Both factors lie in panels of 16 outputs, so that a lane sums one output's terms in their order:
//
//   a  [slots][experts][parts][rank / 16][inputs][16]
//   b  [slots][experts][panels][rank][16], where each part starts a panel
#pragma once

#include <vector>

#include "../activation.h"
#include "../ffi.h"
#include "../threads.h"
#include "../tile.h"

namespace tokenloom {

class LowRank {
 public:
  LowRank(Options options, Array x, Array base, Array num_valid, Array slots, Array experts,
          Array residual, Array a, Array b, Array ranks, Array y)
      : x_(x.floats()),
        base_(base.floats()),
        residual_(residual.floats()),
        a_(a.floats()),
        b_(b.floats()),
        ranks_(ranks.ints()),
        y_(y.floats()),
        activation_(Activation(options[0])),
        clamp_{float(options[1]), float(options[2])},
        gated_(options[3]),
        inputs_(x.size(-1)),
        columns_(base.size(-1)),
        outputs_(y.size(-1)),
        experts_(a.size(1)),
        rank_(b.size(-2)),
        panels_(b.size(-3)) {
    for (int64_t part = 0, column = 0, panel = 0; part < a.size(2); ++part) {
      const int64_t width = options[4 + part];
      parts_.push_back({column, width, panel});
      column += width, panel += ceil_div(width, kLanes);
    }
    const int64_t choices = experts.data ? experts.size(1) : 1;
    copies_ = x.rank == 2 ? choices : 1;
    group_rows(*num_valid.ints() * choices, choices, slots.ints(), experts.ints());
  }

  void run() {
    const int64_t parts = parts_.size(), rank_panels = rank_ / kLanes;
    parallel_for(tiles_.size() * parts * rank_panels, [&](int64_t item) {
      shrink(tiles_[item / rank_panels / parts], item / rank_panels % parts, item % rank_panels);
    });
    // A gated pair is expanded together, as its first part.
    std::vector<std::pair<int, int64_t>> runs;
    for (int part = 0; part < (gated_ ? 1 : parts); ++part) {
      for (int64_t at = 0; at < parts_[part].width; at += kRunColumns) runs.push_back({part, at});
    }
    parallel_for(tiles_.size() * runs.size(), [&](int64_t item) {
      const auto [part, column] = runs[item % runs.size()];
      expand(tiles_[item / runs.size()], part, column);
    });
  }

 private:
  static constexpr int kTileRows = kRegisters == 1 ? 8 : 4;
  static constexpr int64_t kRunColumns = 32 * kLanes;

  struct Part {
    int64_t column, width, panel;
  };
  struct Rows {
    int64_t first, count;  // in `order_`
    int64_t matrix;        // slot * experts + expert, or -1 for rows with no adapter
  };

  __attribute__((noinline)) void group_rows(int64_t rows, int64_t choices, const int32_t* slots,
                                            const int32_t* experts) {
    auto key_of = [&](int64_t row) {
      const int64_t slot = slots[row / choices];
      return slot < 0 ? 0 : 1 + slot * experts_ + (experts ? experts[row] : 0);
    };
    // A counting sort, which puts the rows of each matrix side by side.
    std::vector<int64_t> starts(2);
    for (int64_t row = 0; row < rows; ++row) {
      starts.resize(std::max<size_t>(starts.size(), key_of(row) + 2));
      ++starts[key_of(row) + 1];
    }
    for (int64_t key = 0; key + 1 < int64_t(starts.size()); ++key) {
      for_each_run(starts[key + 1], kTileRows, [&](int64_t first, int64_t count) {
        tiles_.push_back({starts[key] + first, count, key - 1});
      });
      starts[key + 1] += starts[key];
    }
    order_.resize(rows), shrunk_.resize(rows * parts_.size() * rank_);
    for (int64_t row = 0; row < rows; ++row) order_[starts[key_of(row)]++] = row;
  }

  // The rank that this part of the rows' adapter really has. The rest of its room is zeros.
  int64_t rank_of(Rows tile, int64_t part) const {
    return tile.matrix < 0 ? 0 : ranks_[tile.matrix / experts_ * parts_.size() + part];
  }

  float* shrunk(int64_t index, int64_t part) {
    return &shrunk_[(index * parts_.size() + part) * rank_];
  }

  // For each of `panels` panels, which are `gap` floats apart, row r of `out` gets 16 columns: the
  // sum over i of x[r][i] * panel[i].
  __attribute__((noinline)) static void multiply(int count, const float* const* x, int64_t depth,
                                                 const float* first, int64_t panels, int64_t gap,
                                                 float* out, int64_t stride) {
    with_constant<kTileRows>(count, [&](auto rows) {
      constexpr int kRows = decltype(rows)::value;
      const float* own[kRows];
      UNROLLED for (int r = 0; r < kRows; ++r) own[r] = x[r];
      ROLLED for (int64_t panel = 0; panel < panels; ++panel, out += kLanes) {
        Floats sums[kRows];
        UNROLLED for (int r = 0; r < kRows; ++r) sums[r] = 0.0f;
        const float* line = first + panel * gap;
        ROLLED for (int64_t i = 0; i < depth; ++i, line += kLanes) {
          prefetch<2>(line, 4096);
          const Floats column = Floats::load(line);
          UNROLLED for (int r = 0; r < kRows; ++r) sums[r] = fma(own[r][i], column, sums[r]);
        }
        UNROLLED for (int r = 0; r < kRows; ++r) sums[r].store(out + r * stride);
      }
    });
  }

  void shrink(Rows tile, int64_t part, int64_t panel) {
    if (panel * kLanes >= rank_of(tile, part)) return;
    const float* x[kTileRows];
    for (int r = 0; r < tile.count; ++r) x[r] = x_ + order_[tile.first + r] / copies_ * inputs_;
    const int64_t first_rank = (tile.matrix * parts_.size() + part) * rank_ + panel * kLanes;
    multiply(tile.count, x, inputs_, a_ + first_rank * inputs_, 1, 0,
             shrunk(tile.first, part) + panel * kLanes, parts_.size() * rank_);
  }

  // Puts the adapter's term for a run of a part's columns in `out`, as [rows][kRunColumns].
  // Returns null if the adapter leaves this part alone.
  const float* term(Rows tile, int part, int64_t first, int64_t width, float* out) {
    const int64_t rank = rank_of(tile, part), gap = rank_ * kLanes;
    if (!rank) return nullptr;
    const float* x[kTileRows];
    for (int r = 0; r < tile.count; ++r) x[r] = shrunk(tile.first + r, part);
    const int64_t panel = tile.matrix * panels_ + parts_[part].panel + first / kLanes;
    multiply(tile.count, x, rank, b_ + panel * gap, ceil_div(width, kLanes), gap, out, kRunColumns);
    return out;
  }

  void expand(Rows tile, int part, int64_t first) {
    const int64_t width = std::min(parts_[part].width - first, kRunColumns);
    const int64_t column = parts_[part].column + first, up = gated_ ? parts_[1].column : 0;
    float* scratch = thread_scratch(2 * kTileRows * kRunColumns);
    const float* terms = term(tile, part, first, width, scratch);
    const float* up_terms =
        gated_ ? term(tile, 1, first, width, scratch + kTileRows * kRunColumns) : nullptr;
    const Activation activation = activation_;  // copies, which the stores below cannot alias
    const Clamp clamp = clamp_;
    if (!terms && !residual_ && activation == Activation::kNone && y_ == base_) return;
    for (int r = 0; r < tile.count; ++r) {
      const int64_t row = order_[tile.first + r];
      const float* base = base_ + row * columns_ + column;
      const float* residual = residual_ ? residual_ + row * outputs_ + column : nullptr;
      float* out = y_ + row * outputs_ + column;
      for (int64_t at = 0; at < width; at += kLanes) {
        auto adapted = [&](const float* from, const float* terms) {
          const Floats y = Floats::load(from + at, width - at);
          return terms ? y + Floats::load(terms + r * kRunColumns + at) : y;
        };
        Floats y = adapted(base, terms);
        y = up ? activate_gated(y, adapted(base + up, up_terms), activation, clamp)
               : activate(y, activation);
        if (residual) y = Floats::load(residual + at, width - at) + y;
        y.store(out + at, width - at);
      }
    }
  }

  const float *x_, *base_, *residual_, *a_, *b_;
  const int32_t* ranks_;  // [slots][parts]
  float* y_;              // it is `base_` itself, unless the parts are gated
  const Activation activation_;
  const Clamp clamp_;
  const bool gated_;
  const int64_t inputs_, columns_, outputs_, experts_, rank_, panels_;
  int64_t copies_;  // this many consecutive rows read the same row of `x`
  std::vector<Part> parts_;
  std::vector<int32_t> order_;
  std::vector<Rows> tiles_;
  std::vector<float> shrunk_;  // x A, as [rows in `order_`][parts][rank]
};

namespace kernels {

void low_rank(Options options, Array x, Array base, Array num_valid, Array slots, Array experts,
              Array residual, Array a, Array b, Array ranks, Array y) {
  LowRank(options, x, base, num_valid, slots, experts, residual, a, b, ranks, y).run();
}

}  // namespace kernels

EXPORT(low_rank);

}  // namespace tokenloom
