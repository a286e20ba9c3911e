import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# The bytes of shared memory that one program may have.
SHARED = {"sm_90": 227 << 10, "gfx942": 64 << 10}


@pytest.mark.parametrize("target", SHARED)
def test_every_configuration_builds_without_spills(target):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "tests.kernels.cross_compile", target]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    builds = json.loads(result.stdout)
    spilling = [name for name, configs in builds.items() if any(build["spills"] for build in configs)]
    assert spilling == ["planted spill"]
    for name, configs in builds.items():
        assert max(build["shared"] for build in configs) <= SHARED[target], name
        assert "odd" in name or configs[0]["wide"], f"{name} has no 16-byte loads"
        assert "scaled_mm" not in name or all(build["matrix"] for build in configs), f"{name} misses the fp8 units"
