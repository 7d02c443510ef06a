"""`everkernel replicas`, `worker` and `frontend`: copies of one model behind NVIDIA Dynamo. See docs/replicas.md."""

from argparse import Namespace
from importlib.util import find_spec

from everkernel._errors import UserError


def _require_dynamo() -> None:
    # dynamo._core is in the wheel that the extra brings, and dynamo.frontend in the one that is installed by hand.
    if not all(map(find_spec, ["dynamo", "dynamo._core", "dynamo.frontend", "sse_starlette"])):
        raise UserError(
            "This needs NVIDIA Dynamo. In everkernel's source folder, run:\n"
            "  pip install '.[server,replicas]'\n"
            "  pip install --no-deps ai-dynamo==1.6.1"
        )


def replicas(arguments: Namespace) -> int:
    _require_dynamo()
    from everkernel._replicas.supervisor import supervise

    return supervise(arguments)


def worker(arguments: Namespace) -> int:
    _require_dynamo()
    from everkernel._replicas.environment import default_to_loopback

    default_to_loopback()  # Dynamo reads some settings when it is imported.
    from everkernel._replicas.engine import work

    return work(arguments)


def frontend(arguments: Namespace) -> int:
    _require_dynamo()
    from everkernel._replicas.environment import default_to_loopback

    default_to_loopback()
    from everkernel._replicas.frontend import run_frontend

    return run_frontend(arguments)
