"""Small hand-written models, and ways to measure them."""

import copy

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

WIDTH = 8


class FunctionModule(nn.Module):
    """A module whose forward is `function(self, ...)`, over the given children, parameters and attributes."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def build_linear(inputs=WIDTH, outputs=WIDTH, **options):
    return nn.Linear(inputs, outputs, **options)


def build_mlp(inputs=WIDTH, outputs=WIDTH):
    return nn.Sequential(build_linear(inputs, 12), nn.Tanh(), build_linear(12, outputs))


class Gated(nn.Module):
    """One residual around one group of parallel linears."""

    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.up, self.down = (
            nn.LayerNorm(WIDTH),
            build_linear(outputs=12),
            build_linear(outputs=12),
            build_linear(12),
        )

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(torch.relu(self.gate(normed)) * self.up(normed))


def build_stack(depth=2):
    return nn.Sequential(*(Gated() for _ in range(depth)))


def run_forward_backward(model, *args, seed=0, **kwargs):
    """The model's output, and the gradients of its parameters and inputs."""
    model.zero_grad()
    args = [
        argument.clone().requires_grad_() if torch.is_tensor(argument) and argument.is_floating_point() else argument
        for argument in args
    ]
    torch.manual_seed(seed)
    result = model(
        *(argument * 1 if getattr(argument, "requires_grad", False) else argument for argument in args), **kwargs
    )
    (result * torch.linspace(-1, 2, result.numel()).view(result.shape)).sum().backward()
    gradients = [parameter.grad for parameter in (*model.parameters(), *args) if torch.is_tensor(parameter)]
    return [result.detach(), *(None if gradient is None else gradient.clone() for gradient in gradients)]


def assert_outputs_and_grads_close(model, reference, *args, **kwargs):
    torch.testing.assert_close(
        run_forward_backward(model, *args, **kwargs),
        run_forward_backward(reference, *args, **kwargs),
        rtol=1e-4,
        atol=1e-5,
    )


def pair_with_copy(model):
    return model, copy.deepcopy(model)


class FlopCounter(TorchDispatchMode):
    """Counts matmuls, and the multiply-adds of matmuls, convolutions and attention (which torch's counter misses)."""

    def __init__(self):
        super().__init__()
        self.matmuls = self.total = self.attention = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name in ("mm", "addmm", "bmm", "baddbmm"):
            self.matmuls += 1
            self.total += result.numel() * args[-1].shape[-2]
        elif name == "convolution":
            self.total += result.numel() * args[1][0].numel()
        elif "scaled_dot_product" in name and "backward" not in name:
            self.attention += 2 * args[0].numel() * args[1].shape[-2]
            self.total += 2 * args[0].numel() * args[1].shape[-2]
        return result


def count_flops(function, *args, **kwargs):
    with FlopCounter() as work:
        function(*args, **kwargs)
    return work
