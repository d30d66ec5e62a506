"""Keep a blocking op in its place among collectives. Imported on first use, because Inductor loads slowly."""

from typing import Any

from torch._inductor import ir
from torch._inductor.lowering import register_lowering


def lower_as_collective(op: Any) -> None:
    """Inductor keeps collective kernels in order. Being an ordered effect is not enough: 2.14 loses those edges."""

    @register_lowering(op, type_promotion_kind=None)
    def lower(*args: Any) -> Any:
        return ir.TensorBox.create(ir._CollectiveKernel.create_out_of_place(op, *args))  # type: ignore[arg-type]
