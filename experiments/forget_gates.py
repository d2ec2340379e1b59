"""Claim 4: an LSTM's gradient travels along c as the product of its forget gates, and trained
gates saturate into switches.

It takes 40 seconds on 2 cores.
"""

import keras
import numpy as np
from common import Study, panels

import keras_gates as kg

study = Study(__doc__)
length = study.size(100, 10)
figure, grid = panels(2, rows=2, height=3)
findings = {}


def inside(model, x, keep_recurrent_kernel=True):
    """Dynamics; and by lag, the norms of the last c's gradient and of the forget gates' product."""
    layer = model.get_layer("recurrent")
    x, (kernel, recurrent_kernel, bias) = (
        keras.Model(model.input, layer.input)(x),
        layer.get_weights(),
    )
    lstm = kg.LSTM(layer.units, return_state=True, dtype="float64", name="lstm")
    lstm.build(x.shape)
    lstm.set_weights([kernel, recurrent_kernel * keep_recurrent_kernel, bias])
    with kg.GradientTape(lstm) as tape:
        _, _, c = lstm(x)
    tape.gradient(c, lstm.trainable_weights)
    dynamics = kg.diagnose(lstm, x, with_context=False).layers["lstm"]
    products = np.cumprod(dynamics.gates["f"][:, :0:-1].astype(float), axis=1)
    gradient = tape.norms["lstm"]["c"].numpy()[:, -2::-1]
    return (
        dynamics,
        np.median(gradient, axis=0),
        np.median(np.linalg.norm(products, axis=2), axis=0),
    )


for column, (name, units) in enumerate({"adding": 64, "tiny_shakespeare": 128}.items()):
    task = study.task(name, length=length)
    (result,) = study.train(task, "lstm", units=units, steps=2000)
    trained, x = result.predictor.model, task.sample(32)[0]
    keras.utils.set_random_seed(0)
    untrained = kg.build_model("lstm", task.codec.shape, units)

    curves, histograms = grid[column], grid[2 + column]
    for stage, model in {"untrained": untrained, "trained": trained}.items():
        dynamics, gradient, product = inside(model, x)
        (line,) = curves.semilogy(range(1, length), gradient, label=f"{stage}: measured")
        curves.semilogy(range(1, length), product, "--", c=line.get_c(), label="forget gates")
        forget = dynamics.gates["f"].ravel()
        histograms.hist(forget, 40, range=(0, 1), density=True, alpha=0.6, label=stage)
        findings[f"{name}/{stage}/gradient over product"] = gradient[-1] / product[-1]
        findings |= {f"{name}/{stage}/saturated {g}": s for g, s in dynamics.saturated.items()}

    # Without the recurrent kernel, c is the only way back.
    _, gradient, product = inside(trained, x, keep_recurrent_kernel=False)
    findings[f"{name}/without W/gradient over product"] = gradient[-1] / product[-1]

    curves.set(title=name.replace("_", " "), xlabel="lag", ylabel="‖∂ last c / ∂c‖")
    histograms.set(xlabel="forget gate", ylabel="density")
grid[0].legend(frameon=False)
grid[2].legend(frameon=False)
study.report(figure, findings)
