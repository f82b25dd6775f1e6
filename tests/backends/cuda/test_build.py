"""The checks of the nvcc build that need no GPU."""

import os
import re
import shutil
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import torch

from rfops._backends.cuda.backend import CudaBackend
from rfops._backends.cuda.channel_groups import ChannelLayout
from rfops._backends.cuda.device import call_in_new_thread
from rfops._cli.info import describe_installation
from rfops._core.cuda_extension import load_extension
from rfops._planning.interpolation_kernel import design_kernel
from tests.backends.cuda.emulation import BUILD, KERNELS
from tests.helpers.assertions import check_accuracy
from tests.helpers.problems import DOUBLE, SINGLE, make_random_problem

# Instructions for each channel and voxel in the innermost loop, with four tap_count and no gains.
MAX_INSTRUCTION_COUNTS = {
    ("window_interpolate", ChannelLayout.MONOSTATIC): 60,
    ("window_interpolate", ChannelLayout.ARRAY): 43,
    ("window_spread", ChannelLayout.MONOSTATIC): 74,
    ("window_spread", ChannelLayout.ARRAY): 58,
}
SOURCES = {path.stem: path for path in sorted(KERNELS.rglob("*.cu")) if path.stem != "program"}
PTX_DIRECTORY = os.environ.get("RFOPS_PTX_DIRECTORY")  # of a build for sm_90, which saves compiling again
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


@cache
def compile_cubin(name, architecture):
    """Return the cubin's path and the assembler's report."""
    BUILD.mkdir(parents=True, exist_ok=True)
    target = BUILD / f"{name}-{architecture}-{os.environ.get('PYTEST_XDIST_WORKER', 'main')}.cubin"
    flags = [
        "-std=c++20",
        "-O3",
        "-DNDEBUG",
        f"-arch={architecture}",
        "-Xptxas=-v",
        "-Werror=all-warnings",
        "-cubin",
    ]
    source = f"{PTX_DIRECTORY}/{name}.ptx" if PTX_DIRECTORY and architecture == "sm_90" else SOURCES[name]
    command = ["nvcc", *flags, f"-I{KERNELS}", source, "-o", target]
    return target, subprocess.run(command, capture_output=True, text=True, check=True).stderr


@needs_nvcc
@pytest.mark.parametrize("name", SOURCES)
def test_single_precision_kernels_do_not_spill(name):
    log = compile_cubin(name, "sm_90")[1]
    spills = re.findall(
        r"properties for (\w+_kernel\w*)\n.* (\d+) bytes spill stores, (\d+) bytes spill loads", log
    )
    assert spills
    # "Id" opens the mangled template arguments of a double kernel.
    assert [entry for entry in spills if "_kernelId" not in entry[0] and entry[1:] != ("0", "0")] == []


@needs_nvcc
@pytest.mark.parametrize("architecture", ["sm_75", "sm_120"])
def test_tensor_core_kernels_compile_for_the_oldest_and_newest_gpu(architecture):
    assert compile_cubin("tensor", architecture)[1].count("Compiling entry function") == 4


@needs_nvcc
@pytest.mark.skipif(
    not (shutil.which("cuobjdump") and shutil.which("nvdisasm")), reason="needs cuobjdump and nvdisasm"
)
@pytest.mark.parametrize(("name", "layout"), MAX_INSTRUCTION_COUNTS)
def test_window_kernel_inner_loop_is_within_instruction_limit(name, layout):
    path, log = compile_cubin(name, "sm_90")
    (symbol,) = re.findall(rf"Compiling entry function '(\w*ChannelLayoutE{layout:d}ELi4ELb0E\w*)'", log)
    listing = subprocess.check_output(["cuobjdump", "-sass", "--function", symbol, path], text=True)
    instructions = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?);", listing)
    branches = ((index, re.search(r"BRA.* (0x[0-9a-f]+)", text)) for index, text in enumerate(instructions))
    loops = [instructions[int(match[1], 16) // 16 : index + 1] for index, match in branches if match]
    loop = min((loop for loop in loops if any("MUFU.SIN" in text for text in loop)), key=len)
    access, accesses_per_channel = ("ATOMS", 8) if name == "window_spread" else ("LDS.64", 4)
    channel_count = sum(access in text for text in loop) / accesses_per_channel
    assert len(loop) / channel_count <= MAX_INSTRUCTION_COUNTS[name, layout]


def test_backend_without_extension_raises_with_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "rfops._cuda_kernels", None)
    load_extension.cache_clear()
    with pytest.raises(RuntimeError, match="RFOPS_NVCC=pypi pip install"):
        CudaBackend(torch.device("cuda", 99), torch.complex64)  # a device that no other test has cached
    assert "no CUDA kernels" in describe_installation()


@pytest.mark.parametrize("cuda_device", ["emulated"], indirect=True)
@pytest.mark.parametrize(("dtype", "min_tol"), [(SINGLE, 3e-6), (DOUBLE, 1e-13)])
def test_range_method_has_a_kernel_for_every_tol(cuda_device, dtype, min_tol):
    for tol in np.geomspace(min_tol, 0.1, 12):
        for rx_count in (1, 8):
            problem = make_random_problem(band=(1e7, 3e8), tx=1, rx=rx_count, shape=(3, 3, 2))
            check_accuracy(cuda_device, problem, dtype, tol=tol, method="range")


@pytest.mark.parametrize(("tap_count", "max_coefficient_count", "min_tol"), [(8, 12, 2e-14), (12, 16, 2e-14)])
def test_kernel_polynomials_fit_the_compiled_lengths(tap_count, max_coefficient_count, min_tol):
    tols = min_tol * 2 ** (np.arange(round(4 * np.log2(0.07 / min_tol))) / 4)
    designs = filter(None, (design_kernel(tap_count, float(tol)) for tol in tols))
    assert max(len(design.coefficients) for design in designs) <= max_coefficient_count


def test_upload_thread_starts_after_the_main_thread_ends():
    script = (
        "import threading; from rfops._backends.cuda.device import call_in_new_thread\n"
        "def run(): threading.main_thread().join(); print(call_in_new_thread(lambda: 42))\n"
        "threading.Thread(target=run).start()"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "42\n"
    with pytest.raises(ZeroDivisionError):
        call_in_new_thread(lambda: 1 / 0)
