"""Reading and writing YAML configs, with tolerance for how people type and save them.

Unquoted scalars stay `Plain` text until their field is known, so `lr: 3e-4` becomes a number
while `name: 007` keeps its zeros.
"""

import os
import re
from pathlib import Path
from typing import Any

import charset_normalizer
import yaml

from rlplatform.core.errors import InputError, brief

MAX_BYTES = 256_000
MAX_DEPTH = 32
MAX_VALUES, MAX_CHARACTERS = 50_000, 1_000_000  # with aliases expanded

# UTF-16 and UTF-32 need their byte order mark. Latin-1 takes the bytes that Windows-1252 lacks.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_NULLS = ("", "~", "null", "Null", "NULL", "None")
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,99}")
_FLOAT = re.compile(r"[-+]?([0-9][0-9_]*(\.[0-9_]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


class Plain(str):
    """An unquoted scalar, not yet given a type."""

    def value(self) -> Any:
        """Return the value that the text stands for when no field gives it a type."""
        text = str(self)
        if text in _NULLS:
            return None
        if text.lower() in _TRUTHS:
            return _TRUTHS[text.lower()]
        if _INTEGER.fullmatch(text):
            return int(text.replace("_", ""))
        if _FLOAT.fullmatch(text):
            return float(text.replace("_", ""))
        if re.fullmatch(r"[-+]?\.(inf|nan)", text, re.IGNORECASE):
            return float(text.replace(".", ""))
        return text


def untyped(tree: Any) -> Any:
    """Give every scalar its natural type, and turn paths, tuples and arrays into JSON's types."""
    if isinstance(tree, dict):
        return {key: untyped(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [untyped(value) for value in tree]
    if isinstance(tree, Plain):
        return tree.value()
    if isinstance(tree, os.PathLike):
        return os.fspath(tree)
    return tree.tolist() if hasattr(tree, "tolist") else tree  # NumPy's numbers and arrays


def read_start(path: Path, size: int) -> bytes:
    """Read at most `size` bytes, so that a huge file can be refused without reading it all."""
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def read_file(path: Path) -> dict[str, Any]:
    data = read_start(path, MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(
            f"{path} is over {MAX_BYTES // 1000} kB, the limit for a config. "
            "Keep bulky data in a file of its own, and give its path."
        )
    tree = parse(_normalise_whitespace(decode(data)), str(path))
    if not isinstance(tree, dict):
        raise InputError(
            f"{path} holds no settings. Write `key: value` lines, such as `preset: tdmpc`."
        )
    return tree


def parse_override(argument: str) -> tuple[str, Any]:
    """Split `KEY=VALUE`. Lists, mappings and quoted text are YAML; the rest is taken whole."""
    key, equals, text = argument.partition("=")
    if not equals or not key.strip():
        raise InputError(
            f"{brief(argument)} is not a setting. Write KEY=VALUE with no spaces, as in seed=1."
        )
    key, text = key.strip(), text.strip()
    return key, parse(text, key) if text.startswith(("[", "{", '"', "'")) else Plain(text)


def parse(text: str, where: str) -> Any:
    try:
        _check_depth(text, where)
        documents = [
            node for node in yaml.compose_all(text, yaml.BaseLoader) if node and node.value
        ]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = f", line {mark.line + 1}" if mark else ""
        remedy = "Check the indentation, and quote text that has `:`, `#` or brackets."
        if "'\\t'" in str(error.problem):
            remedy = "YAML takes no tabs: use spaces."
        elif "escape" in str(error.problem) or "hexadecimal" in str(error.problem):
            remedy = "Put text that has backslashes in single quotes."
        raise InputError(f"{where}{line} is not valid YAML: {error.problem}. {remedy}") from None
    except yaml.YAMLError:
        raise InputError(f"{where} has control characters. Save it as plain UTF-8 text.") from None
    if len(documents) > 1:
        raise InputError(f"{where} holds several documents. Remove the `---` between them.")
    if not documents:
        return yaml.safe_load(text) if text.strip() in ("[]", "{}", "''", '""') else None
    return _TreeBuilder(where).build(documents[0], depth=0)


def dump(tree: dict[str, Any]) -> str:
    """Return YAML that `parse` reads back to the same values."""
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        quoted = Plain(text).value() != text or not text.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", text, style='"' if quoted else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def decode(data: bytes) -> str:
    """Turn a file's bytes into text, in the encodings that editors and spreadsheets save."""
    # With no sample and no `coding:` hints, the first encoding that fits wins. The library's
    # letter statistics would misread short files, such as a config with one accent.
    matches = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    return str(matches.best())


def _normalise_whitespace(text: str) -> str:
    # Editors leave blanks at the ends of lines, and web pages indent with no-break spaces.
    lines = re.split(r"\r\n|\r|\n", text.rstrip("\x1a"))
    text = "\n".join(line.rstrip(" \t\xa0") for line in lines) + "\n"
    text = re.sub(r"(?m)^[ \xa0]+|(?<=:)\xa0", lambda match: " " * len(match[0]), text)
    if re.search(r"^ +[^ #]", text, re.MULTILINE):
        return text  # Where spaces indent too, a tab's width is unknown, so YAML refuses it.
    return re.sub(r"^\t+", lambda match: "  " * len(match[0]), text, flags=re.MULTILINE)


def _check_depth(text: str, where: str) -> None:
    """Refuse deep nesting before the composer, which recurses, meets it."""
    depth = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise InputError(f"{where} nests more than {MAX_DEPTH} levels deep. Flatten it.")


class _TreeBuilder:
    def __init__(self, where: str) -> None:
        self.where = where
        self.count = self.characters = 0

    def build(self, node: yaml.Node, depth: int) -> Any:
        self.count += 1
        if depth > MAX_DEPTH or self.count > MAX_VALUES:
            raise self.error(
                node,
                f"expands to more than {MAX_VALUES} values or {MAX_DEPTH} levels. "
                "Use fewer values and aliases",
            )
        if node.tag.rpartition(":")[2] not in ("str", "seq", "map", "int", "float", "bool", "null"):
            raise self.error(node, f"has the tag {node.tag}. Configs hold plain values: remove it")
        if isinstance(node, yaml.ScalarNode):
            self.count_text(node)
            return Plain(node.value) if node.style is None else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        return self.mapping(node, depth)

    def mapping(self, node: yaml.Node, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, child in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self.error(key, "has a key that is not a name. Write `key: value`")
            self.count_text(key)
            if key.value in own:
                raise self.error(key, f"sets {brief(key.value)} a second time. Keep one of the two")
            value = self.build(child, depth + 1)
            if key.value != "<<":
                own[key.value] = value
                continue
            for base in value if isinstance(value, list) else [value]:
                if not isinstance(base, dict):
                    raise self.error(key, "merges something that is not a mapping. Remove `<<`")
                inherited = base | inherited
        return inherited | own

    def count_text(self, node: yaml.ScalarNode) -> None:
        self.characters += len(node.value)
        if self.characters > MAX_CHARACTERS:
            raise self.error(
                node,
                f"is repeated until the text has over {MAX_CHARACTERS} characters, the limit. "
                "Use fewer aliases, or keep bulky data in a file of its own",
            )

    def error(self, node: yaml.Node, problem: str) -> InputError:
        return InputError(f"{self.where}, line {node.start_mark.line + 1} {problem}.")
