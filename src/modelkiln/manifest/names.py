"""The words that a manifest may use. Those that are not ours are known to mlc-llm 79d603f0."""

from modelkiln._util import spelling

LOREM = "_lorem"
HUB_PREFIX = "HF://"
S3_PREFIX = "s3://"
OWN_TEMPLATE = "own"
"""What a version records where no task named its template."""

MIX = "q4f16_mix"
"""The format in which calibration chooses each matrix's bits."""
PLAIN_QUANTIZATIONS = ("q4f16_ft", "q4f16_1", "q4f16_0", "q3f16_1", "q4f32_1", "q0f16", "q0f32")
OWN_QUANTIZATIONS = (*PLAIN_QUANTIZATIONS, MIX)
INSISTED_QUANTIZATIONS = ("q4f16_ft", "q4f16_1")
"""The formats that fail rather than stay plain under a whole manifest's `"calibrate": true`.

Released manifests have that beside builds in other formats, which must go on building.
"""
CALIBRATED_QUANTIZATIONS = (*INSISTED_QUANTIZATIONS, "q4f16_0", "q4f32_1", "q3f16_1", MIX)
QUANTIZATIONS = (
    *OWN_QUANTIZATIONS,
    *"""
    e4m3_e4m3_f16 e4m3_e4m3_f16_max_calibrate e5m2_e5m2_f16 fp8_e4m3fn_bf16_block_scale
    fp8_e4m3fn_bf16_block_scale_static_activation q0bf16 q3f16_0 q4bf16_0 q4bf16_1 q4f16_2
    q4f16_autoawq
    """.split(),
)

NEUTRAL_OVERRIDES = {
    "sliding_window_size": -1,
    "attention_sink_size": -1,
    "tensor_parallel_shards": 1,
    "pipeline_parallel_stages": 1,
}
"""The overrides that not every compiler can honour, each with the value that asks for nothing."""

TEMPLATES = tuple(
    """
    LM aya-23 chatml chatml_nosystem codellama_completion codellama_instruct deepseek
    deepseek_r1_llama deepseek_r1_qwen deepseek_v2 deepseek_v3 dolly gemma3_instruction
    gemma_instruction glm gorilla gorilla-openfunctions-v2 gpt2 gpt_bigcode hermes2_pro_llama3
    hermes3_llama-3_1 llama-2 llama-3 llama-3_1 llama-4 llava llm-jp ministral3
    ministral3_reasoning mistral_default nemotron neural_hermes_mistral oasst olmo olmo2
    open_hermes_mistral orion phi-2 phi-3 phi-3-vision phi-4 qwen2 qwen3 qwen3_5 qwen3_5_nothink
    redpajama_chat rwkv_world stablelm stablelm-2 stablelm-3b tinyllama_v1_0 wizard_coder_or_math
    wizardlm_7b
    """.split()
)


def quantization(word: str) -> str:
    """The quantization that a word spells. A slip is offered only those that need no mlc-llm."""
    return spelling.choose(word, QUANTIZATIONS, "quantization", OWN_QUANTIZATIONS)


POOLED = "_pooled"
"""The key that a source adds to its config, if sentence-transformers pools the model's states."""
