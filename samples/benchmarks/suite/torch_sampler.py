"""A sampler in PyTorch, for each kind of request that the sampling benchmark times."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .results import BenchmarkError, Json
from .torch_timing import capture, median_us, wait

RUNS_IN_A_GRAPH = 10


@dataclass(frozen=True)
class Request:
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    masked: bool
    top_count: int


def draw(probabilities: Tensor) -> Tensor:
    """A race of exponential clocks, which unlike torch.multinomial has no checks to launch."""
    return (probabilities / torch.empty_like(probabilities).exponential_()).argmax(-1, keepdim=True)


def adjust(logits: Tensor, request: Request, banned: Tensor, seen: Tensor) -> Tensor:
    if request.masked:
        logits = logits.masked_fill(banned, -torch.inf)
    if (penalty := request.repetition_penalty) != 1:
        before = logits.gather(-1, seen)
        logits = logits.scatter(-1, seen, torch.where(before > 0, before / penalty, before * penalty))
    return logits


def sample(logits: Tensor, request: Request, banned: Tensor, seen: Tensor) -> Tensor:
    if request.top_count:
        return logits.log_softmax(-1).topk(request.top_count).indices[:, :1]
    if request.temperature == 0:
        return logits.argmax(-1, keepdim=True)
    logits = adjust(logits, request, banned, seen)
    if request.temperature != 1:
        logits = logits / request.temperature
    # With top-k, only the k best need sorting.
    ids = None
    if request.top_k:
        logits, ids = logits.topk(min(request.top_k, logits.shape[-1]))
    elif request.top_p < 1:
        logits, ids = logits.sort(descending=True)
    probabilities = logits.softmax(-1)
    if request.top_p < 1:
        probabilities = probabilities * (probabilities.cumsum(-1) - probabilities < request.top_p)
    if request.min_p:
        probabilities = probabilities * (probabilities >= request.min_p * probabilities.amax(-1, keepdim=True))
    chosen = draw(probabilities)
    return chosen if ids is None else ids.gather(-1, chosen)


def check(tokens: Tensor, logits: Tensor, request: Request, banned: Tensor) -> None:
    """Each token must be one that the request keeps of these adjusted logits."""
    top_k = 1 if request.temperature == 0 else min(request.top_k or logits.shape[-1], logits.shape[-1])
    shares = (logits.double() / (request.temperature or 1)).softmax(-1)
    own = shares.gather(-1, tokens)
    better = shares > own
    kept = (
        (better.sum(-1) < top_k)
        & ((shares * better).sum(-1) < (request.top_p + 1e-4) * shares.topk(top_k).values.sum(-1))
        & (own[:, 0] >= 0.999 * request.min_p * shares.amax(-1))
    )
    if not kept.all() or (request.masked and banned[tokens].any()):
        raise BenchmarkError("It drew a token that the request rules out.")


def measure(request: Json, rows: int, vocabulary: int, device: torch.device) -> Json:
    parsed = Request(**request)
    logits = torch.randn(rows, vocabulary, device=device)
    banned = torch.arange(vocabulary, device=device) % 8 == 3
    seen = torch.randint(vocabulary, (rows, 128), device=device)
    drawn: list[Tensor] = []

    def work() -> None:
        drawn[:] = [sample(logits, parsed, banned, seen) for _ in range(RUNS_IN_A_GRAPH)]

    replay = capture(work, device)

    def run() -> None:
        replay()
        replay()
        wait(device)

    run()
    check(drawn[-1], adjust(logits, parsed, banned, seen), parsed, banned)
    return {"us": median_us(run, 5) / (2 * RUNS_IN_A_GRAPH)}
