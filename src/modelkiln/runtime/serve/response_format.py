"""The schemas of a request, as an answer is held to them."""

from modelkiln.manifest.chat import ResponseFormat
from modelkiln.runtime.chat.arguments.schema import Schema, SchemaError
from modelkiln.runtime.chat.tool_format import ToolFormat
from modelkiln.runtime.engine.grammar_schema import EnforcedSchema
from modelkiln.runtime.serve.errors import ApiError


def enforced(
    schema: Schema, param: str, *, strict: bool, calls: ToolFormat | None = None
) -> EnforcedSchema:
    """The schema of a request's parameter, as it is enforced. A faulty one is that one's 400."""
    try:
        return EnforcedSchema(schema, strict=strict, calls=calls)
    except SchemaError as error:
        raise ApiError(400, f"{param}: {error}", "invalid_json_schema", param) from None


def answer_schema(form: ResponseFormat | None) -> Schema | None:
    """What the answer is held to. The model never sees it, so all of it must be enforced."""
    schema = form.asked_schema if form else None
    return None if schema is None else enforced(schema, "response_format", strict=True).schema
