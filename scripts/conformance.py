"""Writes the part of a conformance case that transformers gives.

    python scripts/conformance.py CONFIG.json tests/data/conformance/NAME.json

CONFIG.json is a small model's. The case gets it as `config`, each tensor's shape and mean as
`tensors`, and the logits after 48 tokens as `reference`. No family's description is used, so the
case can judge one. Where mlc-llm has the family, `weights` and `chat_config` are what it writes
for that checkpoint. Written again with the same config, a case changes only its logits.
"""

import json
import sys
import tempfile
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.numpy import save_file
from safetensors.torch import load_file

from modelkiln.kit.models import noise

TOKENS = 48
Case = dict[str, Any]


def tensors_of(config: Case) -> Case:
    """As transformers saves a new model. Only a norm's gains start at a mean other than 0."""
    settings = transformers.AutoConfig.for_model(**deepcopy(config))
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(folder)
        saved = load_file(Path(folder, "model.safetensors"))
    return {name: [list(t.shape), float(t.eq(1).all())] for name, t in sorted(saved.items())}


def reference_of(case: Case, ids: list[int]) -> Case:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(case["config"]), encoding="utf-8")
        tensors = {name: noise(name, *how) for name, how in case["tensors"].items()}
        save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
        logits = model(torch.tensor([ids])).logits[0, -1]
    return {"input_ids": ids, "last_logits": [round(value, 4) for value in logits.tolist()]}


def dumps(value: Any, depth: int = 0) -> str:
    """A line for each setting and each tensor."""
    if not isinstance(value, dict) or not value or depth > 2:
        return json.dumps(value)
    indent = "\n" + " " * depth
    lines = (f"{indent} {json.dumps(key)}: {dumps(v, depth + 1)}" for key, v in value.items())
    return "{" + ",".join(lines) + indent + "}"


def main(config_file: Path, case_file: Path) -> None:
    config = json.loads(config_file.read_bytes())
    case = json.loads(case_file.read_bytes()) if case_file.exists() else {}
    if case.get("config") != config:
        case = {"config": config, "tensors": tensors_of(config)}
    vocabulary = config.get("text_config", config)["vocab_size"]
    drawn = np.random.RandomState(0).randint(3, min(vocabulary, 500), TOKENS).tolist()
    case["reference"] = reference_of(case, case.get("reference", {}).get("input_ids", drawn))
    case_file.write_text(dumps(case) + "\n", encoding="utf-8")


if __name__ == "__main__":
    if not sys.argv[2:] or sys.argv[3:]:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
