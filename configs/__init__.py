"""The YAML presets, shipped as `dtp.configs`."""
