"""Making torch's random calls on one thread draw from a generator of ours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_FUNCTIONS = ("rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson", "binomial")
_BEHIND_DISTRIBUTIONS = ("_sample_dirichlet", "_standard_gamma")
_METHODS = ("bernoulli", "multinomial", "bernoulli_", "normal_", "uniform_", "random_", "exponential_", "cauchy_")
_TAKE_A_GENERATOR = {
    *(getattr(torch, name) for name in (*_FUNCTIONS, *_BEHIND_DISTRIBUTIONS)),
    *(getattr(Tensor, name) for name in (*_METHODS, "log_normal_", "geometric_")),
}
_FILLS = {torch.rand_like: Tensor.uniform_, torch.randn_like: Tensor.normal_, torch.randint_like: Tensor.random_}


class DrawingFrom(TorchFunctionMode):
    """A mode is local to its thread, so the global generator and the model that uses it are left alone."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator = generator

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _TAKE_A_GENERATOR and kwargs.get("generator") is None and _on_host(args, kwargs):
            return function(*args, **kwargs | {"generator": self.generator})
        if function in _FILLS and args and kwargs.keys() <= {"dtype"} and _on_host(args, kwargs):
            like, *bounds = args  # these take no generator in older versions of torch
            return _FILLS[function](torch.empty_like(like, **kwargs), *bounds, generator=self.generator)  # type: ignore[operator]
        return function(*args, **kwargs)


def _on_host(args: Any, kwargs: dict[str, Any]) -> bool:
    device = kwargs.get("device") or next((each.device for each in args if isinstance(each, Tensor)), "cpu")
    return torch.device(device).type == "cpu"
