"""Which pretrained model a name stands for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

from feedline.errors import ConfigError

_TIMM_PREFIXES = ("hf-hub:", "hf_hub:", "local-dir:")


class Pretrained(NamedTuple):
    """A pretrained model, without its weights."""

    name: str
    """The name as its library takes it."""
    library: str
    description: Any
    """timm's network without its weights, or transformers' config."""

    def load(self, auto_class: str) -> Any:
        """What one of transformers' Auto classes finds under this name. No code of the model's authors runs."""
        return _from_transformers(auto_class, self.name)

    def is_among(self, mapping: str) -> bool:
        """Whether it is transformers', and one of its mappings, such as MODEL_FOR_CTC_MAPPING, has it."""
        return self.library == "transformers" and type(self.description) in getattr(_library("transformers"), mapping)


def find_model(name: str) -> Pretrained:
    """The model for a name of timm's, a repository on the Hugging Face Hub, or a folder. No weights are read."""
    if name.startswith(_TIMM_PREFIXES):
        return _of_timm(name)
    if os.path.isdir(name):
        name, prefix = os.path.abspath(name), "local-dir:"
    elif name.startswith("timm/"):
        return _of_timm(f"hf-hub:{name}")
    elif "/" not in name and _is_timms(name):
        return _of_timm(name)
    else:
        prefix = "hf-hub:"
    config = _from_transformers("AutoConfig", name)
    if config.model_type == "timm_wrapper":
        return _of_timm(prefix + name)
    return Pretrained(name, "transformers", config)


def _is_timms(name: str) -> bool:
    """Whether a name without an owner is timm's, as a few of the Hub's oldest models have none too."""
    if find_spec("timm") is None and find_spec("transformers") is not None:
        return "." in name
    return _library("timm").is_model(name)


def _of_timm(name: str) -> Pretrained:
    timm = _library("timm")
    with _loading(name):
        network = timm.create_model(name)
    has_weights = any(network.pretrained_cfg.get(key) for key in ("hf_hub_id", "url", "file"))
    if not has_weights and not name.startswith(_TIMM_PREFIXES):
        raise ConfigError(f"timm has no pretrained weights for {name}. See timm.list_pretrained().")
    return Pretrained(name, "timm", network)


def _from_transformers(auto_class: str, name: str) -> Any:
    transformers = _library("transformers")
    with _loading(name):
        return getattr(transformers, auto_class).from_pretrained(name, trust_remote_code=False)


def _library(name: str) -> ModuleType:
    if find_spec(name) is None:
        raise ConfigError(f"That --model needs {name}. Run: pip install {name}")
    return import_module(name)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # both libraries pass on the errors of many others
        reason = " ".join(str(error).split())
        raise ConfigError(
            f"Cannot load the model {name}. Give a name of timm's such as resnet18.a1_in1k, one on the Hugging Face "
            f"Hub such as facebook/dinov2-small, or a folder. The library says: {reason}"
        ) from error
