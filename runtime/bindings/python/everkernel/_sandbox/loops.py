"""Lets a template's loop over a growing conversation go on from where its passes stop being sure to repeat.

A pass depends on its item, on the variables that the loop names, and on what the passes before left in namespaces. If
those are as they were, it writes what it wrote then, and that text is taken. A pass that looked at the end of a list,
as `loop.last` or `messages[-1]` may, is run again, and so are all after it. So the text is always the template's own.

A *bound* is a number that the loop only compares with its index, such as the place of the latest question. When it
grows, the passes before its old value still write the same.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jinja2 import Environment, Undefined
from jinja2.runtime import Macro
from jinja2.utils import Namespace


class Output:
    def __init__(self) -> None:
        self.parts: list[str] = []
        self.characters = self.bytes = 0

    def write(self, text: str, size: int | None = None) -> int:
        self.parts.append(text)
        self.characters += len(text)
        self.bytes += len(text.encode()) if size is None else size
        return self.bytes


class _Pass:
    """Stands in for Jinja's `loop`, and notes whether the answers that it gave would hold for longer lists."""

    def __init__(self, environment: Environment, items: Sequence[Any], lists: Sequence[object]) -> None:
        self._environment, self._items, self._lists = environment, items, lists
        self.index0 = 0
        self.saw_an_end = False

    @property
    def index(self) -> int:
        return self.index0 + 1

    @property
    def first(self) -> bool:
        return self.index0 == 0

    @property
    def last(self) -> bool:
        return self.index == len(self._items) and self.length > 0

    @property
    def length(self) -> int:
        self.saw_an_end = True
        return len(self._items)

    @property
    def revindex(self) -> int:
        return self.length - self.index0

    @property
    def revindex0(self) -> int:
        return self.length - self.index

    @property
    def previtem(self) -> object:
        return self._environment.undefined("there is no previous item") if self.first else self._items[self.index0 - 1]

    @property
    def nextitem(self) -> object:
        return self._environment.undefined("there is no next item") if self.last else self._items[self.index]

    def item(self, values: Any, index: Any) -> object:
        is_inside = isinstance(values, list) and isinstance(index, int) and 0 <= index < len(values)
        return self._environment.getitem(values if is_inside else self.whole(values), index)

    def to_an_end(self, indexes: Iterable[Any]) -> Iterator[Any]:
        """For an inner loop over `range(start, messages | length)`, which sees no end if it is left early."""
        self.saw_an_end |= not isinstance(indexes, range) or indexes.start < 0
        yield from indexes
        self.saw_an_end = True

    def whole(self, values: object) -> object:
        self.saw_an_end |= any(values is each for each in self._lists)
        return values


class _Point(NamedTuple):
    """What a loop's first `passes` have written, and left in its namespaces."""

    passes: int = 0
    characters: int = 0
    bytes: int = 0
    namespaces: Sequence[dict[str, Any]] = ()


class _Progress:
    """What a loop began with, and the points from which it could go on."""

    def __init__(self, inputs: object, lists: dict[str, Sequence[Any]], bounds: list[int], start: int) -> None:
        self._inputs, self._lists, self._bounds, self.start = inputs, lists, bounds, start
        self.reached = _Point()
        self._before_bounds = [self.reached] * len(bounds)

    def reach(self, point: _Point) -> None:
        self.reached = point
        pairs = zip(self._bounds, self._before_bounds, strict=True)
        self._before_bounds = [point if point.passes < bound else last for bound, last in pairs]

    def shared_with(self, before: "_Progress") -> _Point:
        """The latest point of the earlier run that this one would reach too."""
        if self._inputs != before._inputs or len(self._bounds) != len(before._bounds):
            return _Point()
        if not all(_begins_with(self._lists[name], values) for name, values in before._lists.items()):
            return _Point()
        bounds = zip(self._bounds, before._bounds, before._before_bounds, strict=True)
        limits = [last if new > old else _Point() for new, old, last in bounds if new != old]
        return min([before.reached, *limits], key=lambda point: point.passes)

    def go_on(self, before: "_Progress", point: _Point) -> None:
        self._before_bounds = [last if last.passes < point.passes else point for last in before._before_bounds]
        self.reach(point)


def _fields(namespace: Namespace) -> dict[str, Any]:
    fields: dict[str, Any] = namespace._Namespace__attrs
    return fields


def _bound(value: object, field: str | None) -> int | None:
    if field is not None:
        value = _fields(value).get(field) if isinstance(value, Namespace) else None
    return value if isinstance(value, int) else None


def _begins_with(longer: Sequence[Any], shorter: Sequence[Any]) -> bool:
    if isinstance(shorter, range):
        return longer[: len(shorter)] == shorter
    return len(longer) >= len(shorter) and all(map(operator.is_, longer, shorter))


class _MayChange(Exception):  # noqa: N818
    """A value has a state of its own, as a generator has, or depends on the time."""


class Resumer:
    """Serves one conversation, whose messages and variables are the same objects from one text to the next."""

    def __init__(self, environment: Environment, pure_functions: Sequence[object]) -> None:
        self._environment, self._pure_functions = environment, pure_functions
        self._text, self._output, self._kept = "", Output(), 0
        self._before: dict[int, _Progress] = {}
        self._now: dict[int, _Progress] = {}

    def begin(self) -> Output:
        self._before, self._now, self._output, self._kept = self._now, {}, Output(), 0
        return self._output

    def end(self) -> tuple[int, str]:
        """How many characters of the last text stay, and what follows them."""
        text = "".join(self._output.parts)
        kept = self._kept if text.startswith(self._text[: self._kept]) else 0
        self._text, self._output = text, Output()
        return kept, text[kept:]

    def resume(
        self,
        number: int,
        items: Iterable[Any],
        variables: dict[str, Any],
        lists: dict[str, Any],
        compared: list[tuple[str, object, str | None]],
    ) -> Iterator[tuple[Any, _Pass]]:
        items, output = items if isinstance(items, range) else list(items), self._output
        variables |= {name: value for name, value in lists.items() if not isinstance(value, list)}
        for name, value, field in compared:
            # Under another name, the loop could change the namespace.
            if _bound(value, field) is None or (field and any(value is each for each in variables.values())):
                variables[name] = value
        lists = {name: value for name, value in lists.items() if name not in variables}
        bounds = [_bound(value, field) or 0 for name, value, field in compared if name not in variables]
        namespaces = [value for value in variables.values() if isinstance(value, Namespace)]
        now = _Progress(self._inputs(variables, namespaces), lists | {"": items}, bounds, output.characters)
        self._now[number], bytes_before = now, output.bytes

        before = self._before.get(number)
        if before and (point := now.shared_with(before)).passes > 0 and self._is_plain(point.namespaces):
            now.go_on(before, point)
            self._kept = before.start + point.characters
            output.write(self._text[before.start : self._kept], point.bytes)
            for namespace, fields in zip(namespaces, point.namespaces, strict=True):
                _fields(namespace).update(fields)

        current = _Pass(self._environment, items, list(lists.values()))
        for current.index0 in range(now.reached.passes, len(items)):
            yield items[current.index0], current
            if now.reached.passes == current.index0 and not current.saw_an_end:
                left = [dict(_fields(namespace)) for namespace in namespaces]
                now.reach(_Point(current.index, output.characters - now.start, output.bytes - bytes_before, left))

    def _inputs(self, variables: dict[str, Any], namespaces: list[Namespace]) -> object:
        """Equal for two loops only if their variables are alike in every way that a template could tell."""
        try:
            # Two names may stand for one namespace.
            return [
                (name, namespaces.index(value), self._described(_fields(value)))
                if isinstance(value, Namespace)
                else (name, self._described(value))
                for name, value in variables.items()
                # What a macro reads is among the variables only if it is called by its own name.
                if not (isinstance(value, Macro) and value.name == name)
            ]
        except _MayChange:
            return object()

    def _is_plain(self, value: object) -> bool:
        try:
            self._described(value)
        except _MayChange:
            return False
        return True

    def _described(self, value: Any) -> object:
        if value is None or isinstance(value, str | int) or any(value is each for each in self._pure_functions):
            return type(value), value
        if isinstance(value, float | Undefined):
            return type(value), repr(value)
        if isinstance(value, list | tuple | dict):
            parts = value.items() if isinstance(value, dict) else value
            return type(value), [self._described(part) for part in parts]
        raise _MayChange
