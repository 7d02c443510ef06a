"""A small model of each family with experts, and texts on which its routers have no near ties.

A router's choice is a step function. Where two experts' scores are within rounding of each other, either choice is
right, and the logits of that token and of all later ones then differ by far more than rounding. No tolerance would
allow for that and still find a fault. So the texts avoid near ties, and the tolerance is that of dense models. The
tests of the router's own task cover ties, to the last bit.
"""

import json
import random
import shutil
from pathlib import Path
from typing import Any

import torch
from logit_errors import reference_model
from random_families import GRANITE, LFM2, PLAIN, QWEN3_5, QWEN_VISION, VOCABULARY
from random_llama import random_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

# Of the spread of a row's scores. Rounding to bf16 moves a score by about a hundredth of that.
LEAST_MARGIN = 0.08

QWEN = PLAIN | {"moe_intermediate_size": 72, "num_experts_per_tok": 3}
WINDOW = {"use_sliding_window": True, "sliding_window": 21}
SIGMOID = {"num_dense_layers": 1, "moe_intermediate_size": 40, "num_experts": 6, "num_experts_per_tok": 2}
DELTA_NET = {key: value for key, value in (QWEN3_5 | QWEN).items() if key != "intermediate_size"}
DELTA_NET |= {"num_experts": 6, "shared_expert_intermediate_size": 88}
GPT_OSS = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "head_dim": 16,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "sliding_window": 21,
    "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "truncate": False, "original_max_position_embeddings": 32},
}
CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3_moe": ("qwen3_moe", QWEN | {"num_experts": 12, "norm_topk_prob": True}),
    "qwen3_moe_options": ("qwen3_moe", QWEN | WINDOW | {"num_experts": 40, "mlp_only_layers": [1]}),
    "qwen2_moe": ("qwen2_moe", QWEN | WINDOW | {"num_experts": 6, "shared_expert_intermediate_size": 88}),
    "qwen3_5_moe": ("qwen3_5_moe", {"text_config": DELTA_NET, "vision_config": QWEN_VISION}),
    "mixtral": ("mixtral", PLAIN | {"sliding_window": 21}),
    "granitemoe": ("granitemoe", PLAIN | GRANITE | {"num_local_experts": 8, "num_experts_per_tok": 4}),
    "gpt_oss": ("gpt_oss", PLAIN | GPT_OSS),
    "lfm2_moe": (
        "lfm2_moe",
        {key: value for key, value in LFM2.items() if key != "block_multiple_of"}
        | SIGMOID
        | {"routed_scaling_factor": 1.5},
    ),
}


def save(name: str, folder: Path, dtype: torch.dtype = torch.bfloat16, **options: Any) -> Path:
    model_type, settings = CONFIGS[name]
    model = random_model(AutoConfig.for_model(model_type, **json.loads(json.dumps(settings))), dtype)
    for buffer_name, buffer in model.named_buffers():
        if buffer_name.endswith("expert_bias"):
            buffer.normal_(std=0.1)
    with torch.no_grad():
        for weight_name, weight in model.named_parameters():
            if weight_name.endswith("gate_up_proj_bias"):
                weight[:, ::11] += 7  # Or gpt-oss would clamp nothing.
                weight[:, 5::22] -= 7
            elif model_type == "gpt_oss" and weight_name.endswith("down_proj"):
                weight /= 8
    model.save_pretrained(folder, **options)
    return folder


def draw_mxfp4(folder: Path, plain: Path) -> None:
    """Gives a gpt-oss random codes and scales, and writes to `plain` what transformers makes of them."""
    shutil.copytree(folder, plain)
    tensors = load_file(folder / "model.safetensors")
    expanded = dict(tensors)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(3, blocks.shape[:-1], dtype=torch.uint8) + (121 if "gate_up" in name else 117)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expanded[name] = convert_moe_packed_tensors(blocks, scales)
    save_file(tensors, folder / "model.safetensors")
    save_file(expanded, plain / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))


def rewrite_config(folder: Path, name: str) -> None:
    """With only the settings that were given, under the names that transformers 4 wrote."""
    model_type, settings = CONFIGS[name]
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "torch_dtype": "bfloat16", **settings}))


def router_scores(model: torch.nn.Module, texts: torch.Tensor) -> torch.Tensor:
    """What the routers rank: [text][token][router][expert]."""
    scores = []

    def keep(router: Any, inputs: tuple[torch.Tensor, ...], _: object) -> None:
        logits = torch.nn.functional.linear(inputs[0], router.weight, getattr(router, "bias", None)).float()
        ranked = logits.sigmoid() + inputs[1] if len(inputs) > 1 else logits
        scores.append(ranked.reshape(*texts.shape, -1))

    def keep_logits(_: object, __: object, logits: torch.Tensor) -> None:
        scores.append(logits.float().reshape(*texts.shape, -1))

    hooks = [part.register_forward_hook(keep) for part in model.modules() if type(part).__name__.endswith("TopKRouter")]
    hooks += [part.register_forward_hook(keep_logits) for name, part in model.named_modules() if "router.proj" in name]
    with torch.no_grad():
        model(texts, use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(scores, dim=2)


def choices_of(model: Any) -> int:
    config = model.config.get_text_config()
    return int(getattr(config, "top_k_experts", None) or config.num_experts_per_tok)


def text_without_ties(folder: Path, length: int) -> list[int]:
    """In each router, each token's last chosen expert leads the next by LEAST_MARGIN."""
    model = reference_model(folder, torch.float32, "cpu")
    choices = choices_of(model)
    draws = random.Random(1)
    ids = torch.tensor(draws.choices(range(VOCABULARY), k=length))
    for _ in range(20 * length):
        scores = router_scores(model, ids[None])[0]
        best = scores.topk(choices + 1).values
        margins = (best[..., -2] - best[..., -1]) / scores.std(dim=-1)
        tied = (margins.amin(dim=1) < LEAST_MARGIN).nonzero().flatten()
        if len(tied) == 0:
            return [int(token) for token in ids]
        ids[tied] = torch.tensor(draws.choices(range(VOCABULARY), k=len(tied)))
    raise AssertionError("No text without near ties was found.")


def chosen_experts(folder: Path, dtype: torch.dtype, texts: list[list[int]]) -> torch.Tensor:
    """[text][token][router][choice], in ascending order."""
    model = reference_model(folder, dtype, "cpu")
    return router_scores(model, torch.tensor(texts)).topk(choices_of(model)).indices.sort().values
