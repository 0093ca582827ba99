"""Lays the model out on its devices, compiles its programs and runs them."""
