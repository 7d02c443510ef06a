"""What vLLM's engine process loads by name, as `vllm_peer.py` tells it to."""

import os

from vllm.v1.executor.uniproc_executor import UniProcExecutor


class FileStoreExecutor(UniProcExecutor):  # type: ignore[misc]
    """vLLM's usual executor for one GPU. That one starts PyTorch's TCPStore, which listens on every interface."""

    def _distributed_args(self) -> tuple[str, int, int]:
        return f"file://{os.environ['EVERKERNEL_VLLM_STORE']}", 0, 0
