// The activation functions of an MLP.
#pragma once

#include "simd.h"

namespace tokenloom {

// The order is that of `ACTIVATIONS` in activation.py.
enum class Activation : int32_t { kNone, kSilu, kGelu, kGeluTanh };

INLINE Floats activate(Floats x, Activation activation) {
  switch (activation) {
    case Activation::kSilu:
      return x / (1.0f + exp(0.0f - x));
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is the sigmoid of 2u.
      return x / (1.0f + exp(x * fma(x * x, 0.044715f, 1.0f) * -1.59576912f));
    case Activation::kGelu: {  // The normal tail is Abramowitz and Stegun's formula 7.1.26.
      const Floats t = 1.0f / fma(abs(x), 0.3275911f * 0.70710678f, 1.0f);
      Floats series = 1.061405429f;
      for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0.0f}) {
        series = fma(series, t, term);
      }
      const Floats tail = series * exp(x * x * -0.5f) * 0.5f;
      return x * where(x < 0.0f, tail, 1.0f - tail);
    }
    default:
      return x;
  }
}

}  // namespace tokenloom
