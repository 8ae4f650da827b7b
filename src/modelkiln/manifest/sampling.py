"""Sampling parameters, as a task, a version and a request give them."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError
from typing_extensions import Self

from modelkiln.errors import InputError

_Tokens = Annotated[list[NonNegativeInt], Field(min_length=1, max_length=64, fail_fast=True)]
_MOST_SEQUENCES = 1024
_WARPERS = "temperature top_h top_k top_p min_p typical_p epsilon_cutoff eta_cutoff".split()
_UNAPPLIED = {
    "num_beams": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "force_words_ids": None,
    "token_healing": False,
    "watermarking_config": None,
}
"""What else changes the tokens of transformers' `generate`, and the value that turns each off."""


class Sampling(BaseModel):
    """How an answer's tokens are chosen. Names and meanings are those of transformers."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    do_sample: bool | None = Field(None, description="false takes the likeliest token.")
    temperature: float | None = Field(None, ge=0, description="0 takes the likeliest token.")
    top_k: int | None = Field(None, ge=-1, description="Keeps this many tokens. 0 or -1 keeps all.")
    top_p: float | None = Field(
        None, ge=0, le=1, description="Keeps the likeliest tokens, up to this probability in all."
    )
    min_p: float | None = Field(
        None, ge=0, le=1, description="Keeps tokens with this share of the top probability."
    )
    typical_p: float | None = Field(
        None, gt=0, le=1, description="Keeps the most typical tokens, up to this probability."
    )
    top_h: float | None = Field(
        None, gt=0, le=1, description="Keeps the likeliest tokens, up to this share of the entropy."
    )
    epsilon_cutoff: float | None = Field(
        None, ge=0, lt=1, description="Keeps tokens with this probability."
    )
    eta_cutoff: float | None = Field(
        None, ge=0, lt=1, description="As epsilon_cutoff, and lower where the entropy is high."
    )
    repetition_penalty: float | None = Field(
        None, ge=0.01, le=100, description="Divides the logits of the prompt's and answer's tokens."
    )
    presence_penalty: float | None = Field(
        None, ge=-2, le=2, description="Is taken from the logit of each token in the answer."
    )
    frequency_penalty: float | None = Field(
        None, ge=-2, le=2, description="Is taken from a logit each time that the answer has it."
    )
    no_repeat_ngram_size: int | None = Field(
        None, ge=0, le=64, description="No run of this many tokens comes twice."
    )
    max_new_tokens: int | None = Field(None, ge=1, description="The longest answer.")
    min_new_tokens: int | None = Field(None, ge=0, description="No end token comes sooner.")
    min_length: int | None = Field(None, ge=0, description="As min_new_tokens, with the prompt.")
    exponential_decay_length_penalty: (
        tuple[NonNegativeInt, Annotated[float, Field(gt=0)]] | None
    ) = Field(None, description="After how many tokens the end grows likelier, and by what factor.")
    suppress_tokens: list[NonNegativeInt] | None = Field(
        None, fail_fast=True, description="Tokens that never come."
    )
    begin_suppress_tokens: list[NonNegativeInt] | None = Field(
        None, fail_fast=True, description="Tokens that do not come first."
    )
    bad_words_ids: list[_Tokens] | None = Field(
        None, max_length=_MOST_SEQUENCES, description="Runs of tokens that never come."
    )
    sequence_bias: list[tuple[_Tokens, Annotated[float, Field(ge=-1e30, le=1e30)]]] | None = Field(
        None, max_length=_MOST_SEQUENCES, description="Runs of tokens, and what each logit gains."
    )

    def given(self) -> dict[str, Any]:
        """The sampling parameters that are set, as JSON."""
        return self.model_dump(mode="json", include=set(Sampling.model_fields), exclude_none=True)

    def over(self, defaults: "Sampling") -> "Sampling":
        """These parameters, and `defaults` for the rest.

        A temperature or a cut-off would do nothing without sampling, so giving one turns it on.
        """
        given = self.given()
        if any(key in given for key in _WARPERS):
            given.setdefault("do_sample", True)
        return Sampling(**defaults.given() | given)

    @classmethod
    def read(cls, config: Mapping[str, Any], where: str) -> Self:
        """The sampling parameters among the keys of a config, which `where` names in errors."""
        try:
            return cls(**{key: config[key] for key in cls.model_fields if key in config})
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{where}: {first['loc'][0]}: {first['msg']}. Correct it.") from None


def unapplied(generation_config: Mapping[str, Any]) -> list[str]:
    """The keys of a generation config that change transformers' answers, and that ours lack."""
    return [key for key, off in _UNAPPLIED.items() if generation_config.get(key) not in (None, off)]
