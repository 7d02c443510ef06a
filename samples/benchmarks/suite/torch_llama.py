"""A Llama in plain PyTorch, written for speed: fused matrices, a static cache, and logits for the last row only."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from .torch_timing import capture, median_us

Function = Callable[..., Any]


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Tensor
    output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


def fuse(layer: Any) -> Layer:
    """From a layer of transformers."""
    attention, mlp = layer.self_attn, layer.mlp
    return Layer(
        layer.input_layernorm.weight,
        torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]),
        attention.o_proj.weight,
        layer.post_attention_layernorm.weight,
        torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
        mlp.down_proj.weight,
    )


class Llama:
    """`wrap` may compile. It gets a layer and the head: all layers then share one compilation, and one graph."""

    def __init__(self, model: Any, wrap: Callable[[Function], Function] | None = None) -> None:
        config = model.config
        self.model, self.device = model.model, model.device
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.head_dim, self.epsilon = config.head_dim, config.rms_norm_eps
        self.layers = [fuse(layer) for layer in model.model.layers]
        self.head_weights = (model.model.norm.weight, model.lm_head.weight)
        self.run_layer: Function = wrap(self.layer) if wrap else self.layer
        self.run_head: Function = wrap(self.head) if wrap else self.head

    def norm(self, x: Tensor, gains: Tensor) -> Tensor:
        return rms_norm(x, gains.shape, gains, self.epsilon)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, position: Tensor | None) -> Tensor:
        """q, k and v are [1, heads, rows, head_dim]. Without a position, the rows are a whole prompt."""
        rows = q.shape[2]
        if position is None:
            keys[:, :, :rows], values[:, :, :rows] = k, v
            mixed = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            return mixed.transpose(1, 2).reshape(rows, -1)
        keys.index_copy_(2, position, k)
        values.index_copy_(2, position, v)
        # One row is too little work for the fused kernels. As sums, the compiler fuses it with its neighbours.
        scores = (q.reshape(self.kv_heads, -1, 1, self.head_dim).float() * keys[0, :, None]).sum(-1)
        unseen = torch.arange(keys.shape[2], device=q.device) > position
        shares = (scores * self.head_dim**-0.5).masked_fill(unseen, -torch.inf).softmax(-1)
        return (shares[..., None] * values[0, :, None]).sum(-2).to(q.dtype).view(1, -1)

    def layer(
        self, x: Tensor, weights: Layer, cache: list[Tensor], rope: list[Tensor], position: Tensor | None
    ) -> Tensor:
        cos, sin = rope if position is None else (table[position] for table in rope)
        qkv = linear(self.norm(x, weights.attention_norm), weights.qkv).view(1, len(x), -1, self.head_dim)
        qk, v = qkv.split([self.heads + self.kv_heads, self.kv_heads], 2)
        qk = torch.addcmul(qk * cos, qk.roll(self.head_dim // 2, -1), sin)
        q, k = qk.transpose(1, 2).split([self.heads, self.kv_heads], 1)
        x = x + linear(self.attend(q, k, v.transpose(1, 2), cache[0], cache[1], position), weights.output)
        normed = self.norm(x, weights.mlp_norm)
        if position is not None:
            # Of the two halves, the compiler makes one kernel that has the activation too.
            gate, up = (linear(normed, half) for half in weights.gate_up.chunk(2))
        else:
            gate, up = linear(normed, weights.gate_up).chunk(2, -1)
        return x + linear(silu(gate) * up, weights.down)

    def head(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = linear(self.norm(x, self.head_weights[0]), self.head_weights[1])
        return logits, logits.argmax(-1)


class Sequence:
    """One request with its cache. `logits` and `token` are those of the latest step."""

    def __init__(self, llama: Llama, prompt: list[int], new_tokens: int) -> None:
        self.llama, self.new_tokens = llama, new_tokens
        device, embeddings = llama.device, llama.model.embed_tokens.weight
        self.on_gpu = device.type == "cuda"
        length = len(prompt) + new_tokens
        shape = (1, llama.kv_heads, length, llama.head_dim)
        self.caches = [[embeddings.new_zeros(shape) for _ in "kv"] for _ in llama.layers]
        tables = llama.model.rotary_emb(embeddings, torch.arange(length, device=device)[None])
        self.rope = [table[0, :, None].clone() for table in tables]
        self.rope[1][..., : llama.head_dim // 2] *= -1
        self.host_prompt = torch.tensor(prompt, pin_memory=self.on_gpu)
        self.prompt = self.host_prompt.to(device)
        self.token, self.position = (torch.zeros(1, dtype=torch.long, device=device) for _ in range(2))
        self.logits = embeddings.new_zeros((1, len(embeddings)))

    def forward(self, ids: Tensor, position: Tensor | None, run_layer: Function) -> None:
        x = self.llama.model.embed_tokens(ids)
        rope = [table[: len(ids)] for table in self.rope] if position is None else self.rope
        for weights, cache in zip(self.llama.layers, self.caches, strict=True):
            x = run_layer(x, weights, cache, rope, position)
        logits, token = self.llama.run_head(x[-1:] if position is None else x)
        self.logits.copy_(logits)
        self.token.copy_(token)


class FirstToken(Sequence):
    """From the prompt on the host to the token on the host."""

    def __init__(self, llama: Llama, prompt: list[int]) -> None:
        super().__init__(llama, prompt, 0)
        self.replay = capture(lambda: self.forward(self.prompt, None, llama.run_layer), llama.device)

    def run(self) -> int:
        self.prompt.copy_(self.host_prompt, non_blocking=True)
        self.replay()
        return int(self.token)

    def answer(self) -> tuple[list[int], Tensor]:
        self.logits.fill_(torch.nan)
        return [self.run()], self.logits

    def time_us(self) -> float:
        return median_us(self.run, 15)


class Decode(Sequence):
    """Like everkernel, it keeps a second step queued while the host reads a token."""

    def __init__(self, llama: Llama, prompt: list[int], new_tokens: int) -> None:
        super().__init__(llama, prompt, new_tokens)
        self.replay = capture(self.step, llama.device)

    def step(self) -> None:
        self.forward(self.token, self.position, self.llama.run_layer)
        self.position += 1

    def start(self) -> None:
        self.forward(self.prompt, None, self.llama.layer)
        self.position.fill_(len(self.prompt))

    def answer(self) -> tuple[list[int], Tensor]:
        self.start()
        tokens, rows = [int(self.token)], [self.logits.clone()]
        while len(tokens) < self.new_tokens:
            self.replay()
            tokens.append(int(self.token))
            rows.append(self.logits.clone())
        return tokens, torch.cat(rows)

    def time_us(self) -> float:
        self.start()
        tokens = torch.empty(self.new_tokens, 1, dtype=torch.long, pin_memory=self.on_gpu)
        events, arrivals = [], []
        for token in tokens:
            self.replay()
            token.copy_(self.token, non_blocking=True)
            if self.on_gpu:
                events.append(torch.cuda.current_stream().record_event())
            if len(events) > 1:
                events.pop(0).synchronize()
            arrivals.append(time.perf_counter())
        self.token.item()
        return 1e6 * statistics.median(later - earlier for earlier, later in itertools.pairwise(arrivals))
