"""torch's own ways to read an attached model, and to train it."""

import copy
import io

import keras
import torch

IDS = torch.arange(18, dtype=torch.int32).reshape(-1, 3)


def table_among(tensors):
    return next(tensor for tensor in tensors if tensor.shape == (20, 4))


def through_torch_save(model):
    torch.save(table_among(model.parameters()), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READERS = {
    "parameters": lambda model: table_among(model.parameters()).data,
    "state_dict": lambda model: table_among(model.state_dict().values()),
    "copied": lambda model: copy.deepcopy(table_among(model.parameters())),
    "torch file": through_torch_save,
    "exported file": lambda model: torch.export.export(model, (IDS,)).module()(IDS),
}


def custom_loop(model, batches, is_marked):
    def step(x, y):
        model.zero_grad()
        model.optimizer.scale_loss(((model(x) - keras.ops.array(y)) ** 2).mean()).backward()
        model.optimizer.apply([variable.value.grad for variable in model.trainable_variables])

    step = model.optimizer.training_step(step) if is_marked else step
    for x, y in batches:
        step(x, y)
