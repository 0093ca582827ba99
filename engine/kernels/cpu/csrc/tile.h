// The register tile of accumulators that the matmul and attention kernels share.
//
// Each lane of a sum is one output, and gains one term at a time in the order of its inputs. So the
// shape of the tile decides the speed, and never the result.
#pragma once

#include <type_traits>

#include "simd.h"

namespace tokenloom {

template <int N>
using Constant = std::integral_constant<int, N>;

// Returns the width, in vectors, of a tile of this many rows: a power of two, up to `most`.
constexpr int tile_width(int rows, int most) {
  return most == 1 || rows * most <= kAccumulators ? most : tile_width(rows, most / 2);
}

// Calls `body(Constant<rows>())`, for `rows` from 1 to `Most`.
template <int Most, class Body>
INLINE void with_constant(int rows, const Body& body) {
  if (rows == Most) return body(Constant<Most>());
  if constexpr (Most > 1) with_constant<Most - 1>(rows, body);
}

struct FloatArithmetic {
  using Sum = Floats;
  static INLINE Floats multiply_add(Floats x, Floats w, Floats sum) { return fma(x, w, sum); }
};

template <class Arithmetic, int Rows, int Width>
struct Tile {
  using Sum = typename Arithmetic::Sum;
  Sum sums[Rows][Width];

  INLINE Tile() {
    each([](Sum& sum, int, int) { sum = 0; });
  }

  template <class Visit>
  INLINE void each(const Visit& visit) {
    UNROLLED for (int r = 0; r < Rows; ++r) {
      UNROLLED for (int v = 0; v < Width; ++v) visit(sums[r][v], r, v);
    }
  }

  // Adds one term to every sum: `sum = multiply_add(x[r * stride], column(v), sum)`.
  // `x` holds 32-bit words, which are floats or packed integers as `Sum` is.
  template <class Column>
  INLINE void add(const float* x, int stride, const Column& column) {
    using Word = std::conditional_t<std::is_same_v<Sum, Floats>, float, int32_t>;
    Sum columns[Width];
    UNROLLED for (int v = 0; v < Width; ++v) columns[v] = column(v);
    each([&](Sum& sum, int r, int v) {
      sum = Arithmetic::multiply_add(read<Word>(x + r * stride), columns[v], sum);
    });
  }
};

// A tile's left operand is packed as [words / 16][rows][16], so one pointer reaches all its rows.
INLINE float* packed_vector(float* tile, int rows, int row, int64_t word) {
  return tile + word * rows + row * kLanes;
}

// Cuts [0, count) evenly into the fewest runs of at most `most`, and calls `visit(first, size)`.
template <class Visit>
void for_each_run(int64_t count, int64_t most, const Visit& visit) {
  const int64_t runs = ceil_div(count, most);
  for (int64_t run = 0, first = 0; run < runs; ++run) {
    const int64_t size = ceil_div(count - first, runs - run);
    visit(first, size);
    first += size;
  }
}

// Hides from the compiler that a pointer is unchanged. It would load what lies there only once,
// keep that in registers, and spill a tile's sums.
template <class T>
INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// Prefetches a cache line into the L1 or L2 cache. The address need not be valid.
template <int Level>
INLINE void prefetch(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes), 0,
                     4 - Level);
}
INLINE void prefetch_to_write(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes), 1,
                     3);
}

}  // namespace tokenloom
