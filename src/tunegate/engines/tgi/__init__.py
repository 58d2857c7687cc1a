"""Text Generation Inference (TGI). The facts of each version are in configs/engines/tgi.yaml."""

from tunegate.engines.protocol import EngineFamily
from tunegate.engines.tgi.family import Tgi

FAMILY: EngineFamily = Tgi()
