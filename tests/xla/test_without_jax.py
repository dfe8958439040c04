"""What `rondo run --jax-cpu` sets, and the names that only have to exist."""

import re
import sys
from pathlib import Path

NAMES = Path(__file__).resolve().parents[2] / "src/xla/names.c"
CALL = """if True:
    import ctypes, os, sys
    library = ctypes.CDLL(os.environ["MPITRAMPOLINE_LIB"])
    text = ctypes.create_string_buffer(1024)
    for name in sys.argv[1:]:
        code = library["MPIABI_" + name]()
        library.MPIABI_Error_string(code, text, ctypes.byref(ctypes.c_int()))
        print(code != 0, text.value.decode())
"""


def variables(rondo, *flags, **given):
    lines = rondo("run", *flags, "env", "-0", env=given).stdout.split("\0")
    return dict(line.split("=", 1) for line in lines if line)


def test_a_function_that_only_exists_names_itself(rondo):
    functions = re.findall(r"\bF\(([A-Z]\w+)\)", NAMES.read_text())
    assert "Bcast" in functions
    lines = rondo("run", "--jax-cpu", sys.executable, "-c", CALL, *functions).stdout.splitlines()
    assert [line.partition(": Rondo is not an MPI")[0] for line in lines] == [
        f"True Rondo: MPI_{name}" for name in functions
    ]


def test_only_the_flag_selects_it(rondo):
    added = variables(rondo, "-n", 1, "--jax-cpu").keys() - variables(rondo, "-n", 1).keys()
    assert {"JAX_CPU_COLLECTIVES_IMPLEMENTATION", "MPITRAMPOLINE_LIB"} <= added
    assert {"JAX_COORDINATOR_ADDRESS", "OMPI_COMM_WORLD_RANK"} <= added


def test_another_launcher_keeps_its_variables(rondo, build_dir):
    found = variables(rondo, "--jax-cpu", OMPI_COMM_WORLD_RANK="5", PYTHONPATH="mine")
    assert found["OMPI_COMM_WORLD_RANK"] == "5"
    assert "JAX_COORDINATOR_ADDRESS" not in found
    assert found["PYTHONPATH"].endswith(":mine")
    folder = build_dir / "lib/rondo/jax"
    assert found["MPITRAMPOLINE_LIB"] == str(folder / "librondo-xla.so")
    assert str(folder) not in found["LD_PRELOAD"] + found.get("LD_LIBRARY_PATH", "")
