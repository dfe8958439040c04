"""The plugin reads each form in which XLA prints a collective's groups. Four devices show few."""

import importlib
from pathlib import Path

import pytest

GLOBAL = "channel_id=1, use_global_device_ids=true, replica_groups="
EVERYONE = [list(range(8))]


@pytest.fixture
def hlo(monkeypatch):
    pytest.importorskip("numpy")
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2] / "python/jax_plugins")
    return importlib.import_module("rondo_cpu.hlo")


@pytest.mark.parametrize(
    ("attributes", "groups"),
    [
        (GLOBAL + "{{0,2},{7},{4,6,5,3,1}}", [[0, 2], [7], [4, 6, 5, 3, 1]]),
        (GLOBAL + "{}", EVERYONE),
        (GLOBAL + "[2,4]<=[8]", [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (GLOBAL + "[4,2]<=[2,4]T(1,0)", [[0, 4], [1, 5], [2, 6], [3, 7]]),
        (GLOBAL + "mesh['x'=2,'y'=4] {'x'}", [[0, 4], [1, 5], [2, 6], [3, 7]]),
        (GLOBAL + "mesh['x'=2,'y'=4] {'y','x'}", [[0, 4, 1, 5, 2, 6, 3, 7]]),
        (GLOBAL + "mesh['x'=2,'y'=4] {'y':(1)2}", [[0, 2], [1, 3], [4, 6], [5, 7]]),
        (GLOBAL + "mesh['x'=4,'y'=2] {'x':(2)2,'y'}", [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (
            GLOBAL + "mesh['x'=2,'y'=4], device_ids=([4,2]T(1,0)) {'y'}",
            [[0, 2, 4, 6], [1, 3, 5, 7]],
        ),
        (
            GLOBAL + "mesh['x'=2,'y'=4], device_ids=(7,0,1,2,3,4,6,5) {'y'}",
            [[7, 0, 1, 2], [3, 4, 6, 5]],
        ),
        (GLOBAL + "mesh['a\"]'=2,'b}'=4] {'b}'}", [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ("channel_id=1, replica_groups={{0}}", EVERYONE),
        ("replica_groups={{0}}", [[device] for device in range(8)]),
    ],
)
def test_groups(hlo, attributes, groups):
    metadata = 'metadata={op_name="it\'s channel_id=2, use_global_device_ids=true"}'
    module = hlo.parse(
        "ENTRY %main (x: f32[3]) -> f32[3] {\n"
        "  %x = f32[3]{0} parameter(0)\n"
        f"  ROOT %sum = f32[3]{{0}} all-reduce(%x), {attributes}, to_apply=%add, {metadata}\n"
        "}\n"
    )
    (collective,) = hlo.collectives(module)
    assert hlo.groups(collective, 8) == groups
