"""OpenAI's HTTP interface to an Engine, as `everkernel serve` runs it. It needs the extra `server`.

See docs/server.md.
"""

from everkernel.server._app import create_app
from everkernel.server._process import listen, run

__all__ = ["create_app", "listen", "run"]
