"""Faults that a converter or compiler could have, planted one at a time in real builds.

The builds are in 4 bits with no limit on quality, so each must be told apart from rounding.
"""

from dataclasses import replace

import pytest

from modelkiln import families
from modelkiln._util import sandbox
from modelkiln.backends.native.compiler import NativeCompiler
from modelkiln.quantization import plain
from modelkiln.runtime.engine.model import Model
from modelkiln.source import tokenizer_formats
from modelkiln.store.index import read_index
from modelkiln.weights.mapping import Mapped
from support import task, write_manifest
from support.delivery import deliver, measuring
from support.models import edit_json, write_model
from support.reference import short_answers

pytestmark = pytest.mark.xdist_group("faults")  # its libraries have most kernels in common
CHUNK = 16
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant:"


def in_layers(change):
    return lambda transformer: replace(transformer, layers=tuple(map(change, transformer.layers)))


@in_layers
def rotary_base(layer):
    rope = replace(layer.attention.rope, theta=layer.attention.rope.theta * 100)
    return replace(layer, mixer=replace(layer.attention, rope=rope))


@in_layers
def attention_scale(layer):
    scale = 1.5 * layer.attention.score_scale(0)
    return replace(layer, mixer=replace(layer.attention, scale=scale))


@in_layers
def window(layer):
    return replace(layer, mixer=replace(layer.attention, window=250))


def norm_epsilon(transformer):
    return replace(transformer, norm_epsilon=1e-3)


def misread(change):
    """The converter and the compiler both get the wrong description."""

    def plant(patch):
        real = families.describe
        patch.setattr(families, "describe", lambda config: change(real(config)))

    return plant


def miscompiled(change):
    def plant(patch):
        real = NativeCompiler._compile

        def compile_another(self, order, *rest):
            design = replace(order.design, transformer=change(order.design.transformer))
            real(self, replace(order, design=design), *rest)

        patch.setattr(NativeCompiler, "_compile", compile_another)

    return plant


def misconverted(source_of):
    """`source_of` gives, for a parameter's role and layer, those whose tensors it gets."""

    def plant(patch):
        real = plain.map_checkpoint

        def mapped(*arguments):
            items = real(*arguments)
            pieces = {(i.param.role, i.param.layer, i.param.kind): i.pieces for i in items}
            return [
                replace(i, pieces=pieces[(*source_of(i.param.role, i.param.layer), i.param.kind)])
                for i in items
            ]

        patch.setattr(plain, "map_checkpoint", mapped)

    return plant


def keys_for_values(patch):
    real = plain.map_checkpoint

    def swapped(item):
        third = len(item.pieces) // 3
        q, k, v = (item.pieces[n * third : (n + 1) * third] for n in range(3))
        return replace(item, pieces=q + v + k) if item.param.role == "qkv" else item

    patch.setattr(plain, "map_checkpoint", lambda *a: list(map(swapped, real(*a))))


def one_block_of_zeros(patch):
    real = plain.write_rows

    def write(writer, param, form, start, arrays):
        if (param.role, param.layer, param.kind) == ("down", 1, "weight"):
            arrays[1][-1, -1] = 0
        real(writer, param, form, start, arrays)

    patch.setattr(plain, "write_rows", write)


def cache_lost_between_chunks(patch):
    real = Model.prefill

    def prefill(self, tokens, sequence=0, adapter=None):
        if len(tokens) >= CHUNK:
            self.remove_sequence(sequence)
        return real(self, tokens, sequence, adapter)

    patch.setattr(Model, "prefill", prefill)


def lowercasing_tokenizer(patch):
    real = tokenizer_formats.for_engines
    lower = {"normalizer": {"type": "Lowercase"}}
    patch.setattr(tokenizer_formats, "for_engines", lambda tokenizer: real(tokenizer) | lower)


def template_rendered_wrongly(patch):
    real = sandbox.render
    patch.setattr(sandbox, "render", lambda text, *rest: real("{{ '</s>' }}" + text, *rest))


NORMS = {"attention_norm": "mlp_norm", "mlp_norm": "attention_norm"}
LIBRARY, ROUNDS = "library's logits differ", "differs by more than q4f16_1 rounds"
FAULTS = {
    "rotary base": (misread(rotary_base), "rotary frequencies differ"),
    "window": (misread(window), "sliding window is 250, not None"),
    "norm epsilon": (misread(norm_epsilon), "epsilon is 0.001"),
    "attention scale": (misread(attention_scale), LIBRARY),
    "rotary base in the library": (miscompiled(rotary_base), LIBRARY),
    "norm epsilon in the library": (miscompiled(norm_epsilon), LIBRARY),
    "cache lost between chunks": (cache_lost_between_chunks, LIBRARY),
    "layer order": (misconverted(lambda r, n: (r, n if n is None else 1 - n)), ROUNDS),
    "dropped head": (misconverted(lambda r, n: ("embed" if r == "head" else r, n)), "output layer"),
    "swapped norms": (misconverted(lambda r, n: (NORMS.get(r, r), n)), ROUNDS),
    "keys for values": (keys_for_values, ROUNDS),
    "one scale lost": (one_block_of_zeros, ROUNDS),
    "tokenizer": (lowercasing_tokenizer, "its tokenizer gives"),
    "prompt": (template_rendered_wrongly, "its prompt gives"),
}


def build(folder, store, family):
    source = write_model(folder / "source", family)
    edit_json(source / "tokenizer_config.json", chat_template=TEMPLATE)
    overrides = {"q4f16_1": {"context_window_size": 256, "prefill_chunk_size": CHUNK}}
    wanted = task(source, conv_template=None, overrides=overrides, quality={"max_kl": 1000})
    with measuring(), short_answers():
        return deliver(write_manifest(folder, wanted), store)


@pytest.mark.parametrize("family", ["llama2", "gpt_neox"])
class TestABuild:
    def test_with_no_fault_passes_by_a_wide_margin(self, tmp_path, folder_store, family):
        assert not build(tmp_path, folder_store, family).failures
        (entry,) = read_index(folder_store).models.values()
        (run,) = entry.checks.runs
        assert (run.kl < 1e-4, run.positions > 30) == (True, True)
        assert entry.checks.quality.source_read_by == "transformers"

    @pytest.mark.parametrize("fault", FAULTS)
    def test_with_a_fault_is_stopped(self, tmp_path, folder_store, monkeypatch, family, fault):
        plant, cause = FAULTS[fault]
        plant(monkeypatch)
        (failure,) = build(tmp_path, folder_store, family).failures
        assert cause in failure.detail
        assert not read_index(folder_store).models


def test_a_source_that_is_misread_is_stopped_though_calibrated(tmp_path, folder_store, monkeypatch):
    real = Mapped.exact_rows

    def misread_rows(self, *arguments):
        return real(self, *arguments) * (1.1 if self.param.role == "down" else 1)

    monkeypatch.setattr(Mapped, "exact_rows", misread_rows)
    monkeypatch.setenv("KILN_CALIBRATION", "light")
    (failure,) = build(tmp_path, folder_store, "llama2").failures
    assert "down_proj.weight differs as it is read" in failure.detail
