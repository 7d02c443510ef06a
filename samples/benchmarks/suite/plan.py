"""What is measured."""

from dataclasses import dataclass, field, replace

from .results import Json

LLAMA_3_2_1B: Json = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}

QWEN3_8B: Json = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}


@dataclass(frozen=True)
class Workload:
    """Those that differ only in their names are timed once."""

    name: str = field(compare=False)
    model: str
    options: str = ""
    """Further ones, of the decode sample."""
    quantize: str = "none"
    compress: str = "auto"
    requests: int = 1
    prompt_length: int = 32
    new_tokens: int = 128
    """With 1, the time is that of the first token. Otherwise it is that of a step."""

    def weights(self) -> "Workload":
        """The same for all workloads that can share one load, and one kernel."""
        return Workload("", self.model, quantize=self.quantize, compress=self.compress)

    def plain(self) -> "Workload":
        return replace(self, compress="off")

    def arguments(self) -> list[str]:
        words = ["--model", self.model, "--quantize", self.quantize, "--compress", self.compress, "--ignore-eos"]
        # A second token lets `decoding` compare decoding with prefill.
        words += ["--prompt-length", str(self.prompt_length), "--new-tokens", str(max(self.new_tokens, 2))]
        if self.requests > 1:
            words += ["--batch", str(self.requests), "--own-prompts"]
        return words + self.options.split()


LLAMA_1B = Workload("Llama-3.2-1B", "llama-3.2-1b")
QWEN_SMALL = Workload("Qwen3-0.6B", "qwen3-0.6b")
QWEN_8B = Workload("Qwen3-8B", "qwen3-8b")
INT4_8B = Workload("Llama-3.1-8B, INT4", "llama-3.1-8b", quantize="int4")


def steps(model: Workload, *counts: int) -> list[Workload]:
    return [replace(model, name=f"{model.name}, {n} request{'s' * (n > 1)}", requests=n) for n in counts]


def first_tokens(model: Workload, *lengths: int) -> list[Workload]:
    return [replace(model, name=f"{model.name}, first token after {n}", prompt_length=n, new_tokens=1) for n in lengths]


WORKLOADS = (
    LLAMA_1B,
    *(replace(LLAMA_1B, name=f"Llama-3.2-1B after {n} tokens", prompt_length=n) for n in (4096, 32768)),
    Workload("Llama-3.2-1B, top-k 50, top-p 0.9", "llama-3.2-1b", "--top-k 50 --top-p 0.9"),
    Workload("Llama-3.2-1B, top-p 0.9", "llama-3.2-1b", "--top-p 0.9"),
    Workload("Llama-3.2-1B, lock-step on tokens", "llama-3.2-1b", "--lock-step tokens"),
    Workload("Llama-3.2-1B, lock-step with masks", "llama-3.2-1b", "--lock-step masks"),
    Workload("Llama-3.2-1B, lock-step on logits", "llama-3.2-1b", "--lock-step logits"),
    Workload("Llama-3.2-1B, verifying 4 drafts", "llama-3.2-1b", "--time-draft 4"),
    Workload("SmolLM2-135M", "smollm2-135m"),
    Workload("Qwen2.5-0.5B", "qwen2.5-0.5b"),
    QWEN_SMALL,
    QWEN_8B,
    Workload("Llama-3.1-8B", "llama-3.1-8b"),
    Workload("Llama-3.1-8B, FP8", "llama-3.1-8b", quantize="fp8"),
    INT4_8B,
)
WIDTHS = (
    *steps(QWEN_8B, 1, 8, 16, 32, 64, 128),
    replace(QWEN_8B, name="Qwen3-8B, 32 requests after 1024 tokens each", requests=32, prompt_length=1024),
    *steps(LLAMA_1B, 1, 8, 16, 32),
    *steps(INT4_8B, 1, 8, 32),
)
COMPRESSION = (
    *steps(QWEN_8B, 1, 8, 32, 64, 128),
    *first_tokens(QWEN_8B, 2048),
    *steps(LLAMA_1B, 1),
    *steps(QWEN_SMALL, 1),
)
QWEN_EXPERTS = Workload("Qwen3-30B-A3B", "qwen3-30b-a3b")
FAMILIES = (
    *steps(QWEN_EXPERTS, 1, 8),
    *first_tokens(QWEN_EXPERTS, 2048),
    Workload("gpt-oss-20b", "gpt-oss-20b"),
    Workload("Qwen3.5-0.8B", "qwen3.5-0.8b"),
    Workload("Qwen3.5-9B", "qwen3.5-9b"),
    Workload("Qwen3.5-35B-A3B", "qwen3.5-35b-a3b"),
    Workload("Gemma 4 26B-A4B", "gemma-4-26b-a4b"),
)


@dataclass(frozen=True)
class Plan:
    name: str = "Llama-3.2-1B"
    config: Json = field(default_factory=lambda: LLAMA_3_2_1B)
    """Of the checkpoint that everkernel and its peers in PyTorch load."""
    preset: str = "llama-3.2-1b"
    """The same shape, for when there is no PyTorch to make the checkpoint."""
    prompt_length: int = 32
    new_tokens: int = 128
    first_token_prompts: tuple[int, ...] = (128, 2048)
    workloads: tuple[Workload, ...] = WORKLOADS
    sampling_rows: tuple[int, ...] = (1, 32)
    own_task_sizes: tuple[str, ...] = ()
    """Options of own_tasks. Its peer knows only the defaults."""
    splat_counts: tuple[int, ...] = (20_000, 2_000_000)
    widths: tuple[Workload, ...] = WIDTHS
    prompts: tuple[Workload, ...] = tuple(first_tokens(QWEN_8B, 512, 2048, 8192))
    compression: tuple[Workload, ...] = COMPRESSION
    families: tuple[Workload, ...] = FAMILIES
    checkpoints: tuple[Workload, ...] = ()
    """The user's own. They join the sections on compression and loading."""
    vllm_preset: str = "qwen3-8b"
    vllm_config: Json = field(default_factory=lambda: QWEN3_8B)
    """That preset's shape."""
    large_presets: tuple[str, ...] = ("qwen3-8b", "llama-3.1-8b", "qwen3.5-9b", "gpt-oss-20b")
    """Only a few of these fit in memory at once."""
    huge_presets: tuple[str, ...] = ("qwen3-30b-a3b", "qwen3.5-35b-a3b", "gemma-4-26b-a4b")
    """Each needs the card for itself, so it compiles only when its turn comes."""
