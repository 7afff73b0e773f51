"""The JSON Schema of `bench.yml`, for editors. Running this module rewrites the shipped copy."""

import json
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from pytest_lemans.bench.schema import BenchFile

SCHEMA_FILE = Path(__file__).with_name("bench.schema.json")

_NULL = {"type": "null"}


class _Generator(GenerateJsonSchema):
    """Adds what the models do outside their fields' types: `~` is allowed, and an unknown key is pointed out."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        properties = super().model_schema(schema)["properties"]
        for key, written in properties.items():
            notes = {"description": written.pop("description")}
            if isinstance(default := written.pop("default", None), str | int | float):
                notes["default"] = default
            properties[key] = notes | (written if key in schema["cls"].never_null else _or_null(written))
        return {"type": "object", "properties": properties, "additionalProperties": False}

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        return {"type": "object", "additionalProperties": _or_null(self.generate_inner(schema["values_schema"]))}


def schema_text() -> str:
    schema = BenchFile.model_json_schema(ref_template="#/definitions/{model}", schema_generator=_Generator)
    definitions = schema.pop("$defs")
    # Draft 7 is the one that editors support in full.
    heading = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "bench.yml of pytest-lemans"}
    return json.dumps(schema | heading | {"definitions": definitions}, indent=2, sort_keys=True) + "\n"


def _or_null(schema: JsonSchemaValue) -> JsonSchemaValue:
    choices = [choice for choice in schema.get("anyOf", [schema]) if choice != _NULL]
    return {"anyOf": [*choices, _NULL]} if schema else {}


if __name__ == "__main__":
    SCHEMA_FILE.write_text(schema_text(), encoding="utf-8")
