// Causal attention over a paged cache, for decodes and prefill chunks alike.
//
// A sequence's keys are cut into segments at fixed positions. A query gets a partial softmax over
// each segment, and those are merged oldest first. A masked key adds exactly zero. So a token's
// result has the same bits in any chunk, and however its segments are divided among threads.
#pragma once

#include <atomic>
#include <memory>
#include <numeric>
#include <vector>

#include "ffi.h"
#include "threads.h"
#include "tile.h"

namespace tokenloom {

// The dtypes of the KV cache. A new one needs a struct here and a line in `attend`.
struct Float32Cache {
  using Element = float;
  static INLINE Floats load(const Element* from) { return Floats::load(from); }
  static INLINE Element narrow(float x) { return x; }
};

struct Bfloat16Cache {
  using Element = uint16_t;
  static INLINE Floats load(const Element* from) { return load_bfloat16(from); }
  static INLINE Element narrow(float x) {  // rounds to nearest, ties to even
    const uint32_t bits = read<uint32_t>(&x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// The fields from `positions` on are those of `AttentionMetadata` in attention/backend.py.
struct Attention {
  const float* queries;        // [tokens][heads][size], scaled
  const float *keys, *values;  // [tokens][kv_heads][size]
  float* out;                  // [tokens][heads][size]
  void* cache;                 // [pages][kv_heads][2 * page_size * width]
  int64_t heads, kv_heads, size, page_size;
  int64_t window;       // 0 for none
  float logit_softcap;  // 0 for none
  const int32_t *positions, *write_pages, *query_starts, *slots, *page_table;
  int64_t row_count, table_width;
};

template <class Cache>
class PagedAttention {
 public:
  explicit PagedAttention(const Attention& job)
      : job_(job),
        group_(job.heads / job.kv_heads),
        width_(round_up(job.size, kLanes)),
        strip_(std::gcd(job.page_size, kLanes)),
        state_size_(width_ + kLanes) {}

  // All writes come first, since a row may read pages that another row writes in the same step.
  void run() {
    const int64_t tokens = job_.query_starts[job_.row_count];
    parallel_for(tokens * job_.kv_heads,
                 [&](int64_t item) { write(item / job_.kv_heads, item % job_.kv_heads); });
    for (int64_t row = 0; row < job_.row_count; ++row) add_items(row);
    const std::unique_ptr<float[]> partials(new float[partial_floats_]);
    std::vector<std::atomic<int64_t>> finished(items_.size());
    parallel_for(items_.size(), [&](int64_t index) {
      const Item& item = items_[index];
      const int64_t floats = item.queries * state_size_;
      float* scratch = thread_scratch(3 * kBlockRows * state_size_);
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
  static constexpr int kScoreStride = kSegment + kLanes;  // a short strip's scores overrun it
  static constexpr float kLowest = std::numeric_limits<float>::lowest();

  // A work item is a block of the queries that share a KV head, and a range of segments. A row's
  // queries are numbered by token and then by head in the group.
  struct Item {
    int64_t row, kv_head, first_query, queries, first_segment, segments;
    int64_t split, splits, partials;
  };

  // Each head of a page is stored as strips of `strip_` tokens. A strip holds their keys,
  // transposed to [width][strip], and then their values as [strip][width].
  Element* strip_at(int64_t page, int64_t kv_head, int64_t offset) const {
    return static_cast<Element*>(job_.cache) +
           ((page * job_.kv_heads + kv_head) * job_.page_size + offset) * 2 * width_;
  }
  int64_t token_of(int64_t row, int64_t query) const {
    return job_.query_starts[row] + query / group_;
  }
  int64_t position_of(int64_t row, int64_t query) const {
    return job_.positions[token_of(row, query)];
  }
  int64_t window_start(int64_t position) const {
    return job_.window ? std::max<int64_t>(position - job_.window + 1, 0) : 0;
  }
  int64_t offset_of(const Item& item, int64_t q) const {  // in `queries` and `out`
    const int64_t query = item.first_query + q;
    return (token_of(item.row, query) * job_.heads + item.kv_head * group_ + query % group_) *
           job_.size;
  }

  void write(int64_t token, int64_t kv_head) const {
    const int64_t offset = job_.positions[token] % job_.page_size, lane = offset % strip_;
    const int64_t from = (token * job_.kv_heads + kv_head) * job_.size;
    Element* key = strip_at(job_.write_pages[token], kv_head, offset - lane) + lane;
    Element* value = key - lane + (strip_ + lane) * width_;
    for (int64_t i = 0; i < width_; ++i) {
      const float k = i < job_.size ? job_.keys[from + i] : 0,
                  v = i < job_.size ? job_.values[from + i] : 0;
      // As in `move_nonfinite_to_keys`, a value that is not finite moves into its key. The bound is
      // the largest float that bfloat16 does not round to infinity.
      const bool sound = std::abs(v) <= 3.38e38f;
      key[i * strip_] = Cache::narrow(sound ? k : std::numeric_limits<float>::quiet_NaN());
      value[i] = Cache::narrow(sound ? v : 0);
    }
  }

  // A long chunk has enough query blocks for all threads. A short one is split by KV segment too.
  void add_items(int64_t row) {
    const int64_t all = (job_.query_starts[row + 1] - job_.query_starts[row]) * group_;
    for (int64_t kv_head = 0; kv_head < job_.kv_heads; ++kv_head) {
      for (int64_t query = 0; query < all; query += kBlockRows) {
        const int64_t queries = std::min<int64_t>(kBlockRows, all - query);
        const int64_t first = window_start(position_of(row, query)) / kSegment;
        const int64_t segments = position_of(row, query + queries - 1) / kSegment + 1 - first;
        const int64_t splits = all <= kBlockRows ? segments : 1;
        for (int64_t split = 0; split < splits; ++split) {
          items_.push_back({row, kv_head, query, queries, first + split, segments / splits, split,
                            splits, partial_floats_});
        }
        if (splits > 1) partial_floats_ += splits * queries * state_size_;
      }
    }
  }

  // A query's softmax state is `state_size_` floats: the weighted values, the largest score, and
  // the total weight. An attention sink would be a first state that is not empty.
  void attend(const Item& item, float* states, float* scratch) const {
    float *packed = scratch, *partial = scratch + item.queries * width_;
    int32_t positions[kBlockRows];
    for_each_run(item.queries, kTileRows, [&](int64_t first, int64_t rows) {
      for (int64_t q = first; q < first + rows; ++q) {
        const float* query = job_.queries + offset_of(item, q);
        positions[q] = position_of(item.row, item.first_query + q);
        for (int64_t i = 0; i < width_; i += kLanes) {
          Floats::load(query + i, job_.size - i)
              .store(packed_vector(packed + first * width_, rows, q - first, i));
        }
        std::fill_n(states + q * state_size_, state_size_, 0.0f);
        states[q * state_size_ + width_] = kLowest;
      }
    });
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
        strips[key] = strip_at(table[(start + key) / job_.page_size], item.kv_head,
                               (start + key) % job_.page_size);
      }
      for_each_run(item.queries, kTileRows, [&](int64_t first, int64_t rows) {
        const Keys keys{strips, begin_of(first), end_of(first + rows - 1)};
        if (keys.begin >= keys.end) return;
        alignas(64) float scores[kTileRows * kScoreStride];
        with_constant<kTileRows>(
            rows, [&](auto count) { score<count>(packed + first * width_, keys, scores); });
        for (int r = 0; r < rows; ++r) {
          const int64_t position = positions[first + r];
          softmax(scores + r * kScoreStride, keys, window_start(position) - start, position - start,
                  partial + r * state_size_ + width_);
        }
        with_constant<kTileRows>(rows, [&](auto count) { weigh<count>(scores, keys, partial); });
        merge(states + first * state_size_, partial, rows);
      });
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
    for (; column + Width * kLanes <= width_; column += Width * kLanes) {
      Tile<FloatArithmetic, Rows, Width> tile;
      for (int64_t key = keys.begin; key < keys.end;) {
        const Element* value = keys.strips[key] + strip_ * width_ + column;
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
      const bool rises = later[width_] > state[width_];
      const float decay = exp(Floats(-std::abs(later[width_] - state[width_])))[0][0];
      const float of_state = rises ? decay : 1, of_later = rises ? 1 : decay;
      for (int64_t i = 0; i < width_; i += kLanes) {
        (Floats::load(state + i) * of_state + Floats::load(later + i) * of_later).store(state + i);
      }
      if (rises) state[width_] = later[width_];
      state[width_ + 1] = state[width_ + 1] * of_state + later[width_ + 1] * of_later;
    }
  }

  void finish(const Item& item, const float* state) const {
    for (int64_t q = 0; q < item.queries; ++q, state += state_size_) {
      float* out = job_.out + offset_of(item, q);
      for (int64_t i = 0; i < job_.size; i += kLanes) {
        (Floats::load(state + i) / state[width_ + 1]).store(out + i, job_.size - i);
      }
    }
  }

  const Attention& job_;
  const int64_t group_, width_, strip_, state_size_;
  std::vector<Item> items_;
  int64_t partial_floats_ = 0;
};

namespace kernels {

// The cache is updated in place: its argument and its result alias one buffer.
void attend(Options options, Array queries, Array keys, Array values, Array /* cache */,
            Array positions, Array write_pages, Array row_count, Array query_starts, Array slots,
            Array page_table, Array out, Array cache) {
  Attention job;
  job.queries = queries.floats(), job.keys = keys.floats(), job.values = values.floats();
  job.out = out.floats(), job.cache = cache.data, job.page_size = cache.size(3);
  job.heads = queries.size(1), job.kv_heads = keys.size(1), job.size = keys.size(2);
  job.window = options[0], job.logit_softcap = options[1];
  job.positions = positions.ints(), job.write_pages = write_pages.ints();
  job.query_starts = query_starts.ints(), job.slots = slots.ints(),
  job.row_count = *row_count.ints();
  job.page_table = page_table.ints(), job.table_width = page_table.size(1);
  if (cache.type == ffi::U32) PagedAttention<Float32Cache>(job).run();
  else PagedAttention<Bfloat16Cache>(job).run();
}

}  // namespace kernels

EXPORT(attend);

}  // namespace tokenloom
