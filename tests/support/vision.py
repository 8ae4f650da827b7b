"""Images, and the kit's small vision models with their processors' files."""

import base64
import io

import numpy as np
from PIL import Image

from modelkiln.kit.checks import ACTIVE
from modelkiln.kit.models import LIMITS, MODELS, write_source
from support import task
from support.models import edit_json, edit_tensors, write_tokenizer

SMOLVLM = "HF://HuggingFaceTB/SmolVLM-256M-Instruct"
_TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}:\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else 'IMAGE' }}{% endfor %}{% endif %}"
    "</s>\n{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
)
_GEMMA = {
    "image_token": "<image_soft_token>",
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
}


def write_seeing(folder, family):
    config = MODELS[f"{family}-q0f16"][0]
    write_source(folder, config)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    if family == "gemma3":
        special, settings["extra_special_tokens"] = [*_GEMMA.values()], _GEMMA
        images, processor = {"size": {"height": 64, "width": 64}}, {"image_seq_length": 64}
    else:
        special = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
        images = {"size": {"longest_edge": 120}, "max_image_size": {"longest_edge": 60}}
        processor = {"image_seq_len": 4}
    write_tokenizer(folder, ("<unk>", "<s>", "</s>", *special), ACTIVE)
    edit_json(folder / "tokenizer_config.json", **settings)
    edit_json(folder / "preprocessor_config.json", image_mean=[0.4, 0.5, 0.6], **images)
    edit_json(folder / "processor_config.json", **processor)
    placeholder = _GEMMA["boi_token"] if family == "gemma3" else "<image>"
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("IMAGE", placeholder))
    # The names under which transformers saves these two.
    prefix = "language_model." if family == "gemma3" else "model."
    own = {"model.": "language_model.model." if family == "gemma3" else "model.text_model."}
    own |= {"vision_model.": f"{prefix}vision_model.", "connector.": f"{prefix}connector."}

    def rename(tensors):
        for name in list(tensors):
            first = name.partition(".")[0] + "."
            new = own.get(first, first) + name.removeprefix(first)
            tensors[new.replace("projection.weight", "projection_weight")] = tensors.pop(
                name
            ).astype(np.float32)

    edit_tensors(folder, rename)
    return folder


def seeing_task(model, **more):
    usual = {"conv_template": None, "quantization": "q0f16", "vision": True}
    return task(
        model, "seeing", **usual | {"overrides": {more.get("quantization", "q0f16"): LIMITS}} | more
    )


def speckled(width, height, seed=0):
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    )


def as_url(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def showing(*urls, question="What is it?", **more):
    parts = [{"type": "image_url", "image_url": {"url": url, **more}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]
