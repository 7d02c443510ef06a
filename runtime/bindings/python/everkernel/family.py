"""What turns a config.json into a list of blocks. docs/families.md and docs/blocks.md explain each part."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypedDict, cast

from everkernel import _native
from everkernel._blocks import (
    AttentionOptions,
    Block,
    Build,
    Declarations,
    Input,
    LinearOptions,
    Matrix,
    MatrixShape,
    Norm,
    NormWeights,
    Operand,
    Operands,
    Operation,
    Output,
    PagedKv,
    Pages,
    Projection,
    Scratch,
    Shape,
    State,
    StepBuilder,
    StoredVector,
    Value,
    Vector,
    native_build,
)
from everkernel._gemm import Activation
from everkernel._native import Setting

__all__ = [
    "Architecture",
    "AttentionBlock",
    "AttentionOptions",
    "Block",
    "Build",
    "Declarations",
    "ExpertWeights",
    "ExpertsBlock",
    "Family",
    "FeedForwardBlock",
    "Input",
    "LinearOptions",
    "Matrix",
    "MatrixShape",
    "Norm",
    "NormWeights",
    "Operand",
    "Operands",
    "Operation",
    "Output",
    "PagedKv",
    "Pages",
    "Projection",
    "QueryGrowth",
    "Rope",
    "Router",
    "Scratch",
    "Setting",
    "Shape",
    "SharedExpert",
    "State",
    "StepBuilder",
    "StoredVector",
    "Value",
    "Vector",
    "describe_llama",
    "read_activation",
    "read_rope",
    "read_shape",
    "read_sliding_layers",
]


class Rope(TypedDict, total=False):
    frequencies: list[float]
    gain: float


class QueryGrowth(TypedDict, total=False):
    rate: float
    period: int


@dataclass(kw_only=True)
class AttentionBlock:
    """hidden += output_norm(output(attention(qkv(norm(hidden)))))"""

    norm: Norm = field(default_factory=lambda: Norm())
    qkv: Projection
    query_norm: Norm = field(default_factory=lambda: Norm())
    key_norm: Norm = field(default_factory=lambda: Norm())
    norms_span_heads: bool = False
    rope: Rope = field(default_factory=lambda: Rope())
    query_growth: QueryGrowth = field(default_factory=lambda: QueryGrowth())
    scale: float = 0
    soft_cap: float = 0
    window: int = 0
    output: Projection
    output_norm: Norm = field(default_factory=lambda: Norm())
    gated: bool = False
    sinks: str = ""

    def __call__(self, declare: Declarations) -> Build:
        return native_build(declare._loan.get().attention_block(vars(self)))


@dataclass(kw_only=True)
class FeedForwardBlock:
    """hidden += output_norm(down(activation(up(norm(hidden)))))"""

    norm: Norm = field(default_factory=lambda: Norm())
    up: Projection
    gated: bool = True
    activation: Activation = "silu"
    down: Projection
    output_norm: Norm = field(default_factory=lambda: Norm())

    def __call__(self, declare: Declarations) -> Build:
        return native_build(declare._loan.get().feed_forward_block(vars(self)))


class Router(TypedDict, total=False):
    score: Literal["softmax", "sigmoid"]
    normalizes: bool
    epsilon: float
    scale: float


class ExpertWeights(TypedDict, total=False):
    name: str
    parts: list[str]
    bias: bool
    transposed: bool
    interleaved: bool


class SharedExpert(TypedDict, total=False):
    ffn: int
    up: Projection
    down: Projection
    gate: Projection


@dataclass(kw_only=True)
class ExpertsBlock:
    """hidden += shared(x) + the sum over the chosen experts of gate * down(activation(up(x))), with x = norm(hidden)"""

    norm: Norm = field(default_factory=lambda: Norm())
    experts: int
    choices: int
    ffn: int
    logits: Projection
    router: Router = field(default_factory=lambda: Router())
    selection_bias: str = ""
    up: ExpertWeights
    activation: Activation = "silu"
    swiglu_limit: float = 0
    down: ExpertWeights
    shared: SharedExpert = field(default_factory=lambda: SharedExpert())

    def __call__(self, declare: Declarations) -> Build:
        return native_build(declare._loan.get().experts_block(vars(self)))


class Architecture(TypedDict, total=False):
    shape: Shape
    norm_epsilon: float
    embeddings: str
    embedding_scale: float
    positions: str
    blocks: list[Block]
    final_norm: Norm
    head: str
    tied: bool
    logit_scale: float
    logit_cap: float
    ignored_tensors: list[str]
    prefers_fp16: bool


@dataclass(frozen=True)
class Family:
    """`describe(config, has_tensor)` refuses, with `Setting.refuse`, whatever its result would compute wrongly."""

    model_type: str
    architectures: Sequence[str]
    describe: Callable[[Setting, Callable[[str], bool]], Architecture]
    reads_layer_settings: bool = False


def read_shape(config: Setting, defaults: Shape | None = None) -> Shape:
    return cast(Shape, _native.read_shape(config, defaults or {}))


def read_rope(config: Setting, shape: Shape, layer_type: str = "", theta: float = 10000) -> Rope:
    return cast(Rope, _native.read_rope(config, shape, layer_type, theta))


def read_activation(name: Setting, fallback: Activation) -> Activation:
    return cast(Activation, _native.read_activation(name, fallback))


def read_sliding_layers(config: Setting, shape: Shape, fallback: Callable[[int], bool]) -> list[bool]:
    return _native.read_sliding_layers(config, shape, fallback)


def describe_llama(config: Setting, defaults: Shape | None = None) -> Architecture:
    """Llama, which most families differ from in a few details: two blocks for each layer."""
    model = _native.describe_llama(config, {"context": 2048} if defaults is None else defaults)
    kinds = {"attention": AttentionBlock, "feed_forward": FeedForwardBlock}
    return cast(Architecture, model | {"blocks": [kinds[kind](**fields) for kind, fields in model["blocks"]]})
