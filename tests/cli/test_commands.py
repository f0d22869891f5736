import json
import subprocess
import sys

import pytest

from dtp.cli.main import main
from tests.conftest import run_command


def test_the_demo_prints_and_runs_each_command_and_loads_no_gl(tmp_path):
    out, overlay = tmp_path / "my demo", tmp_path / "short.yaml"
    overlay.write_text("trainer: {max_steps: 3}")
    script = (
        "from dtp.cli.main import run; run(); import psutil; print([m.path for m in psutil.Process().memory_maps()])"
    )
    options = ["--out", out, "--config", overlay, "--demonstrations", "20", "--episodes", "2"]

    printed = subprocess.check_output([sys.executable, "-c", script, "demo", *options], text=True)

    assert [line.split()[2] for line in printed.splitlines() if line.startswith("$ dtp")] == [
        "collect",
        "fit",
        "export",
        "eval",
        "report",
    ]
    assert {path.name for path in out.iterdir()} == {
        "shards",
        "run",
        "policy",
        "results",
        "report.html",
        "episodes.gif",
    }
    assert json.loads((out / "results" / "summary.json").read_text())["step"] == 3
    assert not any(library in printed for library in ("libGL", "libEGL", "libOSMesa"))


def test_help_imports_nothing_heavy():
    script = (
        "import sys; from dtp.cli.main import main; main([]); print({'torch', 'numpy', 'pydantic'} & set(sys.modules))"
    )

    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("set()\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["conver"], "Did you mean 'convert'?"),
        (["convert", "kukka", "--out", "x"], "Did you mean 'kuka'?"),
        (["describe", "nowhere"], "holds no shards"),
        (["eval", "tabletop", "--policy", "scripted", "--out", "x", "--set", "tasks=[lyft]"], "Did you mean 'lift'?"),
        (["report", ".", "--out", "x.html"], "holds no results"),
    ],
)
def test_a_mistake_ends_with_a_message_and_no_traceback(tmp_path, arguments, message):
    result = run_command(*arguments, cwd=tmp_path)

    assert result.returncode == 1
    assert result.stderr.startswith("Error: ")
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


def test_describe_prints_json_and_plans_a_config(shards, capsys):
    main(["describe", str(shards), "--json", "--config", "oxe"])

    assert json.loads(capsys.readouterr().out)["datasets"]["counting"]["passes"] == 100_000 * 8192 / 80
