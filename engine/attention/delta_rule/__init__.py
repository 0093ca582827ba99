"""The gated delta rule, which is the linear attention of Gated DeltaNet, on each backend."""
