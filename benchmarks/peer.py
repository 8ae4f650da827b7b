"""llama.cpp, through llama-cpp-python. It runs in an environment of its own.

python peer.py quantize F16_GGUF OUTPUT THREADS
python peer.py time GGUF THREADS PREFILLED PROMPT DECODED [LORA_GGUF]
"""

import ctypes
import json
import sys
import time

import llama_cpp


def quantize(source: str, output: str, threads: str) -> None:
    """Every matrix in Q4_0, which has the 4.5 bits a weight of q4f16_1."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.pure = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0, True
    options.nthread = int(threads)
    sys.exit(
        llama_cpp.llama_model_quantize(source.encode(), output.encode(), ctypes.byref(options))
    )


def timed(path: str, *more: str) -> None:
    """For each line of input, prints the seconds to prefill and to decode."""
    threads, prefilled, prompt, decoded = map(int, more[:4])
    model = llama_cpp.Llama(
        path,
        n_ctx=512,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=True,
        verbose=False,
        lora_path=more[4] if more[4:] else None,
    )
    for _ in sys.stdin:
        model.reset()
        start = time.perf_counter()
        model.eval(list(range(100, 100 + prefilled)))
        prefilling = time.perf_counter() - start
        model.reset()
        model.eval(list(range(100, 100 + prompt)))
        start = time.perf_counter()
        for token in range(decoded):
            model.eval([200 + token])
        print(json.dumps([prefilling, time.perf_counter() - start]), flush=True)


if __name__ == "__main__":
    {"quantize": quantize, "time": timed}[sys.argv[1]](*sys.argv[2:])
