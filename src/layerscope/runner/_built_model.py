"""Builds the user's model, and names its layers and variables."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from layerscope._errors import UsageError
from layerscope._frameworks.keras.internals import Variable, stored_value
from layerscope._frameworks.keras.module_proxies import structure_of
from layerscope.runner import _internals as internals
from layerscope.runner._model import EVAL, TRAIN, Mode, Model
from layerscope.runner._penalties import Penalties
from layerscope.runner._randomness import ModelRandomness, seed_everything


def split_batch(batch: Any) -> tuple[Any, Any]:
    """Return a batch's features and labels. Anything but a pair has no labels."""
    return batch if isinstance(batch, tuple) and len(batch) == 2 else (batch, None)


class _RootLayer(keras.Layer):  # type: ignore[misc]
    """A Keras layer inside whose call the user's ``build_model`` runs.

    Keras passes ``training`` down to nested layers, and clears their added losses, only within the
    call of an outer layer (``Layer.__call__`` in keras/src/layers/layer.py).
    """

    def build(self, _: Any = None) -> None:
        """Do nothing, since each of the user's layers is built by its own first call."""

    def call(self, action: Callable[[], None], training: bool = False) -> None:
        action()


class _ModelAsModule(tf.Module):  # type: ignore[misc]
    """A ``tf.Module`` with the model's attributes, which ``watch`` and ``warm_start`` accept."""

    def __call__(self, features: Any, training: bool) -> Any:
        return self._layerscope_forward(features, TRAIN if training else EVAL)


class BuiltModel:
    """An instance of the user's model, with its variables and its random state by name.

    Attributes:
        model: The user's instance.
        module: The same layers as a ``tf.Module``, for ``watch`` and ``warm_start``.
        strategy: The ``tf.distribute`` strategy that holds the variables.
        randomness: The random state that is outside the layers.
    """

    def __init__(self, construct: Callable[[], Model], seed: int, strategy: Any) -> None:
        self._seed, self.strategy = seed, strategy
        self._names: dict[str, int] = defaultdict(int)
        self.randomness = ModelRandomness(seed)
        seed_everything(seed)
        with self._construction_scope():
            self.model = construct()
        self._root = _RootLayer(name="model", dtype="float32")
        self._penalties = Penalties(self._root)
        # The run shows the model's class name, so the wrapper takes the user's.
        self.module: Any = type(type(self.model).__name__, (_ModelAsModule,), {})()
        self.module._layerscope_forward = self.forward

    def build(self, features: Any, labels: Any, mode: Mode, with_loss: bool = True) -> Any:
        """Create the variables by calling the model on a first batch, and return that batch's loss.

        The call is made in evaluation mode, so that it updates no moving statistics.
        """
        made: list[Any] = []

        def note(create: Callable[..., Any], **arguments: Any) -> Any:
            made.append(create(**arguments))
            return made[-1]

        policy = keras.config.dtype_policy()
        if self.model.mixed_precision:
            keras.config.set_dtype_policy("mixed_float16")
        seed_everything((self._seed + 1) % 2**32)
        self._collect_layers()
        first = EVAL if mode == TRAIN else mode
        with self._construction_scope(), tf.variable_creator_scope(note):
            outputs = self.forward(features, first)
            self._collect_layers()
            loss = self.loss(outputs, features, labels, first) if with_loss else None
            self._collect_layers()
            if mode == TRAIN and not all(layer.built for layer in self.layers.values()):
                with keras.StatelessScope():
                    outputs = self.forward(features, TRAIN)
                self._collect_layers()
                self._own_loss(outputs, features, labels, TRAIN)
        keras.config.set_dtype_policy(policy)
        self._collect_layers()
        owned = {id(variable) for variable in (self.variables | self.random_state).values()}
        must_be_saved = [each for each in made if each.trainable or "seed_generator" in each.name]
        if unowned := [each for each in must_be_saved if id(each) not in owned]:
            raise UsageError(
                f"{type(self.model).__name__} uses the variable {unowned[0].name!r}, which none of "
                "its attributes holds. Create layers in __init__, as in self.head = Dense(10)."
            )
        return loss

    def forward(self, features: Any, mode: Mode) -> Any:
        """Return the outputs of the user's ``build_model``."""
        outputs, filtering = [], keras.config.is_traceback_filtering_enabled()
        self._penalties.begin()

        def action() -> None:
            with internals.keras_globals(traceback_filtering=filtering):
                outputs.append(_traceable(self.model.build_model)(features, mode))

        # Otherwise Keras adds the root layer's name and arguments to each error in the user's code
        # (`inject_argument_info_in_error` in keras/src/utils/traceback_utils.py).
        with internals.keras_globals(traceback_filtering=False):
            self._root(action=action, training=mode == TRAIN)
        return outputs[-1]

    def loss(self, outputs: Any, features: Any, labels: Any, mode: Mode) -> Any:
        """Return the loss of the last forward pass, with each of the layers' penalties once."""
        return self._penalties.added_to(partial(self._own_loss, outputs, features, labels, mode))

    def _own_loss(self, outputs: Any, features: Any, labels: Any, mode: Mode) -> Any:
        """Return the user's ``build_total_loss`` as a float32 scalar."""
        loss = _traceable(self.model.build_total_loss)(outputs, features, labels, mode)
        if not tf.is_tensor(loss) or not loss.dtype.is_floating:
            raise UsageError(f"build_total_loss must return a float tensor, not {loss!r:.80}.")
        return tf.reduce_mean(tf.cast(loss, tf.float32))

    @property
    def layers(self) -> dict[str, Any]:
        """The model's Keras layers, by path."""
        places = self._structure.layers.values()
        return {p.path: p.layer for p in places if isinstance(p.layer, keras.Layer)}

    @property
    def variables(self) -> dict[str, Any]:
        """The model's ``tf.Variable`` objects, by the names that they have in the run."""
        return {s.names[0]: stored_value(s.variable) for s in self._structure.variables.values()}

    @property
    def trainable(self) -> list[Any]:
        """The variables to optimize: Keras's own where possible, since they carry constraints."""
        found = [slot.variable for slot in self._structure.variables.values()]
        return [
            each if isinstance(each, Variable) else stored_value(each)
            for each in found
            if each.trainable
        ]

    @property
    def random_state(self) -> dict[str, Any]:
        """The state variable of every random generator, by its name in a checkpoint."""
        found = dict(self.randomness.variables)
        for place in self._structure.layers.values():
            owner = getattr(place.layer, "module", place.layer)
            members = [*vars(owner).values(), *internals.seed_generators(place.layer)]
            kinds = keras.random.SeedGenerator | tf.random.Generator
            states = {id(each): each.state for each in members if isinstance(each, kinds)}
            for number, state in enumerate(states.values()):
                name = "/".join(filter(None, ["random", place.path, str(number)]))
                found[name] = state.value if isinstance(state, Variable) else state
        return found

    def _collect_layers(self) -> None:
        """Look through the model's attributes again, for layers that were created since."""
        vars(self.module).update(vars(self.model))
        self._structure = structure_of(self.module)
        internals.set_child_layers(self._root, list(self.layers.values()))
        self._penalties.follow_new_weights()

    @contextmanager
    def _construction_scope(self) -> Iterator[None]:
        """Enter the context in which the model creates layers and variables.

        It has a counter of its own for unnamed layers (``uniquify`` in keras/src/utils/naming.py),
        so that their names do not depend on what else the process has built.
        """
        with (
            self.strategy.scope(),
            internals.keras_globals(object_name_uids=self._names),
            self.randomness.active(),
        ):
            yield


def _traceable(method: Callable[..., Any]) -> Any:
    """Return a method of the user's, converted by AutoGraph if a graph is being traced."""
    return method if tf.executing_eagerly() else internals.with_autograph(method)
