import os
import subprocess
import sys

import pytest

from modelkiln.errors import InputError
from modelkiln.libtvm import ffi, loading, offers
from support import cuda_emulator, with_tvm

LOAD = """
import ctypes, sys
from pathlib import Path
from modelkiln._util.gpu import find_gpu
from modelkiln.libtvm import ffi, loading
loading.load_cuda(find_gpu())
assert ffi.find("device_api.cuda")
print(Path("/proc/self/maps").read_text())
"""


@pytest.mark.parametrize("cuda", [126, 130])
def test_tvms_cuda_backend_binds_to_nvidias_own_runtime_for_the_driver(tmp_path, cuda):
    """Only the driver is emulated here. The loader checks every symbol, with its version."""
    environment = cuda_emulator.build_driver(tmp_path, cuda)
    (tmp_path / f"libcudart.so.{cuda // 10}").unlink()
    done = subprocess.run(
        [sys.executable, "-c", LOAD], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert [major for major in (12, 13) if f"libcudart.so.{major}" in done.stdout] == [cuda // 10]


def test_a_backend_of_another_build_is_refused_and_not_guessed_at():
    backend = loading.require(loading.CUDA_BACKEND).read_bytes()
    turned = loading.for_cuda_12(backend)
    assert sum(a != b for a, b in zip(backend, turned, strict=True)) == 2
    with pytest.raises(InputError, match="cannot be turned to CUDA 12"):
        loading.for_cuda_12(turned)


def test_values_come_back_from_tvm_as_they_went_in():
    loading.load_runtime()
    values = [None, True, -(2**40), "short", "a string that is long, with an é", [1, ["two"]]]
    assert ffi.function("ffi.Array")(*values) == values
    with pytest.raises(ffi.TvmError, match="out of bound"):
        ffi.function("ffi.ArrayGetItem")([1], 5)
    with pytest.raises(ffi.TvmError, match=r"has no no\.such"):
        ffi.function("no.such")


@pytest.mark.parametrize(
    ("version", "fills"), [("0.25.0.post1", False), ("0.26.0", True), ("0.27.0.post1", True)]
)
def test_each_release_says_what_it_offers(monkeypatch, version, fills):
    for name, value in with_tvm(version).items():
        monkeypatch.setenv(name, value)
    told = offers.query(sys.executable)
    assert (told["packages"], told["engine"]) == ({"apache-tvm": version}, False)
    words = {offers.FFI, offers.VM, offers.CUDA} | ({offers.POINTERS} if fills else set())
    assert offers.MEANINGS.keys() & told["offers"] == words


def test_a_runtime_that_makes_its_cache_in_another_way_does_not_offer_ours(monkeypatch):
    loading.load_runtime()
    assert offers.VM in offers.loaded_offers()
    real, name = ffi.function, "vm.builtin.paged_attention_kv_cache_create"
    one_more = lambda *arguments: real(name)(0, *arguments)  # noqa: E731
    monkeypatch.setattr(
        ffi, "function", lambda wanted: one_more if wanted == name else real(wanted)
    )
    assert offers.VM not in offers.loaded_offers()
