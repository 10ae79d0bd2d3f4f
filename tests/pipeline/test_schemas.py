"""Schemas as pydantic and zod write them, as tools and as formats."""

import datetime
import decimal
import ipaddress
import json
import pathlib
import uuid
from typing import Annotated, Literal

import pydantic
import pytest

from localspec.errors import GrammarError
from localspec.pipeline.schemas.enforceable import MAX_PROPERTIES
from localspec.pipeline.tools.tool import Tool
from testkit.replies import ONE_OF_EACH, chat_templates, obeys, prompt_of, read, request_of


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    kittens: list["Cat"] = []


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    bark: Literal[1, 2] = 1


def holding(kind):
    return pydantic.create_model("Holder", v=kind).model_json_schema()


def text(pattern, format_):
    return {"type": "string", "pattern": pattern, "format": format_}


def record(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}}


# Each schema is of an object with the key `v`, and has a value that fits and one that does not.
PYDANTIC = [
    (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"kind": "dog"}, {"kind": "x"}),
    (Cat | None, {"kind": "cat", "kittens": [{"kind": "cat"}]}, {}),
    (tuple[int, str], [1, "a"], ["a", 1]),
    (dict[Literal["a", "b"], int], {"b": 1}, {"c": 1}),
    (dict[uuid.UUID, int], {str(uuid.UUID(int=7)): 1}, {"c": 1}),
    (decimal.Decimal, 1.5, True),
    (datetime.timedelta, "P3D", "soon"),
    (pathlib.Path, "a/b", 1),
    (pydantic.SecretStr, "x", 1),
    (pydantic.UUID4, str(uuid.UUID(int=7, version=4)), 1),
    (ipaddress.IPv4Network, "10.0.0.0/8", 1),
    (bytes, "x", 1),
    (Annotated[int, pydantic.Field(gt=0, multiple_of=5)], 10, 7),
]
ZOD = [
    (text(r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.[a-z]{2,}$", "email"), "a.b@c.de", ".a@c.de"),
    (text(r"^(?=.*[0-9])[a-z0-9]+$", "custom"), "a1", "ab"),
    (text("^[0-9a-f]*$", "hex"), "0f", "g"),
    (record({"type": "string"}), {"any": 1}, {"any": "x"}),
    (record({"type": "string", "minLength": 2}), {"ab": 1}, {"a": 1}),
    ({"anyOf": [{"not": {}}, {"type": "boolean"}]}, True, 1),
    ({"type": "array", "items": [{"type": "null"}], "additionalItems": False}, [None], [None, 1]),
    ({"type": "array", "uniqueItems": False, "items": {"type": "integer"}}, [1, 1], ["a"]),
    ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, 2.5, "a"),
    ({"type": "array", "items": {"$ref": "#"}}, [{"v": []}], [1]),
    ({"type": "string", "nullable": True}, None, 1),
]
CASES = [(holding(kind), *values) for kind, *values in PYDANTIC] + [
    ({"type": "object", "properties": {"v": each}, "required": ["v"]}, *values)
    for each, *values in ZOD
]
IMPOSSIBLE = {"type": "integer", "minimum": 2, "maximum": 1}
LOOKAHEAD = {
    "properties": {"to": {"type": "string", "pattern": "^(?!x)"}, "n": {"type": "integer"}}
}


def hermes(arguments):
    return f'<tool_call>\n{{"name": "f", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


@pytest.mark.parametrize(("schema", "right", "wrong"), CASES)
def test_it_is_enforced_as_a_format_and_as_a_tool(open_template, vocabulary, schema, right, wrong):
    processor = open_template("none")
    for asked, write in (
        ({"schema": schema}, json.dumps),
        ({"tools": [Tool("f", "", schema)]}, hermes),
        ({"tools": [Tool("f", "", schema, strict=True)], "must_call": True}, hermes),
    ):
        request = request_of(processor, **asked)
        assert obeys(request, vocabulary, write({"v": right}))
        assert not obeys(request, vocabulary, write({"v": wrong}))


@pytest.mark.parametrize("name", chat_templates())
def test_no_template_fails_on_them(open_template, name):
    odd = [
        {"enum": [1, None], "default": None},
        {"oneOf": [{}], "default": 1},
        True,
        {"type": "array"},
    ]
    schemas = [schema for schema, _, _ in CASES] + [{"properties": {"v": each}} for each in odd]
    tools = [Tool(f"tool_{n}", f"Number {n}.", schema) for n, schema in enumerate(schemas)]
    text = prompt_of(open_template(name), tools=tools).text
    assert all(tool.description in text for tool in tools)


@pytest.mark.parametrize("name", ONE_OF_EACH.values())
def test_every_format_has_a_grammar_for_them(open_template, name):
    tools = [Tool(f"tool_{n}", "", schema, strict=True) for n, (schema, _, _) in enumerate(CASES)]
    assert request_of(open_template(name), tools=tools, must_call=True).grammar


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (LOOKAHEAD, "`pattern`"),
        ({"properties": {"a": {"not": {"const": 1}}}}, "`not`"),
        ({"properties": {"a": {"$ref": "#/lost"}}}, "#/lost"),
        ({"properties": {"a": {"type": "thing"}}}, "`type`"),
        ({"properties": {"a": {"uniqueItems": True, "minItems": 2}}}, "`uniqueItems`"),
        ({"properties": {f"p{n}": {} for n in range(MAX_PROPERTIES + 1)}}, "`properties`"),
        ({"properties": {"a": IMPOSSIBLE}, "required": ["a"]}, "property 'a'"),
    ],
)
def test_only_what_is_strict_is_refused_and_by_name(open_template, schema, keyword):
    processor, schema = open_template("none"), schema | {"type": "object"}
    with pytest.raises(GrammarError, match=f"the tool mail .*{keyword}"):
        request_of(processor, tools=[Tool("clock"), Tool("mail", "", schema, strict=True)])
    with pytest.raises(GrammarError, match=f"format .*{keyword}"):
        request_of(processor, schema=schema)
    assert request_of(processor, tools=[Tool("mail", "", schema)], must_call=True).grammar


def test_the_rest_of_a_schema_holds_when_a_keyword_is_passed_over(open_template, vocabulary):
    request = request_of(open_template("none"), tools=[Tool("f", "", LOOKAHEAD)])
    assert obeys(request, vocabulary, hermes({"to": "x", "n": 1}))
    assert not obeys(request, vocabulary, hermes({"to": "x", "n": "1"}))


def test_a_set_has_no_repeats(open_template):
    request = request_of(open_template("none"), schema=holding(dict[str, tuple[set[int], ...]]))
    _, answer, _ = read(request, *'{"v": {"a": [[1, 2, 1], [1, 2]]}}')
    assert answer == '{"v": {"a": [[1, 2], [1, 2]]}}'


def test_repeats_go_also_where_a_reference_has_the_keyword_beside_it(open_template):
    numbers = {"type": "array", "items": {"type": "integer"}}
    schema = {"$ref": "#/$defs/numbers", "uniqueItems": True, "$defs": {"numbers": numbers}}
    assert read(request_of(open_template("none"), schema=schema), "[1, 2, 1]")[1] == "[1, 2]"


A, B = ({"properties": {name: {"type": "integer"}}, "required": [name]} for name in "ab")
AB, OBJECT = {"a": 1, "b": 2}, {"type": "object"}


@pytest.mark.parametrize(
    ("schema", "fits", "is_open"),
    [
        (Dog.model_json_schema(), {"kind": "dog", "bark": 2}, False),
        (holding(list[Cat | Dog]), {"v": [{"kind": "cat", "kittens": [{"kind": "cat"}]}]}, False),
        ({"allOf": [A, B]}, AB, False),
        ({"$defs": {"A": A}, "$ref": "#/$defs/A", **B}, AB, False),
        (A | {"oneOf": [B, {"required": ["c"]}]}, AB, False),
        (A | {"required": ["a", "b"]}, AB, False),
        (A | {"additionalProperties": True}, {"a": 1}, True),
        (A | {"additionalProperties": {"type": "integer"}}, {"a": 1}, True),
        (A | {"patternProperties": {"^z": {}}}, {"a": 1}, True),
        ({"allOf": [{"properties": {"v": it}} for it in (A, B)]}, {"v": AB}, True),
        (OBJECT, AB, True),
    ],
)
def test_an_object_that_lists_properties_takes_no_others_unless_it_says_so(
    open_template, vocabulary, schema, fits, is_open
):
    """The key is added to the innermost object."""
    request = request_of(open_template("none"), schema=OBJECT | schema)
    written = json.dumps(fits)
    assert obeys(request, vocabulary, written)
    assert obeys(request, vocabulary, written.replace("}", ', "z": 1}', 1)) == is_open
