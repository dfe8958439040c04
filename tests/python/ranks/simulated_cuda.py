"""The parts of torch.cuda that the cases use, over simulated_cuda.cpp."""

import ctypes
import subprocess
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.utils.cpp_extension import include_paths, library_paths

SOURCE = Path(__file__).with_suffix(".cpp")
ROOT = SOURCE.resolve().parents[3]


def build(driver, target):
    includes = [f"-I{ROOT / folder}" for folder in ("include", "src", "tests")]
    includes += [f"-isystem{path}" for path in include_paths()]
    libraries = [driver, *(f"-L{path}" for path in library_paths()), "-ltorch_cpu", "-lc10"]
    command = ["c++", "-std=c++20", "-shared", "-fPIC", *includes, SOURCE, *libraries, "-o", target]
    subprocess.run(command, check=True, timeout=900)


def install(path, gpu_count):
    library = ctypes.CDLL(path)
    library.end_capture.restype = ctypes.c_void_p

    class Graph:
        def replay(self):
            library.replay(self.instance)

    @contextmanager
    def capture(graph):
        library.begin_capture()
        yield
        graph.instance = ctypes.c_void_p(library.end_capture())

    torch.cuda._lazy_init = lambda: None
    torch.cuda.device_count = lambda: gpu_count
    torch.cuda.set_device = lambda device: library.use_gpu(device.index)
    torch.cuda.get_device_capability = lambda _: (9, 0)
    torch.cuda.CUDAGraph = Graph
    torch.cuda.graph = capture
