"""The emulated kernels under sanitizers, and injected faults that these must detect."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.backends.cuda import emulation, kernel_log

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="preloads sanitizers")

RUNTIMES = {"address": "libasan.so", "thread": "libtsan.so"}
# Recording allocation stacks and checking library calls would slow Python, and add nothing for the kernels.
SANITIZER_ENVIRONMENT = {
    "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    "TSAN_OPTIONS": "halt_on_error=1:ignore_interceptors_accesses=1",
}


def run_emulated(arguments, sanitizer, kernel_directory=emulation.KERNELS):
    """Run pytest in a new process on a build with `sanitizer`, and return its exit status and output."""
    environment = os.environ | SANITIZER_ENVIRONMENT | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    environment["RFOPS_SHIM_MODULE"] = str(emulation.build(sanitizer, kernel_directory))
    command = [sys.executable, "-m", "pytest", "-qx", "--capture=no", "-p", "no:cacheprovider", *arguments]
    if sanitizer:
        # The C++ library must be preloaded too, for exceptions to be intercepted.
        libraries = [
            subprocess.check_output([emulation.COMPILER, f"-print-file-name={name}"], text=True).strip()
            for name in (RUNTIMES[sanitizer], "libstdc++.so")
        ]
        # GCC's sanitizers predate the wider address randomisation of recent kernels.
        command = ["setarch", "--addr-no-randomize", "env", f"LD_PRELOAD={' '.join(libraries)}", *command]
    result = subprocess.run(command, env=environment, cwd=emulation.ROOT, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def list_registered_kernels():
    sources = (path.read_text(encoding="utf-8") for path in emulation.KERNELS.rglob("*.cu"))
    return {name for source in sources for name in re.findall(r"RFOPS_REGISTER_KERNEL\(\s*(\w+)", source)}


@pytest.mark.parametrize("sanitizer", RUNTIMES)
def test_sanitized_tests_reach_every_kernel_without_a_report(sanitizer):
    paths = [
        path
        for path in sorted((emulation.ROOT / "tests").rglob("test_*.py"))
        if re.search(r"mark\.sanitized", path.read_text(encoding="utf-8"))
        # ThreadSanitizer is slow at barriers, and this file's problems have many large thread blocks.
        and not (sanitizer == "thread" and path.match("operators/test_accuracy.py"))
    ]
    # Unrolled CG launches only the operator's kernels, which the other tests reach.
    arguments = [*paths, "-m", "sanitized", "-k", "emulated and not unrolled", "-p", kernel_log.__name__]
    status, log = run_emulated(arguments, sanitizer)
    assert status == 0, log[-6000:]
    assert "Sanitizer" not in log
    assert set(re.search(f"{kernel_log.PREFIX}(.*)", log)[1].split()) == list_registered_kernels()


@pytest.mark.parametrize(
    ("file", "correct", "faulty", "sanitizer", "report"),
    [
        (
            "range/spread.cu",
            "lowest_bin;\n      __syncthreads();",
            "lowest_bin;",
            "thread",
            "ThreadSanitizer: data race",
        ),
        (
            "range/spread.cu",
            "        }\n        __syncwarp();",
            "        }",
            "thread",
            "ThreadSanitizer: data race",
        ),
        (
            "range/spread.cu",
            "bin > kSpreadWindow - Taps",
            "bin > kSpreadWindow - Taps + 1",
            "address",
            "AddressSanitizer: global-buffer-overflow",
        ),
        ("range/spread.cu", "base + bin < bin_count", "base + bin <= bin_count", None, "Assertion"),
        (
            "range/window_spread.cu",
            "add_transmitter);\n    __syncthreads();",
            "add_transmitter);",
            "thread",
            "ThreadSanitizer: data race",
        ),
        (
            "range/window_interpolate.cu",
            "bin < windows.length",
            "bin <= windows.length",
            "address",
            "AddressSanitizer: heap-buffer-overflow",
        ),
    ],
    ids=["block barrier", "warp barrier", "shared index", "global index", "atomics barrier", "window index"],
)
def test_injected_fault_is_detected(tmp_path, file, correct, faulty, sanitizer, report):
    kernel_directory = shutil.copytree(emulation.KERNELS, tmp_path / "kernels")
    source = (kernel_directory / file).read_text()
    assert source.count(correct) == 1
    (kernel_directory / file).write_text(source.replace(correct, faulty))
    test = "tests/backends/cuda/test_kernels.py::test_kernels_with_several_thread_blocks_meet_tol"
    selection = f"emulated and range and {'fast' if 'window' in file else 'general'}"
    status, log = run_emulated([test, "-k", selection], sanitizer, kernel_directory)
    assert status != 0
    assert report in log
