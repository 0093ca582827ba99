// Vectors of 16 lanes: one AVX-512 register, two of AVX2 or four of NEON.
//
// This is the only file that knows the instruction set. The lane count is the same on all three,
// and the build fuses no multiply and add by itself, so the source alone decides every rounding.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>

#if defined(__AVX512BW__)
#include <immintrin.h>
#define REGISTER_BYTES 64
constexpr char kInstructionSet[] = "AVX-512";
#define X86(name) _mm512_##name
using X86Ints = __m512i;
using X86Halves = __m256i;
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define REGISTER_BYTES 32
constexpr char kInstructionSet[] = "AVX2";
#define X86(name) _mm256_##name
using X86Ints = __m256i;
using X86Halves = __m128i;
#elif defined(__aarch64__)
#include <arm_neon.h>
#define REGISTER_BYTES 16
constexpr char kInstructionSet[] = "NEON";
#else
#error "the processor has none of AVX-512, AVX2 and NEON"
#endif

#ifdef __SANITIZE_ADDRESS__  // under ASan, all this inlining would take minutes to compile
#define INLINE inline
#define INNER_LOOP
#define UNROLLED
#else
#define INLINE inline __attribute__((always_inline))
// An `INNER_LOOP` function has all registers to itself, and calls nothing.
#define INNER_LOOP __attribute__((noinline, flatten))
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define ROLLED _Pragma("GCC unroll 1")

namespace tokenloom {

constexpr int kLanes = 16;
constexpr int kRegisters = 4 * kLanes / REGISTER_BYTES;  // in one vector
// How many vectors of sums stay in registers, beside the operands of a product.
constexpr int kAccumulators = kRegisters == 1 ? 24 : 6;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

using FloatRegister = float __attribute__((vector_size(REGISTER_BYTES)));
using IntRegister = int32_t __attribute__((vector_size(REGISTER_BYTES)));
using UnsignedRegister = uint32_t __attribute__((vector_size(REGISTER_BYTES)));
using ShortRegister = int16_t __attribute__((vector_size(REGISTER_BYTES)));

template <class T>
INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// The vector of type `Type` whose register `p` is `expression`.
#define EACH_REGISTER(Type, expression)                                 \
  Type result;                                                          \
  UNROLLED for (int p = 0; p < kRegisters; ++p) result[p] = expression; \
  return result

template <class Scalar, class Register>
struct Vector {
  Register registers[kRegisters];

  Vector() = default;
  INLINE Vector(Scalar x) { UNROLLED for (Register& each : registers) each = x - Register{}; }
  INLINE Register& operator[](int p) { return registers[p]; }
  INLINE const Register& operator[](int p) const { return registers[p]; }

  static INLINE Vector load(const void* from) {
    EACH_REGISTER(Vector, read<Register>(static_cast<const char*>(from) + p * REGISTER_BYTES));
  }
  INLINE void store(void* to) const {
    UNROLLED for (int p = 0; p < kRegisters; ++p) {
      const Register value = registers[p];
      std::memcpy(static_cast<char*>(to) + p * REGISTER_BYTES, &value, REGISTER_BYTES);
    }
  }

  // These two touch at most `count` values, for the end of a row. Missing lanes load as zeros.
  static INLINE Vector load(const Scalar* from, int64_t count) {
    if (count >= kLanes) return load(from);
    Scalar lanes[kLanes] = {};
    for (int i = 0; i < count; ++i) lanes[i] = from[i];
    return load(lanes);
  }
  INLINE void store(Scalar* to, int64_t count) const {
    if (count >= kLanes) return store(to);
    Scalar lanes[kLanes];
    store(lanes);
    for (int i = 0; i < count; ++i) to[i] = lanes[i];
  }
};

using Floats = Vector<float, FloatRegister>;
using Ints = Vector<int32_t, IntRegister>;  // a comparison gives all ones where it holds

#define OPERATOR(Out, In, op) \
  INLINE Out operator op(In a, In b) { EACH_REGISTER(Out, a[p] op b[p]); }
OPERATOR(Floats, Floats, +)
OPERATOR(Floats, Floats, -)
OPERATOR(Floats, Floats, *)
OPERATOR(Floats, Floats, /)
OPERATOR(Ints, Floats, <)
OPERATOR(Ints, Floats, <=)
OPERATOR(Ints, Ints, +)
OPERATOR(Ints, Ints, *)
OPERATOR(Ints, Ints, &)
OPERATOR(Ints, Ints, |)
OPERATOR(Ints, Ints, <)
#undef OPERATOR
INLINE Ints operator<<(Ints a, int bits) { EACH_REGISTER(Ints, a[p] << bits); }
INLINE Ints operator>>(Ints a, int bits) { EACH_REGISTER(Ints, a[p] >> bits); }
INLINE Ints shift_in_zeros(Ints a, int bits) {
  EACH_REGISTER(Ints, (IntRegister)((UnsignedRegister)a[p] >> bits));
}

INLINE Ints bits_of(Floats a) { EACH_REGISTER(Ints, (IntRegister)a[p]); }
INLINE Floats from_bits(Ints a) { EACH_REGISTER(Floats, (FloatRegister)a[p]); }
INLINE Floats to_floats(Ints a) {
  EACH_REGISTER(Floats, __builtin_convertvector(a[p], FloatRegister));
}
INLINE Floats where(Ints mask, Floats a, Floats b) {
  EACH_REGISTER(Floats,
                (FloatRegister)((mask[p] & (IntRegister)a[p]) | (~mask[p] & (IntRegister)b[p])));
}
// Where either is NaN, these two give `b`.
INLINE Floats max(Floats a, Floats b) { EACH_REGISTER(Floats, a[p] > b[p] ? a[p] : b[p]); }
INLINE Floats min(Floats a, Floats b) { EACH_REGISTER(Floats, a[p] < b[p] ? a[p] : b[p]); }
INLINE Floats abs(Floats a) { return from_bits(bits_of(a) & 0x7fffffff); }

INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Ints::load(numbers);
}

// Folds the lanes in halves: 16 to 8, to 4, to 2, to 1.
template <class Fold>
INLINE float reduce(Floats a, Fold fold) {
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[4];
  a.store(quads);
  const Quad q = fold(fold(quads[0], quads[2]), fold(quads[1], quads[3]));
  return fold(fold(q[0], q[2]), fold(q[1], q[3]));
}
INLINE float sum(Floats a) {
  return reduce(a, [](auto x, auto y) { return x + y; });
}
INLINE float max(Floats a) {
  return reduce(a, [](auto x, auto y) { return x > y ? x : y; });
}

// For the functions that follow:
//   fma(a, b, c)         a * b + c, rounded once.
//   load_float16         loads 16 values and widens them, as do `load_bfloat16` and `load_int8`.
//   dot_int16(a, b, c)   c plus the dot product of the two int16 in each lane.
//   dot_int8(a, b, c)    the same for the four bytes in each lane, if the processor can. The bytes
//                        of `a` are stored with `kInt8Bias` added.
#ifdef X86
INLINE Floats fma(Floats a, Floats b, Floats c) {
  EACH_REGISTER(Floats, X86(fmadd_ps)(a[p], b[p], c[p]));
}
INLINE Floats load_float16(const void* from) {
  EACH_REGISTER(Floats, X86(cvtph_ps)(read<X86Halves>(static_cast<const X86Halves*>(from) + p)));
}
INLINE Floats load_bfloat16(const void* from) {
  const auto* halves = static_cast<const X86Halves*>(from);
  EACH_REGISTER(
      Floats, (FloatRegister)((IntRegister)X86(cvtepu16_epi32)(read<X86Halves>(halves + p)) << 16));
}
INLINE Ints load_int8(const void* from) {
  auto bytes = [&](int p) {
    __m128i some = {};
    std::memcpy(&some, static_cast<const char*>(from) + p * REGISTER_BYTES / 4, REGISTER_BYTES / 4);
    return some;
  };
  EACH_REGISTER(Ints, (IntRegister)X86(cvtepi8_epi32)(bytes(p)));
}
#if defined(__AVX512BW__) && defined(__AVX512VNNI__)
#define HAS_DOT_INT8
constexpr int kInt8Bias = 128;  // VNNI multiplies unsigned bytes by signed ones
INLINE Ints dot_int8(Ints a, Ints b, Ints c) {
  EACH_REGISTER(Ints, (IntRegister)X86(dpbusd_epi32)((X86Ints)c[p], (X86Ints)a[p], (X86Ints)b[p]));
}
INLINE Ints dot_int16(Ints a, Ints b, Ints c) {
  EACH_REGISTER(Ints, (IntRegister)X86(dpwssd_epi32)((X86Ints)c[p], (X86Ints)a[p], (X86Ints)b[p]));
}
#else
INLINE Ints dot_int16(Ints a, Ints b, Ints c) {
  // The empty asm pins each addition here. A compiler would regroup them, and run out of registers.
  auto pinned = [](IntRegister sum) {
    asm volatile("" : "+v"(sum));
    return sum;
  };
  EACH_REGISTER(Ints, pinned(c[p] + (IntRegister)X86(madd_epi16)((X86Ints)a[p], (X86Ints)b[p])));
}
#endif
#else
INLINE Floats fma(Floats a, Floats b, Floats c) {
  EACH_REGISTER(Floats, vfmaq_f32(c[p], a[p], b[p]));
}
INLINE Floats load_float16(const void* from) {
  EACH_REGISTER(Floats, vcvt_f32_f16(read<float16x4_t>(static_cast<const char*>(from) + 8 * p)));
}
INLINE Floats load_bfloat16(const void* from) {
  EACH_REGISTER(
      Floats, (FloatRegister)vshll_n_u16(vld1_u16(static_cast<const uint16_t*>(from) + 4 * p), 16));
}
INLINE Ints load_int8(const void* from) {
  const int8x16_t bytes = vld1q_s8(static_cast<const int8_t*>(from));
  const int16x8_t shorts[] = {vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes)};
  EACH_REGISTER(Ints,
                p % 2 ? vmovl_high_s16(shorts[p / 2]) : vmovl_s16(vget_low_s16(shorts[p / 2])));
}
INLINE Ints dot_int16(Ints a, Ints b, Ints c) {
  auto dot = [](int16x8_t x, int16x8_t y) {
    return vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
  };
  EACH_REGISTER(Ints, c[p] + dot((int16x8_t)a[p], (int16x8_t)b[p]));
}
#ifdef __ARM_FEATURE_DOTPROD
#define HAS_DOT_INT8
constexpr int kInt8Bias = 0;
INLINE Ints dot_int8(Ints a, Ints b, Ints c) {
  EACH_REGISTER(Ints, vdotq_s32(c[p], (int8x16_t)a[p], (int8x16_t)b[p]));
}
#endif
#endif

// Loads 16 int16, and widens `(each << left >> right) & mask` as float16.
INLINE Floats load_float16_field(const void* from, int left, int right, int16_t mask) {
  constexpr int kBytes = std::min(REGISTER_BYTES, 2 * kLanes);
  using Shorts = int16_t __attribute__((vector_size(kBytes)));
  Shorts fields[2 * kLanes / kBytes];
  UNROLLED for (int p = 0; p < 2 * kLanes / kBytes; ++p) {
    fields[p] = (read<Shorts>(static_cast<const char*>(from) + p * kBytes) << left >> right) & mask;
  }
  return load_float16(fields);
}

// Zen 3 multiplies by a denormal at full speed, where other processors may take a hundred cycles.
// There, `read_denormals` says whether this thread takes them as they are, or as zeros.
#if defined(__znver3__) && !defined(__AVX512BW__)
constexpr bool kFastDenormals = true;
INLINE void read_denormals(bool on) {
  _MM_SET_DENORMALS_ZERO_MODE(on ? _MM_DENORMALS_ZERO_OFF : _MM_DENORMALS_ZERO_ON);
}
#else
constexpr bool kFastDenormals = false;
INLINE void read_denormals(bool) {}
#endif

// Sign-extends bytes 0 and 2 of each lane to two int16, or bytes 1 and 3 if `odd`.
INLINE Ints widen_bytes(Ints a, bool odd) {
  EACH_REGISTER(Ints, (IntRegister)((odd ? (ShortRegister)a[p] : (ShortRegister)a[p] << 8) >> 8));
}

// Adding this rounds a float below 2^22 to the nearest integer, which then lies in its low bits.
constexpr float kRounder = 12582912.0f;
INLINE Ints round_to_ints(Floats a) { return bits_of(a + kRounder) + -0x4b400000; }

// This exp is within 2 ulp, and exactly 1 at 0. It is 0 below -87, saturates at 88, and keeps NaN.
INLINE Floats exp(Floats x) {
  // With x = n ln 2 + r, this is 2^n times the Taylor series of r. ln 2 comes in two parts.
  const Floats bounded = min(88.0f, x), shifted = fma(bounded, 1.44269504f, kRounder);
  const Floats n = shifted - kRounder;
  const Floats r = fma(n, 2.12194440e-4f, fma(n, -0.693359375f, bounded));
  Floats series = 1.0f / 5040;
  UNROLLED for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, r, term);
  }
  return where(x < -87.0f, 0.0f, series * from_bits((bits_of(shifted) + 127) << 23));
}

INLINE Floats tanh(Floats x) { return 1.0f - 2.0f / (exp(x + x) + 1.0f); }

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace tokenloom
