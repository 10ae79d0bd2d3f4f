"""From a schema as zod or pydantic writes it, to one that llguidance can enforce.

The result never allows more than the schema does, unless it may pass over keywords. It can allow
less: an object has only the properties that it lists, a number stays within 2^53, and an option
that cannot be enforced is not taken.
"""

import json
import re
from functools import lru_cache
from typing import Any, Literal

from localspec.engine.sampling.grammar import objection_to
from localspec.pipeline.schemas.closing import closed, parts_of, shared_names
from localspec.pipeline.schemas.lark import json_rule
from localspec.pipeline.schemas.reading import Schema, choices_of, resolved, target_of

MAX_PROPERTIES = 2000  # of one object. The time to compile grows with their square.
_LARGEST = 2**53 - 1
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_SIMPLE = ("type", "enum", "const", "multipleOf", "minLength", "maxLength", "minItems", "maxItems")
# These cannot be enforced, but they constrain nothing while they have one of these values.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    **dict.fromkeys(("then", "else", "unevaluatedItems", "unevaluatedProperties"), (True, {})),
    **dict.fromkeys(("contains", "$dynamicRef", "$recursiveRef"), ()),
    **dict.fromkeys(("not", "uniqueItems"), (False,)),
}
_LOOKAROUND = r"\(\?<?[=!]((?:[^()\\]|\\.)*)\)"

_Node = dict[str, Any] | bool
_Shared = frozenset[str] | Literal["all"] | None
"""For a part of a value's description, this says which properties other parts describe too."""


class UnenforceableError(Exception):
    def __init__(self, keyword: str, reason: str = "") -> None:
        super().__init__(f"`{keyword}` ({reason})" if reason else f"`{keyword}`")


def enforceable(schema: Schema, *, strict: bool, may_repeat: bool = False) -> dict[str, Any]:
    """Unless it is `strict`, what cannot be enforced is passed over.

    `may_repeat` says that the caller will take repeats out of arrays that must have none.
    """
    translator = _Translator(schema, strict, may_repeat)
    if not isinstance(top := translator.node(dict(schema)), dict):
        raise UnenforceableError("not", "it allows nothing")
    definitions = translator.definitions()
    return top | ({"$defs": definitions} if definitions else {})


class _Translator:
    def __init__(self, root: Schema, strict: bool, may_repeat: bool) -> None:
        self._root, self._strict, self._may_repeat = root, strict, may_repeat
        self._references: list[tuple[str, _Shared]] = []

    def definitions(self) -> dict[str, _Node]:
        """A definition may refer to others, which then join the list."""
        nodes = (self.node(target_of(it, self._root), shared) for it, shared in self._references)
        return {str(number): node for number, node in enumerate(nodes)}

    def node(self, schema: object, shared: _Shared = None) -> _Node:
        if not isinstance(schema, dict):
            return schema is not False and {}
        if schema.get("not") in (True, {}):
            return False
        kept: dict[str, Any] = {}
        parts = parts_of(schema, self._root) if shared is None else []
        shared = shared_names(parts) if len(parts) > 1 else shared
        for keyword, value in schema.items():
            try:
                more = self._keyword(keyword, value, schema, shared)
            except UnenforceableError:
                if self._strict:
                    raise
            else:
                both = kept.get("allOf", []) + more.get("allOf", [])
                kept |= more | ({"allOf": both} if both else {})
        if "propertyNames" in kept:
            kept = _with_names(kept.pop("propertyNames"), kept)
        kept = closed(kept, parts)
        return {"anyOf": [kept, {"type": "null"}]} if schema.get("nullable") is True else kept

    def _keyword(self, keyword: str, value: Any, schema: Schema, shared: _Shared) -> dict[str, Any]:
        """Return the keywords that stand for this one. An annotation needs none."""

        def member(name: str, each: object) -> _Node:
            return self.node(each, "all" if shared == "all" or name in (shared or ()) else None)

        match keyword, value:
            case "$ref", _:
                return {keyword: self._reference(value, shared)}
            case "properties", dict() if len(value) > MAX_PROPERTIES:
                raise UnenforceableError(keyword, f"an object may have {MAX_PROPERTIES:,}")
            case "patternProperties", dict() if not all(_accepts("pattern", key) for key in value):
                raise UnenforceableError(keyword)
            case (("properties" | "patternProperties"), dict()):
                return {keyword: {key: member(key, each) for key, each in value.items()}}
            case "required", list():
                return {keyword: [name for name in value if isinstance(name, str)]}
            case (("items" | "prefixItems"), list()):
                return {"prefixItems": [self.node(each) for each in value]}
            case "additionalItems", _ if isinstance(schema.get("items"), list):
                return {"items": self.node(value)}
            case (("items" | "additionalProperties"), _):
                return {keyword: member("", value)}
            case "allOf", [_, *_]:
                return {keyword: [self.node(each, shared) for each in value]}
            case (("anyOf" | "oneOf"), [_, *_]):
                return {"anyOf": self._options(value, shared)}
            case "propertyNames", _:
                names = self._names(resolved(value, self._root))
                return {} if names is None else {keyword: names}
            case "pattern", str():
                return _pattern(value, has_format=_accepts("format", schema.get("format")))
            case "format", _:  # One that is unknown is an annotation.
                return {keyword: value} if _accepts(keyword, value) else {}
            case "uniqueItems", True if self._may_repeat and schema.get("minItems", 0) in (0, 1):
                return {}
            case (("minProperties" | "maxProperties"), _):
                return _property_count(keyword, value, schema)
            case _, int() | float() if keyword in _BOUNDS and not isinstance(value, bool):
                return {keyword: max(-_LARGEST, min(value, _LARGEST))}
        if keyword in _SIMPLE and _accepts(keyword, value):
            return {keyword: value}
        if keyword in (*_SIMPLE, *_BOUNDS) and value not in (None, False):  # It is malformed.
            raise UnenforceableError(keyword, _objection(keyword, value))
        if keyword in _NEUTRAL and value not in _NEUTRAL[keyword]:
            raise UnenforceableError(keyword)
        return {}

    def _reference(self, reference: Any, shared: _Shared) -> str:
        if target_of(reference, self._root) is None:
            raise UnenforceableError("$ref", f"{reference!s:.80} is not in the schema")
        if (reference, shared) not in self._references:
            self._references.append((reference, shared))
        return f"#/$defs/{self._references.index((reference, shared))}"

    def _options(self, options: list[object], shared: _Shared) -> list[_Node]:
        kept, failures = list[_Node](), list[UnenforceableError]()
        for option in options:
            try:
                kept.append(self.node(option, shared))
            except UnenforceableError as failure:
                failures.append(failure)
        kept = [option for option in kept if option is not False]
        if failures and all(option == {"type": "null"} for option in kept):
            raise failures[0]
        return kept or [False]

    def _names(self, names: Schema) -> list[str] | str | None:
        """Return the names that may be used, as a list or a regular expression. None allows any."""
        node = self.node(dict(names))
        if not isinstance(node, dict):
            return []
        if choices := choices_of(node):
            return list(map(str, choices))
        lengths = node.keys() & {"minLength", "maxLength"}
        if "allOf" in node or "anyOf" in node or ("pattern" in node and lengths):
            raise UnenforceableError("propertyNames")
        if lengths:
            return f"^.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}}$"
        if "pattern" in node or "format" not in node:
            return node.get("pattern")
        if node["format"] == "uuid":
            return "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
        raise UnenforceableError("propertyNames")


def _with_names(names: list[str] | str, schema: dict[str, Any]) -> dict[str, Any]:
    others, closed = schema.get("additionalProperties", {}), {"additionalProperties": False}
    if isinstance(names, list):
        listed = schema.get("properties", {})
        return schema | closed | {"properties": {name: listed.get(name, others) for name in names}}
    return {"patternProperties": {names: others}} | schema | closed


def _pattern(pattern: str, *, has_format: bool) -> dict[str, Any]:
    """A lookahead at the start is a second pattern. zod's others only restate a known format."""
    parts, rest = list[str](), pattern
    while rest.startswith("^(?=") and (found := re.match(rf"\^{_LOOKAROUND}", rest)):
        parts, rest = [*parts, f"^(?:{found[1]})"], "^" + rest[found.end() :]
    parts.append(re.sub(_LOOKAROUND, "", rest) if has_format else rest)
    if _accepts("pattern", pattern):
        return {"pattern": pattern}
    if all(_accepts("pattern", part) for part in parts):
        return {"allOf": [{"pattern": part} for part in parts]}
    raise UnenforceableError(
        "pattern", "it is malformed, or looks ahead, behind or at a word's end"
    )


def _property_count(keyword: str, count: object, schema: Schema) -> dict[str, Any]:
    """llguidance counts properties only in some objects."""
    listed = schema.get("properties")
    outline = {"type": "object", "required": schema.get("required", []), keyword: count}
    outline["properties"] = dict.fromkeys(listed if isinstance(listed, dict) else (), True)
    if (keyword, count) == ("minProperties", 0):
        return {}
    if reason := _objection_to(json.dumps(outline)):
        raise UnenforceableError(keyword, reason)
    return {keyword: count}


def _accepts(keyword: str, value: object) -> bool:
    return not _objection(keyword, value)


def _objection(keyword: str, value: object) -> str:
    kind = {"type": "string"} if keyword in ("pattern", "format") else {}
    return _objection_to(json.dumps(kind | {keyword: value}))


@lru_cache(maxsize=1024)
def _objection_to(schema: str) -> str:
    return objection_to(f"start: {json_rule(json.loads(schema))}")
