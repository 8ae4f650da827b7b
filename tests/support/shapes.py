"""The models that the compiler is tested on.

Between them they have every family's operators, every layout, and sizes that fill no tile.
"""

from modelkiln.targets import Target
from support import CPU, engine
from support.libraries import shared_library
from support.models import converted, write_model

_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_LONGROPE = {
    "type": "longrope",
    "short_factor": [1.0] * 48,
    "long_factor": [1 + pair / 8 for pair in range(48)],
}
_ONE_HEAD = {"num_attention_heads": 1, "num_key_value_heads": 1}

# The changes to each conformance case's config.
ON_BOTH = {
    "qwen2 q4f16_ft": {"vocab_size": 2509, "num_hidden_layers": 1, "rope_scaling": _YARN},
    "gpt2 q3f16_1": {"n_inner": 200, "scale_attn_by_inverse_layer_idx": True},
    "gemma2 q4f16_0": {"head_dim": 256, "intermediate_size": 72, "attn_logit_softcapping": None},
    "phi3 q0f16": {
        "hidden_size": 96,
        "intermediate_size": 72,
        "rope_scaling": _LONGROPE,
        **_ONE_HEAD,
    },
    "gpt_neox q4f32_1": {
        "hidden_size": 64,
        "intermediate_size": 200,
        "vocab_size": 509,
        **_ONE_HEAD,
    },
}
SHAPES = ON_BOTH | {"gpt_neox q4f16_ft": {"use_parallel_residual": False}, "llama3 q4f16_1": {}}
# Past 128 tokens, Phi-3 takes its long factors.
LIMITS = {"context_window_size": 256, "prefill_chunk_size": 128}


def prepare(folder, shape):
    """Write the source, its weights and cpu.so. Returns the design."""
    name, quantization = shape.split()
    source = write_model(folder / "source", name, **SHAPES.get(shape, {}))
    design = converted(source, quantization, folder, engine.ACTIVE, **LIMITS)
    shared_library(design, Target.parse(CPU), folder / "cpu.so")
    return design
