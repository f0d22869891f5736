"""The YAML presets, shipped as `dtp.configs` and found by name."""

from pathlib import Path

from datamodules.errors import unknown


def presets(family: str = "") -> dict[str, Path]:
    """Those of `dtp`, or with `rl` those of `dtp-rl`."""
    return {path.stem: path for path in (Path(__file__).parent / family).glob("*.yaml")}


def find_config(name_or_file: str, family: str = "") -> Path:
    path = presets(family).get(name_or_file, Path(name_or_file).expanduser())
    if not path.is_file():
        raise unknown("config file or preset", name_or_file, presets(family))
    return path
