"""Sequential MNIST, permuted MNIST and tiny Shakespeare, against marks from the literature.

It takes 6 minutes on 2 cores.
"""

import numpy as np
from common import Study, history, panels

# By task: the mark to pass, the model, and its settings.
ENTRIES = {
    "mnist": (0.97, "janet", {"units": 128, "steps": 8000, "learning_rate": 5e-3}),
    "mnist-permuted": (0.95, "lru", {"units": 256, "steps": 12_000, "learning_rate": 1e-2}),
    "tiny_shakespeare": (2.71, "gru", {"units": 256, "steps": 2000, "learning_rate": 5e-3}),
}

study = Study(__doc__)
figure, grid = panels(3)
findings = {}
for axes, (name, (mark, model, settings)) in zip(grid, ENTRIES.items(), strict=True):
    task, settings = study.task(name), settings | study.size({}, {"units": 8})
    (result,) = study.train(task, model, batch_size=32, flow_every=20, **settings)
    metric, minutes = task.codec.metric, result.seconds / 60
    scores = history(result, f"validation/{metric}")
    axes.plot(np.linspace(0, minutes, len(scores) + 1)[1:], scores, ".-", label="validation")
    axes.plot(minutes, result.metrics[metric], "o", label="test")
    axes.axhline(mark, c="grey", linewidth=0.8, label="the mark")
    axes.set(title=f"{name}: {model}", xlabel="minutes", ylabel=metric.replace("_", " "))
    findings[f"{name}/test {metric}"] = result.metrics[metric]
    findings[f"{name}/last validation {metric}"] = scores[-1]
    findings[f"{name}/minutes"] = minutes
    findings[f"{name}/parameters"] = result.parameters
grid[0].legend(frameon=False)
study.report(figure, findings)
