"""As much of vLLM's interface as the suite uses. Its clock advances 1 ms for each token that a step computes."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

assert os.environ["VLLM_NO_USAGE_STATS"] == os.environ["HF_HUB_OFFLINE"] == "1"
assert os.environ["VLLM_HOST_IP"] == "127.0.0.1"
print("vLLM logs to standard output.")

__version__ = "pretended"
envs = SimpleNamespace(VLLM_CACHE_ROOT=Path(os.environ["EVERKERNEL_VLLM_STORE"]).parent)


class LLM:
    def __init__(self, model, *, distributed_executor_backend, **options):
        assert distributed_executor_backend == "vllm_executor.FileStoreExecutor"
        self.llm_engine = self.engine_core = self.vllm_config = self.scheduler_config = self.compilation_config = self
        self.async_scheduling, self.cudagraph_mode = True, None
        self.waiting, self.running, self.seconds = [], {}, 0
        time.perf_counter = lambda: self.seconds

    def add_request(self, name, prompt, options):
        self.waiting.append((name, len(prompt["prompt_token_ids"]), options.max_tokens))

    def has_unfinished_requests(self):
        return bool(self.waiting or self.running)

    def step(self):
        """It starts two requests, unless four are running."""
        self.seconds += len(self.running) / 1000
        for _ in range(2):
            if self.waiting and len(self.running) < 4:
                name, length, self.running[name] = self.waiting.pop(0)
                self.seconds += length / 1000
        outputs = [SimpleNamespace(request_id=name, outputs=[SimpleNamespace(token_ids=[0])]) for name in self.running]
        self.running = {name: left - 1 for name, left in self.running.items() if left > 1}
        return outputs

    def shutdown(self):
        pass
