"""`tabletop`: a floating gripper and three coloured blocks, in MuJoCo, drawn without GL."""

from dtp.evaluation.tabletop.simulator import Tabletop, TabletopSimulator

__all__ = ["Tabletop", "TabletopSimulator"]
