"""torch's own ways to read an attached model, and to train it."""

import copy
import io

import keras
import torch

IDS = torch.arange(18, dtype=torch.int32).reshape(-1, 3)


def table_among(tensors):
    return next(tensor for tensor in tensors if tensor.shape == (20, 4))


def table_of(model):
    """The parameter itself, whose mere taking is no read."""
    return table_among(model.parameters())


def through_torch_save(model):
    torch.save(table_of(model), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READERS = {
    "parameters": lambda model: table_of(model).data,
    "state_dict": lambda model: table_among(model.state_dict().values()),
    "copied": lambda model: copy.deepcopy(table_of(model)),
    "tensor": lambda model: torch.tensor(table_of(model)),
    "as_tensor": lambda model: torch.as_tensor(table_of(model), dtype=torch.float64),
    "asarray": lambda model: torch.asarray(table_of(model), copy=True, requires_grad=False),
    "new_tensor": lambda model: torch.zeros(1).new_tensor(table_of(model)),
    "Parameter": lambda model: torch.nn.Parameter(table_of(model)),
    "from_pretrained": lambda model: torch.nn.Embedding.from_pretrained(table_of(model))(IDS),
    "func.grad": lambda model: torch.func.grad(lambda t: (t * t).sum())(table_of(model)),
    "vmap": lambda model: torch.vmap(lambda ids: model(ids[None]))(IDS),
    "dlpack": lambda model: torch.from_dlpack(table_of(model).detach()),
    "torch file": through_torch_save,
    "exported file": lambda model: torch.export.export(model, (IDS,)).module()(IDS),
}


def kept(take):
    return lambda model: (lambda value: lambda: value)(take(model))


# Each makes a function that reads later. With it goes the reason for which deferring then stops.
VIEWED = "shares its memory"
HOLDERS = {
    "parameter": (kept(table_of), ""),
    "state_dict": (kept(lambda model: table_among(model.state_dict().values())), VIEWED),
    "data": (kept(lambda model: table_of(model).data), VIEWED),
    "slice": (kept(lambda model: table_of(model).detach()[3:9]), VIEWED),
    "NumPy": (kept(lambda model: table_of(model).detach().numpy()), VIEWED),
    "DLPack": (kept(lambda model: torch.from_dlpack(table_of(model).detach())), VIEWED),
}


def custom_loop(model, batches, is_marked):
    def step(x, y):
        model.zero_grad()
        model.optimizer.scale_loss(((model(x) - keras.ops.array(y)) ** 2).mean()).backward()
        model.optimizer.apply([variable.value.grad for variable in model.trainable_variables])

    step = model.optimizer.training_step(step) if is_marked else step
    for x, y in batches:
        step(x, y)
