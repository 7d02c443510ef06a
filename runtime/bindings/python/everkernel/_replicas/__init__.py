"""`everkernel replicas` and `everkernel worker`: copies of one model behind NVIDIA Dynamo. See docs/replicas.md."""

from argparse import Namespace
from importlib.util import find_spec

from everkernel._errors import UserError


def _require_dynamo() -> None:
    # The first is in the wheel that the extra brings, and the second in the one that is installed by hand.
    if find_spec("dynamo") is None or find_spec("dynamo._core") is None or find_spec("dynamo.frontend") is None:
        raise UserError(
            "This needs NVIDIA Dynamo. In everkernel's source folder, run:\n"
            "  pip install '.[replicas]'\n"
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
