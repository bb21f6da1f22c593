"""Reads the program's command line, as argparse, Click, Typer, Abseil or Hydra has parsed it."""

import argparse
import ast
import os
import sys
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from layerscope._frameworks.omegaconf import without_resolvers
from layerscope._frameworks.patches import Patches
from layerscope._frameworks.private_names import Feature
from layerscope._record.boundary import ErrorBoundary
from layerscope._record.hparams import program
from layerscope._record.hparams.values import Choice, with_choices

Choices = defaultdict[str, set[str]]

_ACTIONS = Feature("Python", "the choices of a script's arguments")
# Recent versions of Typer have a copy of Click.
_CLICKS = ("click.globals", "typer._click.globals")
_MOST_FILES, _LARGEST_FILE = 300, 500_000

# The values and choices of the latest parses under `listen_to_argparse`, newest first.
_parses: deque[tuple[dict[str, Any], Choices]] = deque(maxlen=8)


def listen_to_argparse(boundary: ErrorBoundary, undo: ExitStack) -> None:
    """Keep what argparse parses until ``undo`` is closed, since the script itself may not."""
    note, patches = boundary.guard("the script's arguments", _note_parse), Patches()

    def parse(original: Callable[..., Any], parser: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(parser, *args, **kwargs)
        note(parser, result[0])
        return result

    undo.callback(_parses.clear)
    undo.callback(patches.undo)
    for method in ("parse_known_args", "parse_known_intermixed_args"):
        patches.wrap(argparse.ArgumentParser, method, parse)


def script_settings() -> Iterator[Any]:
    """Yield the configs that the program holds, and then its parsed command line."""
    variables = list(program.variables())
    configs = program.configs_among(variables)
    choices: Choices = defaultdict(set)
    for _, value in variables:
        if issubclass(type(value), argparse.ArgumentParser):
            _add_parsers_choices(value, choices)
    for _, known in _parses:
        for name, allowed in known.items():
            choices[name] |= allowed
    if any(isinstance(config, argparse.Namespace) for config in configs):
        _add_written_choices(choices)
    for config in configs:
        is_parsed = isinstance(config, argparse.Namespace)
        yield with_choices(vars(config), choices) if is_parsed else config
    if _parses:
        yield with_choices({k: v for old, _ in reversed(_parses) for k, v in old.items()}, choices)
    yield from _click_parameters()
    yield _abseil_flags()
    yield _hydra_choices()


def _note_parse(parser: argparse.ArgumentParser, namespace: Any) -> None:
    if hasattr(namespace, "hydra_help"):  # Hydra's own switches.
        return
    choices: Choices = defaultdict(set)
    _add_parsers_choices(parser, choices)
    # A copy, since HfArgumentParser goes on to empty the namespace.
    _parses.appendleft((program.attributes_of(namespace), choices))


def _add_parsers_choices(parser: argparse.ArgumentParser, choices: Choices) -> None:
    actions = []
    with _ACTIONS.attempt():
        actions = parser._actions
    for action in actions:
        choices[action.dest] |= _texts_in(action.choices)
        for inner in action.choices.values() if isinstance(action.choices, dict) else ():
            if isinstance(inner, argparse.ArgumentParser):
                _add_parsers_choices(inner, choices)


def _add_written_choices(choices: Choices) -> None:
    """Add the choices that the user's files spell out, for parsers that no longer exist."""
    scopes = map(program.attributes_of, list(sys.modules.values()))
    own = (scope for scope in scopes if program.is_users_file(scope.get("__file__")))
    for scope in islice(own, _MOST_FILES):
        with suppress(OSError):
            status = os.stat(file := scope["__file__"])
            if file.endswith(".py") and status.st_size <= _LARGEST_FILE:
                for name, node in _choices_in(file, status.st_mtime_ns):
                    for part in ast.walk(node):
                        if isinstance(part, ast.Constant):
                            choices[name] |= _texts_in([part.value])
                        elif isinstance(part, ast.Name):
                            choices[name] |= _texts_in(scope.get(part.id))


@lru_cache(maxsize=_MOST_FILES)
def _choices_in(file: str, _modified: int) -> list[tuple[str, ast.expr]]:
    """Return the name of each argument of a file that has choices, with their expression."""
    source, found, calls = Path(file).read_bytes(), [], []
    if b"add_argument" in source:
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    commands = [x.args[0] for x in calls if getattr(x.func, "attr", "") == "add_parser" and x.args]
    for call in calls:
        method, keywords = getattr(call.func, "attr", ""), {k.arg: k.value for k in call.keywords}
        flags = [str(flag.value) for flag in call.args if isinstance(flag, ast.Constant)]
        # argparse takes the name from the first long flag.
        flag = next((flag for flag in flags if flag.startswith("--")), "".join(flags[:1]))
        name = str(getattr(keywords.get("dest"), "value", flag.lstrip("-").replace("-", "_")))
        if method == "add_argument" and "choices" in keywords:
            found.append((name, keywords["choices"]))
        elif method == "add_subparsers":
            found += [(name, command) for command in commands]
    return found


def _texts_in(collection: Any) -> set[str]:
    if not issubclass(type(collection), list | tuple | set | frozenset | dict | type({}.keys())):
        return set()
    return {member for member in collection if type(member) is str}


def _click_parameters() -> Iterator[dict[str, Any]]:
    """Yield the parameters of the running command, and then those of the groups around it."""
    for home in _CLICKS:
        current = getattr(sys.modules.get(home), "get_current_context", None)
        context = current(silent=True) if current else None
        while context is not None:
            command = context.command
            if str(getattr(command.callback, "__module__", "")).startswith("layerscope."):
                break
            shown = [each for each in command.params if not getattr(each, "hide_input", False)]
            yield with_choices(
                {each.name: context.params.get(each.name) for each in shown},
                {each.name: _choices_of(each) for each in shown},
            )
            context = context.parent


def _choices_of(parameter: Any) -> Any:
    # Recent versions of Typer have no `type`, and give an Enum.
    return getattr(getattr(parameter, "type", None), "choices", ())


def _hydra_choices() -> dict[str, Choice]:
    """Return the option that was picked from each of the program's config groups."""
    hydra = getattr(sys.modules.get("hydra.core.hydra_config"), "HydraConfig", None)
    if hydra is None or not hydra.initialized():
        return {}
    return {
        group.replace("/", "."): Choice(option)
        for group, option in without_resolvers(hydra.get().runtime.choices).items()
        if isinstance(option, str) and not group.startswith("hydra/")
    }


def _abseil_flags() -> dict[str, Any]:
    """Return the flags that the user's own files define."""
    flags = getattr(sys.modules.get("absl.flags"), "FLAGS", None)
    if flags is None or not flags.is_parsed():
        return {}
    own = [
        flag
        for home, defined in flags.flags_by_module_dict().items()
        # The script's flags are listed under its path.
        if program.is_users_file(getattr(sys.modules.get(home), "__file__", home))
        for flag in defined
    ]
    return with_choices(
        {flag.name: flag.value for flag in own},
        {flag.name: getattr(flag.parser, "enum_values", ()) for flag in own},
    )
