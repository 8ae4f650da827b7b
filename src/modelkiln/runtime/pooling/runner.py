"""An `Encoder` whose library is in a child process."""

from collections.abc import Sequence
from typing import cast

from modelkiln._util.tensors import Array
from modelkiln.runtime.engine.runner import Runner
from modelkiln.runtime.pooling.encoder import Encoder, Input


class EncoderRunner(Runner, Encoder):
    loaded, copied = Encoder, "metadata step_tokens"

    def step(self, inputs: Sequence[Input]) -> Array:
        return cast(Array, self._call("step", inputs))
