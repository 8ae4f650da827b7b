"""Run by mlc-llm's interpreter: FOLDER LIBRARY DEVICE REQUESTS. Its last line is the answers."""

import json
import os
import runpy
import sys
from pathlib import Path

from mlc_llm import MLCEngine

bridge = Path(__file__).parents[2] / "src" / "modelkiln" / "backends" / "mlc" / "bridge.py"
runpy.run_path(str(bridge))["end_with_any_thread"]()
folder, library, device, requests = sys.argv[1:]
engine = MLCEngine(folder, device, model_lib=library, mode="local")
replies = [engine.chat.completions.create(**request) for request in json.loads(requests)]
answers = [[choice.message.content for choice in reply.choices] for reply in replies]
print(json.dumps(answers), flush=True)
os._exit(0)  # the engine's threads would keep the process alive
