"""The engine's thread: the step, and what turns sampled tokens into outputs."""
