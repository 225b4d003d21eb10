"""Which parts of a model training has frozen, or put in another mode."""

from lightning.pytorch import LightningModule

Flags = dict[str, dict[str, bool]]


class FlagRecord:
    """The flags as training last had them. By the time of a save, the caller may have called `eval` or `freeze`."""

    def __init__(self, model: LightningModule) -> None:
        self._model = model
        self.find_parts()
        self._first = self._by_name()

    def find_parts(self) -> None:
        """Walk the model, and read its flags. This is too slow for every step."""
        self._parameters = dict(self._model.named_parameters())
        self._modules = dict(self._model.named_modules())
        self.read()

    def read(self) -> None:
        self._trainable = [each.requires_grad for each in self._parameters.values()]
        self._training = [each.training for each in self._modules.values()]

    def changed(self) -> Flags:
        """The flags that training has changed.

        Only these are saved, so that a resumed run may build its model with other parts frozen.
        """
        return {
            kind: {name: flag for name, flag in flags.items() if self._first[kind].get(name) != flag}
            for kind, flags in self._by_name().items()
        }

    def restore(self, saved: Flags) -> None:
        for name, parameter in self._parameters.items():
            if name in saved.get("trainable", {}):
                parameter.requires_grad_(saved["trainable"][name])
        for name, module in self._modules.items():
            module.training = saved.get("training", {}).get(name, module.training)
        self.read()

    def _by_name(self) -> Flags:
        return {
            "trainable": dict(zip(self._parameters, self._trainable, strict=True)),
            "training": dict(zip(self._modules, self._training, strict=True)),
        }
