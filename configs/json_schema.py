"""The recipe's JSON Schema, for editors."""

import inspect
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from .components import MAPPING_SECTIONS, SINGLE_COMPONENT_SECTIONS, TARGET, get_catalog, get_options_model
from .schema import Recipe
from .trainer import get_trainer_model

Schema = dict[str, Any]
_PENDING = {"$ref": "#/$defs/Pending"}


class _SchemaGenerator(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> Schema:
    """Returns the schema of one file. It may extend another, so no key is required; any value may be a reference."""
    schema = _get_model_schema(Recipe)
    properties, definitions = schema["properties"], schema["$defs"]
    properties["extends"] = {"type": "string", "description": "A recipe's file, or a shipped recipe, to start from."}
    properties["trainer"] = _get_model_schema(get_trainer_model())
    for section in MAPPING_SECTIONS:
        entries = {
            name: {"anyOf": [_get_options_schema(section, cls), {"type": ["boolean", "null"]}]}
            for name, cls in get_catalog(section).items()
        }
        by_name = {"type": "object", "properties": entries, "additionalProperties": {"required": [TARGET]}}
        properties[section] = {"anyOf": [by_name, {"type": ["array", "null"]}]}
    for section in SINGLE_COMPONENT_SECTIONS:
        cases = []
        for name, cls in get_catalog(section).items():
            options = _get_options_schema(section, cls)
            options["properties"]["name"] = {}
            cases.append({"if": {"properties": {"name": {"const": name}}, "required": ["name"]}, "then": options})
        names = {"enum": list(get_catalog(section))}
        properties[section] = {"anyOf": [{"type": "object", "properties": {"name": names}, "allOf": cases}, names]}
        properties[section]["anyOf"].append({"type": "null"})
    for toggle in (properties["fsdp"], definitions["Model"]["properties"]["lora"]):
        toggle["anyOf"].append({"type": "boolean"})
    for model in (schema, *definitions.values()):
        _allow_unresolved_values(model)
    _allow_unresolved_values(properties["trainer"]["anyOf"][0])
    definitions["Pending"] = {
        "description": "A reference, a value left for the command line, or a number that YAML 1.1 takes for text.",
        "type": "string",
        "pattern": r"\$\{|^\?\?\?$|^[-+]?[\d.]+[eE][-+]?\d+$",
    }
    return {"$schema": _SchemaGenerator.schema_dialect, **schema}


def _get_model_schema(model: Any) -> Schema:
    return model.model_json_schema(schema_generator=_SchemaGenerator)


def _get_options_schema(section: str, cls: type) -> Schema:
    schema = _get_model_schema(get_options_model(section, cls))
    if section == "algorithms" and cls.__module__.startswith("composer_fx."):
        schema["description"] = (inspect.getdoc(cls) or "").partition("\n")[0]
    _allow_unresolved_values(schema)
    return schema


def _allow_unresolved_values(model: Schema) -> None:
    model.pop("required", None)
    for name, field in model["properties"].items():
        annotations = {key: field.pop(key) for key in ("description", "default") if key in field}
        choices = field["anyOf"] if list(field) == ["anyOf"] else [field]
        model["properties"][name] = {**annotations, "anyOf": [*choices, _PENDING]}
