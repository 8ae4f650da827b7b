"""A source whose only tokenizer is Mistral's tekken.json, against transformers' conversion."""

import functools
import json
from base64 import b64encode
from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from modelkiln.errors import InputError
from modelkiln.reference import texts
from modelkiln.source import open_source
from modelkiln.source.vocabulary import read_vocabulary
from modelkiln.store.index import read_index
from support import task, write_manifest
from support.delivery import deliver, measuring, offer_library
from support.models import edit_json, write_model, write_tokenizer
from support.reference import short_answers

SIZE, SPECIAL = 512, 30
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
LISTED = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>", "[THINK]"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}"
    "{{ eos_token }}{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
)


@functools.cache
def vocab():
    """Every byte, and then more of a text's commonest runs of bytes than the model uses."""
    data = texts.calibration(None).content.encode()[:20000]
    runs = Counter(data[at : at + n] for n in (2, 3, 4) for at in range(len(data) - n))
    tokens = [bytes([byte]) for byte in range(256)] + [run for run, _ in runs.most_common(400)]
    return [{"rank": n, "token_bytes": b64encode(t).decode()} for n, t in enumerate(tokens)]


def write_tekken(folder, version="v13", **changes):
    sizes = {"default_vocab_size": SIZE, "default_num_special_tokens": SPECIAL}
    content = {
        "config": {"pattern": WORDS, "version": version, **sizes},
        "vocab": vocab(),
        "special_tokens": [{"rank": n, "token_str": token} for n, token in enumerate(LISTED)],
    }
    write_model(folder, "mistral", tokenizer=False)
    (folder / "tekken.json").write_text(json.dumps(content | changes))
    return folder


def test_the_tokenizer_has_transformers_ids_after_a_start_token(tmp_path):
    vocabulary = read_vocabulary(open_source(str(write_tekken(tmp_path))), SIZE)
    ours, theirs = vocabulary.loaded, AutoTokenizer.from_pretrained(tmp_path)
    assert (ours.get_vocab(), vocabulary.start) == (theirs.get_vocab(), [1])
    sample = texts.evaluation(None).content + "[INST] \u732b\u00ad\x00[THINK]<SPECIAL_29>\r\n"
    ids = ours.encode(sample, add_special_tokens=False).ids
    assert ids == theirs(sample).input_ids
    assert ours.decode(ids, skip_special_tokens=False) == sample


def test_an_old_file_with_no_list_of_special_tokens_is_delivered(tmp_path, folder_store, hub):
    source = write_tekken(tmp_path / "source", "v3", special_tokens=None)
    (source / "chat_template.jinja").write_text(TEMPLATE)
    save_file({"layers.0.attention.wq.weight": np.ones(2)}, source / "consolidated.safetensors")
    hub.push("org/model", source)
    wanted = task("HF://org/model", conv_template=None, quality={"max_kl": 1000})
    path = write_manifest(tmp_path, wanted)
    with measuring(), short_answers():
        offer_library(
            write_manifest(tmp_path, wanted | {"model": "source"}, name="a"), folder_store
        )
        (outcome,) = deliver(path, folder_store).outcomes
    assert outcome.result == "built", outcome.detail
    folder = folder_store.root / read_index(folder_store).models[outcome.name].prefix
    delivered = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert delivered.encode("[TOOL_CALLS]<pad><SPECIAL_20>").ids == [1, 9, 11, 20]
    assert "consolidated.safetensors" not in hub.downloads


def test_it_is_part_of_a_source_only_where_it_is_the_only_tokenizer(tmp_path):
    def commits():
        before = open_source(str(tmp_path)).commit
        edit_json(tmp_path / "tekken.json", changed=before)
        return {before, open_source(str(tmp_path)).commit}

    write_tekken(tmp_path)
    assert len(commits()) == 2
    write_tokenizer(tmp_path)
    assert len(commits()) == 1
    assert "<|im_end|>" in read_vocabulary(open_source(str(tmp_path)), SIZE).ids


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"special_tokens": None}, "v13 has no special_tokens"),
        ({"special_tokens": [{"rank": 1, "token_str": "<s>"}]}, "ranks of special_tokens"),
        ({"config": {"default_num_special_tokens": None, "default_vocab_size": 9}}, "None special"),
        ({"vocab": []}, "ranks of vocab"),
        ({"special_tokens": [{"rank": n, "token_str": "<s>"} for n in (0, 1)]}, "a token twice"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        read_vocabulary(open_source(str(write_tekken(tmp_path, **changes))), SIZE)
