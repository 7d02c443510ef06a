"""The checkpoint that all sides load, the judge of their logits, and the peers that need PyTorch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from . import torch_sampler
from .results import BenchmarkError, Json, outcome
from .torch_llama import Decode, FirstToken, Function, Llama
from .torch_timing import median_us

COMPILED = "torch.compile in a CUDA graph"


def make_model(config: Json, dtype: torch.dtype, device: torch.device) -> Any:
    with device:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=dtype)
    return model.requires_grad_(False).eval()


def randomise(model: Any) -> None:
    """Scaled so that every weight matters to the logits, which transformers' own initialisation does not see to."""
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.uniform_(0.5, 1.5)
        else:
            # Drawn in bf16 on the CPU, too many would be zeros for the matrix to compress.
            weight.copy_(weight.float().normal_(std=weight.shape[1] ** -0.5))


def judge(tokens: list[int], logits: Tensor, exact: Tensor, rounded: Tensor) -> Json:
    """`logits` may be twice as far from transformers' in fp32 (`exact`) as its own in bf16 (`rounded`). NaN fails."""
    if logits.shape != exact.shape:
        raise BenchmarkError(f"The logits have the shape {list(logits.shape)}, not {list(exact.shape)}.")
    error, usual = ((side.float() - exact).abs() for side in (logits, rounded))
    rms, usual_rms = (float(side.square().mean().sqrt()) for side in (error, usual))
    if not usual_rms < 0.1 * float(exact.std()):
        raise BenchmarkError("The model amplifies rounding so much that a comparison would mean nothing.")
    if not (rms <= 2 * usual_rms and error.max() <= 2 * usual.max()):
        raise BenchmarkError(
            f"The logits are wrong by {rms:.3g} (rms) and at most {error.max():.3g}; "
            f"transformers' in bf16 by {usual_rms:.3g} and {usual.max():.3g}."
        )
    if not (logits[range(len(tokens)), tokens] == logits.amax(-1)).all():
        raise BenchmarkError("A token is not the best of its logits.")
    return {"logits_rms_error": rms, "transformers_bf16_rms_error": usual_rms}


class Compiler:
    """torch.compile in two parts. Inductor tunes its kernels when they first run, and would choose badly on a GPU that
    others are using. So until `may_tune` is set, a function is compiled but runs as it is.
    """

    may_tune = False

    def __call__(self, function: Function) -> Function:
        def backend(graph: Any, inputs: list[Tensor]) -> Function:
            compiled = torch._inductor.compile(graph, inputs, options={"coordinate_descent_tuning": True})
            return lambda *arguments: (compiled if self.may_tune else graph)(*arguments)

        wrapped: Function = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)
        return wrapped


class Generate:
    """transformers' generate, as it comes. The time for the prompt is taken off."""

    def __init__(self, model: Any, prompt: list[int], new_tokens: int) -> None:
        self.model, self.ids, self.new_tokens = model, torch.tensor([prompt], device=model.device), new_tokens

    def run(self, count: int, **options: bool) -> Any:
        mask = torch.ones_like(self.ids)
        return self.model.generate(
            self.ids, attention_mask=mask, max_new_tokens=count, do_sample=False, eos_token_id=None, **options
        )

    def answer(self) -> tuple[list[int], Tensor]:
        output = self.run(self.new_tokens, output_logits=True, return_dict_in_generate=True)
        return output.sequences[0, -self.new_tokens :].tolist(), torch.cat(output.logits)

    def time_us(self) -> float:
        first_us = median_us(lambda: self.run(1).cpu(), 3)
        return (median_us(lambda: self.run(self.new_tokens).cpu(), 1) - first_us) / (self.new_tokens - 1)


Peer = Decode | FirstToken | Generate


class TorchPeers:
    """`prepare_*` compile and check, which may happen beside other work, and return what times each peer."""

    def __init__(self, config: Json, folder: Path) -> None:
        transformers.logging.disable_progress_bar()
        self.config, self.checkpoint = config, folder / "checkpoint"
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.versions = {"torch": torch.__version__, "transformers": transformers.__version__}
        self.compiler = Compiler()

    def save_checkpoint(self) -> None:
        self.model, self.exact_model = (
            make_model(self.config, t, self.device) for t in (torch.bfloat16, torch.float32)
        )
        randomise(self.model)
        self.model.save_pretrained(self.checkpoint)
        self.exact_model.load_state_dict(self.model.state_dict())

    def check(self, prompt: list[int], tokens: list[int], logits: Tensor) -> Json:
        ids = torch.tensor([prompt + tokens[:-1]], device=self.device)
        exact, rounded = (model(ids, logits_to_keep=len(tokens)).logits[0] for model in (self.exact_model, self.model))
        return judge(tokens, logits.to(self.device), exact, rounded)

    def check_dump(self, prompt: list[int], tokens: list[int], path: Path) -> Json:
        logits = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.float32)
        return self.check(prompt, tokens, logits.view(-1, self.config["vocab_size"])[: len(tokens)])

    def prepare(self, prompt: list[int], make: Callable[[], Peer]) -> Callable[[], Json]:
        def checked() -> Json:
            peer = make()
            return {"peer": peer, "errors": self.check(prompt, *peer.answer())}

        made = outcome(checked)
        if "peer" not in made:
            return lambda: made
        return lambda: outcome(lambda: {"us": made["peer"].time_us(), **made["errors"]})

    def prepare_decode(self, prompt: list[int], new_tokens: int) -> dict[str, Callable[[], Json]]:
        """The compiled peer is left to `time_compiled`, which meets any failure here again."""
        self.compiled_llama = Llama(self.model, self.compiler)
        outcome(lambda: {"peer": Decode(self.compiled_llama, prompt, new_tokens)})
        return {
            COMPILED: lambda: {"missing": "The run ended before it was tuned."},
            "transformers' generate": self.prepare(prompt, lambda: Generate(self.model, prompt, new_tokens)),
        }

    def prepare_first_token(self, prompt: list[int]) -> dict[str, Callable[[], Json]]:
        return {"PyTorch in a CUDA graph": self.prepare(prompt, lambda: FirstToken(Llama(self.model), prompt))}

    def time_compiled(self, prompt: list[int], new_tokens: int) -> Json:
        self.compiler.may_tune = True
        return {COMPILED: self.prepare(prompt, lambda: Decode(self.compiled_llama, prompt, new_tokens))()}

    def time_sampler(self, request: Json, rows: int, vocabulary: int) -> Json:
        return outcome(torch_sampler.measure, request, rows, vocabulary, self.device)
