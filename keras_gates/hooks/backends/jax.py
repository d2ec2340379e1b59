"""Hooks on JAX, where a step is a pure function that returns the norms beside its new state."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.extend.core
import keras
from keras import ops, tree

from keras_gates.framework import fitting
from keras_gates.framework.patching import overridden
from keras_gates.framework.private import Tensor
from keras_gates.hooks.probed_step import Measured
from keras_gates.hooks.step_log import Backward, StepLog
from keras_gates.hooks.steps import Logs, Steps
from keras_gates.hooks.watch import CellCall


def tied(model: keras.Layer, call: CellCall, listener: Callable[[Tensor], None]) -> Tensor:
    """The call's probe, made a function of every weight and input that may be differentiated.

    So JAX takes its gradient on the way to theirs, and `listener` gets that as a traced value.
    """
    zeros = functools.partial(jax.numpy.zeros, call.probe.shape, call.probe.dtype)

    def forward(_: list[Tensor]) -> tuple[Tensor, None]:
        call.is_hidden = False
        return zeros(), None

    def backward(_: None, norms: Tensor) -> tuple[None]:
        listener(norms)
        return (None,)

    call.is_hidden = True  # unless one of them does prove to be differentiated
    tie = jax.custom_vjp(lambda _: zeros())
    tie.defvjp(forward, backward)
    sources = tree.flatten([call.scan.x, call.scan.states, fitting.stateless_values()])
    return tie([source for source in sources if isinstance(source, jax.Array)])


class Log(StepLog):
    """`values` are the step's arguments that stand for the model's trainable variables."""

    def __init__(self, model: keras.Model, values: Sequence[Tensor] = ()) -> None:
        super().__init__(model)
        self._weights = dict(zip(map(id, values), model.trainable_variables, strict=False))
        self._clips = jax.new_ref(ops.zeros(2, "float32"))  # which a branch can write to

    current_trace = staticmethod(jax.extend.core.get_opaque_trace_state)

    @staticmethod
    def id_of(variable: Any) -> int:
        return id(variable)  # which holds no value during `fit`

    def follow(self, call: CellCall) -> Tensor:
        return tied(self.model, call, functools.partial(self._note_norms, call))

    @property
    def clips(self) -> Tensor:
        return self._clips[...]

    def _add_to_clips(self, optimizer: keras.Optimizer, counts: Tensor) -> None:
        # Here Keras also clips at a step that only accumulates, and discards the result.
        self._clips[...] += counts * fitting.is_about_to_update(optimizer)

    def _value_and_grad(
        self,
        transform: Callable[..., Any],
        fun: Callable[..., Any],
        argnums: int | Sequence[int] = 0,
        has_aux: bool = False,
        *more: Any,
        **options: Any,
    ) -> Callable[..., Any]:
        def differentiated(*args: Any, **kwargs: Any) -> Any:
            # The loss is scaled in here, in a trace of its own.
            with overridden(self, "_noted_trace", self.current_trace()):
                return fun(*args, **kwargs)

        def noted(*args: Any, **kwargs: Any) -> Any:
            if self.current_trace() != self._trace or self._backward:
                return transform(fun, argnums, has_aux, *more, **options)(*args, **kwargs)
            sources = map(id, jax.tree.leaves([args[n] for n in jax.tree.leaves(argnums)]))
            weights = {id(self._weights[key]) for key in sources if key in self._weights}
            function = transform(differentiated, argnums, has_aux, *more, **options)
            with self._differentiating(backward := Backward(None, weights)):
                value, gradients = function(*args, **kwargs)
            backward.target = value[0] if has_aux else value
            return value, gradients

        return noted

    def _grad(
        self,
        _: Callable[..., Any],
        fun: Callable[..., Any],
        argnums: int | Sequence[int] = 0,
        has_aux: bool = False,
        *more: Any,
        **options: Any,
    ) -> Callable[..., Any]:
        both = self._value_and_grad(jax.value_and_grad, fun, argnums, has_aux, *more, **options)

        def noted(*args: Any, **kwargs: Any) -> Any:
            value, gradients = both(*args, **kwargs)
            return (gradients, value[1]) if has_aux else gradients

        return noted

    def _stateless_apply(
        self,
        apply: Callable[..., Any],
        optimizer: keras.Optimizer,
        optimizer_variables: Sequence[Tensor],
        grads: Sequence[Tensor],
        trainable_variables: Sequence[Tensor],
    ) -> Any:
        run = functools.partial(apply, optimizer, optimizer_variables, grads, trainable_variables)
        values = list(zip(optimizer.variables, optimizer_variables, strict=False))
        with keras.StatelessScope(values):  # for the loss scale
            return self._apply(lambda *_: run(), optimizer, grads)

    intercepted = (
        *StepLog.intercepted,
        (jax, "value_and_grad", _value_and_grad),
        (jax, "grad", _grad),
        (keras.Optimizer, "stateless_apply", _stateless_apply),
        (keras.optimizers.LossScaleOptimizer, "stateless_apply", _stateless_apply),
    )


class BackendSteps(Steps):
    """The state is lent to the model between steps, where a callback would look for it."""

    out_of_sight = (
        "inside a further `jax.jit`, `jax.checkpoint`, `jax.grad`, map, loop or branch, or "
        "otherwise than through Keras' optimisers and the step's own calls of `jax.grad` or "
        "`jax.value_and_grad` by its trainable variables"
    )

    @staticmethod
    def is_chief(model: keras.Model) -> bool:
        return jax.process_index() == 0

    def batches_in(self, *arguments: Any) -> Iterator[Any]:
        state, iterator = arguments
        fitting.put_jax_state(self.model, state)
        self._given = given = next(iterator)
        if self.model.steps_per_execution == 1:
            given = [given]
        elif not isinstance(given, fitting.PartialBatchList):  # but batches stacked into one
            self._count = len(jax.tree.leaves(given)[0])
            return (jax.tree.map(lambda x, n=n: x[n], given) for n in range(self._count))
        self._count = len(given)
        return iter(given)

    def result(self, logs: Logs | None) -> tuple[Logs | None, Any]:
        return logs, fitting.take_jax_state(self.model)

    def take_all(self, batches: Iterator[Any]) -> tuple[Logs | None, int]:
        return self._take(self._given), self._count

    def take_one(self, batch: Any) -> Logs:
        is_loop = self.model.steps_per_execution > 1
        return self._take(fitting.PartialBatchList([batch]) if is_loop else batch)

    def _take(self, data: Any) -> Logs:
        logs, state = self.plain(fitting.take_jax_state(self.model), iter([data]))
        fitting.put_jax_state(self.model, state)
        return logs

    def is_the_models_own(self, error: Exception) -> bool:
        return False  # a step that failed has changed nothing, so the plain one can tell

    def _take_probed(self, batch: Any) -> Measured:
        found = self._probed(fitting.take_jax_state(self.model), batch)
        (self.logs, state), measured = jax.block_until_ready(found)
        fitting.put_jax_state(self.model, state)
        return measured

    @functools.cached_property
    def _probed(self) -> Callable[[Any, Any], Any]:
        """Unlike Keras' own function, it is not given the state's memory, in case it fails."""
        model = self.model

        def step(state: Any, data: Any) -> Any:
            before = list(state[0])
            log = Log(model, before)
            with log.active():
                logs, state = model.train_step(state, data)
            weights = zip(model.trainable_variables, before, state[0], strict=True)
            self.unseen = log.not_updated([w for w, old, new in weights if new is not old])
            return (logs, state), self.probes.measure(log, data)

        return jax.jit(step) if model.jit_compile and not model.run_eagerly else step
