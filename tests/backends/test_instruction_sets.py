"""The CPU's inner loops give the same bits in every instruction set, on x86-64 and on Arm.

Each runs in a small program of its own, under QEMU where this CPU is of another kind.
"""

import re
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from modelkiln._util.linker import find_linker
from modelkiln.backends.native import library
from modelkiln.backends.native.cpu import dispatch, isa, linear
from modelkiln.backends.native.ops.linear import Linear
from modelkiln.targets import Target, host_cpu
from modelkiln.weights.formats import QUANTIZATIONS
from support import THREADS, tool

SYMBOLS = [
    *(f"quantize__{name}" for name in ("q4f16_1", "q4f16_ft")),
    *("multiply__q4f16_1__4096", "multiply__q4f16_1__192", "multiply__q4f16_ft__256"),
    *(f"quantize__q4f16_mix_{bits}" for bits in (3, 5, 6, 8)),
    *(f"multiply_tiles__{bits}__64__17" for bits in (3, 5, 6, 8)),
    "attend_page__float16__40",
    "float_multiply__float16__520",
    "attend_packed__float16__40__40__40",
]
PROGRAM = r"""
#include <stdio.h>
struct {
  short x[3][4096], keys[2][16][40];
  int words[32 * 512];
  short scales[32 * 128], halves[32][520];
  float queries[2][48], tile[12][536];
} in;
struct {
  int records[128][3][17];
  float units[3], sums[7][3][32], mixed[2][48], masses[2][16], tops[2], products[12][32];
  short attended[14][40];
} out;
#define QUANTIZE(name) for (int t = 0; t < 3; t++) \
  kiln__quantize__##name(in.x[t], out.records[0][t], out.units + t, 128L, 51L)
#define MULTIPLY(name, n) \
  kiln__multiply__##name(out.sums[n], out.records, in.words, in.scales, 16L, 0L, 51L, 3L)
#define TILES(bits, n) QUANTIZE(q4f16_mix_##bits); \
  kiln__multiply_tiles__##bits##__64__17(out.sums[n], out.records, in.words, in.scales, \
                                         16L, 0L, 51L, 3L)
int main(void) {
  float cap = 4, factors[] = {0.2, 4};
  int spans[] = {0, 13, 3, 9};
  fread(&in, sizeof in, 1, stdin);
  QUANTIZE(q4f16_1);
  MULTIPLY(q4f16_1__4096, 0), MULTIPLY(q4f16_1__192, 1);
  QUANTIZE(q4f16_ft);
  MULTIPLY(q4f16_ft__256, 2);
  TILES(3, 3); TILES(6, 4); TILES(8, 5); TILES(5, 6);
  kiln__attend_page__float16__40(in.queries, out.mixed, out.masses, out.tops, &cap, spans,
                                 in.keys[0], in.keys[1], 40L, 0L, 13L, 2L);
  kiln__float_multiply__float16__520(out.products, in.tile, in.halves, 16L, 1L);
  kiln__attend_packed__float16__40__40__40(in.keys[1], in.halves, in.halves + 1, out.attended,
                                           factors, 250L, 14L, 300L, 200L, 20L);
  fwrite(&out, sizeof out, 1, stdout);
}
"""
HAS_AVX512 = "avx512_vnni" in Path("/proc/cpuinfo").read_text().split()


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    @cache
    def built(cpu):
        folder, compiler = tmp_path_factory.mktemp(cpu), find_linker(cpu)
        (folder / "main.c").write_text("".join(f"void kiln__{s}();" for s in SYMBOLS) + PROGRAM)
        (folder / "calls").write_text("".join(f"kiln__{symbol}\0" for symbol in SYMBOLS))
        files = [folder / "main.c", *dispatch.write_called([folder / "calls"], cpu, folder)]
        command = [compiler or tool(f"{cpu}-linux-gnu-gcc"), "-w", "-std=gnu11", "-static"]
        subprocess.run([*command, *files, "-o", folder / "main"], check=True)
        return folder / "main"

    return built


def results(*command):
    random = np.random.default_rng(0)
    x = random.normal(size=(3, 4096)).astype("float16")
    x[1], x[2] = 65504 * np.sign(x[1]), x[2] / 500
    words = random.integers(0, 2**32, 32 * 512, "uint32")
    words[:128] = 2**32 - 1  # with x[1], the largest sums that there can be
    x[1, :32] = 65504
    sizes = (2 * 16 * 40, 32 * (128 + 520))
    stored, halves = (random.normal(size=count).astype("float16") for count in sizes)
    arrays = [x, stored, words, halves, random.normal(0, 0.2, 2 * 48 + 12 * 536).astype("float32")]
    return subprocess.check_output(command, input=b"".join(a.tobytes() for a in arrays))


@pytest.mark.xdist_group("instruction sets")
@pytest.mark.parametrize(
    ("cpu", "model", "chosen"),
    [
        ("x86_64", "Haswell", "avx2"),
        ("aarch64", "cortex-a76", "dotprod"),
        ("aarch64", "cortex-a72", "neon"),
    ],
)
def test_each_cpu_takes_its_fastest_set_and_gives_the_bits_of_this_one(
    tmp_path, program, cpu, model, chosen
):
    here, log = results(program(host_cpu())), tmp_path / "log"
    assert np.count_nonzero(np.frombuffer(here, "int32")) > 0.8 * len(here) / 4
    qemu = [tool(f"qemu-{cpu}"), "-cpu", model, "-d", "in_asm", "-D", log]
    assert results(*qemu, program(cpu)) == here
    assert set(
        re.findall(r"IN: (?:float_multiply|multiply|attend)\w+__([a-z]\w+)\n", log.read_text())
    ) == {chosen}


@pytest.mark.skipif(not HAS_AVX512, reason="This CPU has no AVX-512 with VNNI.")
def test_a_library_takes_avx512_where_the_cpu_has_it_and_needs_it_nowhere_else(tmp_path):
    layer = Linear(QUANTIZATIONS["q4f16_1"], 64, 64, "float32", None, residual=False)
    path = tmp_path / "kernel.so"
    library.build_kernels({"kernel": lambda: linear.kernel(layer)}, Target("x86_64"), path, THREADS)
    text = subprocess.check_output([tool("objdump"), "-d", path], text=True)
    code = dict(re.findall(r"<(\S+)>:\n(.*?)(?:\n\n|\Z)", text, re.DOTALL))
    newer = {name for name in code if re.search(r"%zmm|%k[0-7]|%[xy]mm(1[6-9]|[23]\d)", code[name])}
    assert newer == {"multiply__q4f16_1__64__avx512", "quantize__q4f16_1__avx512"}
    assert "vpdpbusd" in code["multiply__q4f16_1__64__avx512"]

    probe = tmp_path / "probe.c"
    probe.write_text(
        f"int main(void) {{ return !({isa.BY_CPU['x86_64'][0].present}); }}", encoding="utf-8"
    )
    subprocess.run([find_linker("x86_64"), probe, "-o", tmp_path / "probe"], check=True)
    assert subprocess.call([tmp_path / "probe"]) == 0
