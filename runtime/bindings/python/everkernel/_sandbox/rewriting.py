"""Rewrites a template's outer loops so that they can be resumed, and tell what their passes read. See loops.py.

    {% for m in messages %}{{ bos }}{{ loop.last }}{{ messages[0] }}{{ loop.index > ns.at }}{% endfor %}

becomes, in effect,

    {% for m, pass in resume(0, messages, {"bos": bos}, {"messages": messages}, [("ns", ns, "at")]) %}
      {{ bos }}{{ pass.last }}{{ pass.item(messages, 0) }}{{ pass.index > ns.at }}
    {% endfor %}

A loop that could depend on anything else stays as it is.
"""

from collections.abc import Iterable, Iterator

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from everkernel._sandbox.searches import counted_name

RESUME, _PASS = "everkernel_resume", "everkernel_pass"

_LOOP_FIELDS = {"index", "index0", "first", "last", "length", "revindex", "revindex0", "previtem", "nextitem"}
_NAMED = (nodes.Name, nodes.NSRef)
# With these, output or names would go by other ways than the ones that are followed here.
_INDIRECT = (nodes.Block, nodes.Extends, nodes.Include, nodes.Import, nodes.FromImport, nodes.CallBlock)


def _within(roots: Iterable[nodes.Node]) -> Iterator[nodes.Node]:
    for root in roots:
        yield root
        yield from root.find_all(nodes.Node)


def _names(roots: Iterable[nodes.Node]) -> set[str]:
    return {node.name for node in _within(roots) if isinstance(node, _NAMED)}


def _outer_loops(body: Iterable[nodes.Node]) -> Iterator[nodes.For]:
    for node in body:
        if isinstance(node, nodes.For):
            yield node
        elif isinstance(node, nodes.If):
            yield from _outer_loops([*node.body, *node.elif_, *node.else_])


def _own_nodes(roots: Iterable[nodes.Node]) -> Iterator[nodes.Node]:
    """Those for which `loop` is the loop around `roots`."""
    for root in roots:
        yield root
        yield from _own_nodes(root.iter_child_nodes(exclude=("body",) if isinstance(root, nodes.For) else ()))


def _is_loop(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Name) and node.name == "loop"


def _ask_pass(method: str, *arguments: nodes.Expr) -> nodes.Call:
    return nodes.Call(nodes.Getattr(nodes.Name(_PASS, "load"), method, "load"), list(arguments), [], None, None)


class _ListReads(NodeTransformer):
    def __init__(self, lists: set[str]) -> None:
        self._lists = lists

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:  # noqa: N802 (Jinja finds it by this name.)
        if isinstance(node.node, nodes.Name) and node.node.name in self._lists and type(node.arg) is not nodes.Slice:
            return _ask_pass("item", node.node, self.visit(node.arg))
        return self.generic_visit(node)

    def visit_For(self, node: nodes.For) -> nodes.Node:  # noqa: N802
        match node.iter:
            case (
                nodes.Call(
                    node=nodes.Name(name="range"), args=[start, length], kwargs=[], dyn_args=None, dyn_kwargs=None
                ) as indexes
            ) if counted_name(length) in self._lists:
                indexes.args, node.iter = [self.visit(start), length], nodes.Const(None)
                self.generic_visit(node)
                node.iter = _ask_pass("to_an_end", indexes)
                return node
        return self.generic_visit(node)

    def visit_Name(self, node: nodes.Name) -> nodes.Node:  # noqa: N802
        return _ask_pass("whole", node) if node.ctx == "load" and node.name in self._lists else node


def _by_name(names: set[str]) -> nodes.Dict:
    return nodes.Dict([nodes.Pair(nodes.Const(name), nodes.Name(name, "load")) for name in sorted(names)])


def _names_in_macros(called: set[str], macros: list[nodes.Macro]) -> set[str]:
    """Those of the macros that are `called`, and of all that they call."""
    names = _names(macro for macro in macros if macro.name in called)
    return names if names <= called else _names_in_macros(called | names, macros)


def _compared_with_index(own: list[nodes.Node]) -> Iterator[tuple[nodes.Name, str | None]]:
    """Each `name` or `name.field` that is compared with the loop's index."""
    for node in own:
        match node:
            case nodes.Compare(expr=left, ops=[nodes.Operand(op=op, expr=right)]) if op not in ("in", "notin"):
                for index, other in (left, right), (right, left):
                    if isinstance(index, nodes.Getattr) and _is_loop(index.node) and index.attr in ("index", "index0"):
                        name, field = (other.node, other.attr) if isinstance(other, nodes.Getattr) else (other, None)
                        if isinstance(name, nodes.Name):
                            yield name, field


def _bounds(loop: nodes.For, own: list[nodes.Node], candidates: set[str]) -> list[tuple[str, str | None]]:
    """Those of `_compared_with_index` whose name has no other use in the loop."""
    compared = list(_compared_with_index(own))
    uses = {id(name) for name, _ in compared}
    others = {node.name for node in _within(loop.body) if isinstance(node, _NAMED) and id(node) not in uses}
    return [(name.name, field) for name, field in compared if name.name in candidates - others]


def _rewrite(loop: nodes.For, number: int, macros: list[nodes.Macro]) -> None:
    own = list(_own_nodes(loop.body))
    uses = [node for node in own if isinstance(node, nodes.Name) and _is_loop(node)]
    fields = [node.attr for node in own if isinstance(node, nodes.Getattr) and _is_loop(node.node)]
    if loop.test or loop.else_ or loop.recursive or len(fields) != len(uses) or not _LOOP_FIELDS.issuperset(fields):
        return
    if any(isinstance(node, nodes.Break) for node in own):  # It must not take all items of a generator.
        return
    in_macros = _names_in_macros(_names(loop.body), macros)
    names = (_names(loop.body) | in_macros) - {"loop"}
    lists = names & ({"messages"} | _names([loop.iter])) - in_macros
    bounds = _bounds(loop, own, names - lists - in_macros)
    for use in uses:
        use.name = _PASS
    loop.body = [_ListReads(lists).visit(node) for node in loop.body]
    loop.target = nodes.Tuple([loop.target, nodes.Name(_PASS, "store")], "store")
    variables = _by_name(names - lists - {name for name, _ in bounds})
    told = [nodes.List([nodes.Const(name), nodes.Name(name, "load"), nodes.Const(field)]) for name, field in bounds]
    arguments = [nodes.Const(number), loop.iter, variables, _by_name(lists), nodes.List(told)]
    loop.iter = nodes.Call(nodes.Name(RESUME, "load"), arguments, [], None, None)


def _sees_more_than_values(node: nodes.Node) -> bool:
    """`random` and `sameas` may give another result for equal values. Filters such as `map` take them by name."""
    if isinstance(node, nodes.Test) and node.name == "sameas":
        return not all(isinstance(each, nodes.Const) and isinstance(each.value, bool | None) for each in node.args)
    if isinstance(node, nodes.Const):
        return node.value in ("random", "sameas")
    return isinstance(node, nodes.Filter) and node.name == "random"


def may_change_its_inputs(tree: nodes.Template) -> bool:
    """Jinja's sandbox lets `{% set message.content %}...{% endset %}` through, and `dict.update(message, ...)`."""
    called = {id(call.node) for call in tree.find_all(nodes.Call)}
    keeps_dict = any(name.name == "dict" and id(name) not in called for name in tree.find_all(nodes.Name))
    return keeps_dict or any(not isinstance(block.target, nodes.Name) for block in tree.find_all(nodes.AssignBlock))


def make_loops_resumable(tree: nodes.Template) -> nodes.Template:
    macros = [node for node in tree.body if isinstance(node, nodes.Macro)]
    if (
        any(isinstance(node, _INDIRECT) for node in tree.find_all(nodes.Node))
        # A macro is known by its name, and sees the template's own variables alone.
        or len({macro.name for macro in macros}) != len(list(tree.find_all(nodes.Macro)))
        or any(map(_sees_more_than_values, tree.find_all(nodes.Node)))
    ):
        return tree
    for number, loop in enumerate(list(_outer_loops(tree.body))):
        _rewrite(loop, number, macros)
    return tree
