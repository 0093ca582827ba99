// The activation functions of an MLP.
#pragma once

#include "simd.h"

namespace tokenloom {

// `activation_options` in activation.py gives these numbers.
enum class Activation : int32_t { kNone, kSilu, kGelu, kGeluTanh, kClampedSwiglu };

struct Clamp {  // the parameters of `kClampedSwiglu`
  float alpha, limit;
};

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(0.0f - x)); }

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

INLINE Floats activate_gated(Floats gate, Floats up, Activation activation, Clamp clamp) {
  if (activation != Activation::kClampedSwiglu) return activate(gate, activation) * up;
  // `min` and `max` pass on a NaN in their second argument.
  gate = min(clamp.limit, gate), up = max(-clamp.limit, min(clamp.limit, up));
  return gate / (1.0f + exp(gate * -clamp.alpha)) * (up + 1.0f);
}

}  // namespace tokenloom
