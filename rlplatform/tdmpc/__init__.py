"""The public classes of the TD-MPC family, which `examples/extra_loss.py` subclasses."""

from rlplatform.algorithms.tdmpc.bmpc_agent import BMPCAgent
from rlplatform.algorithms.tdmpc.config import TDMPCConfig
from rlplatform.algorithms.tdmpc.experiment import TDMPC
from rlplatform.algorithms.tdmpc.fowm_agent import FOWMAgent
from rlplatform.algorithms.tdmpc.original_agent import OriginalAgent
from rlplatform.algorithms.tdmpc.tdmpc2_agent import TDMPC2Agent

__all__ = ["TDMPC", "BMPCAgent", "FOWMAgent", "OriginalAgent", "TDMPC2Agent", "TDMPCConfig"]
