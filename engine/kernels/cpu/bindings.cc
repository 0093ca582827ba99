// The kernels as XLA custom calls. `ops.py` is the Python side, and gives each argument's shape.
//
// A kernel takes its static options, then its arguments, then its results. An optional argument
// comes empty when it is absent. `num_valid` counts the leading rows that are not padding: only
// those are computed, and the others are left unwritten.
#include <utility>

#include "attention.h"
#include "linear.h"
#include "sampler.h"
#include "xla/ffi/api/ffi.h"

namespace tokenloom {
namespace {

namespace ffi = xla::ffi;
using Options = ffi::Span<const double>;

struct Array {
  void* data;  // null if it is empty
  const int64_t* shape;
  int rank;
  ffi::DataType type;

  explicit Array(ffi::AnyBuffer buffer)
      : data(buffer.element_count() ? buffer.untyped_data() : nullptr),
        shape(buffer.dimensions().begin()),
        rank(buffer.dimensions().size()),
        type(buffer.element_type()) {}

  int64_t size(int axis) const { return shape[axis < 0 ? axis + rank : axis]; }
  // Returns a pointer to the start of a row, or null if the array is empty.
  template <class T>
  T* as(int64_t row = 0) const {
    for (int axis = 1; axis < rank; ++axis) row *= shape[axis];
    return data ? static_cast<T*>(data) + row : nullptr;
  }
  float* floats(int64_t row = 0) const { return as<float>(row); }
  int32_t* ints(int64_t row = 0) const { return as<int32_t>(row); }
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

void norm(Options options, Array x, Array num_valid, Array weight, Array bias, Array y) {
  const Norm norm{weight.floats(), bias.floats(), float(options[0])};
  for_each_row(*num_valid.ints(),
               [&](int64_t row) { norm(x.floats(row), y.floats(row), x.size(1)); });
}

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

void route(Options options, Array logits, Array num_valid, Array topk_weights, Array topk_ids) {
  const bool renormalize = options[0];
  for_each_row(*num_valid.ints(), [&](int64_t row) {
    tokenloom::route(logits.floats(row), logits.size(1), topk_ids.size(1), renormalize,
                     topk_weights.floats(row), topk_ids.ints(row));
  });
}

void mix(Options, Array outputs, Array topk_weights, Array num_valid, Array y) {
  for_each_row(*num_valid.ints(), [&](int64_t row) {
    tokenloom::mix(outputs.floats(row), topk_weights.floats(row), topk_weights.size(1), y.size(1),
                   y.floats(row));
  });
}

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

void penalise_and_mask(Options, Array raw, Array counts, Array slots, Array prompt_mask,
                       Array repetition, Array frequency, Array presence, Array permitted,
                       Array logits) {
  parallel_for(raw.size(0), [&](int64_t row) {
    const Penalties penalties{*repetition.floats(row), *frequency.floats(row),
                              *presence.floats(row), counts.ints(*slots.ints(row)),
                              prompt_mask.ints(row)};
    tokenloom::penalise_and_mask(raw.floats(row), raw.size(1), penalties, permitted.ints(row),
                                 logits.floats(row));
  });
}

void best(Options, Array logits, Array raw, Array peaks, Array tokens, Array broken) {
  parallel_for(logits.size(0), [&](int64_t row) {
    *tokens.ints(row) = tokenloom::best(logits.floats(row), logits.size(1));
    // A penalty may overflow to infinity, which a ban then turns into NaN. Such a row must fail,
    // and not be sampled from.
    const bool failed = is_broken(logits.floats(row), logits.size(1));
    *peaks.floats(row) = failed ? kInfinity : logits.floats(row)[*tokens.ints(row)];
    *broken.as<bool>(row) = is_broken(raw.floats(row), raw.size(1));
  });
}

void filter_and_draw(Options, Array logits, Array peaks, Array random, Array temperature,
                     Array top_k, Array top_p, Array min_p, Array keys, Array positions,
                     Array tokens, Array floors) {
  parallel_for(logits.size(0), [&](int64_t row) {
    if (!*random.as<bool>(row)) return;
    const Filters filters{*temperature.floats(row), *top_k.ints(row), *top_p.floats(row),
                          *min_p.floats(row)};
    const Draw draw(logits.floats(row), logits.size(1), *peaks.floats(row), filters);
    *tokens.ints(row) = draw.token(GumbelNoise(keys.as<uint32_t>(row), *positions.ints(row)));
    *floors.floats(row) = draw.lowest_kept_logit();
  });
}

void score(Options, Array logits, Array tokens, Array logprobs, Array top_ids, Array top_logprobs) {
  parallel_for(logits.size(0), [&](int64_t row) {
    *logprobs.floats(row) =
        tokenloom::score(logits.floats(row), logits.size(1), *tokens.ints(row), top_ids.size(1),
                         top_ids.ints(row), top_logprobs.floats(row));
  });
}

}  // namespace kernels

// Every kernel is bound with this one signature, since each further signature would add a second of
// compile time.
using Handler = ffi::Error (*)(ffi::RemainingArgs, ffi::RemainingRets, Options);

__attribute__((noinline)) Array nth(ffi::RemainingArgs arguments, ffi::RemainingRets results,
                                    size_t n) {
  if (n < arguments.size()) return Array(*arguments.get<ffi::AnyBuffer>(n));
  return Array(**results.get<ffi::AnyBuffer>(n - arguments.size()));
}

template <auto Kernel, size_t... N>
Handler unpacking(std::index_sequence<N...>) {
  return [](ffi::RemainingArgs arguments, ffi::RemainingRets results, Options options) {
    if (arguments.size() + results.size() != sizeof...(N))
      return ffi::Error::InvalidArgument("wrong number of arrays");
    Kernel(options, nth(arguments, results, N)...);
    return ffi::Error::Success();
  };
}

template <class... Arrays>
std::index_sequence_for<Arrays...> arrays_of(void (*)(Options, Arrays...)) {
  return {};
}

}  // namespace

#define EXPORT(name)                                                        \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(                                            \
      tokenloom_##name, unpacking<kernels::name>(arrays_of(kernels::name)), \
      ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<Options>("options"))

#pragma GCC visibility push(default)
EXPORT(linear);
EXPORT(norm);
EXPORT(split_heads);
EXPORT(route);
EXPORT(mix);
EXPORT(attend);
EXPORT(penalise_and_mask);
EXPORT(best);
EXPORT(filter_and_draw);
EXPORT(score);

extern "C" void tokenloom_set_threads(int threads) { ThreadPool::shared().resize(threads); }
extern "C" const char* tokenloom_instruction_set() { return kInstructionSet; }
#pragma GCC visibility pop

}  // namespace tokenloom
