"""Reads and checks configuration: the options of ``watch``, runner params and ParamLake configs.

A config passes through three stages, which are the three parts of this file:

1. ``read_config`` parses a YAML file, and leaves every value as text.
2. The field types (``Count``, ``Bytes`` and so on) convert that text, each in its own way. A value
   that has no declared type goes through ``guess_value``.
3. ``validate`` checks the values against a pydantic model, and words its errors for the user.
"""

import math
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar, get_args

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    Field,
    TypeAdapter,
    ValidationError,
)

from layerscope._errors import (
    FormatError,
    NotFoundError,
    StorageError,
    UnsupportedError,
    UsageError,
    did_you_mean,
)

_Schema = TypeVar("_Schema", bound=BaseModel)
_Word = TypeVar("_Word")

# 1. Reading YAML


class SizeLimits(NamedTuple):
    """The most that a YAML file may hold."""

    megabytes: int = 1
    values: int = 20_000
    levels: int = 20


_USUAL_LIMITS = SizeLimits()
YAML_TAG = "tag:yaml.org,2002:"
# Text copied from a web page has Unicode spaces where YAML needs plain ones, and zero-width marks.
_SPACES = "\u00a0\u2000-\u200a\u202f\u205f\u3000"
_INVISIBLE = "\u200b\u200e\u200f\u2060\ufeff"
_WHITESPACE = re.compile(f"[ {_SPACES}{_INVISIBLE}]+")
_KEPT_TYPES = (f"{YAML_TAG}null", f"{YAML_TAG}merge")


class TaggedText(str):
    """Text that a file marks as such with ``!!str``, so that nothing is guessed from it."""


class _TextLoader(yaml.SafeLoader):
    """A YAML loader that leaves values as text, and refuses a key that is given twice.

    Each option then converts its own value. YAML 1.1's guesses are wrong too often: 1e-3 is text,
    010 is 8, and the layer name 1.10 is 1.1.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_TYPES]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_node(self, parent: Any, index: Any) -> Any:
        # Only the event tells a tag that was written from one that was inferred.
        written = getattr(self.peek_event(), "tag", None)  # type: ignore[no-untyped-call]
        node: Any = super().compose_node(parent, index)
        if written in (f"{YAML_TAG}str", f"{YAML_TAG}seq"):
            node.tag = f"written:{written}"
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if node.tag == f"written:{YAML_TAG}str":
            return TaggedText(self.construct_scalar(node))
        if node.tag == f"written:{YAML_TAG}seq":
            return tuple(self.construct_sequence(node, deep=True))
        return super().construct_object(node, deep)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if (key.tag, key.value) in seen:
                    problem = f"{key.value!r:.60} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add((key.tag, key.value))
        return super().construct_mapping(node, deep)


def given_options(config: object) -> Mapping[str, Any]:
    """Return the unchecked options of a ``config`` argument: a dict, a YAML file or None."""
    if isinstance(config, str | os.PathLike):
        return read_config(config)
    if not isinstance(config, Mapping | None):
        raise UnsupportedError(
            f"config must be a dict or the path of a YAML file, not {type(config).__name__}."
        )
    return config or {}


def read_config(
    path: str | os.PathLike[str], keep_empty: bool = False, limits: SizeLimits = _USUAL_LIMITS
) -> dict[str, Any]:
    """Return the mapping in a YAML file, with every value as text.

    A key without a value is dropped, so that its default applies. With ``keep_empty`` it is None.
    """
    name = os.path.expanduser(os.fspath(path))
    document = parse_yaml(_read_bytes(name, limits.megabytes), name, limits)
    if not isinstance(document, dict | None):
        raise FormatError(
            f"The config {name} must hold one option a line, as in 'every: 10', "
            "with a space after the colon."
        )
    return (document or {}) if keep_empty else _without_empty(document or {})


def parse_yaml(data: bytes | str, name: str, limits: SizeLimits = _USUAL_LIMITS) -> Any:
    """Return a YAML document with every value as text. Errors call the document ``name``."""
    try:
        # PyYAML's reader tells UTF-8 from UTF-16 by the byte order mark.
        content = yaml.reader.Reader(data).prefix(len(data)).rstrip("\0")
        content = _WHITESPACE.sub(_plain_spaces, content)
        _check_size(content, name, limits)
        return yaml.load(content, _TextLoader)
    except FormatError:
        raise
    # The last three come from values that do not fit an explicit tag, as in `!!int x`.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        reason = _explain_yaml_error(error)
        raise FormatError(f"The config {name} is not valid YAML: {reason}") from None


def escape_odd_spaces(document: str) -> str:
    """Return YAML with escapes for the characters that `parse_yaml` would take for plain spaces.

    They must all be within double quotes.
    """
    return re.sub(f"[{_SPACES}{_INVISIBLE}]", lambda odd: f"\\u{ord(odd[0]):04x}", document)


def _read_bytes(name: str, megabytes: int) -> bytes:
    try:
        with open(name, "rb") as file:
            content = file.read(megabytes * 10**6 + 1)
    except (FileNotFoundError, ValueError):
        raise NotFoundError(f"There is no config file {name!r:.200}. Check the path.") from None
    except OSError as error:
        raise StorageError(
            f"Cannot read the config {name!r:.200}: {error.strerror}. Give the path of a YAML file."
        ) from None
    if len(content) > megabytes * 10**6:
        raise FormatError(
            f"The config {name} is over the limit of {megabytes} MB. Is it the right file?"
        )
    return content


def _plain_spaces(run: re.Match[str]) -> str:
    """Return a run of whitespace as plain spaces, if it is next to YAML's punctuation.

    Elsewhere it stays as it is, since such a character may be meant inside a path or a name.
    """
    before = run.string[max(run.start() - 1, 0) : run.start()]
    after = run.string[run.end() : run.end() + 1]
    if before in "\r\n:,-[{" or after in "\r\n:,#]}":
        return re.sub(f"[{_SPACES}]", " ", re.sub(f"[{_INVISIBLE}]", "", run[0]))
    return run[0]


def _check_size(content: str, name: str, limits: SizeLimits) -> None:
    """Refuse a document that would be huge or very deep once its aliases were expanded.

    This counts the parser's events, and so expands nothing itself.
    """
    total = 0
    sizes: dict[str | None, int] = {}
    begun: list[tuple[str | None, int]] = []
    for event in yaml.parse(content, _TextLoader):
        if isinstance(event, yaml.AliasEvent):
            inside_itself = any(anchor == event.anchor for anchor, _ in begun)
            total += limits.values if inside_itself else sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // 100
            total += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            begun.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = begun.pop()
            sizes[anchor] = total - before
        if total > limits.values or len(begun) > limits.levels:
            raise FormatError(
                f"The config {name} expands to over {limits.values:,} values or {limits.levels} "
                "levels. Shorten it, or write its aliases out."
            )


def _without_empty(options: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_empty(value) if isinstance(value, dict) else value
        for key, value in options.items()
        if value is not None
    }


def _explain_yaml_error(error: Exception) -> str:
    """Return where and why parsing failed, with a hint for the commonest slips."""
    if isinstance(error, yaml.reader.ReaderError):
        return f"it has an unreadable character at position {error.position}. Save it as UTF-8."
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f"{error!s:.200}."
    description = f"{error.context} {error.problem}"
    hint = ""
    if "alias" in description:
        hint = " Put quotes around a pattern that begins with *."
    elif "\\t" in description:
        hint = " Indent with spaces, not tabs."
    elif "'`'" in description:
        hint = " Remove the lines of backticks that were copied with it."
    return f"line {error.problem_mark.line + 1}: {error.problem!s:.200}.{hint}"


# 2. Converting text to values

# Full-width ASCII to plain ASCII. Not NFKC, which would read 10² as 102.
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_SPACED_THOUSANDS = re.compile(r"\d{1,3}(?: \d{3})+(?!\d)")
# What `guess_value` takes for a number. "007" and "2024_01" are more likely to be names.
_DIGITS = r"(?:0|[1-9][0-9]{0,30}|[1-9][0-9]{0,2}(?:_[0-9]{3}){1,9})"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}(?:[eE]\+?(?:0?[0-9]|1[0-7]))?")
_DECIMAL = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{{1,3}})?")
_CONSTANTS = {
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
    ".inf": math.inf,
    "-.inf": -math.inf,
    ".nan": math.nan,
}


def guess_value(text: str) -> bool | int | float | str:
    """Return the number or boolean that a text clearly spells, or else the text.

    This is for values without a declared type, so it is stricter than the field types below.
    """
    word = text.strip()
    if _INTEGER.fullmatch(word):
        return int(Decimal(word))
    if _DECIMAL.fullmatch(word) and math.isfinite(number := float(word)):
        return number
    return _CONSTANTS.get(word.lower(), text)


def _plain_text(value: object) -> object:
    """Return text without invisible marks, full-width characters and spaces between thousands.

    Web pages and word processors add these. A value that is not text is returned as it is.
    """
    if not isinstance(value, str):
        return value
    visible = "".join(c for c in value if unicodedata.category(c) != "Cf")
    text = " ".join(visible.translate(_FULL_WIDTH).split())
    digits = _SPACED_THOUSANDS.match(text)
    return digits[0].replace(" ", "") + text[digits.end() :] if digits else text


def one_of(noun: str, choices: Iterable[str]) -> AfterValidator:
    """Return a validator that accepts one of the choices in any case, and suggests the closest."""
    known = list(choices)

    def check(word: str) -> str:
        word = str(_plain_text(word))
        if word.lower() not in known:
            hint = did_you_mean(word[:80], known) or f" Choose from {', '.join(known)}."
            raise ValueError(f"there is no such {noun}.{hint}")
        return word.lower()

    return AfterValidator(check)


def shorthand_for(key: str) -> BeforeValidator:
    """Return a validator that lets a bare word stand for the section ``{key: word}``."""

    def expand(value: object) -> object:
        if not isinstance(value, str | Mapping | BaseModel):
            raise ValueError(f"it should be the name of the {key}, or a dict of options")
        return {key: value} if isinstance(value, str) else value

    return BeforeValidator(expand)


def _as_tuple(value: object) -> object:
    if isinstance(value, str | type):
        return (value,)
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, Mapping) else value


def _as_words(value: object) -> object:
    value = _plain_text(value)
    return tuple(value.replace(",", " ").split()) if isinstance(value, str) else _as_tuple(value)


def _class_name(value: object) -> object:
    return value.__name__ if isinstance(value, type) else value


def _not_a_bool(value: object) -> object:
    """Refuse True and False, which pydantic would accept as 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return _plain_text(value)


def _whole_number(value: object) -> object:
    """Convert text such as ``1e3`` or ``10_000`` to an int. Pydantic judges anything else."""
    value = _plain_text(value)
    if isinstance(value, str):
        try:
            number = Decimal(value)
        except InvalidOperation:
            return value
        if number.is_finite() and number.adjusted() < 19 and number == int(number):
            return int(number)
    return _not_a_bool(value)


def _byte_count(value: object) -> object:
    """Convert a size such as ``500 MB`` or ``2 GiB`` to a number of bytes."""
    value = _whole_number(value)
    if not isinstance(value, str):
        return value
    try:
        if re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([kmgt]i?)?b", value, re.IGNORECASE):
            return int(TypeAdapter(ByteSize).validate_python(value))
    except (ValidationError, OverflowError):
        pass
    raise ValueError("it should be a number of bytes, or a size such as '500 MB' or '2 GiB'")


def _as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


# Field types for pydantic models. Each accepts a Python value, or the text that a file holds.
Whole = Annotated[int, Field(ge=0, lt=2**62), BeforeValidator(_whole_number)]
Count = Annotated[int, Field(ge=1, lt=2**62), BeforeValidator(_whole_number)]
Bytes = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_byte_count)]
BytesOrZero = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_byte_count)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_a_bool)]
PathText = Annotated[str, BeforeValidator(_as_text)]
Patterns = Annotated[tuple[str, ...], BeforeValidator(_as_tuple)]
# A list, or one text with commas or spaces between its words, as in "weight, grad".
Words = Annotated[tuple[_Word, ...], BeforeValidator(_as_words)]
Types = Words[Annotated[str, BeforeValidator(_class_name)]]


# 3. Validating, and explaining errors


def validate(
    schema: type[_Schema],
    values: Mapping[str, Any],
    *,
    config: object = None,
    keywords: Collection[str] = (),
    prefix: str = "",
    secrets: Collection[str] = (),
) -> _Schema:
    """Return the values as an instance of a pydantic model, or raise a ``UsageError``.

    Args:
        schema: The pydantic model.
        values: The options, by name.
        config: Where the values came from. If it is a path, errors name that file.
        keywords: The options that were given in code, and so are not blamed on the file.
        prefix: What errors put before an option's name, such as ``"runconfig."``.
        secrets: The options whose values errors must not repeat.
    """
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        sentences = []
        for problem in error.errors()[:5]:
            option, sentence = next(iter(problem["loc"]), None), ""
            if isinstance(config, str | os.PathLike) and option not in (None, *keywords):
                sentence = f"In the config {os.fspath(config)}: "
            sentences.append(sentence + _explain(problem, schema, prefix, option in secrets))
        raise UsageError(" ".join(dict.fromkeys(sentences))) from None


def _explain(
    problem: Mapping[str, Any], schema: type[BaseModel], prefix: str, is_secret: bool
) -> str:
    """Return a sentence for one entry of pydantic's ``ValidationError.errors()``."""
    if problem["type"] in ("extra_forbidden", "invalid_key") and not is_secret:
        *sections, key = path = [str(part)[:80] for part in problem["loc"]]
        for section in sections:
            schema = _model_in(schema.model_fields[section].annotation) or schema
        known = schema.model_fields
        hint = did_you_mean(key, known) or f" The options are {', '.join(known)}."
        return f"There is no option {prefix + '.'.join(path)!r}.{hint}"
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    reason = reason.partition(", unable to")[0]
    if problem["type"] == "model_type":
        reason = "it should be a section with options of its own"
    ending = "" if reason.endswith((".", "?")) else "."
    name = ".".join(part[:80] for part in problem["loc"] if isinstance(part, str))
    if not name:  # A check of several options together, whose message begins with one's name.
        return f"The option {reason}{ending}"
    value = "that" if is_secret else f"{problem['input']!r:.80}"
    return f"The option {prefix}{name} cannot be {value}: {reason}{ending}"


def _model_in(annotation: Any) -> type[BaseModel] | None:
    """Return the pydantic model inside an annotation such as ``Annotated[Model, ...] | None``."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
