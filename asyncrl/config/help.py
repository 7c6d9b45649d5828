"""Every setting with its default and meaning, for `--help` and the config reference."""

import ast
import inspect
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

import msgspec

from asyncrl.config.algorithms import ALGORITHMS, AlgorithmSettings
from asyncrl.config.schema import Config
from asyncrl.config.section import Section, is_section, settings
from asyncrl.config.values import EnvName, allowed_values

SECTIONS: list[type[Section]] = [field.type for field in settings(Config) if is_section(field.type)]


class Described(msgspec.Struct):
    name: str
    default: str
    accepts: str
    meaning: str


def reference() -> Iterator[tuple[type[Section], list[Described]]]:
    yield Config, _described(Config)
    for section in SECTIONS:
        yield section, _of_algorithms() if section is AlgorithmSettings else _described(section)


def _described(section: type[Section]) -> list[Described]:
    docs = _field_docs(section)
    return [
        Described(
            field.name,
            _default(section, field),
            "an env" if field.type in (EnvName, EnvName | None) else allowed_values(field.type),
            docs[field.name],
        )
        for field in settings(section)
        if not is_section(field.type)
    ]


def _of_algorithms() -> list[Described]:
    """Each setting once, with the algorithms that have it, and their defaults where those differ."""
    variants: defaultdict[str, dict[str, Described]] = defaultdict(dict)
    for algorithm, section in ALGORITHMS.items():
        for setting in _described(section):
            variants[setting.name][algorithm] = setting
    merged = []
    for name, by_algorithm in variants.items():
        first, users = next(iter(by_algorithm.values())), defaultdict(list)
        for algorithm, setting in by_algorithm.items():
            users[setting.default].append(algorithm)
        if len(users) > 1 and name != "name":
            first.default = "; ".join(f"{default} for {', '.join(names)}" for default, names in users.items())
        if len(by_algorithm) < len(ALGORITHMS):
            first.meaning = f"({', '.join(by_algorithm)}) {first.meaning}"
        merged.append(first)
    return merged


def _default(section: type[Section], field: msgspec.structs.FieldInfo) -> str:
    usual = getattr(section, "usual", {}).get(field.name, (field.default,) * 2)
    unset = None, msgspec.NODEFAULT, ()
    plain, images = ("" if value in unset else msgspec.json.encode(value).decode() for value in usual)
    return plain if plain == images else f"{plain} ({images} with images)"


def _field_docs(section: type) -> dict[str, str]:
    """The docstring under each field of a Struct, on one line."""
    docs = {}
    for table in (base for base in reversed(section.__mro__) if base.__module__.startswith("asyncrl.")):
        definition = ast.parse(inspect.getsource(table)).body[0]
        assert isinstance(definition, ast.ClassDef)
        for pair in pairwise(definition.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    docs[name] = " ".join(text.split())
    return docs
