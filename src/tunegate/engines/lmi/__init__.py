"""SageMaker's Large Model Inference (LMI) container, which runs vLLM. Its facts are in configs/engines/lmi.yaml."""

from tunegate.engines.lmi.family import Lmi
from tunegate.engines.protocol import EngineFamily

FAMILY: EngineFamily = Lmi()
