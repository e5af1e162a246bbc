"""Putting every question of a run to one model, whichever its definitions name."""

from typing import Any, cast

from hames.models.layer import ModelLayer


def only_model(layer: ModelLayer, name: str) -> ModelLayer:
    return cast(ModelLayer, _OneModel(layer, name))


class _OneModel:
    """Speech and embeddings keep their own models."""

    def __init__(self, layer: ModelLayer, name: str) -> None:
        self._layer = layer
        self._name = name

    def ask(self, *args: Any, model: str | None = None, **options: Any) -> Any:
        return self._layer.ask(*args, model=self._name, **options)

    def chat(self, *args: Any, model: str | None = None, **options: Any) -> Any:
        return self._layer.chat(*args, model=self._name, **options)

    def context_window(self, model: str | None = None) -> int:
        return self._layer.context_window(self._name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)
