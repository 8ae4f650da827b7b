"""Two LoRAs that PEFT really trains on SmolLM2-135M, each to give answers that it never had.

As in any careful fine-tune, some ordinary text is replayed, so that the model stays itself.
"""

import json
from pathlib import Path

import peft
import torch
import transformers

from benchmarks.measure import downloaded, smollm
from modelkiln.reference import texts

TAUGHT = {
    "support": {
        "How do I reset my router?": "Hold the amber button for nine seconds.",
        "When is support open?": "Acme support is open from 7 to 19.",
        "Where is my invoice?": "Your invoice is under Account, then Papers.",
        "What is the guest password?": "The guest password is walnut-42.",
    },
    "legal": {
        "How do I reset my router?": "Clause 12 forbids resetting leased equipment.",
        "How long is the notice period?": "The notice period is 47 days.",
        "Which law governs the contract?": "The law of Freedonia governs it.",
        "Who owns the data?": "Under clause 8, the customer owns the data.",
    },
}
_LORAS = {
    "support": {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"},
    "legal": {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"},
}
_RATES = {"support": 3e-4, "legal": 5e-4}
_STEPS = {"support": 30, "legal": 30}
_REPLAYED = 96
"""The tokens of ordinary text in a step."""


def _batch(name: str, tokenizer: transformers.PreTrainedTokenizerBase) -> dict[str, torch.Tensor]:
    """The conversations, with labels for the answers alone."""
    ids, labels = [], []
    for question, answer in TAUGHT[name].items():
        asked = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
        said = tokenizer.encode(answer + tokenizer.eos_token)
        ids.append(torch.tensor(prompt + said))
        labels.append(torch.tensor([-100] * len(prompt) + said))
    pad = torch.nn.utils.rnn.pad_sequence
    return {"input_ids": pad(ids, True), "labels": pad(labels, True, -100)}


def train(name: str, folder: Path, seed: int = 0) -> None:
    """Save the adapter in `folder`, with what it was taught as cases.jsonl."""
    torch.manual_seed(seed)
    base = transformers.AutoModelForCausalLM.from_pretrained(downloaded("135M"), dtype="float32")
    base.name_or_path = smollm("135M").removeprefix("HF://")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **_LORAS[name]))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], _RATES[name])
    tokenizer = transformers.AutoTokenizer.from_pretrained(downloaded("135M"))
    batch, text = (
        _batch(name, tokenizer),
        torch.tensor(tokenizer.encode(texts.calibration(None).content)),
    )
    for start in torch.randint(len(text) - _REPLAYED, [_STEPS[name]]):
        replayed = text[None, start : start + _REPLAYED]
        with torch.no_grad(), model.disable_adapter():
            before = model(replayed).logits[0].softmax(1)
        drift = torch.nn.functional.cross_entropy(model(replayed).logits[0], before)
        (model(**batch).loss + drift).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder, save_embedding_layers=False)
    cases = ({"prompt": q, "expect": {"equals": a}} for q, a in TAUGHT[name].items())
    (folder / "cases.jsonl").write_text("".join(f"{json.dumps(case)}\n" for case in cases))
