"""The program in a sandbox's process. It answers each line of JSON with one."""

import json
import resource
import signal
import sys
from pathlib import Path

from llguidance import LLMatcher

from everkernel._sandbox import MEMORY_BYTES, SECONDS
from everkernel._sandbox.templates import Renderer

# Less than a thread has, so that a grammar which recurses too deeply ends this process and not the caller's.
_STACK_BYTES = 1 << 20


def _check_grammar(grammar: str) -> tuple[str, str]:
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return ("refused", messages[0][:1000]) if is_error else ("valid", "")


def _lower_limit(kind: int, limit: int) -> None:
    inherited, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit if inherited < 0 else min(limit, inherited), hard))


def serve() -> None:
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    _lower_limit(resource.RLIMIT_AS, in_use + MEMORY_BYTES)
    _lower_limit(resource.RLIMIT_STACK, _STACK_BYTES)
    _lower_limit(resource.RLIMIT_CORE, 0)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    renderer = Renderer()
    for line in sys.stdin:
        job, *arguments = json.loads(line)
        # It counts processor time, so a busy machine fails no job. Its signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        reply = renderer.render(len(line), *arguments) if job == "render" else _check_grammar(*arguments)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), flush=True)
