import json
import runpy

import pytest

from support import ROOT
from support.models import CASES, case

generate = runpy.run_path(str(ROOT / "scripts" / "conformance.py"))["main"]


@pytest.mark.parametrize("name", CASES)
def test_the_generator_gives_each_cases_tensors_and_logits(tmp_path, name):
    stored, config, output = case(name), tmp_path / "config.json", tmp_path / "case.json"
    logits = stored["reference"].pop("last_logits")
    config.write_text(json.dumps(stored["config"]))
    generate(config, output)
    # GPT-2's own checkpoint, and so its case, leaves out this prefix.
    tensors = json.loads(output.read_text().replace('"transformer.', '"'))["tensors"]
    assert tensors == stored["tensors"]

    output.write_text(json.dumps(stored))
    generate(config, output)
    made = json.loads(output.read_text())
    assert made["reference"].pop("last_logits") == pytest.approx(logits, abs=1e-3)
    assert made == stored
