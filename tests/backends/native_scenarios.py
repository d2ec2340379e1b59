"""The fused engine under each backend's transformations, against stock Keras on that backend."""

import concurrent.futures
import functools
import subprocess
import sys
import warnings

import keras
import numpy as np
import pytest
from keras import ops

import keras_gates as kg

BACKEND = keras.backend.backend()
X = np.random.default_rng(0).normal(size=(5, 4, 3)).astype("float32")
MASK = np.array([[1, 1, 1, 1], [1, 1, 0, 1], [1, 1, 0, 0], [0, 1, 1, 1], [1, 0, 0, 0]], bool)


def only_on(backend):
    return lambda scenario: scenario if backend == BACKEND else lambda: None


def twins(cell="LSTM", units=3, **options):
    layers = [getattr(library, cell)(units, **options) for library in (kg, keras.layers)]
    for layer in layers:
        layer.build(X.shape)
        rng = np.random.default_rng(1)
        layer.set_weights([0.4 * rng.normal(size=w.shape) for w in layer.weights])
    return layers


def assert_close(found, expected, name=""):
    for a, b in zip(*map(keras.tree.flatten, (found, expected)), strict=True):
        a, b = map(ops.convert_to_numpy, (a, b))
        np.testing.assert_allclose(a, b, atol=2e-5 * max(1, abs(b).max()), err_msg=name)


def assert_same(programs, engine="fused", cell="LSTM"):
    """Each program takes a layer, and gives the same for ours as for the stock one."""
    for name, program in programs.items():
        ours, stock = twins(cell, return_sequences=True)
        assert_close(program(ours), program(stock), name)
        assert ours.last_engine.name == engine, (name, ours.last_engine)


def model_of(layer):
    return keras.Sequential([keras.Input((4, 3), len(X) if layer.stateful else None), layer])


def scenario_fit_and_predict_with_a_partial_last_batch():
    for cell, stateful in {"SimpleRNN": False, "LSTM": False, "GRU": True}.items():
        models = [*map(model_of, twins(cell, stateful=stateful))]
        batch = len(X) if stateful else 3
        for model in models:
            model.compile(keras.optimizers.SGD(0.5), "mse")
            model.fit(X, X[:, 0], batch, epochs=2, shuffle=False, verbose=0)
        assert_close(*([m.predict(X, batch, verbose=0), m.get_weights()] for m in models))
        assert models[0].layers[0].last_engine.name == "fused"


def scenario_wrong_shapes_are_refused():
    layer, _ = twins("GRU")
    with pytest.raises(ValueError, match=r"Received.*\(5, 2\)"):
        layer(X, mask=ops.convert_to_tensor(MASK[:, :2]))


def pure(layer):
    """The layer as a function of its weights and input, a loss of the same, and both arguments."""

    def call(weights, x):
        seeds = [variable.value for variable in layer.non_trainable_variables]
        return layer.stateless_call(weights, seeds, x, mask=ops.convert_to_tensor(MASK))[0]

    weights = [ops.convert_to_tensor(weight) for weight in layer.get_weights()]
    return call, lambda *a: ops.sum(ops.sin(call(*a))), weights, ops.convert_to_tensor(X)


@only_on("jax")
def scenario_jax_transformations():
    import jax

    grad = functools.partial(jax.grad, argnums=(0, 1))

    def penalty(loss):
        return lambda w, x: sum((g**2).sum() for g in jax.tree.leaves(grad(loss)(w, x)))

    def mapped(function):
        return lambda w, x: jax.vmap(function, (None, 1))(w, ops.stack([x, 2 * x], 1))

    transformations = {
        "eager": lambda f, loss: grad(loss),
        "grad of jit": lambda f, loss: grad(jax.jit(loss)),
        "vmap of grad": lambda f, loss: jax.jit(mapped(grad(loss))),
        "grad of vmap": lambda f, loss: jax.jit(grad(lambda *a: mapped(loss)(*a).sum())),
        "called twice": lambda f, loss: jax.jit(grad(lambda w, x: loss(w, f(w, x)))),
        "remat": lambda f, loss: jax.jit(grad(jax.checkpoint(loss))),
        "second order": lambda f, loss: jax.jit(grad(penalty(loss))),
        "jacrev": lambda f, loss: jax.jit(jax.jacrev(f, 1)),
        "jacfwd": lambda f, loss: jax.jit(jax.jacfwd(f, 1)),
        "hessian": lambda f, loss: jax.jit(jax.hessian(loss, 1)),
    }

    def program(transformation, layer):
        call, loss, *arguments = pure(layer)
        return transformation(call, loss)(*arguments)

    assert_same({name: functools.partial(program, t) for name, t in transformations.items()})


@only_on("jax")
def scenario_jax_threads_and_exports():
    import jax

    ours, stock = twins(units=40)
    _, loss, weights, x = pure(ours)
    step = jax.jit(jax.grad(loss))
    expected = jax.grad(pure(stock)[1])(weights, x)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_close([*pool.map(lambda _: step(weights, x), range(12))], [expected] * 12)
    assert "keras_gates" in step.lower(weights, x).as_text()

    exported = jax.export.export(step)(weights, x)  # of the trace that holds the kernels
    assert "custom_call" not in exported.mlir_module()
    assert_close(exported.call(weights, x), expected)
    any_size = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 3"), "float32")
    assert_close(jax.export.export(jax.jit(ours))(any_size).call(x), stock(x))

    def sharded(layer):
        mesh, rows = jax.make_mesh((1,), ("rows",)), jax.P("rows")
        call = jax.shard_map(layer, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
        return jax.jit(call)(jax.device_put(x, jax.NamedSharding(mesh, rows)))

    assert_same({"shard_map": sharded}, "portable")


@only_on("jax")
def scenario_jax_exits_with_a_call_in_flight():
    """Its first run needs Python for the plan. If that were asked too late, it would hang."""
    code = """if True:
        import sys
        sys.modules["tensorflow"] = None
        import jax, keras, numpy as np, keras_gates as kg
        layer, x = kg.LSTM(3), np.ones((64, 3000, 3), "float32")
        layer.build(x.shape)
        slow = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda _, x: jax.numpy.sin(x), x))
        slow, call = slow.lower(x).compile(), jax.jit(layer).lower(x).compile()
        y = call(slow(x))
    """
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


@only_on("torch")
def scenario_torch_transformations():
    import torch
    from torch.autograd import forward_ad, functional
    from torch.utils.checkpoint import checkpoint

    x, mask = torch.tensor(X, requires_grad=True), torch.tensor(MASK)

    def gradients(layer, y, **options):
        return torch.autograd.grad(y.sin().sum(), [x, *(w.value for w in layer.weights)], **options)

    def higher_order(layer, order):
        y = layer(x, mask=mask)
        for _ in range(order - 1):
            y = sum((g**2).sum() for g in gradients(layer, y, create_graph=True)) / 100
        return gradients(layer, y)

    def in_threads(layer):
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            return [*pool.map(lambda n: gradients(layer, layer(n * x)), range(8))]

    def forward_mode(layer):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.detach()))).tangent

    fused = {
        **{f"order {n}": functools.partial(higher_order, order=n) for n in (1, 2, 3)},
        "called twice": lambda f: gradients(f, f(f(x))),
        "changed in place": lambda f: gradients(f, f(x).mul_(2)),
        "checkpoint": lambda f: gradients(f, checkpoint(f, x, use_reentrant=False)),
        "jacobian": lambda f: functional.jacobian(f, x, vectorize=True),
        "threads": in_threads,
    }
    assert_same(fused)
    portable = {
        "forward mode": forward_mode,
        "jacrev": lambda f: torch.func.jacrev(f)(x),
        "vmap": lambda f: torch.func.vmap(f)(torch.stack([x, 2 * x])),
    }
    assert_same(portable, "portable", "SimpleRNN")


@only_on("torch")
def scenario_torch_compiles_and_exports():
    import torch

    x = torch.tensor(X)
    ours, stock = map(model_of, twins("GRU"))
    found = torch.compile(ours, backend="aot_eager")(x)
    assert ours.layers[0].last_engine.name == "fused"
    assert_close(
        *(
            torch.autograd.grad(y.sum(), [w.value for w in m.weights])
            for m, y in [(ours, found), (stock, stock(x))]
        )
    )
    ours.export("model.pt2", format="torch", input_signature=[keras.InputSpec("float32", X.shape)])
    with warnings.catch_warnings(action="ignore"):  # the tracer's, about every shape
        traced = torch.jit.trace(ours, x)
    for exported in (torch.export.load("model.pt2").module(), traced):
        assert_close(exported(2 * x), stock(2 * x))
