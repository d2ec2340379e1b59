"""Where the unknown sizes in a TensorFlow graph come from."""

from collections.abc import Callable, Iterable, Iterator

import tensorflow as tf

_SELECTIONS = ("Where", "Unique", "UniqueV2", "UniqueWithCounts", "DynamicPartition")
_FIRST_BOUND = {"Range": 0, "Slice": 1, "StridedSlice": 1}  # among the op's inputs


def is_sized_by_values(tensors: Iterable[tf.Tensor]) -> bool:
    """Whether a shape depends on values, as after `boolean_mask`, and not only on other shapes."""
    for op in _upstream(tensors, lambda tensor: not tensor.shape.is_fully_defined()):
        if op.type in _SELECTIONS:
            return True
        if op.type in _FIRST_BOUND:
            bounds = op.inputs[_FIRST_BOUND[op.type] :]
            sources = _upstream(bounds, lambda tensor: tensor.op.type not in ("Shape", "Size"))
            if any(source.type == "Placeholder" or source.op_def.is_stateful for source in sources):
                return True
    return False


def _upstream(
    tensors: Iterable[tf.Tensor], is_followed: Callable[[tf.Tensor], bool]
) -> Iterator[tf.Operation]:
    """The ops that lead to the tensors, by way of followed ones only."""
    pending, seen = list(tensors), set()
    while pending:
        tensor = pending.pop()
        if tf.is_symbolic_tensor(tensor) and tensor.op not in seen and is_followed(tensor):
            seen.add(tensor.op)
            pending += tensor.op.inputs
            yield tensor.op
