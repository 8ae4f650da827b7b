"""The parameters that `kiln serve` lacks, and the values at which they ask for nothing."""

from collections.abc import Mapping

from modelkiln.runtime.serve.errors import ApiError

_ALWAYS_TAKEN = """
    model user metadata store service_tier safety_identifier prompt_cache_key
    prompt_cache_retention cache_prompt parallel_tool_calls
""".split()
_OFF: dict[str, list[object]] = {
    "best_of": [1],
    "num_beams": [1],
    "use_beam_search": [False],
    "length_penalty": [1],
    "echo": [False],
    "top_logprobs": [0],
    "n_probs": [0],
    "mirostat": [0],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "verbosity": ["medium"],
    "reasoning_effort": ["none"],
    "skip_special_tokens": [False],
    "ignore_eos": [False],
    "include_stop_str_in_output": [False],
    "add_generation_prompt": [True],
    "continue_final_message": [False],
}
_EMPTY: list[object] = [None, "", [], {}]
_TURNED_OFF_BY = {"tools": "tool_choice", "functions": "function_call"}


def _asks_for_nothing(key: str, parameters: Mapping[str, object]) -> bool:
    value = parameters[key]
    if key in _ALWAYS_TAKEN or value in _EMPTY:
        return True
    if key in _TURNED_OFF_BY:
        return parameters.get(_TURNED_OFF_BY[key]) == "none"
    return any(value is off if isinstance(off, bool) else value == off for off in _OFF.get(key, []))


def refuse_unsupported(parameters: Mapping[str, object]) -> None:
    """Of the parameters that nothing applies, refuse the first that asks for something."""
    for key in parameters:
        if _asks_for_nothing(key, parameters):
            continue
        advice = "Leave it out."
        if key in _TURNED_OFF_BY:
            advice = f'Leave it out, or set {_TURNED_OFF_BY[key]} to "none".'
        message = f"`kiln serve` does not support {key[:100]}. {advice}"
        raise ApiError(400, message, "unsupported_parameter", key[:100])
