"""The wire format of what is measured of embedders and rerankers."""

from modelkiln.store.wire import Name, Record

POOLING_PROBE_FILE = "kiln-probe.json"
DEGRADED_BELOW = {"cosine": 0.9, "neighbours": 0.7, "order": 0.8}


class PoolingProbe(Record):
    """A library's results for a few texts."""

    texts: list[str]
    results: list[list[float]]
    """Each text's vector or, after the first text as a query, each other's score."""
    prompts: dict[str, str]
    """The prompts that a request may name."""


class Parity(Record):
    """How near a library's results are to those of its source in sentence-transformers."""

    text: str
    text_sha256: str
    inputs: int
    cosine: float | None = None
    """The mean cosine of an embedder's vectors with the source's."""
    least_cosine: float | None = None
    neighbours: float | None = None
    """The share of each sentence's five nearest that are those of the source."""
    order: float | None = None
    """The share of pairs of documents that a reranker puts in the source's order."""

    @property
    def figures(self) -> dict[str, float]:
        """Those of the figures with a limit that its kind of model has, the chief one first."""
        return {key: own for key in DEGRADED_BELOW if (own := getattr(self, key)) is not None}

    @property
    def headline(self) -> str:
        return f"cosine {self.cosine:.4f}" if self.order is None else f"same order {self.order:.1%}"

    @property
    def shortfalls(self) -> list[str]:
        """The figures that make a version degraded, in words."""
        return [
            f"its {key} figure is {value:.3f}, below {DEGRADED_BELOW[key]}"
            for key, value in self.figures.items()
            if value < DEGRADED_BELOW[key]
        ]

    def __str__(self) -> str:
        more = ""
        if self.order is None:
            more = f" (least {self.least_cosine:.4f}), same neighbours {self.neighbours:.0%}"
        return f"{self.headline}{more}, over {self.inputs:,} inputs from {self.text}"


class Drift(Record):
    """How far an embedder's vectors are from those of the version that was served before it."""

    version: Name
    distance: float | None = None
    """How far a text's vector moves, as a share of the distance between those of unrelated texts.
    null if the vectors cannot be compared."""
    obstacle: str | None = None
    """Why one index cannot hold both versions' vectors. null if they are interchangeable."""

    def __str__(self) -> str:
        if self.obstacle:
            return f"would spoil a vector index made with {self.version}: {self.obstacle}"
        return f"is interchangeable with {self.version}: its vectors move by {self.distance:.1%}"
