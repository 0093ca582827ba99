"""What a backend computes between Gated DeltaNet's projections.

Queries, keys and values go through a causal convolution and SiLU. Queries and keys are then
L2-normalised. Each value head has a state matrix S of [key size, value size], and for each token:

    S = decay * S
    S = S + beta * outer(key, value - key @ S)
    output = rms_norm(query @ S / sqrt(key size)) * silu(z)

where beta = sigmoid(b), and decay = exp(-exp(log_rate) * softplus(a + time_bias)).
"""

from typing import NamedTuple, Protocol

from ....sampling.shapes import Array, Float
from ...architecture.state import RecurrentState, StateArray
from ...kernels.cpu.call import LANES
from ..cache import RecurrentCache


class DeltaShape(NamedTuple):
    """Head counts are those on one device. A key head serves consecutive value heads."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # the width of the convolution

    @property
    def channels(self) -> int:
        """The convolution's: all queries, then all keys, then all values."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def columns(self) -> int:
        """A state matrix has this many, which are whole vectors of the CPU kernel."""
        return self.value_size + -self.value_size % LANES

    @property
    def state(self) -> RecurrentState:
        """The convolution's last inputs, and the matrices, whose order in memory is a backend's."""
        shapes = (self.taps - 1, self.channels), (self.value_heads, self.key_size, self.columns)
        return RecurrentState(tuple(StateArray(shape, "float32") for shape in shapes))


class DeltaWeights(NamedTuple):
    convolution: Float[Array, "taps channels"]  # the last tap is the token's own
    log_rate: Float[Array, "value_heads"]  # `A_log` in transformers
    time_bias: Float[Array, "value_heads"]  # `dt_bias`
    norm: Float[Array, "value_size"]
    eps: float


class DeltaRule(Protocol):
    """A NaN spoils its own row from its token on, and no other token or stored state."""

    @property
    def shape(self) -> DeltaShape: ...

    def __call__(
        self,
        qkvz: Float[Array, "tokens channels+value_heads*value_size"],
        ba: Float[Array, "tokens 2*value_heads"],
        weights: DeltaWeights,
        cache: RecurrentCache,
    ) -> tuple[Float[Array, "tokens value_heads*value_size"], RecurrentCache]: ...
