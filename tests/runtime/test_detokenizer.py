import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from modelkiln.runtime.chat.detokenizer import Detokenizer
from modelkiln.runtime.chat.reasoning import ReasoningParser


def a_token_a_byte(*, fallback):
    if fallback:
        tokens = {f"<0x{byte:02X}>": byte for byte in range(256)}
        tokenizer = Tokenizer(models.BPE(tokens, [], byte_fallback=True))
        tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        return tokenizer
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


BYTES = a_token_a_byte(fallback=False)


def parser_after(prompt):
    return ReasoningParser(BYTES, BYTES.encode(prompt).ids)


@pytest.mark.parametrize("fallback", [False, True])
def test_a_character_that_is_cut_short_is_left_out(fallback):
    tokenizer, text = a_token_a_byte(fallback=fallback), "é🙂🙂a日"
    tokens = tokenizer.encode(text).ids
    for count in range(len(tokens) + 1):
        answer = Detokenizer(tokenizer, ["a!"])
        said = "".join(map(answer.add, tokens[:count])) + answer.rest()
        assert said == text.encode()[:count].decode(errors="ignore")
    assert Detokenizer(tokenizer, []).decode(tokens[:1]) == "\ufffd", (
        "as stored versions recorded it"
    )


@pytest.mark.parametrize(
    ("text", "opened", "expected"),
    [
        ("\n<think>\nHm.\n\nSo.\n</think>\n\nYes.\n", False, ("Hm.\n\nSo.", "Yes.\n")),
        ("Hm.\n</think>\n\nYes.", True, ("Hm.", "Yes.")),
        ("<think>Hm.</think>Yes.</think>", True, ("Hm.", "Yes.</think>")),
        ("<think>\n\n</think>\n\n  code", False, ("", "  code")),
        ("<think>Hm </thi", False, ("Hm </thi", "")),
        (" Write <think>a</think>.", False, ("", " Write <think>a</think>.")),
        ("[THINK]Hm.[/THINK]Yes.", False, ("Hm.", "Yes.")),
        ("<|channel>thought\nHm.\n<channel|>Yes.", False, ("Hm.", "Yes.")),
        (" <thi", False, ("", " <thi")),
    ],
)
@given(cuts=st.lists(st.integers(0, 40)))
def test_thinking_is_parted_from_the_answer_wherever_the_pieces_end(text, opened, expected, cuts):
    parser, starts = (
        parser_after("é" * 20 + "<think>\n" if opened else "<think></think>"),
        [0, *sorted(cuts)],
    )
    ends = [*starts[1:], None]
    said = [parser.add(text[a:b], last=b is None) for a, b in zip(starts, ends, strict=True)]
    assert tuple(map("".join, zip(*said, strict=True))) == expected


def test_thinking_is_given_as_it_comes():
    assert parser_after("").add("<think>Hm\n<", last=False) == ("Hm", "")
