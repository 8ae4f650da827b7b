"""A version's real prompts, grammars, sampler and replies, around logits that a test chooses."""

import json
from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from modelkiln.runtime.chat.dialogue import Dialogue
from modelkiln.runtime.serve.chat_completions import ChatCompletion
from modelkiln.runtime.serve.protocol import ServedModel
from support import task, write_manifest
from support.delivery import source_model
from support.models import edit_json, pieces, write_model

_STRADDLING = [">\n", ">X", ">{", '>\n{"', '{"', '": "', '"}', "}}", "}\n", "\n\n", ".<", "name"]
"""Tokens that reach from one part of an answer into the next."""
_QUOTE = b'<|"|>'
"""Gemma's end of a string. A model writes it as one token, since its pieces would be text."""


def write_source(folder, family, *, spm=False):
    """A model with a family's template and tokens."""
    write_model(folder, tokenizer=False, vocab_size=1024, bos_token_id=None, eos_token_id=None)
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": family.template}
    if spm:
        (folder / "tokenizer.model").write_bytes(pieces())
        tokens = [{"content": token, "special": True} for token in family.special]
        tokens += [{"content": token, "special": False} for token in family.added]
        added = dict(enumerate(tokens, 900))
        config |= {"tokenizer_class": "LlamaTokenizer", "added_tokens_decoder": added}
    else:
        words = [word.replace(" ", "\u0120").replace("\n", "\u010a") for word in _STRADDLING]
        tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
        tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(["<s>", "</s>", *family.special])
        tokenizer.add_tokens(family.added)
        tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", **config)
    return folder


class Scripted:
    def __init__(self, source, folder):
        """Write the version of a source into `folder`, less its weights and libraries."""
        folder.mkdir()
        model = source_model(write_manifest(folder, task(source, conv_template=None)))
        model.write_config(folder)
        self.prompt, self.dialogue = model.prompt, Dialogue(folder)
        size = model.vocabulary.active_size
        self.served = ServedModel("tiny", "v1", self.dialogue, 4096, size)
        self._spelled = [self.served.token_bytes[token] for token in range(size)]

    def prepare(self, **request):
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 400} | request
        return ChatCompletion.parse(json.dumps(body).encode()).prepare(self.served)

    def _outputs(self, request, wish, random):
        """The model wants to write `wish`, cut into any tokens, and then to end. Else it raves."""
        rest, outputs = None if wish is None else wish.encode(), []
        while not (outputs and outputs[-1].finish_reason):
            logits = random.normal(size=len(self._spelled)).astype(np.float32)
            if rest:
                logits[[n for n, data in enumerate(self._spelled) if rest.startswith(data)]] += 50
                if rest.startswith(_QUOTE):
                    logits[self._spelled.index(_QUOTE)] += 20
            else:
                logits[self.dialogue.stop_ids] += 50
                logits[[n for n, data in enumerate(self._spelled) if data in b'",]}']] += 3
            outputs.append(request.advance(logits, self.dialogue.stop_ids, 4096))
            written = self._spelled[request.generated[-1]]
            rest = rest.removeprefix(written) if rest and rest.startswith(written) else None
        return outputs

    def answer(self, wish=None, seed=0, **request):
        """The reply's summary, which must be the same whole and streamed."""
        whole, streamed = self.prepare(seed=seed, **request | {"n": 2}).choices
        outputs = self._outputs(whole.request, wish, np.random.default_rng(seed))
        choice, chunks = whole.whole(outputs), [c for o in outputs for c in streamed.chunks(o)]
        summary = _summary([choice["message"]], choice["finish_reason"])
        assert summary == _summary([c["delta"] for c in chunks], chunks[-1]["finish_reason"])
        self.message, self.generated = choice["message"], whole.request.generated
        return summary


def _summary(deltas, reason):
    calls = []
    for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
        if "id" in call:
            calls.append([call["function"]["name"], ""])
        assert call.get("index", len(calls) - 1) == len(calls) - 1
        calls[-1][1] += call["function"]["arguments"]
    return SimpleNamespace(
        reasoning="".join(delta.get("reasoning_content", "") for delta in deltas),
        content="".join(delta["content"] or "" for delta in deltas),
        calls=list(map(tuple, calls)),
        reason=reason,
    )
