"""The shape of a language model, in terms that every family shares."""

from dataclasses import dataclass

MAMBA, ATTENTION, MLP, MOE = "M", "*", "-", "E"


@dataclass(frozen=True)
class MambaShape:
    heads: int
    head_dim: int
    groups: int
    state_dim: int
    conv_width: int = 4

    @property
    def sections(self) -> dict[str, int]:
        """The rows of the input projection, in order. The convolution covers x, B and C."""
        inner, state = self.heads * self.head_dim, self.groups * self.state_dim
        return {"z": inner, "x": inner, "B": state, "C": state, "dt": self.heads}


@dataclass(frozen=True)
class MoeShape:
    experts: int
    top_k: int
    width: int
    shared_width: int
    scale: float


@dataclass(frozen=True)
class LanguageShape:
    pattern: str  # one symbol per residual layer, so a Llama block is "*-"
    hidden: int
    vocab: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    gated_mlp: bool  # SwiGLU; otherwise squared ReLU
    norm_eps: float
    rope_theta: float | None = None  # None: no positional encoding
    tied_head: bool = False
    mamba: MambaShape | None = None
    moe: MoeShape | None = None
    mtp_layers: int = 0  # multi-token-prediction heads: carried along, never run
