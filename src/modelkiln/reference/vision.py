"""The source with its image tower, and its own processor, as transformers runs them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from PIL import Image

from modelkiln._util.tensors import Array
from modelkiln.reference.greedy import CACHE
from modelkiln.reference.layerwise import TABLE_ROWS
from modelkiln.reference.original import Original, explained, read_config
from modelkiln.reference.pretrained import Pretrained
from modelkiln.runtime.chat.messages import Message
from modelkiln.weights.design import Design


def processed(
    saved: Pretrained,
    messages: list[Message],
    image: Image.Image,
    variables: Mapping[str, Any],
    *,
    may_split: bool = True,
) -> tuple[list[int], Array]:
    """The tokens of a conversation with one image, and the pixels of that image's tiles."""
    with explained():
        is_gemma = read_config(saved).model_type == "gemma3"
        # SmolVLM's own class needs torchvision for its videos, and does with images what this does.
        name = "Gemma3" if is_gemma else "Idefics3"
        images = getattr(transformers, f"{name}ImageProcessorPil").from_pretrained(saved.model)
        if not may_split:
            images.do_image_splitting = False
        kind = getattr(transformers, f"{name}Processor")
        given, _ = kind.get_processor_dict(saved.model)
        own = {
            k: given[k]
            for k in ("chat_template", "image_seq_len", "image_seq_length")
            if k in given
        }
        tokenizer = transformers.AutoTokenizer.from_pretrained(saved.model)
        processor = kind(images, tokenizer, **{"chat_template": tokenizer.chat_template} | own)
        prompt = processor.apply_chat_template(messages, add_generation_prompt=True, **variables)
        made = processor(
            text=prompt, images=[[image]], add_special_tokens=False, return_tensors="pt"
        )
    return made["input_ids"][0].tolist(), made["pixel_values"].flatten(0, -4).numpy()


class SeeingSource:
    def __init__(self, saved: Pretrained, design: Design, device: torch.device) -> None:
        self._design, self._source = design, Original(saved, design.transformer.vocab_size, device)
        self._body, projector = self._source.with_tower()
        projector.register_forward_hook(lambda _, __, output: setattr(self, "embeddings", output))
        self.embeddings = torch.empty(0)
        """Those of each tile of the last prompt."""

    def decode(
        self, prompt: list[int], tiles: Array, choose: Callable[[Array], int | None]
    ) -> None:
        """Continue a prompt whose `tiles` have their channels first, until `choose` gives None."""
        source, design, cache = self._source, self._design, transformers.DynamicCache()
        ids, pixels = (
            torch.tensor([prompt], device=source.device),
            torch.from_numpy(tiles).to(source.device),
        )
        given = {"pixel_values": pixels[None]}
        if self._body.config.model_type == "gemma3":
            is_image = ids == self._body.config.image_token_id
            given = {"pixel_values": pixels, "token_type_ids": is_image.long()}
        while True:
            states = self._body(input_ids=ids, use_cache=True, **given, **{CACHE: cache})
            starts = range(0, design.transformer.vocab_size, TABLE_ROWS)
            logits = torch.cat(
                [source.logits(states.last_hidden_state[:, -1], n) for n in starts], 1
            )
            if (token := choose(logits[0, : design.active_vocab_size].cpu().numpy())) is None:
                return
            ids, given = torch.tensor([[token]], device=source.device), {}
