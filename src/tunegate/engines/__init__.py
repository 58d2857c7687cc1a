"""Predicts what an inference engine, such as TGI or vLLM, does with a model on given hardware."""
