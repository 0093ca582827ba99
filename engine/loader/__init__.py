"""From stored tensors to a decoder on its devices."""
