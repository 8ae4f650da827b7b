"""The source as transformers and PEFT load it, sharing nothing with the converter's reading.

Loaded in their own dtype, the weights stay mapped from their files. A layer at a time is widened
to float32, and has its adapter merged by PEFT.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import transformers

from modelkiln._util import text
from modelkiln._util.tensors import Array
from modelkiln.errors import CheckError
from modelkiln.reference import layerwise
from modelkiln.reference.layerwise import TABLE_ROWS, final_logits, times
from modelkiln.reference.pretrained import Pretrained
from modelkiln.source.tensor_names import bare


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (MemoryError, CheckError):
        raise
    except Exception as error:  # transformers raises every kind
        raise CheckError(
            f"transformers cannot load this source ({type(error).__name__}: {str(error)[:400]}), "
            "so nothing can vouch for the build. Mend the source, or force a run with "
            "KILN_QUALITY=false."
        ) from error


def read_config(saved: Pretrained) -> Any:
    with explained():
        config = transformers.AutoConfig.from_pretrained(saved.model, trust_remote_code=False)
        layerwise.apply_rope_settings(config.get_text_config())
    return config


def _load(saved: Pretrained, vocab_size: int | None) -> Any:
    config, kind = read_config(saved), transformers.AutoModelForCausalLM
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and hasattr(
        config, "vision_config"
    ):
        kind = transformers.AutoModelForImageTextToText
    model, report = kind.from_pretrained(
        saved.model,
        config=config,
        dtype=getattr(torch, str(saved.dtype)),
        attn_implementation="eager",
        trust_remote_code=False,
        key_mapping={f"^{re.escape(old)}$": new for old, new in saved.renamed.items()} or None,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"it finds no {text.some(missing, 3)}")
    if saved.adapter:
        import peft

        if vocab_size and vocab_size != model.config.get_text_config().vocab_size:
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
        model = peft.PeftModel.from_pretrained(model, saved.adapter, torch_device="cpu")
        model = model.get_base_model()
    return model.eval()


class Original:
    def __init__(self, saved: Pretrained, vocab_size: int | None, device: torch.device) -> None:
        with explained():
            whole = _load(saved, vocab_size)
        self.device, self._whole = device, whole
        body = whole.base_model
        self.model = getattr(body, "language_model", None) or getattr(body, "text_model", body)
        self.layers = layerwise.layers_of(self.model)
        layerwise.prepare(self.model, device)
        self.head, embedding = whole.get_output_embeddings(), whole.get_input_embeddings()
        if type(inner := getattr(self.head, "base_layer", self.head)) is torch.nn.Linear:
            # If it is tied, it must still be widened by itself.
            inner.weight = torch.nn.Parameter(inner.weight.data, False)
        self._kept_wide = ExitStack()
        embeddings = [
            embedding,
            *filter(None, [getattr(self.model, "embed_tokens_per_layer", None)]),
        ]
        for module in (*self.model.children(), self.head):
            is_plain_table = module in (*embeddings, self.head) and not any(module.children())
            if not is_plain_table and module is not self.layers:
                self._kept_wide.enter_context(self.widened(module))
        for table in (own for own in embeddings if not any(own.children())):
            table.padding_idx, table.forward = None, partial(self._look_up, table)
        for layer in self.layers:
            layer.forward = partial(self._run_layer, layer)

    @contextmanager
    def widened(self, module: Any) -> Iterator[None]:
        kept = [(parameter, parameter.data) for parameter in module.parameters()]
        adapted = [inner for inner in module.modules() if "merged_adapters" in vars(inner)]
        for parameter, data in kept:
            parameter.data = data.to(self.device, torch.float32, copy=bool(adapted))
        for inner in adapted:
            inner.merge()
        try:
            yield
        finally:
            for parameter, data in kept:
                parameter.data = data
            for inner in adapted:
                inner.merged_adapters.clear()

    def _look_up(self, embedding: Any, ids: torch.Tensor) -> Any:
        """The embedding's own forward, on only the rows that are needed."""
        wanted, places = ids.unique(return_inverse=True)
        rows = embedding.weight[wanted.cpu()].to(self.device, torch.float32)
        whole, embedding.weight = embedding.weight, torch.nn.Parameter(rows, False)
        try:
            return type(embedding).forward(embedding, places)
        finally:
            embedding.weight = whole

    def _run_layer(self, layer: Any, *arguments: Any, **options: Any) -> Any:
        with self.widened(layer):
            return type(layer).forward(layer, *arguments, **options)

    def lora_pairs(self) -> dict[str, tuple[Array, Array]]:
        """A and the scaled B of each layer that PEFT has adapted, by its weight's bare name."""
        pairs = {}
        for name, module in self._whole.named_modules():
            if "default" in getattr(module, "lora_A", ()):
                a, b = (m["default"].weight.double().cpu() for m in (module.lora_A, module.lora_B))
                pairs[bare(f"{name}.weight")] = a.numpy(), b.numpy() * module.scaling["default"]
        return pairs

    def with_tower(self) -> tuple[Any, Any]:
        """The model that takes images, with its tower widened for good, and its projector."""
        body = self._whole.base_model
        tower, projector = (module for module in body.children() if module is not self.model)
        tower.set_attn_implementation("sdpa")  # the eager form would take gigabytes
        for module in (tower, projector):
            layerwise.prepare(module, self.device)
            self._kept_wide.enter_context(self.widened(module))
        return body, projector

    def own_logits(self, ids: torch.Tensor) -> Any:
        """The logits of transformers' whole forward pass, which widens all the output layer."""
        with self.widened(self.head):
            return self._whole(input_ids=ids, use_cache=False).logits

    def hidden_states(self, ids: torch.Tensor, **past: Any) -> Any:
        return self.model(input_ids=ids, use_cache=bool(past), **past).last_hidden_state

    def logits(self, states: torch.Tensor, start: int) -> torch.Tensor:
        rows = self.head.weight[start : start + TABLE_ROWS].to(self.device, torch.float32)
        return final_logits(times(states, rows), self.model.config)
