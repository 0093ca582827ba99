// Causal attention over a paged cache, for decodes and prefill chunks alike.
//
// A sequence's keys are cut into segments at fixed positions. A query gets a partial softmax over
// each segment, and those are merged oldest first. A masked key adds exactly zero. So a token's
// result has the same bits in any chunk, and however its segments are divided among threads.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "ffi.h"
#include "kv_cache.h"
#include "threads.h"
#include "tile.h"

namespace tokenloom {

// The fields from `positions` on are those of `AttentionMetadata` in attention/backend.py.
struct Attention {
  const float* queries;  // [tokens][heads][size], scaled
  const float* sinks;    // [heads], or null
  float* out;            // [tokens][heads][value_size]
  int64_t heads, size, value_size;
  int64_t window;       // 0 for none
  float logit_softcap;  // 0 for none
  const int32_t *positions, *query_starts, *slots, *page_table;
  int64_t row_count, table_width;
};

template <class Cache>
class PagedAttention {
 public:
  PagedAttention(const Attention& job, const Array& cache)
      : job_(job),
        pages_(cache),
        group_(job.heads / pages_.kv_heads),
        width_(pages_.width),
        value_width_(round_up(job.value_size, kLanes)),
        strip_(pages_.strip),
        state_size_(value_width_ + kLanes) {}

  void run() {
    for (int64_t row = 0; row < job_.row_count; ++row) add_items(row);
    const std::unique_ptr<float[]> partials(new float[partial_floats_]);
    std::vector<std::atomic<int64_t>> finished(items_.size());
    parallel_for(items_.size(), [&](int64_t index) {
      const Item& item = items_[index];
      const int64_t floats = item.queries * state_size_;
      float* scratch = thread_scratch(3 * kBlockRows * (width_ + kLanes));
      if (item.splits == 1) {
        attend(item, scratch, scratch + floats);
        return finish(item, scratch);
      }
      // The thread that finishes the last of a block's segments merges them all.
      float* states = partials.get() + item.partials;
      attend(item, states + item.split * floats, scratch);
      if (++finished[index - item.split] < item.splits) return;
      for (int64_t split = 1; split < item.splits; ++split)
        merge(states, states + split * floats, item.queries);
      finish(item, states);
    });
  }

 private:
  using Element = typename Cache::Element;
  static constexpr int kSegment = 128, kTileRows = 6, kBlockRows = 8 * kTileRows;
  static constexpr int kDraftRowTokens = 33;  // a token and the most drafts that it may have
  static constexpr int kScoreStride = kSegment + kLanes;  // a short strip's scores overrun it
  static constexpr float kLowest = std::numeric_limits<float>::lowest();

  // A work item is a block of the queries that share a KV head, and a range of segments. A row's
  // queries are numbered by token and then by head in the group.
  struct Item {
    int64_t row, kv_head, first_query, queries, first_segment, segments;
    int64_t split, splits, partials;
  };

  int64_t token_of(int64_t row, int64_t query) const {
    return job_.query_starts[row] + query / group_;
  }
  int64_t position_of(int64_t row, int64_t query) const {
    return job_.positions[token_of(row, query)];
  }
  int64_t window_start(int64_t position) const {
    return job_.window ? std::max<int64_t>(position - job_.window + 1, 0) : 0;
  }
  int64_t index_of(const Item& item, int64_t q) const {  // among all tokens' heads
    const int64_t query = item.first_query + q;
    return token_of(item.row, query) * job_.heads + item.kv_head * group_ + query % group_;
  }

  // A long chunk has enough query blocks for all threads. A short one is split by KV segment too,
  // and so is a row with drafts in a step whose blocks are too few to share out evenly.
  void add_items(int64_t row) {
    const int64_t tokens = job_.query_starts[row + 1] - job_.query_starts[row];
    const int64_t all = tokens * group_;
    const int64_t blocks = job_.row_count * pages_.kv_heads * ceil_div(all, kBlockRows);
    const bool by_segment = all <= kBlockRows ||
                            (tokens <= kDraftRowTokens && blocks < 4 * ThreadPool::shared().size());
    for (int64_t kv_head = 0; kv_head < pages_.kv_heads; ++kv_head) {
      for (int64_t query = 0; query < all; query += kBlockRows) {
        const int64_t queries = std::min<int64_t>(kBlockRows, all - query);
        const int64_t first = window_start(position_of(row, query)) / kSegment;
        const int64_t segments = position_of(row, query + queries - 1) / kSegment + 1 - first;
        const int64_t splits = by_segment ? segments : 1;
        for (int64_t split = 0; split < splits; ++split) {
          items_.push_back({row, kv_head, query, queries, first + split, segments / splits, split,
                            splits, partial_floats_});
        }
        if (splits > 1) partial_floats_ += splits * queries * state_size_;
      }
    }
  }

  // A query's softmax state is `state_size_` floats: the weighted values, the largest score, and
  // the total weight.
  void attend(const Item& item, float* states, float* scratch) const {
    float *packed = scratch, *partial = scratch + kBlockRows * width_;
    float* widened = partial + kTileRows * state_size_;
    int32_t positions[kBlockRows];
    for (int64_t q = 0; q < item.queries; ++q) {
      positions[q] = position_of(item.row, item.first_query + q);
      std::fill_n(states + q * state_size_, state_size_, 0.0f);
      states[q * state_size_ + value_width_] = kLowest;
    }
    if (pages_.latent()) transpose_queries(item, packed);
    else pack_queries(item, packed);
    const int32_t* table = job_.page_table + job_.slots[item.row] * job_.table_width;
    for (int64_t segment = item.first_segment; segment < item.first_segment + item.segments;
         ++segment) {
      const int64_t start = segment * kSegment;
      // These give the range of keys that queries `first` to `last` attend to, relative to the
      // segment. The range begins on a strip boundary.
      auto begin_of = [&](int64_t first) {
        return std::max<int64_t>(window_start(positions[first]) - start, 0) & -strip_;
      };
      auto end_of = [&](int64_t last) {
        return std::min<int64_t>(positions[last] + 1 - start, kSegment);
      };
      const Element* strips[kSegment];  // indexed by each strip's first key
      for (int64_t key = begin_of(0); key < end_of(item.queries - 1); key += strip_) {
        strips[key] = pages_.strip_at(table[(start + key) / pages_.page_size], item.kv_head,
                                      (start + key) % pages_.page_size);
      }
      alignas(64) float block_scores[kBlockRows * kScoreStride];
      if (pages_.latent()) {
        const Keys all{strips, begin_of(0), end_of(item.queries - 1)};
        score_latent(packed, item.queries, all, widened, block_scores);
      }
      for_each_run(item.queries, kTileRows, [&](int64_t first, int64_t rows) {
        const Keys keys{strips, begin_of(first), end_of(first + rows - 1)};
        if (keys.begin >= keys.end) return;
        float* scores = block_scores;
        if (pages_.latent()) {
          scores += first * kScoreStride;
        } else {
          with_constant<kTileRows>(
              rows, [&](auto count) { score<count>(packed + first * width_, keys, scores); });
        }
        for (int r = 0; r < rows; ++r) {
          const int64_t position = positions[first + r];
          softmax(scores + r * kScoreStride, keys, window_start(position) - start, position - start,
                  partial + r * state_size_ + value_width_);
        }
        with_constant<kTileRows>(rows, [&](auto count) { weigh<count>(scores, keys, partial); });
        merge(states + first * state_size_, partial, rows);
      });
    }
  }

  void pack_queries(const Item& item, float* packed) const {
    for_each_run(item.queries, kTileRows, [&](int64_t first, int64_t rows) {
      for (int64_t q = first; q < first + rows; ++q) {
        const float* query = job_.queries + index_of(item, q) * job_.size;
        for (int64_t i = 0; i < width_; i += kLanes) {
          Floats::load(query + i, job_.size - i)
              .store(packed_vector(packed + first * width_, rows, q - first, i));
        }
      }
    });
  }

  // Lays the queries out as [queries / 16][width][16], with zeros in the spare lanes.
  void transpose_queries(const Item& item, float* packed) const {
    std::fill_n(packed, round_up(item.queries, kLanes) * width_, 0.0f);
    for (int64_t q = 0; q < item.queries; ++q) {
      const float* query = job_.queries + index_of(item, q) * job_.size;
      float* lane = packed + (q & -kLanes) * width_ + q % kLanes;
      for (int64_t i = 0; i < job_.size; ++i) lane[i * kLanes] = query[i];
    }
  }

  struct Keys {
    const Element* const* strips;
    int64_t begin, end;
  };

  // Lanes past the end of a short strip read other data. The next strip overwrites their scores.
  template <int Rows, int Width = tile_width(Rows, 4)>
  INNER_LOOP void score(const float* queries, Keys keys, float* scores) const {
    for (; keys.begin + (Width - 1) * strip_ < keys.end; keys.begin += Width * strip_) {
      const Element *strips[Width], *next[Width];
      UNROLLED for (int v = 0; v < Width; ++v) {
        const int64_t key = keys.begin + v * strip_, later = key + Width * strip_;
        strips[v] = keys.strips[key], next[v] = keys.strips[later < keys.end ? later : key];
      }
      Tile<FloatArithmetic, Rows, Width> tile;
      int64_t at = 0;
      for (const float *x = queries, *end = x + Rows * width_; x < end; x += (Rows - 1) * kLanes) {
        ROLLED for (int i = 0; i < kLanes; ++i, at += strip_) {
          UNROLLED for (int v = 0; v < Width; ++v) {
            prefetch<2>(strips[v] + strip_ * width_, at * sizeof(Element));  // this strip's values
            prefetch<2>(next[v], at * sizeof(Element));
          }
          tile.add(x++, kLanes, [&](int v) { return Cache::load(strips[v] + at); });
        }
      }
      tile.each([&](Floats sum, int r, int v) {
        sum.store(scores + r * kScoreStride + keys.begin + v * strip_);
      });
    }
    if constexpr (Width > 1) score<Rows, Width / 2>(queries, keys, scores);
  }

  // A latent cache's keys are not transposed, so here each lane is a query: many heads share a key.
  INNER_LOOP void score_latent(const float* queries, int64_t count, Keys keys, float* widened,
                               float* scores) const {
    for (; keys.begin < keys.end; keys.begin += kTileRows) {
      const int64_t rows = std::min<int64_t>(kTileRows, keys.end - keys.begin);
      for (int r = 0; r < kTileRows; ++r) {  // a short tile repeats its last key
        const int64_t key = std::min(keys.begin + r, keys.end - 1);
        const Element* from = keys.strips[key & -strip_] + (key & (strip_ - 1)) * width_;
        for (int64_t i = 0; i < width_; i += kLanes)
          Cache::load(from + i).store(packed_vector(widened, kTileRows, r, i));
      }
      for (int64_t first = 0; first < count; first += kLanes) {
        Tile<FloatArithmetic, kTileRows, 1> tile;
        const float* column = queries + first * width_;
        for (const float *x = widened, *end = x + kTileRows * width_; x < end;
             x += (kTileRows - 1) * kLanes) {
          ROLLED for (int i = 0; i < kLanes; ++i, column += kLanes) {
            tile.add(x++, kLanes, [&](int) { return Floats::load(column); });
          }
        }
        float sums[kTileRows][kLanes];
        tile.each([&](Floats sum, int r, int) { sum.store(sums[r]); });
        for (int q = 0; q < kLanes; ++q) {
          for (int r = 0; r < rows; ++r)
            scores[(first + q) * kScoreStride + keys.begin + r] = sums[r][q];
        }
      }
    }
  }

  // Turns one query's scores into weights, which are 0 outside the keys [oldest, newest].
  void softmax(float* scores, Keys keys, int64_t oldest, int64_t newest,
               float* peak_and_total) const {
    Floats peaks = kLowest, total = 0.0f;
    for (int64_t key = keys.begin & -kLanes; key < keys.end; key += kLanes) {
      Floats score = Floats::load(scores + key);
      if (job_.logit_softcap) score = tanh(score / job_.logit_softcap) * job_.logit_softcap;
      if (key < oldest || key + kLanes - 1 > newest) {
        const Ints lanes = lane_numbers() + Ints(key);
        score = where((lanes < Ints(oldest)) | (Ints(newest) < lanes), -kInfinity, score);
      }
      peaks = max(score, peaks);
      score.store(scores + key);
    }
    const float peak = max(peaks);
    for (int64_t key = keys.begin & -kLanes; key < keys.end; key += kLanes) {
      const Floats weight = exp(Floats::load(scores + key) - peak);
      total = total + weight;
      weight.store(scores + key);
    }
    peak_and_total[0] = peak, peak_and_total[1] = sum(total);
  }

  // Writes `weights @ values` into each query's state.
  template <int Rows, int Width = tile_width(Rows, 4)>
  INNER_LOOP void weigh(const float* weights, Keys keys, float* states, int64_t column = 0) const {
    for (; column + Width * kLanes <= value_width_; column += Width * kLanes) {
      Tile<FloatArithmetic, Rows, Width> tile;
      for (int64_t key = keys.begin; key < keys.end;) {
        const Element* value = keys.strips[key] + pages_.values_offset() + column;
        for (const int64_t stop = std::min(key + strip_, keys.end); key < stop;
             ++key, value += width_) {
          tile.add(weights + key, kScoreStride,
                   [&](int v) { return Cache::load(value + v * kLanes); });
        }
      }
      tile.each([&](Floats sum, int r, int v) {
        sum.store(states + r * state_size_ + column + v * kLanes);
      });
    }
    if constexpr (Width > 1) weigh<Rows, Width / 2>(weights, keys, states, column);
  }

  // Merges two softmax states. If either is empty, the result has exactly the bits of the other.
  void merge(float* state, const float* later, int64_t queries) const {
    for (int64_t q = 0; q < queries; ++q, state += state_size_, later += state_size_) {
      const bool rises = later[value_width_] > state[value_width_];
      const float decay = exp(Floats(-std::abs(later[value_width_] - state[value_width_])))[0][0];
      const float of_state = rises ? decay : 1, of_later = rises ? 1 : decay;
      for (int64_t i = 0; i < value_width_; i += kLanes) {
        (Floats::load(state + i) * of_state + Floats::load(later + i) * of_later).store(state + i);
      }
      if (rises) state[value_width_] = later[value_width_];
      state[value_width_ + 1] =
          state[value_width_ + 1] * of_state + later[value_width_ + 1] * of_later;
    }
  }

  // A sink adds to the total weight. Where `exp` saturates, the result is all but 0, as it should
  // be.
  void finish(const Item& item, const float* state) const {
    for (int64_t q = 0; q < item.queries; ++q, state += state_size_) {
      const int64_t index = index_of(item, q);
      Floats total = state[value_width_ + 1];
      if (job_.sinks)
        total = total + exp(Floats(job_.sinks[index % job_.heads] - state[value_width_]));
      float* out = job_.out + index * job_.value_size;
      for (int64_t i = 0; i < job_.value_size; i += kLanes)
        (Floats::load(state + i) / total).store(out + i, job_.value_size - i);
    }
  }

  const Attention& job_;
  const Pages<Element> pages_;
  const int64_t group_, width_, value_width_, strip_, state_size_;
  std::vector<Item> items_;
  int64_t partial_floats_ = 0;
};

namespace kernels {

void attend(Options options, Array cache, Array queries, Array sinks, Array positions,
            Array row_count, Array query_starts, Array slots, Array page_table, Array out) {
  Attention job;
  job.queries = queries.floats(), job.sinks = sinks.floats(), job.out = out.floats();
  job.heads = queries.size(1), job.size = queries.size(2), job.value_size = out.size(2);
  job.window = options[0], job.logit_softcap = options[1];
  job.positions = positions.ints(), job.query_starts = query_starts.ints();
  job.slots = slots.ints(), job.row_count = *row_count.ints();
  job.page_table = page_table.ints(), job.table_width = page_table.size(1);
  with_cache_dtype(cache, [&](auto dtype) { PagedAttention<decltype(dtype)>(job, cache).run(); });
}

}  // namespace kernels

EXPORT(attend);

}  // namespace tokenloom
