"""Dynamo's settings, which are environment variables. Its own defaults would listen on all addresses."""

import os
from pathlib import Path

from everkernel._streams import tell

LOOPBACK = "127.0.0.1"

# So long, running answers may go on after SIGTERM to a frontend.
DRAIN_SECONDS = 30
# And so long at a replica, before they move. Dynamo's own deadline for a worker's exit must not come first.
REPLICA_DRAIN_SECONDS = 10

_HOSTS = ("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST", "DYN_SYSTEM_HOST")
_DEFAULTS = {
    **dict.fromkeys(_HOSTS, LOOPBACK),
    "DYN_REQUEST_PLANE": "tcp",
    "DYN_EVENT_PLANE": "zmq",
    # Without a broker, a publisher binds to all addresses. No event is needed, so this one is never started.
    "DYN_ZMQ_BROKER_URL": "xsub=inproc://events-in , xpub=inproc://events-out",
    "OTEL_EXPORT_ENABLED": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "DYN_DISABLE_FRONTEND_ADMIN_API": "1",
    "DYN_HTTP_GRACEFUL_SHUTDOWN_TIMEOUT_SECS": str(DRAIN_SECONDS),
    # A stream's status waits so long for the replica, so that a refusal is a 400 and not an event in a 200.
    "DYN_HTTP_PRE_COMMIT_ERROR_PEEK_MS": "2000",
}
# The user's settings that open no port and reach no other host.
_PASSED_ON = ("DYN_LOG", "DYN_ROUTER_", "DYN_TCP_TLS_")


def default_to_loopback() -> None:
    """For a worker or a frontend in the user's own deployment, whose settings count."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)


def deployment_environment(folder: Path, etcd: str | None, address: str | None) -> dict[str, str]:
    """For the processes of `everkernel replicas`. `folder` is empty, and theirs alone."""
    ignored = sorted(name for name in os.environ if name.startswith("DYN_") and not name.startswith(_PASSED_ON))
    if ignored:
        tell(f"Not passed on to Dynamo: {', '.join(ignored)}.")
    settings = {"DYN_LOG": "error", "DYN_SDK_DISABLE_ANSI_LOGGING": "1"}
    settings |= {name: value for name, value in os.environ.items() if name not in ignored}
    settings |= _DEFAULTS | {
        "HF_HUB_OFFLINE": "1",  # The model has been fetched.
        "TMPDIR": str(folder),  # Dynamo leaves files there.
        "PYTHONSAFEPATH": "1",
    }
    if etcd is None or address is None:
        return settings | {
            "DYN_DISCOVERY_BACKEND": "file",
            "DYN_FILE_KV": str(folder / "discovery"),
            "DYN_SELF_HOST_METADATA": "0",
            "DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS": "0",  # The only frontend has ended by then.
        }
    return (
        settings
        | dict.fromkeys(_HOSTS, address)
        | {
            "DYN_DISCOVERY_BACKEND": "etcd",
            "ETCD_ENDPOINTS": etcd,
            "DYN_SYSTEM_PORT": "0",  # On a free port, a replica gives its tokenizer to the frontends of other machines.
        }
    )
