"""Hands a Family to the extension."""

from collections.abc import Callable

from everkernel import _native
from everkernel._blocks import Block, Declarations, Loan, StepBuilder, Value
from everkernel._tasks import require_type
from everkernel._uses import Uses
from everkernel.family import Family


def _native_block(block: Block, device: tuple[int, int], used: list[Uses]) -> Callable[[_native.Declarations], object]:
    def declare(declarations: _native.Declarations) -> object:
        with Loan(declarations, "Declarations work only until the block has returned.") as loan:
            build = block(Declarations(loan))
        if not callable(build):
            raise TypeError(f"A block must return the function that builds it, not {type(build).__name__}.")

        def build_natively(builder: _native.StepBuilder, hidden: Value) -> Value:
            with Loan(builder, "A StepBuilder works only until the block has been built.") as loan:
                return build(StepBuilder(loan, device, used), hidden)

        return build_natively

    return declare


def native_family(family: Family, device: tuple[int, int], used: list[Uses]) -> dict[str, object]:
    """What the family's own tasks use is added to `used`, whenever they are made."""
    require_type("families", family, Family)

    def describe(config: _native.Setting, has_tensor: Callable[[str], bool]) -> dict[str, object]:
        with Loan(has_tensor, "`has_tensor` works only until `describe` returns.") as loan:
            architecture = family.describe(config, lambda name: loan.get()(name))
        require_type("describe", architecture, dict)
        blocks = [_native_block(block, device, used) for block in architecture.get("blocks", [])]
        return {**architecture, "blocks": blocks}

    return {
        "model_type": family.model_type,
        "architectures": family.architectures,
        "describe": describe,
        "reads_layer_settings": family.reads_layer_settings,
    }
