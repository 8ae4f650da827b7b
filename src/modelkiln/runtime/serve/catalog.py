"""The models that a server offers, and which of them a request means."""

import time
from collections.abc import Sequence

from pydantic import BaseModel

from modelkiln._util.text import some
from modelkiln.runtime.serve.admission import Admission
from modelkiln.runtime.serve.errors import ApiError
from modelkiln.runtime.serve.metrics import Metrics
from modelkiln.runtime.serve.pooling import ServedEncoder
from modelkiln.runtime.serve.protocol import ServedModel, parse_body, unknown_model
from modelkiln.runtime.serve.replies import Json

LEAST_BODY, _BODY_A_TOKEN = 10**6, 32
_POOLED_BODY, _IMAGES_BODY = 8 * 10**6, 32 * 10**6


class Offered:
    """One model's queue and counts, and what is said of it. They outlast each of its reloads."""

    def __init__(self, name: str, max_requests: int) -> None:
        self.name, self.admission = name, Admission(max_requests)
        self.metrics = Metrics(name, self.admission)
        self.task, self.version, self.body_limit = "chat", "", LEAST_BODY
        self.cards: dict[str, Json] = {}

    def describe(self, model: ServedModel | ServedEncoder) -> None:
        """Say that this is what is served, until another version has been loaded."""
        self.version, adapters = model.version, list[str]()
        self.metrics.set_version(model.version)
        if isinstance(model, ServedEncoder):
            self.task, context, self.body_limit = model.form.task, model.form.context, _POOLED_BODY
        else:
            self.task, context, adapters = "chat", model.max_model_len, [*model.dialogue.adapters]
            least = _IMAGES_BODY if model.dialogue.image_processor else LEAST_BODY
            self.body_limit = max(least, _BODY_A_TOKEN * context)
        card = {
            "id": model.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "modelkiln",
            "max_model_len": context,
            "task": self.task,
        }
        self.cards = {model.name: card}
        self.cards |= {name: card | {"id": name, "parent": model.name} for name in adapters}


class _Named(BaseModel):
    model: str | None = None


def choose(models: Sequence[Offered], body: bytes, task: str) -> Offered:
    """The one of several models that a body names or, if it names none, the only one for a task."""
    name = parse_body(_Named, body).model
    found = [each for each in models if (name in each.cards if name else each.task == task)]
    if len(found) == 1:
        return found[0]
    known = [own for each in models for own in each.cards]
    if name and not found:
        raise unknown_model(name, known)
    message = f"model: several of this server's have the adapter {name}. Rename one of those."
    if not name:
        message = f"model: this server has {some(known, 20)}. Name one."
    raise ApiError(400, message, "invalid_value", "model")
