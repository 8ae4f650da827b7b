"""Answers cases as `kiln serve` answers requests with a temperature of 0, in batches."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln.cases.grading import Answer, Call
from modelkiln.cases.schema import Case
from modelkiln.errors import CheckError
from modelkiln.runtime.case_prompt import case_prompt, open_format, ranking_inputs
from modelkiln.runtime.chat.messages import ConversationError
from modelkiln.runtime.engine.request import Request, RequestOutput
from modelkiln.runtime.engine.runner import ModelRunner
from modelkiln.runtime.engine.scheduler import Engine
from modelkiln.runtime.folder import load_errors_explained, start_encoder
from modelkiln.runtime.pooling.inputs import InputFormat
from modelkiln.runtime.serve.chat_completions import ChatCompletion
from modelkiln.runtime.serve.errors import ApiError
from modelkiln.runtime.serve.protocol import ServedModel
from modelkiln.runtime.serve.replies import Choice
from modelkiln.settings import Settings
from modelkiln.targets import Target

_BATCH = 16
_LEAST_CAPACITY = 4096
_MOST_PENDING = 16 * _BATCH
"""How many cases may have ended and wait for an earlier one, since answers come in order."""


@dataclass
class Exchange:
    """A case on its way through a model."""

    case: Case
    choice: Choice | None = None
    outputs: list[RequestOutput] = field(default_factory=list)
    answer: Answer | None = None

    @classmethod
    def begin(cls, case: Case, model: ServedModel) -> "Exchange":
        """Make a case's request. One that the server would refuse has that for its answer."""
        try:
            limit = case_prompt(case, model.dialogue, model.max_model_len).max_tokens
            if not case.max_tokens:
                limit = min(limit, model.dialogue.sampling.max_new_tokens or limit)
            body = case.request | {"temperature": 0, "max_tokens": limit}
            (choice,) = ChatCompletion.model_validate(body).prepare(model).choices
        except ApiError as error:
            return cls(case, answer=Answer(error=error.body["error"]["message"]))
        except ConversationError as error:
            return cls(case, answer=Answer(error=str(error)))
        return cls(case, choice)

    @property
    def request(self) -> Request:
        assert self.choice
        return self.choice.request

    def add(self, output: RequestOutput) -> None:
        """Take a step's output. The last one makes the `answer`."""
        assert self.choice
        self.outputs.append(output)
        if isinstance(output.error, CheckError):
            raise output.error
        if output.error:
            self.answer = Answer(error=str(output.error))
        elif output.finish_reason:
            message = self.choice.whole(self.outputs)["message"]
            self.answer = Answer(
                content=message["content"] or "",
                tool_calls=[Call(**call["function"]) for call in message.get("tool_calls", ())],
                cut_off=output.finish_reason == "length",
            )


def answer_cases(
    folder: Path,
    target: Target,
    cases: Iterable[Case],
    longest: int,
    settings: Settings,
    adapters: Collection[str] = (),
) -> Iterator[tuple[Case, Answer]]:
    """Each case with a library's answer, in order. `longest` is the most tokens that one takes."""
    dialogue = open_format(folder, adapters)
    if isinstance(dialogue, InputFormat):
        yield from _rank(folder, target, cases, dialogue, settings)
        return
    with load_errors_explained(target):
        runner = ModelRunner(
            folder,
            folder / target.library,
            timeout=settings.check_timeout,
            threads=settings.thread_count,
            gpu=bool(target.sm),
            capacity=max(longest, _LEAST_CAPACITY),
            sequences=_BATCH,
            adapters=adapters,
        )
    with closing(runner):
        model = ServedModel("", "", dialogue, runner.max_model_len, runner.vocab_size)
        exchanges = (Exchange.begin(case, model) for case in cases)
        yield from _run(Engine(runner, dialogue.stop_ids), exchanges)


def _rank(
    folder: Path, target: Target, cases: Iterable[Case], form: InputFormat, settings: Settings
) -> Iterator[tuple[Case, Answer]]:
    """Each case with the document that an embedder or a reranker puts first."""
    encoder = start_encoder(folder, target, form, settings.thread_count, settings.check_timeout)
    with closing(encoder):
        for case in cases:
            try:
                scores = form.scores(encoder.encode(ranking_inputs(case, form)))
                yield case, Answer(content=(case.documents or [])[scores.argmax()])
            except ConversationError as error:
                yield case, Answer(error=str(error))


def _run(engine: Engine, exchanges: Iterator[Exchange]) -> Iterator[tuple[Case, Answer]]:
    pending = deque[Exchange]()
    running: dict[Request, Exchange] = {}
    while True:
        while len(running) < _BATCH and len(pending) < _MOST_PENDING:
            if (exchange := next(exchanges, None)) is None:
                break
            pending.append(exchange)
            if not exchange.answer:
                running[exchange.request] = exchange
                engine.add(exchange.request)
        if not pending:
            return
        for output in engine.step():
            running[output.request].add(output)
            if running[output.request].answer:
                del running[output.request]
        while pending and (answer := pending[0].answer):
            yield pending.popleft().case, answer
