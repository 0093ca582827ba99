// The kernels as XLA custom calls. `ops.py` is the other half, and gives each argument's shape.
//
// An argument that is optional comes empty when it is absent. `live` counts the leading rows that
// are not padding: only those are computed, and the others are left unwritten.
#include "attention.h"
#include "linear.h"
#include "sampler.h"
#include "xla/ffi/api/ffi.h"

namespace tokenloom {
namespace {

namespace ffi = xla::ffi;
using Array = ffi::AnyBuffer;
using Result = ffi::Result<Array>;

int64_t size(const Array& array, int axis) {
  return array.dimensions()[axis < 0 ? axis + array.dimensions().size() : axis];
}
template <class T>
T* data(const Array& array) {
  return array.element_count() ? static_cast<T*>(array.untyped_data()) : nullptr;
}
float* floats(const Array& array) { return data<float>(array); }
int32_t* ints(const Array& array) { return data<int32_t>(array); }

ffi::Error Linear_(Array x, Array live, Array experts, Array norm_weight, Array norm_bias, Array weight,
                   Array scale, Array bias, Array weight_sums, Array residual, Result y, Result packed,
                   float eps, int32_t activation, bool gated, int32_t input_bits) {
  const int64_t inputs = size(x, -1), outputs = size(*y, -1), all_rows = y->element_count() / outputs;
  const Linear job{floats(x), *ints(live) * (all_rows / size(*y, 0)), inputs, outputs,
                   all_rows / int64_t(x.element_count() / inputs), ints(experts),
                   {floats(norm_weight), floats(norm_bias), eps}, data<char>(weight),
                   ints(experts) ? size(weight, 0) : 1, size(weight, -4), size(weight, -3),
                   floats(scale), floats(bias), ints(weight_sums), Activation(activation), gated,
                   floats(residual), floats(*y), floats(*packed)};
  const ffi::DataType type = weight.element_type();
  if (type == ffi::F32) Product<Float32>(job).run();
  else if (type == ffi::F16) Product<Float16>(job).run();
  else if (type == ffi::BF16) Product<Bfloat16>(job).run();
  else if (type != ffi::S8) return ffi::Error::InvalidArgument("no product takes these weights");
  else if (input_bits == 8) Product<Int8ByInt8>(job).run();
  else if (input_bits == 16) Product<Int8ByInt16<16>>(job).run();
  else Product<Int8ByFloats>(job).run();
  return ffi::Error::Success();
}

ffi::Error Norm_(Array x, Array live, Array weight, Array bias, Result y, float eps) {
  const Norm norm{floats(weight), floats(bias), eps};
  const int64_t width = size(x, 1);
  for_each_row(*ints(live), [&](int64_t row) { norm(floats(x) + row * width, floats(*y) + row * width, width); });
  return ffi::Error::Success();
}

ffi::Error SplitHeads(Array qkv, Array live, Array query_norm, Array key_norm, Array cos, Array sin,
                      Result queries, Result keys, Result values, float eps, float query_scale) {
  const int64_t head_size = size(*queries, 2), half = head_size / 2;
  for_each_row(*ints(live), [&](int64_t token) {
    const float* x = floats(qkv) + token * size(qkv, 1);
    auto write = [&](const Array& heads, const float* norm, bool rotated, float scale) {
      const float *c = rotated ? floats(cos) + token * half : nullptr, *s = rotated ? floats(sin) + token * half : nullptr;
      float* y = floats(heads) + token * size(heads, 1) * head_size;
      for (int64_t head = 0; head < size(heads, 1); ++head, x += head_size, y += head_size) {
        rotate_head(x, y, head_size, {norm, nullptr, eps}, c, s, scale);
      }
    };
    write(*queries, floats(query_norm), floats(cos), query_scale);
    write(*keys, floats(key_norm), floats(cos), 1);
    write(*values, nullptr, false, 1);
  });
  return ffi::Error::Success();
}

ffi::Error Route(Array logits, Array live, Result shares, Result chosen, bool normalised) {
  const int64_t experts = size(logits, 1), count = size(*chosen, 1);
  for_each_row(*ints(live), [&](int64_t row) {
    route(floats(logits) + row * experts, experts, count, normalised, floats(*shares) + row * count, ints(*chosen) + row * count);
  });
  return ffi::Error::Success();
}

ffi::Error Mix(Array outputs, Array shares, Array live, Result y) {
  const int64_t count = size(outputs, 1), width = size(outputs, 2);
  for_each_row(*ints(live), [&](int64_t row) {
    mix(floats(outputs) + row * count * width, floats(shares) + row * count, count, width, floats(*y) + row * width);
  });
  return ffi::Error::Success();
}

// `cache` and `written` are one buffer.
ffi::Error Attend(Array queries, Array keys, Array values, Array cache, Array positions, Array write_pages,
                  Array row_count, Array query_starts, Array slots, Array page_table, Result out,
                  Result written, int32_t window, float cap) {
  const Attention job{floats(queries), floats(keys), floats(values), floats(*out), written->untyped_data(),
                      size(queries, 1), size(keys, 1), size(keys, 2), size(cache, 3), window, cap,
                      ints(positions), ints(write_pages), ints(query_starts), ints(slots), ints(page_table),
                      *ints(row_count), size(page_table, 1)};
  if (cache.element_type() == ffi::U32) PagedAttention<Float32Cache>(job).run();
  else if (cache.element_type() == ffi::U16) PagedAttention<Bfloat16Cache>(job).run();
  else return ffi::Error::InvalidArgument("attention takes no cache of this type");
  return ffi::Error::Success();
}

ffi::Error Best(Array logits, Array raw, Result peaks, Result tokens, Result broken) {
  const int64_t vocab = size(logits, 1);
  parallel_for(size(logits, 0), [&](int64_t row) {
    const int32_t token = ints(*tokens)[row] = best(floats(logits) + row * vocab, vocab);
    floats(*peaks)[row] = floats(logits)[row * vocab + token];
    data<bool>(*broken)[row] = is_broken(floats(raw) + row * vocab, vocab);
  });
  return ffi::Error::Success();
}

ffi::Error FilterAndDraw(Array logits, Array peaks, Array random, Array temperature, Array top_k, Array top_p,
                         Array min_p, Array noise, Result tokens, Result kept) {
  const int64_t vocab = size(logits, 1);
  parallel_for(size(logits, 0), [&](int64_t row) {
    float* own = floats(*kept) + row * vocab;
    ints(*tokens)[row] = 0;
    if (!data<bool>(random)[row]) return void(std::fill_n(own, vocab, 0.0f));
    const Filters filters{floats(temperature)[row], ints(top_k)[row], floats(top_p)[row], floats(min_p)[row]};
    Draw draw(floats(logits) + row * vocab, floats(peaks)[row], filters, vocab, own);
    ints(*tokens)[row] = draw(floats(noise) + row * size(noise, 1));
  });
  return ffi::Error::Success();
}

ffi::Error Score(Array logits, Array tokens, Result logprobs, Result top_ids, Result top_logprobs) {
  const int64_t vocab = size(logits, 1), count = size(*top_ids, 1);
  parallel_for(size(logits, 0), [&](int64_t row) {
    floats(*logprobs)[row] = score(floats(logits) + row * vocab, vocab, ints(tokens)[row], count,
                                   ints(*top_ids) + row * count, floats(*top_logprobs) + row * count);
  });
  return ffi::Error::Success();
}

// A binding of this many arguments and results, to which attributes may be added.
template <int Arguments, int Results>
auto arrays() {
  if constexpr (Results > 0) return arrays<Arguments, Results - 1>().template Ret<Array>();
  else if constexpr (Arguments > 0) return arrays<Arguments - 1, 0>().template Arg<Array>();
  else return ffi::Ffi::Bind();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(tokenloom_linear, Linear_,
                              (arrays<10, 2>().Attr<float>("eps").Attr<int32_t>("activation")
                                   .Attr<bool>("gated").Attr<int32_t>("input_bits")));
XLA_FFI_DEFINE_HANDLER_SYMBOL(tokenloom_norm, Norm_, (arrays<4, 1>().Attr<float>("eps")));
XLA_FFI_DEFINE_HANDLER_SYMBOL(tokenloom_split_heads, SplitHeads,
                              (arrays<6, 3>().Attr<float>("eps").Attr<float>("query_scale")));
XLA_FFI_DEFINE_HANDLER_SYMBOL(tokenloom_route, Route, (arrays<2, 2>().Attr<bool>("normalised")));
XLA_FFI_DEFINE_HANDLER_SYMBOL(tokenloom_mix, Mix, (arrays<3, 1>()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(tokenloom_attend, Attend,
                              (arrays<10, 2>().Attr<int32_t>("window").Attr<float>("cap")));
XLA_FFI_DEFINE_HANDLER_SYMBOL(tokenloom_best, Best, (arrays<2, 3>()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(tokenloom_filter_and_draw, FilterAndDraw, (arrays<8, 2>()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(tokenloom_score, Score, (arrays<2, 3>()));

extern "C" void tokenloom_set_threads(int threads) { ThreadPool::shared().resize(threads); }
extern "C" const char* tokenloom_instruction_set() { return kInstructionSet; }
#pragma GCC visibility pop

}  // namespace tokenloom
