"""Fine-tune a language model and serve it, with a gate at every stage.

The public interface is the command line, the pipeline and suite files and the flow's parameters.
The modules of this package are internal.
"""
