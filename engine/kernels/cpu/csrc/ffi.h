// Binds a kernel as an XLA custom call. The Python file named like its header is the other side,
// and gives each argument's shape.
//
// A kernel takes its static options, then its arguments, then its results. An optional argument
// comes empty when it is absent. `num_valid` counts the leading rows that are not padding: only
// those are computed, and the others are left unwritten.
#pragma once

#include <utility>

#include "xla/ffi/api/ffi.h"

namespace tokenloom {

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

// Every kernel is bound with this one signature, since each further signature would add a second of
// compile time.
using Handler = ffi::Error (*)(ffi::RemainingArgs, ffi::RemainingRets, Options);

__attribute__((noinline)) inline Array nth(ffi::RemainingArgs arguments, ffi::RemainingRets results,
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

// Exports `kernels::name` under the name that `call.py` looks up.
#define EXPORT(name)                                                                 \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* tokenloom_##name( \
      XLA_FFI_CallFrame*);                                                           \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(                                                     \
      tokenloom_##name, unpacking<kernels::name>(arrays_of(kernels::name)),          \
      ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<Options>("options"))

}  // namespace tokenloom
