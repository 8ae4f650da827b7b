"""What makes an embedder's or a reranker's results, as `pooling` in its chat config has it."""

from dataclasses import dataclass, field
from typing import Literal

Mode = Literal["cls", "mean", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]
_IN_MLC = {"cls": "cls", "mean": "mean", "lasttoken": "last"}


@dataclass(frozen=True, kw_only=True)
class Pooling:
    """Its words are those of sentence-transformers."""

    modes: list[Mode]
    """Their results are joined. A reranker has `cls`, from which its head makes the score."""
    normalize: bool = False
    sigmoid: bool = False
    """Whether a reranker's score is a probability, and not a logit."""
    lowercase: bool = False
    truncates_left: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    include_prompt: bool = True
    """Whether a prompt's own tokens are pooled."""
    similarity: Similarity = "cosine"
    truncate_dim: int | None = None
    """The dimensions that a vector is cut to, unless a request asks for others."""
    matryoshka: bool | list[int] = False
    """Whether a request may ask for fewer dimensions, or the numbers that it may ask for."""

    def in_mlc(self, *, is_encoder: bool) -> dict[str, object]:
        """The keys by which MLC's embedding engine pools, where it can do so as this does."""
        strategy = _IN_MLC.get(self.modes[0]) if len(self.modes) == 1 else None
        metadata = {
            "model_type": "encoder" if is_encoder else "decoder",
            "pooling_strategy": strategy or "unsupported",
            "normalize": self.normalize,
        }
        return {"embedding_metadata": metadata}
