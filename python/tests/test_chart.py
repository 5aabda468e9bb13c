"""`scripts/draw_chart.py`, on a report from the CPU device with rows added."""

import json
import sys

import pytest

from c_programs import ROOT, run
from rig import run_command

pytest.importorskip("matplotlib")


def draw(report, folder):
    (folder / "copy.json").write_text(json.dumps(report))
    return run(
        sys.executable, ROOT / "scripts/draw_chart.py", folder / "copy.json", folder / "c.svg"
    )


def test_only_verified_rates_from_a_gpu_are_drawn(tmp_path):
    report = json.loads(run_command("bench", "copy", "--quick", "--json", "--device=cpu").stdout)
    assert "with a GPU" in draw(report, tmp_path).stderr
    for result in [each for each in report["results"] if each["name"].endswith("/memcpy")]:
        for method in "driver", "link":
            report["results"].append(result | {"name": result["name"].replace("memcpy", method)})
    assert draw(report, tmp_path).returncode == 0
    assert "Pageable memory, gpuferry" in (tmp_path / "c.svg").read_text()
    report["results"][0]["verified"] = False
    assert "no verified results" in draw(report, tmp_path).stderr
