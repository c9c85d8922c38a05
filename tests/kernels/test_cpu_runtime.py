"""How the CPU kernels reach XLA: the structure layouts, the threads, the build and its cache."""

import ctypes
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import jaxlib
import numpy as np
import pytest

from shardgraph.kernels import BackendError, choose_chains
from shardgraph.kernels.cpu import abi, library
from shardgraph.kernels.pairwise.api import PAIR_LAYER
from shardgraph.kernels.pairwise.spec import PairwiseSpec, make_samples
from shardgraph.kernels.verification import jit_with_gradients

SPEC = PairwiseSpec(16, np.dtype("float32"), 3, 120, 120, True, True, True, hidden=32, heads=4)
CHOOSE_BACKEND = """
import sys
from shardgraph.kernels import choose_chains
print(choose_chains("auto", channels=4, hidden=8, dtype="float32", pairs=9)["pair_residual"], "numba" in sys.modules)
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_structure_layouts_match_the_header_of_jaxlib(tmp_path):
    structures = [x for x in vars(abi).values() if isinstance(x, type) and issubclass(x, ctypes.Structure)]
    assertions = [
        f"offsetof(struct {structure.__name__}, {name}) == {getattr(structure, name).offset}"
        for structure in structures
        for name, _ in structure._fields_
    ]
    # The handler passes the size of each argument structure that it builds.
    built = (abi.ScheduleArgs, abi.CreateFutureArgs, abi.CompleteFutureArgs, abi.DestroyErrorArgs)
    assertions += [f"sizeof(struct {structure.__name__}) == {ctypes.sizeof(structure)}" for structure in built]
    major, minor = abi.API_VERSION
    assertions += [f"XLA_FFI_API_MAJOR == {major} && XLA_FFI_API_MINOR >= {minor}"]
    assertions += [f"XLA_FFI_Extension_Metadata == {abi.METADATA_EXTENSION}"]
    lines = ['#include "xla/ffi/api/c_api.h"', *(f'_Static_assert({x}, "{x}");' for x in assertions)]
    (tmp_path / "layouts.c").write_text("\n".join(lines))
    assert len(structures) > 10
    subprocess.run(
        ["cc", "-fsyntax-only", f"-I{Path(jaxlib.__file__).parent / 'include'}", tmp_path / "layouts.c"], check=True
    )


def test_results_are_bit_identical_for_any_thread_count(monkeypatch):
    sample = next(make_samples(SPEC))
    # Subnormal numbers would show a thread whose floating-point mode differs.
    for name in ("z", "row_term", "column_term"):
        np.moveaxis(sample.differentiable[name], 1 if name == "z" else 0, 0)[2] *= 1e-39
    results = []
    for thread_count in (1, 2, 7):
        monkeypatch.setattr(library, "count_cores", lambda count=thread_count: count)
        run_layer = jit_with_gradients(PAIR_LAYER.get_function("numba"))
        results += [jax.device_get(run_layer(sample.differentiable, sample.fixed)) for _ in range(3)]
    for result in results[1:]:
        jax.tree.map(np.testing.assert_array_equal, result, results[0])


def test_auto_selects_the_cpu_kernels_except_in_float64():
    choices = choose_chains("auto", channels=48, hidden=96, dtype="float32", pairs=1000)
    assert {choice.implementation for choice in choices.values()} == {"numba"}
    assert PAIR_LAYER.choose("auto", replace(SPEC, dtype=np.dtype("float64"))).implementation == "xla"
    with pytest.raises(BackendError, match="numba takes float32 or bfloat16, not float64"):
        PAIR_LAYER.choose("numba", replace(SPEC, dtype=np.dtype("float64")))


@pytest.mark.slow
def test_auto_falls_back_if_the_build_fails_and_a_cached_build_needs_no_numba(tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/numba.py").write_text("raise ImportError('Numba is broken')")

    def choose_backend(python_path):
        environment = os.environ | {"SHARDGRAPH_CACHE": str(tmp_path / "cache"), "PYTHONPATH": python_path}
        return subprocess.check_output([sys.executable, "-P", "-c", CHOOSE_BACKEND], env=environment, text=True)

    failed = choose_backend(str(tmp_path / "broken"))
    assert "implementation='xla'" in failed and "Numba is broken" in failed
    built = choose_backend("")
    assert "implementation='numba'" in built and built.endswith(" False\n")
    assert choose_backend(str(tmp_path / "broken")) == built


@pytest.mark.slow
@pytest.mark.parametrize(
    ("triple", "cpu", "instruction"),
    [("aarch64-linux-gnu", "neoverse-n1", "fmla"), ("x86_64-linux-gnu", "skylake-avx512", "zmm")],
)
def test_kernels_compile_for_other_cpus(triple, cpu, instruction):
    script = f"""
from llvmlite import binding
from shardgraph.kernels import cpu_build
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
module, machine = cpu_build.compile_module(), binding.Target.from_triple("{triple}").create_target_machine("{cpu}")
module.triple, module.data_layout = "{triple}", str(machine.target_data)
cpu_build.emit_object_code(module, machine)
print(machine.emit_assembly(module))
"""
    environment = os.environ | {"NUMBA_OPT": "0"}
    assert instruction in subprocess.check_output([sys.executable, "-P", "-c", script], env=environment, text=True)
