"""CALVIN's archives (Mees et al., 2022), and the meaning of its actions."""
