"""Builds the CUDA sources for the host under the shim, and routes CPU tensors to the result."""

import hashlib
import importlib.util
import os
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path

import pybind11
import torch
from filelock import FileLock

from rfops._backends.cuda.backend import CudaBackend
from rfops._backends.cuda.device import Gpu

ROOT = Path(__file__).parents[3]
KERNELS, SHIM, BUILD = ROOT / "kernels", Path(__file__).with_name("shim"), ROOT / "build" / "shim"
COMPILER = os.environ.get("CXX", "g++")
COMMON_FLAGS = [
    "-std=c++20",
    "-fPIC",
    "-fvisibility=hidden",
    "-U_FORTIFY_SOURCE",
    "-fno-strict-aliasing",
    "-fcf-protection=none",
]


def _compile_cached(suffix, inputs, get_arguments):
    """Run the compiler, unless it has already written a file for these `inputs`, and return that file."""
    target = BUILD / (hashlib.sha256(repr(inputs).encode()).hexdigest()[:24] + suffix)
    with FileLock(f"{target}.lock"):
        if not target.exists():
            subprocess.run([COMPILER, *get_arguments(), "-o", f"{target}.part"], check=True)
            os.replace(f"{target}.part", target)
    return target


def build(sanitizer=None, kernel_directory=KERNELS):
    """Return the path of the module built from the real bindings and the kernels in `kernel_directory`."""
    BUILD.mkdir(parents=True, exist_ok=True)
    # Sorted by content, so that a copy of the kernels in any directory reuses the objects of the original.
    headers = sorted(path.read_bytes() for path in [*kernel_directory.rglob("*.*h"), *SHIM.glob("*.h")])
    include_flags = [f"-I{SHIM}", f"-I{kernel_directory}"]
    binding_flags = [
        "-O1",
        f"-I{pybind11.get_include()}",
        f"-I{sysconfig.get_path('include')}",
        '-DRFOPS_ARCHITECTURES="host"',
    ]
    kernel_flags = ["-O1", "-g1", f"-fsanitize={sanitizer}"] if sanitizer else ["-O2"]
    if sanitizer == "address":
        kernel_flags.append("-DNDEBUG")  # so that the sanitizer reports an overrun, and not an assertion
    sources = {ROOT / "bindings" / "cuda.cpp": binding_flags, SHIM / "fibers.cpp": ["-O2"]}
    sources |= dict.fromkeys(sorted(kernel_directory.rglob("*.cu")), kernel_flags)

    def compile_source(source):
        flags = [*COMMON_FLAGS, *sources[source]]

        def get_arguments():
            header_flags = _precompile_header(flags) if source.suffix == ".cu" else []
            return [*flags, *include_flags, *header_flags, "-c", "-x", "c++", source]

        return _compile_cached(".o", (source.read_bytes(), headers, flags), get_arguments)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_source, sources))
    return _compile_cached(".so", objects, lambda: ["-shared", *objects])


def _precompile_header(flags):
    """Return the flags that load the standard headers precompiled, which saves a third of a build."""
    header = SHIM / "standard_headers.hpp"
    inputs = header.read_bytes(), flags, subprocess.check_output([COMPILER, "--version"])
    precompiled = _compile_cached(".h.gch", inputs, lambda: [*flags, "-x", "c++-header", header])
    return ["-include", precompiled.with_suffix("")]


@cache
def load():
    spec = importlib.util.spec_from_file_location(
        "_cuda_kernels", os.environ.get("RFOPS_SHIM_MODULE") or build()
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class EmulatedGpu(Gpu):
    load_module = staticmethod(load)

    def get_stream(self):
        return 0

    def allocate(self, shape, dtype):
        """Fill with NaN, which exposes any element that is read or returned before it is written."""
        tensor = super().allocate(shape, dtype)
        tensor.untyped_storage().fill_(255)
        return tensor

    def record_stream(self, table):
        pass

    def upload(self, array):
        return torch.from_numpy(array).clone()


class EmulatedBackend(CudaBackend):
    gpu_type = EmulatedGpu
    # Emulated tensor cores are slow, so small arrays use them only under the `kernel_family` fixture.
    coefficients = replace(CudaBackend.coefficients, tensor_job_latency=1e6)
