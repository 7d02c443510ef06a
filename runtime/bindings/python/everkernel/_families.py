"""Hands a Family to the extension."""

from collections.abc import Callable
from typing import Any

from everkernel import _native
from everkernel._buffer import borrowed
from everkernel._errors import InvalidArgument
from everkernel._tasks import Task, require_type
from everkernel._uses import Uses
from everkernel.family import Family, OwnTasks, Step


def _own_tasks(own: OwnTasks, device: tuple[int, int], used: list[Uses]) -> dict[str, object]:
    def make(spans: dict[str, Any]) -> list[_native.Task]:
        step = Step(
            spans["rows"],
            borrowed(spans["hidden"], "f4", device, writable=True),
            borrowed(spans["sequences"], "i4", device),
            borrowed(spans["live_rows"], "i4", device),
            borrowed(spans["scratch"], "u1", device, writable=True),
            [borrowed(vector, "f4", device) for vector in spans["vectors"]],
        )
        tasks = list(own["make"](step))
        for task in tasks:
            require_type("make", task, Task)
            task._uses.require_reachable(device)
            used.append(task._uses)
        return [task._handle for task in tasks]

    return {**own, "make": make} if own.get("make") else {**own}


def native_family(family: Family, device: tuple[int, int], used: list[Uses]) -> dict[str, object]:
    """What the family's own tasks use is added to `used`, whenever they are made."""
    require_type("families", family, Family)

    def describe(config: _native.Setting, has_tensor: Callable[[str], bool]) -> dict[str, object]:
        lent = [has_tensor]

        def guarded_has_tensor(name: str) -> bool:
            if not lent:
                raise InvalidArgument("`has_tensor` works only until `describe` returns.")
            return has_tensor(name)

        try:
            architecture = family.describe(config, guarded_has_tensor)
        finally:
            lent.clear()
        require_type("describe", architecture, dict)
        layers = [
            {**layer}
            | {"after_attention": _own_tasks(layer.get("after_attention") or {}, device, used)}
            | {"after_feed_forward": _own_tasks(layer.get("after_feed_forward") or {}, device, used)}
            for layer in architecture.get("layers", [])
        ]
        return {**architecture, "layers": layers}

    return {"model_type": family.model_type, "architectures": family.architectures, "describe": describe}
