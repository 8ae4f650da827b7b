"""A JSON schema, as the syntaxes of arguments read it."""

from typing import Any

from modelkiln.errors import InputError

Schema = dict[str, Any]


class SchemaError(InputError):
    """A JSON schema is faulty, too large, or cannot be enforced."""
