"""The same models in `torch.nn`, and exported from there to ONNX Runtime."""

import io

import torch
from torch import nn

from benchmarks.cases import DROPOUT, VOCABULARY, Case
from benchmarks.timing import seconds

torch.set_flush_denormal(True)  # before its threads start, so that they inherit it

_KINDS = {"SimpleRNN": nn.RNN, "LSTM": nn.LSTM, "GRU": nn.GRU}


class Model(nn.Module):
    """Padded batches are run whole and read at their lengths, which is faster than packing them."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.case, both = case, case.variant == "bidirectional"
        embeds = case.variant == "embedding"
        self.embed = nn.Embedding(VOCABULARY, case.features) if embeds else nn.Identity()
        layers = 1 + (case.variant == "stacked")
        self.recurrent = _KINDS[case.cell](
            case.features, case.units, layers, batch_first=True, bidirectional=both
        )
        self.dense = nn.Linear(case.units * (1 + both), 1)

    def forward(self, x):
        x = self.embed(x)
        if self.case.variant == "dropout" and self.training:
            x = x * nn.functional.dropout(torch.ones_like(x[:, :1]), DROPOUT)
        outputs, state = self.recurrent(x)
        if self.case.sequences:
            return self.dense(outputs)
        if self.case.variant == "masked":
            return self.dense(outputs[torch.arange(len(x)), (x[..., 0] != 0).sum(1) - 1])
        h = state[0] if self.case.cell == "LSTM" else state
        return self.dense(torch.cat([h[0], h[1]], 1) if self.recurrent.bidirectional else h[-1])


class Streaming(Model):
    def forward(self, x, *state):
        outputs, state = self.recurrent(x, state if len(state) > 1 else state[0])
        return self.dense(outputs[:, -1]), *(state if isinstance(state, tuple) else [state])


def fit(case: Case, peer: str) -> float:
    model, (x, y) = Model(case), map(torch.from_numpy, case.data())
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step():
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()

    return seconds(step)


loop = eager = fit


def _runner(model: nn.Module, inputs: list, peer: str):
    """A function from NumPy arrays to the model's results."""
    if peer == "torch":
        return torch.inference_mode()(lambda *arrays: model(*map(torch.as_tensor, arrays)))
    import onnxruntime

    names, file = [f"input{n}" for n in range(len(inputs))], io.BytesIO()
    tensors = tuple(map(torch.from_numpy, inputs))
    torch.onnx.export(model, tensors, file, input_names=names, dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue())
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def predict(case: Case, peer: str) -> float:
    x, _ = case.data()
    run = _runner(Model(case).eval(), [x], peer)
    return seconds(lambda: run(x))


def stream(case: Case, peer: str) -> float:
    x, _ = case.data()
    state = [torch.zeros(1, case.batch, case.units).numpy()] * (1 + (case.cell == "LSTM"))
    run = _runner(Streaming(case).eval(), [x, *state], peer)

    def step():
        state[:] = run(x, *state)[1:]

    return seconds(step)
