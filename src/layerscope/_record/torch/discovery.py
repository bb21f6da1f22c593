"""Finds the PyTorch models and optimizers that a program trains, for ``track``.

Process-wide hooks report each call of a module, and each optimizer that is created or steps. The
first model that is trained starts a run with the policy `RoundsLoop`, and later ones join that run.
"""

from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any, cast
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer

from layerscope._frameworks.identify import framework_of
from layerscope._frameworks.patches import Patches
from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.pipelining import stages_in
from layerscope._frameworks.torch.sharding import true_parameters
from layerscope._record import lifetime
from layerscope._record.session import Session
from layerscope._record.torch.adapter import TorchAdapter
from layerscope._record.torch.compiled.support import admit_global_hooks
from layerscope._record.torch.global_hooks import NewOptimizers, listen_to_optimizers
from layerscope._record.torch.heap_scan import HeapScan
from layerscope._record.torch.loops import RoundsLoop
from layerscope._record.torch.watcher import TorchWatcher
from layerscope._record.torch.wrappers import parameters_of, unwrap_optimizer
from layerscope._record.tracking import Tracking

# A loop that copies its model at every step would otherwise search the heap at every step.
_MOST_MODELS = 100


def discover(tracking: Tracking, undo: ExitStack) -> None:
    """Install the process-wide hooks that look for models. Closing ``undo`` removes them."""
    finder = _ModelFinder(tracking)
    on_call, look_at = tracking.guard(finder.on_call), tracking.guard(finder.look_at)

    def before_call(module: nn.Module, args: tuple[Any, ...]) -> None:
        if not is_dynamo_compiling() and (id(module) not in finder.known or finder.created):
            on_call(module, args)

    def replicate(original: Any, module: nn.Module) -> Any:
        is_new = id(module) not in finder.known
        if is_new or finder.created:
            look_at(module)
        # A run that has just begun has patched this function too, and must see this replica.
        is_found = is_new and id(module) in finder.known
        replica = (getattr(*internals.REPLICA_ENTRY) if is_found else original)(module)
        finder.known[id(replica)] = replica
        return replica

    if internals.REPLICAS.works:
        undo.callback((patches := Patches()).undo)
        patches.wrap(*internals.REPLICA_ENTRY, replicate)
    admit_global_hooks([before_call], undo)
    undo.enter_context(register_module_forward_pre_hook(before_call))
    listen_to_optimizers(tracking.guard(finder.created.note), tracking.guard(finder.on_step), undo)


class _ModelFinder:
    """Decides which of the modules and optimizers that a program uses are to be watched."""

    def __init__(self, tracking: Tracking) -> None:
        # By id, the modules that are already watched or ruled out, whose calls need no look.
        self.known: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        # Optimizers that have been created and not yet looked at.
        self.created = NewOptimizers()
        self._tracking = tracking
        self._models_found = 0
        self._session: Session | None = None
        # Modules that have only run without gradients, before any training.
        self._idle: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        # Optimizers that train no model of ours.
        self._unrelated: WeakSet[Optimizer] = WeakSet()
        # Every model name given so far, and by name, the models that still exist.
        self._names: set[str] = set()
        self._owners: WeakValueDictionary[str, nn.Module] = WeakValueDictionary()

    @property
    def _watcher(self) -> TorchWatcher | None:
        session = self._session
        if session is None or not session.is_open:
            return None
        return cast(TorchWatcher, session.watcher)

    def on_call(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """Examine a module that is about to be called, and observe this very call if it is new."""
        hooked_by = self._watcher if self._watcher and self._watcher.holds(module) else None
        self.look_at(module)
        watcher = self._watcher
        if watcher and watcher is not hooked_by and watcher.holds(module):
            watcher.join_call(module, args, internals.keywords_of_call(module))

    def look_at(self, module: nn.Module) -> None:
        """Examine a module that is about to be called or replicated, and any new optimizers."""
        # An export, such as that of a pipeline's tracer, calls the model without training it.
        if internals.in_function_transform() or torch.compiler.is_compiling():
            return
        if self._watcher and not self._is_listening():
            return
        if self.created:
            self._admit_created()
        if id(module) not in self.known:
            self._examine(module)

    def on_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        """Tell the policy that an optimizer is about to step, after watching it if it is new."""
        if optimizer in self._unrelated or (self._watcher and not self._is_listening()):
            return
        if not (self._watcher and _loop(self._watcher).follows(optimizer)):
            if unwrap_optimizer(optimizer) is optimizer:
                self._find_models_of(optimizer)
            if not (self._watcher and _loop(self._watcher).follows(optimizer)):
                self._unrelated.add(optimizer)
                return
        _loop(self._watcher).before_step(optimizer, has_closure)

    def _is_listening(self) -> bool:
        """Tell whether the run exists and is not suspended."""
        return self._session is not None and self._session.boundary.open

    def _examine(self, module: nn.Module) -> None:
        """Watch the model around a module, if it is being trained or takes part in a training."""
        watcher = self._watcher
        # A reentrant checkpoint's first pass has gradients off, and yet is training.
        differentiable = torch.is_grad_enabled() or internals.in_custom_function()
        is_idle = not watcher and id(module) in self._idle
        # A model that only runs in evaluation, such as a reloaded checkpoint, is not trained.
        if not differentiable and (is_idle or (watcher and watcher.is_evaluating)):
            return
        parameters = true_parameters(module)
        # A loss module has no parameters, and a slice of a watched model has no new ones.
        if all(watcher and watcher.holds(parameter) for parameter in parameters):
            self.known[id(module)] = module
            return
        learns = differentiable and any(p.requires_grad for p in parameters)
        if is_idle and not learns:
            return
        if self._models_found >= _MOST_MODELS and self._session:
            reason = f"only the first {_MOST_MODELS} models are recorded"
            self._session.journal.unobserved(self._session.step, "some models", reason)
            self._mark_known(module)
            return
        heap = HeapScan(self._tracking.frame)
        model = cast(nn.Module, heap.model_around(module))
        if learns or watcher or self._is_teacher(model, heap):
            self._mark_known(module)
            self._watch_model(model, heap, learns)
        else:
            self._idle.update({id(layer): layer for layer in model.modules()})

    def _is_teacher(self, model: nn.Module, heap: HeapScan) -> bool:
        """Tell whether a model has no optimizer, and is called beside one that is in training."""
        students = heap.models_in_training()
        return not heap.optimizers_of([model]) and any(
            student.training and self._is_available(student) for student in students
        )

    def _find_models_of(self, optimizer: Optimizer) -> None:
        """Watch an unknown optimizer, and the model that owns its parameters."""
        watcher, parameters = self._watcher, list(parameters_of(optimizer).values())
        if not (watcher and any(map(watcher.holds, parameters))):
            heap = HeapScan(self._tracking.frame)
            if parameters and (model := heap.model_around(parameters[0])) is not None:
                self._watch_model(model, heap, True)
        if self._watcher:
            _loop(self._watcher).admit(optimizer)

    def _admit_created(self) -> None:
        """Watch the newly created optimizers that train a watched model."""
        created = self.created.take()
        self._idle.clear()
        watcher, session = self._watcher, self._session
        if not (watcher and session and created):
            return
        if session.steps.has_optimizer or (watcher.loss and watcher.loss.has_seen_backward):
            for optimizer in created:
                _loop(watcher).admit(optimizer)
            return
        # The first optimizer has appeared before any backward pass. So what looked like training by
        # hand was only a trial call, and the run starts again.
        self._session = None
        self.known.clear()
        self._names.clear()
        self._owners.clear()
        self._tracking.abandon(session)

    def _watch_model(self, found: nn.Module, heap: HeapScan, learns: bool) -> None:
        """Watch a model and any others in training beside it. The first starts the run."""
        watcher, session = self._watcher, self._session
        self._mark_known(found)
        if not self._is_available(found):
            return
        models: list[nn.Module] = []
        keys: set[int] = set()
        for model in (found, *heap.models_in_training(), *heap.stages_beside(found)):
            own = {id(p) for p in true_parameters(model) if not (watcher and watcher.holds(p))}
            if own - keys and self._is_available(model):
                models.append(model)
                keys |= own
                self._mark_known(model)
        # Every rank has the same variables, so a pipeline's stages are named by their numbers.
        stages = {stage.name: stage.module for stage in stages_in(models)}
        models = [model for model in models if not (stages and stages_in([model]))]
        self._names.update(stages)
        trained = [m for m in models if heap.optimizers_of([m])] or models[:1]
        alone = trained[0] if len(trained) == 1 and not self._names else None
        named = stages | {self._choose_name(model, heap, model is alone): model for model in models}
        models = list(named.values())
        self._models_found += len(named)
        optimizers = heap.optimizers_of(models)
        if watcher is None or session is None:
            make_adapter = partial(TorchAdapter, named, optimizers, policy=RoundsLoop)
            self._session = self._tracking.begin(make_adapter, heap.trainer_step)
            cast(TorchWatcher, self._session.watcher).wrappers.follow(heap.wrappers)
            return
        # Drop the earlier models that no variable refers to any more, so that they can be freed.
        between_steps = learns and session.steps.upcoming > session.step
        finished = [k for k, m in watcher.models.items() if between_steps and not heap.name_of(m)]
        for layer in (layer for name in finished for layer in watcher.models[name].modules()):
            self.known.pop(id(layer), None)
        watcher.change_models(named, finished)
        lifetime.register(session, watcher.models.values())
        for optimizer in optimizers:
            _loop(watcher).admit(optimizer)
        watcher.wrappers.follow(heap.wrappers)

    def _is_available(self, model: nn.Module) -> bool:
        """Tell whether a model is plain PyTorch, and no recorder of the user's own watches it."""
        return framework_of(model) == "torch" and not self._tracking.is_taken(model.modules())

    def _mark_known(self, model: nn.Module) -> None:
        self.known.update({id(layer): layer for layer in model.modules()})

    def _choose_name(self, model: nn.Module, heap: HeapScan, alone: bool) -> str:
        """Return a unique prefix for a model's layers: its variable's name, or else its class's.

        The only trained model, which is ``alone``, gets no prefix.
        """
        for name, owner in self._owners.items():
            if owner is model:
                return name
        stem = heap.name_of(model) or type(model).__name__
        choices = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        name = "" if alone else next(choice for choice in choices if choice not in self._names)
        if alone:
            # Its layers have no prefix, so no prefix may look like one of them.
            self._names.update([stem, *internals.own_children(model)])
        self._names.add(name)
        self._owners[name] = model
        return name


def _loop(watcher: TorchWatcher) -> RoundsLoop:
    return cast(RoundsLoop, watcher.policy)
