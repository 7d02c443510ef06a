"""What all routes share."""

from dataclasses import dataclass

from everkernel.server._access import Access
from everkernel.server._capacity import Capacity
from everkernel.server._errors import ApiError, device_lost
from everkernel.server._metrics import Metrics
from everkernel.text import Engine


@dataclass(frozen=True)
class Service:
    engine: Engine
    name: str
    speculate: int
    access: Access
    capacity: Capacity
    metrics: Metrics

    def require_model(self, name: str) -> None:
        if name != self.name:
            message = f"This server has the model {self.name!r}, not {name[:200]!r}."
            raise ApiError(404, "model_not_found", message, "model")

    def require_device(self) -> None:
        if cause := self.engine.decoder.device_error():
            raise device_lost(cause)
