"""Task types, tasks and Graphs. docs/tasks.md describes the device's half."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from everkernel import _native
from everkernel._buffer import Array
from everkernel._layout import Field, Layout
from everkernel._uses import Uses

PathLike: TypeAlias = str | os.PathLike[str]


def require_type(name: str, value: object, *classes: type) -> None:
    if not isinstance(value, classes):
        expected = " or ".join(kind.__name__ for kind in classes)
        raise TypeError(f"`{name}` must be a {expected}, not {type(value).__name__}.")


@dataclass(frozen=True)
class Tile:
    """One of the `count` parts of a task, in one `iteration` of the innermost loop around it, or of its command."""

    index: int
    count: int
    iteration: int = 0

    def share(self, items: int) -> slice:
        """This tile's even share of `items`, the same as on the device."""
        each, left = divmod(items, self.count)
        begin = each * self.index + min(self.index, left)
        return slice(begin, begin + each + (self.index < left))


# A frozen one takes longer to make.
@dataclass(eq=False, repr=False)
class Task:
    """One use of a task type. It keeps its arrays alive."""

    _handle: _native.Task
    _uses: Uses
    _type: "TaskType | None" = None
    _packed: bytes = b""

    def replace(self, /, **arguments: Any) -> "Task":
        """A task like this one, with other values for these arguments."""
        return self._with(arguments)

    def _with(self, arguments: Mapping[str, Any]) -> "Task":
        if self._type is None:
            raise TypeError("Only a task of a TaskType can change single arguments. Make a built-in task anew.")
        packed, uses = self._type._layout.repack(self._packed, self._uses, arguments)
        return Task(self._type._handle.task(packed), uses, self._type, packed)


class TaskType:
    """Device source, and the fields of its argument struct. Calling it with every argument by name makes a Task.

    `arguments` lists the fields, and the source gets them as the struct `Arguments`. If it declares that itself, the
    compiler checks that both agree. `tiles(arguments, sms)` counts a task's tiles; it may use the length of a view.
    `cpu(arguments, tile)` runs one on the CPU executor, and gets each view as a NumPy array for that call.
    """

    def __init__(
        self,
        name: str,
        *,
        arguments: Mapping[str, Field],
        source: str | None = None,
        file: PathLike | None = None,
        scope: Literal["block", "grid", "streaming"] = "block",
        parameters: Sequence[str] = (),
        defines: Mapping[str, str] | None = None,
        include_folders: Sequence[PathLike] = (),
        tiles: Callable[[Any, int], int] | None = None,
        cpu: Callable[[Any, Tile], None] | None = None,
        fast_math: bool = False,
        blocks_per_sm: int = 0,
        compiler_options: Sequence[str] = (),
    ) -> None:
        self._layout = layout = Layout(arguments)

        def count_tiles(packed: bytes, sms: int) -> int:
            assert tiles is not None
            return tiles(layout.for_tiles(packed), sms)

        def run_tile(packed: bytes, index: int, count: int, iteration: int) -> None:
            assert cpu is not None
            cpu(layout.for_cpu(packed), Tile(index, count, iteration))

        definition: dict[str, object] = {"name": name, "source": source, "file": file, "scope": scope}
        definition |= {"parameters": parameters, "defines": defines, "include_folders": include_folders}
        definition |= {"fast_math": fast_math, "blocks_per_sm": blocks_per_sm, "compiler_options": compiler_options}
        self._handle = _native.make_type(definition, layout.description(), tiles and count_tiles, cpu and run_tile)

    def __call__(self, /, **arguments: Any) -> Task:
        """None stands for an empty view."""
        uses = Uses()
        packed = self._layout.pack(arguments, uses)
        return Task(self._handle.task(packed), uses, self, packed)


@dataclass(frozen=True, eq=False, repr=False)
class TaskId:
    """Names a task of a Graph, and the same task in every Program compiled from that Graph."""

    _handle: _native.TaskId
    _task: Task

    def after(self, earlier: "TaskId") -> "TaskId":
        """Also waits for `earlier`, for what no view declares."""
        require_type("earlier", earlier, TaskId)
        self._handle.after(earlier._handle)
        return self


class Graph:
    """Gives the result of running its tasks one by one, while those that do not depend on each other overlap."""

    def __init__(self) -> None:
        self._handle = _native.make_graph()
        self._uses: list[Uses] = []

    def add(self, task: Task | list[Task]) -> TaskId:
        """Adds a task, or the tasks of one operation, such as `gemm` returns. Returns the last."""
        tasks = task if isinstance(task, list) else [task]
        if not tasks:
            raise ValueError("`task` is an empty list.")
        for each in tasks:
            require_type("task", each, Task)
        for each in tasks:
            self._uses.append(each._uses)
            added = self._handle.add(each._handle)
        return TaskId(added, tasks[-1])

    @contextlib.contextmanager
    def repeat(self, *, until: Array | None = None, runs: int | None = None) -> Iterator[None]:
        """The tasks that are added in the `with` block run once, and then again: `runs` times at most, and until the
        32-bit word `until` is not zero."""
        uses = Uses()
        word = None if until is None else uses.take("until", until, False, "uint32", 4)
        self._handle.begin_repeat({"until": word, "runs": runs}, uses)
        yield from self._body(uses)

    @contextlib.contextmanager
    def when(self, word: Array) -> Iterator[None]:
        """The tasks that are added in the `with` block run only if this 32-bit word is then not zero."""
        uses = Uses()
        self._handle.begin_when(uses.take("word", word, False, "uint32", 4), uses)
        yield from self._body(uses)

    def _body(self, uses: Uses) -> Iterator[None]:
        self._uses.append(uses)
        try:
            yield
        finally:
            self._handle.end()
