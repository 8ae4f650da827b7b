"""Gives llama.cpp a Llama checkpoint, serves it, and reads back the weights that it makes."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import numpy as np
import urllib3
from openai import OpenAI
from safetensors.numpy import load_file

from benchmarks.measure import downloaded, process
from modelkiln import families
from modelkiln.families import Transformer
from modelkiln.reference.layerwise import Reader
from modelkiln.settings import load_settings
from modelkiln.source import open_source
from support import ROOT, wait_for
from support.servers import free_port

_HOME = ROOT / ".tools" / ".llama-server"
PROGRAMS = _HOME / "build" / "bin"
"""`make bench` compiles them for this CPU. conda-forge's build has no AVX2, and is no baseline."""
PEER = [
    *("env", f"LLAMA_CPP_LIB_PATH={PROGRAMS}", _HOME / "bin" / "python", "-I"),
    Path(__file__).with_name("peer.py"),
]


_NAMES = {
    "embed": "token_embd",
    "attention_norm": "attn_norm",
    "qkv": "attn_q attn_k attn_v",
    "out": "attn_output",
    "mlp_norm": "ffn_norm",
    "up": "ffn_gate ffn_up",
    "down": "ffn_down",
    "final_norm": "output_norm",
}
"""The tensors of a GGUF file that each of our parameters stacks."""


def _paired(name: str, values: np.ndarray, head_dim: int, *, back: bool = False) -> np.ndarray:
    """llama.cpp rotates neighbouring values of a head, where transformers takes its two halves."""
    if not name.endswith(("q_proj.weight", "k_proj.weight")):
        return values
    halves = (head_dim // 2, 2) if back else (2, head_dim // 2)
    return values.reshape(-1, *halves, values.shape[1]).swapaxes(1, 2).reshape(values.shape)


def _add_smollm_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    special = {token["id"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    writer.add_token_types(
        [kinds.CONTROL if n in special else kinds.NORMAL for n in range(len(vocabulary))]
    )
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_add_bos_token(False)
    writer.add_bos_token_id(vocabulary["<|im_start|>"])
    writer.add_eos_token_id(vocabulary["<|im_end|>"])


def write_gguf(folder: Path, path: Path) -> None:
    """A SmolLM2, in float16."""
    source = open_source(str(folder))
    transformer = families.describe(source.config)
    attention, writer = (
        transformer.layers[0].attention,
        gguf.GGUFWriter(path, "llama", use_temp_file=True),
    )
    writer.add_block_count(len(transformer.layers))
    writer.add_context_length(transformer.context)
    writer.add_embedding_length(transformer.hidden)
    writer.add_feed_forward_length(transformer.layers[0].mlp.intermediate)
    writer.add_head_count(attention.heads)
    writer.add_head_count_kv(attention.kv_heads)
    writer.add_rope_freq_base(attention.rope.theta)
    writer.add_layer_norm_rms_eps(transformer.norm_epsilon)
    _add_smollm_tokenizer(writer, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(transformer.layers))
    for name, tensor in source.tensors().items():
        values = _paired(
            name, tensor.rows(0, tensor.shape[0]).astype(np.float32), attention.head_dim
        )
        writer.add_tensor(
            names.get_name(name, [".weight"]),
            values.astype(np.float16) if values.ndim > 1 else values,
        )
    _write(writer)


def write_lora_gguf(adapter: Path, head_dim: int, layers: int, path: Path) -> None:
    """A PEFT LoRA of a SmolLM2 in float16, as `--lora` takes it."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    alpha = json.loads((adapter / "adapter_config.json").read_text())["lora_alpha"]
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, values in load_file(adapter / "adapter_model.safetensors").items():
        module, _, part = name.removeprefix("base_model.model.").partition(".lora_")
        if part[0] == "B":
            values = _paired(f"{module}.weight", values, head_dim)
        writer.add_tensor(
            f"{names.get_name(module)}.weight.lora_{part[0].lower()}", values.astype(np.float16)
        )
    _write(writer)


def _write(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert_gguf(folder: Path, path: Path) -> None:
    """Any model that llama.cpp's converter knows, in float16."""
    script = _HOME / "llama.cpp" / "convert_hf_to_gguf.py"
    process(sys.executable, script, folder, "--outtype", "f16", "--outfile", path)


def read_gguf(path: Path, transformer: Transformer) -> tuple[int, Reader]:
    """The bytes of the tensors of a tied Llama or Granite, and a reader of their values."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    head_dim = transformer.layers[0].attention.head_dim

    def values(name: str) -> np.ndarray:
        tensor = stored[f"{name}.weight"]
        whole = gguf.dequantize(tensor.data, tensor.tensor_type)
        return _paired(f"{name[-1]}_proj.weight", whole, head_dim, back=True)

    read = {}
    for param in transformer.params():
        block = "" if param.layer is None else f"blk.{param.layer}."
        read[param.name] = np.concatenate([values(block + n) for n in _NAMES[param.role].split()])
    size = sum(int(tensor.n_bytes) for tensor in stored.values())
    return size, lambda param, start, stop: read[param.name][start:stop]


def q4_0(size: str, scratch: Path) -> Path:
    """A SmolLM2 with every matrix in Q4_0, which has the 4.5 bits a weight of q4f16_1."""
    write_gguf(downloaded(size), scratch / "f16.gguf")
    return _to_q4_0(scratch / "f16.gguf", scratch / f"{size}.gguf")


def any_q4_0(folder: Path, scratch: Path, *options: str) -> Path:
    """The same of any model that llama.cpp's converter knows, with no tokenizer."""
    script, floats = Path(__file__).with_name("convert_without_tokenizer.py"), scratch / "f16.gguf"
    command = [sys.executable, "-I", script, _HOME / "llama.cpp", folder, *options]
    process(*command, "--outtype", "f16", "--outfile", floats)
    return _to_q4_0(floats, scratch / "q4_0.gguf")


def _to_q4_0(source: Path, weights: Path) -> Path:
    process(PROGRAMS / "llama-quantize", "--pure", source, weights, "Q4_0")
    source.unlink()
    return weights


@contextmanager
def llama_server(weights: Path, *more: object) -> Iterator[OpenAI]:
    port, threads = free_port(), load_settings().thread_count
    address = f"http://127.0.0.1:{port}"
    options = f"--port {port} --threads {threads} --ctx-size 8192 --chat-template chatml".split()

    def answers() -> bool:
        with suppress(urllib3.exceptions.HTTPError):
            return urllib3.request("GET", f"{address}/health", retries=False).status == 200
        return False

    command = [PROGRAMS / "llama-server", "--model", weights, *options, *more]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **quiet) as running:
        try:
            wait_for(answers, "llama.cpp's server", 120)
            yield OpenAI(base_url=f"{address}/v1", api_key="none", max_retries=0)
        finally:
            running.terminate()
