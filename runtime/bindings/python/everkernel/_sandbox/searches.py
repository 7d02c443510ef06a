"""Ends a template's search through the messages once it has found its answer.

Templates do without `break`, and set a flag that makes the remaining passes do nothing:

    {% for m in messages[::-1] %}{% if not ns.found and m.role == "user" %}...{% endif %}{% endfor %}

Such a loop gets a `break` before its `if`.
"""

from jinja2 import nodes


def counted_name(node: nodes.Node) -> str | None:
    """The name in `name | length`."""
    match node:
        case nodes.Filter(name="length", node=nodes.Name() as named) if list(node.iter_child_nodes()) == [named]:
            return named.name
    return None


def _is_count(node: nodes.Node, varying: set[str]) -> bool:
    if name := counted_name(node):
        return name not in varying
    match node:
        case nodes.Add(left=left, right=right) | nodes.Sub(left=left, right=right):
            return _is_count(left, varying) and _is_count(right, varying)
        case nodes.Const() | nodes.Getattr(node=nodes.Name(name="loop"), attr="index0" | "index"):
            return True
    return False


def _is_harmless(statement: nodes.Node, varying: set[str]) -> bool:
    """It only names a value, and fails in every pass or in none."""
    match statement:
        case nodes.Assign(target=nodes.Name(), node=nodes.Getitem(node=nodes.Name(name=name), arg=nodes.Name())):
            return name not in varying
        case nodes.Assign(target=nodes.Name(), node=value):
            return _is_count(value, varying)
    return False


def _idle_condition(statement: nodes.Node, varying: set[str]) -> nodes.Expr | None:
    """One that is the same for every item, and under which the statement does nothing."""
    match statement:
        case nodes.If(test=flag, body=[]):
            idle = flag
        case nodes.If(test=flag, elif_=[], else_=[]):
            while isinstance(flag, nodes.And):
                flag = flag.left
            idle = nodes.Not(flag)
        case _:
            return None
    match flag:
        case nodes.Getattr(node=nodes.Name(name=name)) | nodes.Not(node=nodes.Getattr(node=nodes.Name(name=name))):
            return None if name in varying else idle  # type: ignore[return-value]
    return None


def _may_leave(loop: nodes.For) -> bool:
    """Nothing else shows how far it came, as the rest of a generator would, or a `loop` that is kept."""
    fields = {id(node.node) for node in loop.find_all(nodes.Getattr)}
    if any(name.name == "loop" and id(name) not in fields for name in loop.find_all(nodes.Name)):
        return False
    match loop.iter:
        case nodes.Call(node=nodes.Name(name="range")) | nodes.Getitem(arg=nodes.Slice()):
            return isinstance(loop.target, nodes.Name) and bool(loop.body) and not (loop.test or loop.else_)
    return False


def end_searches_early(tree: nodes.Template) -> nodes.Template:
    for loop in filter(_may_leave, list(tree.find_all(nodes.For))):
        varying = {"loop", *(name.name for name in loop.find_all(nodes.Name) if name.ctx != "load")}
        *before, last = loop.body
        if all(_is_harmless(each, varying) for each in before) and (idle := _idle_condition(last, varying)):
            loop.body = [*before, nodes.If(idle, [nodes.Break()], [], []), last]
    return tree
