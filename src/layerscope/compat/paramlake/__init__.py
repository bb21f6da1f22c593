"""ParamLake's decorator and analyzers."""

from layerscope.compat.paramlake._analyzers import IcechunkModelAnalyzer, ZarrModelAnalyzer
from layerscope.compat.paramlake._decorator import paramlake

__all__ = ["IcechunkModelAnalyzer", "ZarrModelAnalyzer", "paramlake"]
