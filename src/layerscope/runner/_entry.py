"""Checks what can be checked before TensorFlow is loaded, and starts an experiment."""

from typing import Any

from layerscope._files.tensorflow_files import import_tensorflow
from layerscope.runner._cluster import Place, find_place
from layerscope.runner._model import Model
from layerscope.runner._old_calls import explaining_old_calls
from layerscope.runner._params import Settings, Source, resolve
from layerscope.runner._program import Program, located
from layerscope.runner._result import Result


def train(model: type[Model] | str, params: Source, **overrides: Any) -> Result:
    """Train, evaluate or predict, as ``runconfig.mode`` says.

    ``model`` is a class, "module:Class" or "file.py:Class", and ``params`` a dict or a YAML file.
    Each override is a runconfig key, or ``**{"section.key": value}``.
    """
    settings, place = resolve(params, overrides), find_place()
    with explaining_old_calls(), located(model) as program:
        return execute(program, settings, place)


def execute(program: Program, settings: Settings, place: Place) -> Result:
    import_tensorflow()
    from layerscope.runner._experiment import Experiment

    with explaining_old_calls():
        return Experiment(program, settings, place).run()
