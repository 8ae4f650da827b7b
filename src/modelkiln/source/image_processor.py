"""Reads how a model's own processor prepares images."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from modelkiln._util.text import some
from modelkiln.errors import InputError
from modelkiln.runtime.chat.image_processor import ImageProcessor
from modelkiln.source.base import PROCESSOR_FILES, Source
from modelkiln.source.vocabulary import Vocabulary

_BILINEAR, _LANCZOS = 2, 1
_FAKE = "<fake_token_around_image>"
Channels = Annotated[list[float], Field(min_length=3, max_length=3)]


class _Settings(BaseModel):
    """preprocessor_config.json, with the defaults that both families have."""

    do_resize: bool = True
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: Channels = [0.5] * 3
    image_std: Channels = [0.5] * 3
    resample: Annotated[int, Field(ge=0, le=5)] | None = None
    size: dict[str, Annotated[int, Field(gt=0, le=2**14)]] = {}
    max_image_size: dict[str, PositiveInt] = {"longest_edge": 364}
    do_image_splitting: bool = True
    do_pan_and_scan: Literal[False] = False

    def shared(self, resample: int) -> dict[str, Any]:
        return {
            "resample": resample if self.resample is None else self.resample,
            "rescale": self.rescale_factor if self.do_rescale else 1.0,
            "mean": self.image_mean if self.do_normalize else [0.0] * 3,
            "std": self.image_std if self.do_normalize else [1.0] * 3,
        }


def _settings(source: Source) -> _Settings:
    separate, whole = map(source.read_json, PROCESSOR_FILES)
    if not (given := whole.get("image_processor") or separate):
        raise InputError(
            f"{source.label} lacks {PROCESSOR_FILES[0]}, which says how to prepare images. Add it, "
            'or set "vision": false.'
        )
    try:
        return _Settings.model_validate({k: v for k, v in given.items() if v is not None})
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"The image processor of {source.label} is unusable. {first['loc'][0]}: "
            f"{first['msg']}. Check {PROCESSOR_FILES[0]}."
        ) from None


def _of_idefics3(given: _Settings, tokens: int) -> ImageProcessor:
    return ImageProcessor(
        tile=given.max_image_size.get("longest_edge", 0),
        tokens=tokens,
        longest_edge=given.size.get("longest_edge", 4 * 364) if given.do_resize else None,
        splits=given.do_image_splitting,
        **given.shared(_LANCZOS),
        placeholder="<image>",
        token="<image>",
        before=f"{_FAKE}<global-img>",
        after=_FAKE,
        before_part=f"{_FAKE}<row_{{}}_col_{{}}>",
    )


def _of_gemma3(given: _Settings, tokens: int) -> ImageProcessor:
    return ImageProcessor(
        tile=given.size.get("height", 224),
        tokens=tokens,
        **given.shared(_BILINEAR),
        placeholder="<start_of_image>",
        token="<image_soft_token>",
        before="\n\n<start_of_image>",
        after="<end_of_image>\n\n",
    )


def read_image_processor(
    source: Source, vocabulary: Vocabulary, tile: int, tokens: int
) -> ImageProcessor:
    """The processor for a tower that makes `tokens` of a square of `tile` pixels."""
    read = _of_gemma3 if source.config["model_type"] == "gemma3" else _of_idefics3
    processor = read(_settings(source), tokens)
    if processor.tile != tile:
        raise InputError(
            f"The image processor of {source.label} makes tiles of {processor.tile} pixels, and "
            f"its tower takes {tile}. Check that their files come from one model."
        )
    if lacking := sorted({processor.placeholder, processor.token} - vocabulary.ids.keys()):
        raise InputError(f"The tokenizer of {source.label} lacks {some(lacking)}. Check its files.")
    return processor
