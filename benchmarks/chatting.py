"""What the prefix cache saves and what a JSON schema costs, beside llama.cpp's server."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from openai import OpenAI

from benchmarks.llama_cpp import llama_server, q4_0
from benchmarks.measure import row, smollm
from modelkiln.targets import Target, host_cpu
from support.serving import ask, pulled, serving

SIZE, ANSWER_TOKENS, ROUNDS = "360M", 100, 3
NOTES = Path(__file__).with_name("technical.txt").read_text()[:4300]
QUESTIONS = [
    f"Explain the {nth} part of these notes to someone who is new to the subject."
    for nth in ("first", "second", "third", "fourth", "last")
]
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0},
        "role": {"enum": ["baker", "smith", "teacher"]},
        "story": {"type": "string"},
    },
    "required": ["name", "age", "role", "story"],
    "additionalProperties": False,
}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 12}
FORMAT = {"type": "json_schema", "json_schema": {"name": "people", "schema": PEOPLE}}


@dataclass
class Timed:
    text: str
    prompt_tokens: int
    tokens: int
    first_token_seconds: float
    tokens_per_second: float


@dataclass
class Server:
    client: OpenAI
    unending: dict[str, object]
    """The parameters with which this server goes on to `max_tokens`."""

    def timed(self, messages: object, tokens: int = ANSWER_TOKENS, **options: object) -> Timed:
        options = {"stream": True, "stream_options": {"include_usage": True}} | options
        start, times, text = time.perf_counter(), [], ""
        for chunk in ask(self.client, messages, max_tokens=tokens, **options):
            if chunk.choices and chunk.choices[0].delta.content:
                times.append(time.perf_counter())
                text += chunk.choices[0].delta.content
        usage = chunk.usage
        rate = (usage.completion_tokens - 1) / (times[-1] - times[0])
        return Timed(text, usage.prompt_tokens, usage.completion_tokens, times[0] - start, rate)

    def fifth_turn(self, number: int) -> tuple[Timed, Timed]:
        """A chat's fifth turn, and then the same under another first word, which nothing caches."""
        messages = [{"role": "system", "content": f"{2 * number}. {NOTES}"}]
        for question in QUESTIONS[:-1]:
            messages.append({"role": "user", "content": question})
            answer = self.timed(messages, extra_body=self.unending).text
            messages.append({"role": "assistant", "content": answer})
        messages.append({"role": "user", "content": QUESTIONS[-1]})
        warm = self.timed(messages, 8, extra_body=self.unending)
        messages[0]["content"] = f"{2 * number + 1}. {NOTES}"
        return warm, self.timed(messages, 8, extra_body=self.unending)

    def people(self, _: int) -> tuple[Timed, Timed]:
        """An answer under a schema, and a free one of the same length."""
        question = "List twelve villagers in JSON, each with a name, an age, a role and a story."
        held = self.timed(question, response_format=FORMAT)
        return held, self.timed(question, extra_body=self.unending)


def _in_turns(
    servers: list[Server], work: Callable[[Server, int], tuple[Timed, Timed]], rounds: int
) -> list[tuple[tuple[Timed, Timed], ...]]:
    """Each server's pairs of answers. Taking turns evens out the machine."""
    turns = [[work(server, number) for server in servers] for number in range(rounds)]
    return list(zip(*turns, strict=True))


def _first_token(pairs: tuple[tuple[Timed, Timed], ...]) -> tuple[float, str]:
    warm, cold = (median(t.first_token_seconds for t in side) for side in zip(*pairs, strict=True))
    tokens = median(pair[0].prompt_tokens for pair in pairs)
    return warm, f"{warm:.2f} s, {warm / cold:.1%} of {cold:.2f} s cold ({tokens:,.0f} tokens)"


def _schema_cost(pairs: tuple[tuple[Timed, Timed], ...]) -> tuple[float, str]:
    rate = median(held.tokens_per_second for held, _ in pairs)
    share = median(held.tokens_per_second / free.tokens_per_second for held, free in pairs)
    return 1 / rate, f"{rate:.1f} tokens a second, {share:.1%} of the speed with none"


def run(scratch: Path) -> None:
    task = {"conv_template": "chatml", "calibrate": False, "targets": [str(Target(host_cpu()))]}
    folder = pulled(scratch, smollm(SIZE), **task)
    with serving(folder) as ours, llama_server(q4_0(SIZE, scratch)) as theirs:
        servers = [
            Server(ours, {"min_tokens": ANSWER_TOKENS}),
            Server(theirs, {"ignore_eos": True}),
        ]
        for work, title, summary, rounds in (
            (Server.fifth_turn, "First token of a fifth turn", _first_token, ROUNDS),
            (Server.people, "Decode under a JSON schema", _schema_cost, 5 * ROUNDS),
        ):
            (own, own_words), (peer, words) = map(summary, _in_turns(servers, work, rounds))
            row(f"{title}, {SIZE}", own_words, f"llama.cpp's server: {words}", f"{own / peer:.3g}")
