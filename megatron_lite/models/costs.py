"""What a model tells the pipeline's partition and the planner about each block."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cost:
    """Floating-point operations, or anything else that is proportional to time."""

    forward: float = 0.0
    input_gradient: float = 0.0
    weight_gradient: float = 0.0

    @staticmethod
    def of_layer(matmuls: float, scores: float, elements: float) -> "Cost":
        """Estimates a layer's cost from its forward operations in linear layers and attention, and its activations."""
        # Time, not arithmetic: attention runs at half a matmul's rate, and memory bounds the element-wise parts.
        return Cost(matmuls + 2 * scores + 100 * elements, matmuls + 5 * scores + 200 * elements, matmuls)

    @staticmethod
    def of_head(tokens: int, hidden_size: int, vocab_size: int) -> "Cost":
        return Cost(forward=6 * tokens * hidden_size * vocab_size)  # it computes its gradients as it goes

    @property
    def total(self) -> float:
        return self.forward + self.input_gradient + self.weight_gradient

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.forward + other.forward,
            self.input_gradient + other.input_gradient,
            self.weight_gradient + other.weight_gradient,
        )


@dataclass(frozen=True)
class Footprint:
    """Activations of one sample, in elements, by how tensor parallelism divides them."""

    tp_sharded: float = 0.0  # by heads or channels
    sp_sharded: float = 0.0  # by tokens, under sequence parallelism only
    replicated: float = 0.0


@dataclass(frozen=True)
class Routing:
    """What decides how many copies of its tokens a block sends to other ranks' experts."""

    experts: int
    top_k: int
    keeps_tokens: bool  # whether those that a rank receives stay until backward


@dataclass(frozen=True)
class BlockUsage:
    """What the planner needs to know of a block, for one sample."""

    kept: Footprint = Footprint()
    kept_for_weights: Footprint = Footprint()
    recomputed: float = 0.0  # the share of the forward pass that runs twice
    tp_comm: float = 0.0  # elements that a forward pass sums over the tensor-parallel ranks
    cp_comm: float = 0.0  # keys and values, which a ring passes from rank to rank
    output: float = 0.0  # elements handed to the next block
    logits: tuple[int, int] = (0, 0)  # tokens and vocabulary
    routing: Routing | None = None


@dataclass(frozen=True)
class BlockInfo:
    name: str
    cost: Cost  # for one sample
    is_layer: bool = False  # layers are compiled and recomputed whole, and --pipeline-layers counts them
