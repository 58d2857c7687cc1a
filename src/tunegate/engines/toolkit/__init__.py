"""SageMaker's general Hugging Face container. The facts of each version are in configs/engines/hf-toolkit.yaml."""

from tunegate.engines.protocol import EngineFamily
from tunegate.engines.toolkit.family import Toolkit

FAMILY: EngineFamily = Toolkit()
