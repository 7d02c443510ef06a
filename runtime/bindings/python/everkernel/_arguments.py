"""The command line."""

import argparse
import contextlib
import ipaddress
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import get_args

from everkernel import __version__
from everkernel._gemm import Compression, Quantization

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_MAX_TOKENS = 1024


def _integer(least: int, bits: int = 31) -> Callable[[str], int]:
    def integer(text: str) -> int:
        value = int(text)
        if not least <= value < 2**bits:
            raise argparse.ArgumentTypeError(f"must be from {least} to {2**bits - 1}, not {value}")
        return value

    return integer


def _own_address(text: str) -> str:
    with contextlib.suppress(ValueError):
        if not (address := ipaddress.ip_address(text)).is_unspecified:
            return str(address)
    raise argparse.ArgumentTypeError(f"must be one IP address of this machine, not {text!r}")


def _add_model_options(parser: argparse.ArgumentParser, *, traces: bool = True) -> None:
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, metavar="FOLDER|HUB-ID", help="default: %(default)s")
    add("--device", choices=["auto", "gpu", "cpu"], default="auto", help="default: the GPU if there is one")
    add("--dtype", choices=["bf16", "fp16"], help="the type of weights and activations; default: the config's")
    add("--quantize", choices=get_args(Quantization), help="round the layers' weights to this format while loading")
    add("--compress", choices=get_args(Compression), help="auto, the default, keeps bf16 in 12 bits and loses nothing")
    add("--draft", metavar="FOLDER|HUB-ID|PRESET", help="a model that drafts tokens; default: the checkpoint's own")
    add("--draft-tokens", type=_integer(0, bits=3), metavar="N", help="0 for no drafter; default: as many as pay")
    add(
        "--draft-quantize",
        choices=get_args(Quantization),
        help="the format of the drafter's weights; default: int4 for an MTP head, else fp8",
    )
    add("--kv-dtype", choices=["bf16", "fp16", "fp8", "int8"], help="the type of the KV cache; default: the model's")
    add("--page-size", type=int, choices=range(16, 129, 16), metavar="N", help="tokens in a page of the KV cache")
    if traces:
        add("--trace", type=Path, metavar="FILE", help="write a Perfetto timeline of the last steps, and sum it up")
    else:
        parser.set_defaults(trace=None)


def _add_decoder_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--speculate", type=_integer(0, bits=5), metavar="N", help="draft up to N tokens from the text so far")
    add(
        "--cache-tokens",
        type=_integer(1),
        metavar="N",
        help="the size of the KV cache; default: up to a third of the free memory",
    )


def _add_server_options(parser: argparse.ArgumentParser) -> None:
    _add_model_options(parser)
    _add_decoder_options(parser)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="any but a loopback address needs a key; default: %(default)s")
    add("--port", type=_integer(0, bits=16), default=8000, help="0 takes a free one; default: %(default)s")
    add("--api-key", action="append", default=[], metavar="KEY", help="may be repeated; also EVERKERNEL_API_KEYS")
    add("--allow-unauthenticated", action="store_true", help="let everyone who can reach the port use the server")
    add("--name", help="what requests call the model; default: as --model")
    add("--max-running", type=_integer(1), metavar="N", help="answers in one step; default: 128 on a GPU")
    add("--cache-share", type=float, metavar="X", help="of the free memory, for the caches; default: a third")
    add("--max-queue", type=_integer(0), default=512, metavar="N", help="answers that may wait; default: %(default)s")


def _add_shared_options(parser: argparse.ArgumentParser) -> None:
    _add_model_options(parser)
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system message")
    _add_decoder_options(parser)

    add = parser.add_argument_group(
        "generation", "The defaults come from the model's generation_config.json; without it, decoding is greedy."
    ).add_argument
    add("--max-tokens", type=_integer(1), metavar="N", help=f"the longest answer; otherwise {DEFAULT_MAX_TOKENS}")
    add("--stop", action="append", metavar="TEXT", help="end the answer before this text; may be repeated")
    add("--temperature", type=float, metavar="T", help="0 is greedy")
    add("--top-k", type=_integer(0), metavar="K", help="keep the K likeliest tokens; 0 keeps all")
    add("--top-p", type=float, metavar="P", help="keep the likeliest tokens up to a probability of P together")
    add("--min-p", type=float, metavar="P", help="keep tokens at least P times as likely as the best")
    add("--repetition-penalty", type=float, metavar="R", help="above 1, discourages tokens of prompt and answer")
    add("--presence-penalty", type=float, metavar="X", help="subtracted from the logit of a token in the answer")
    add("--frequency-penalty", type=float, metavar="X", help="the same, once for each time that it is there")
    add("--seed", type=_integer(0, bits=64), metavar="N", help="makes sampling repeatable; default: a new one")


def _add_worker_options(parser: argparse.ArgumentParser) -> None:
    _add_model_options(parser, traces=False)
    add = parser.add_argument
    add("--name", help="what requests call the model; default: as --model")
    add("--cache-tokens", type=_integer(1), metavar="N", help="the size of a replica's KV cache")


def _add_frontend_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="FOLDER|HUB-ID", help="that of the replicas")
    add("--name", help="that of the replicas; default: as --model")
    add("--port", type=_integer(1, bits=16), default=8000, help="on 127.0.0.1; default: %(default)s")


def _add_replicas_options(parser: argparse.ArgumentParser) -> None:
    _add_worker_options(parser)
    add = parser.add_argument
    add("--count", type=_integer(1, bits=8), metavar="N", help="default: one for each GPU, but at least two")
    add("--port", type=_integer(1, bits=16), default=8000, help="the frontend's, on 127.0.0.1; default: %(default)s")

    add = parser.add_argument_group("several machines", "Use a private network: nothing checks a key.").add_argument
    add("--etcd", metavar="URL", help="where the machines find each other")
    add("--address", type=_own_address, metavar="IP", help="where the others reach this machine")
    add("--no-frontend", action="store_true", help="only add replicas to another machine's frontend")


def parse_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    # An abbreviation that works today would break when an option is added.
    parser = argparse.ArgumentParser(
        "everkernel", description="Runs a language model from one resident GPU kernel.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"everkernel {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    generate = commands.add_parser("generate", help="answer one prompt", allow_abbrev=False)
    generate.add_argument("prompt", help="the text to answer, or - to read it from standard input")
    generate.add_argument("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    _add_shared_options(generate)

    chat = commands.add_parser("chat", help="hold a conversation, one line to a turn", allow_abbrev=False)
    chat.set_defaults(raw=False)
    _add_shared_options(chat)

    serve = commands.add_parser("serve", help="serve a model through OpenAI's HTTP interface", allow_abbrev=False)
    _add_server_options(serve)

    replicas = commands.add_parser("replicas", help="serve copies of a model behind NVIDIA Dynamo", allow_abbrev=False)
    _add_replicas_options(replicas)

    worker = commands.add_parser("worker", help="be one replica in your own Dynamo deployment", allow_abbrev=False)
    _add_worker_options(worker)

    frontend = commands.add_parser("frontend", help="be the frontend of your own Dynamo deployment", allow_abbrev=False)
    _add_frontend_options(frontend)

    bench = commands.add_parser("bench", help="time a model or a preset on this machine", allow_abbrev=False)
    _add_model_options(bench)
    bench.add_argument("--prompt-length", type=_integer(1), default=32, metavar="N", help="default: %(default)s")
    bench.add_argument("--new-tokens", type=_integer(2), default=128, metavar="N", help="default: %(default)s")
    bench.add_argument("--json", action="store_true", help="print one JSON object")

    listed = "as 80,86,90, or all"
    ahead = commands.add_parser(
        "compile", help="compile a model's kernels ahead of time, with no GPU", allow_abbrev=False
    )
    _add_model_options(ahead)
    ahead.add_argument("--architectures", required=True, metavar="LIST", help=listed)

    doctor = commands.add_parser("doctor", help="say whether the kernel can be compiled here", allow_abbrev=False)
    doctor.add_argument("--gpu", type=_integer(0), default=0, metavar="N", help="the GPU's number")
    doctor.add_argument("--architectures", metavar="LIST", help=f"compile for these and not for the GPU, {listed}")
    return parser.parse_args(words)
