import json
import subprocess
import sys

import pytest


def test_both_sides_keep_the_same_rows():
    pytest.importorskip("datasets", reason="the bench group is not installed")
    # It forks, which a process that has run other tests' threads must not do.
    options = "images=8, scale=2, workers=2, model='random:tiny-omni'"
    code = f"import json; from omnigrpo.core.benchmarks.prepare import run; print(json.dumps(run({options})))"
    result = json.loads(
        subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE).stdout
    )
    assert result["ours"]["counts"] == result["datasets_map"]["counts"]
    assert (sum(result["ours"]["counts"]), sum(result["ours_at_scale"]["counts"])) == (80, 160)
    assert result["speedup"] == result["datasets_map"]["seconds"] / result["ours"]["seconds"]
