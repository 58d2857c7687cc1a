"""Implements `EngineFamily` for LMI. It loads and serves a model as its vLLM does, and differs in how it is set up.

vLLM gets its settings from LMI's `OPTION_*` variables and from serving.properties. The sources in
github.com/deepjavalibrary/djl-serving are `loadServingProperties` in ModelInfo.java, and vllm_rb_properties.py.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

from tunegate.engines.base_family import Traits
from tunegate.engines.catalog import Engine, load_engine
from tunegate.engines.loading.loaders import Loading
from tunegate.engines.plan import ServingPlan
from tunegate.engines.settings.variables import PassedVariables, Setup, VariableProblem
from tunegate.engines.vllm import flags
from tunegate.engines.vllm.family import Vllm
from tunegate.engines.vllm.flags import flag_of
from tunegate.engines.vllm.settings import with_suggestion
from tunegate.model.checkpoint import Checkpoint
from tunegate.model.documents import size_limit

PREFIX = "OPTION_"
PROPERTIES = "serving.properties"
PROPERTY = re.compile(r"(?m)^[ \t]*option\.(\w+)[ \t]*[=: \t][ \t]*(.*?)[ \t\r]*$")
DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
# LMI passes on each of its other settings under vLLM's flag for it.
WITHOUT_FLAG = ("model", "shards", "allow_long")
UNCHANGED_SETTINGS = (
    *("cache_dtype", "load_format", "config_overrides", "media_limits"),
    *("auto_tools", "tool_parser", "reasoning_parser"),
)
# Beyond those above, LMI reads these flags of vLLM's server itself, and drops the others.
SERVER_FLAGS = ("--chat-template-content-format",)
# LMI refuses these variables if they differ from its own for the same setting.
VLLM_NAMES = {"OPTION_TENSOR_PARALLEL_SIZE": "shards", "OPTION_MAX_NUM_SEQS": "max_batch_size"}
PIPELINE_VARIABLES = ("OPTION_PIPELINE_PARALLEL_DEGREE", "OPTION_PIPELINE_PARALLEL_SIZE")
BARE_PIPELINE_VARIABLE = "PIPELINE_PARALLEL_DEGREE"


class Lmi(Vllm):
    traits = Traits(
        name="lmi",
        sagemaker_frameworks=("djl-lmi",),
        image_words=("djl",),
        image_pattern=r"-lmi(\d+\.\d+\.\d+)|(?m:^option\.\w+ ?=)",
        flag_prefix=PREFIX,
        load_time_quantizations=("fp8",),
        ignores_stop=True,
        can_be_asked=True,
    )

    def pasted_variables(self, engine: Engine, words: Sequence[str]) -> tuple[list[tuple[str, str]], Sequence[str]]:
        pairs = [word.partition("=") for word in words if word.startswith("option.")]
        rest = [word for word in words if not word.startswith("option.")]
        return [(PREFIX + name.removeprefix("option.").upper(), value) for name, _, value in pairs], rest

    def stored_variables(self, checkpoint: Checkpoint) -> Mapping[str, str]:
        """Return the options in the model's serving.properties as the variables that mean the same."""
        files = checkpoint.files
        if not 0 < files.sizes.get(PROPERTIES, 0) <= size_limit(PROPERTIES):
            return {}
        # Java reads these files as Latin-1, and joins a line that ends with a backslash to the next.
        text = re.sub(r"\\\r?\n[ \t]*", "", files.read(PROPERTIES).decode("latin-1"))
        return {PREFIX + name.upper(): value for name, value in PROPERTY.findall(text)}

    def passed_variables(self, engine: Engine, env: Mapping[str, str]) -> PassedVariables:
        values = {name: (name, text) for name, text in env.items() if text}  # LMI skips empty variables.
        # Only the last of the names for the shards is read, and `max` asks for the default of a shard on every GPU.
        degrees = [name for name, known in engine.variables.items() if known.setting == "shards" and name in values]
        for name in degrees if degrees and env[degrees[-1]] == "max" else degrees[:-1]:
            del values[name]
        if dtype := env.get("OPTION_DTYPE"):
            values["OPTION_DTYPE"] = ("OPTION_DTYPE", DTYPES.get(dtype, dtype))
        record = engine.record
        if record is None:
            return PassedVariables(values, [], [*VLLM_NAMES, *PIPELINE_VARIABLES, *engine.other_variables])
        given: dict[str, flags.Given] = {}
        problems = []
        for name, words in _engine_options(engine, env).items():
            if not _reaches_engine(engine, name):
                unknown = flags.unknown_flag(record, name, flag_of(name, PREFIX))
                problems.append(with_suggestion(engine, unknown, PREFIX)._replace(kind="ignored", found="nothing"))
            elif isinstance(read := flags.read_flag(record, name, words), VariableProblem):
                problems.append(read._replace(kind="flag", expected="another value") if read.kind != "flag" else read)
            elif read.stray_words and read.flag not in SERVER_FLAGS:
                problems.append(VariableProblem(name, "refused-option", "true or false", repr(env[name])))
            else:
                given[read.flag] = read
        for name, known in engine.variables.items():
            # These reach vLLM as they are, so its parser has the last word on their values.
            if known.setting in UNCHANGED_SETTINGS and name in values:
                read = flags.read_flag(record, name, _setting_words(engine, known.setting, env[name]))
                if isinstance(read, flags.Given):
                    given[read.flag] = read
                elif read.kind == "flag":
                    problems.append(read)
        problems += flags.combination_problems(record, given, PREFIX)
        return PassedVariables(values, problems, [name for name in env if name.startswith(PREFIX)])

    def variable_problems(self, setup: Setup, loading: Loading) -> Iterator[VariableProblem]:
        yield from super().variable_problems(setup, loading)
        env = setup.plan.env
        # The bare name is read only where LMI's option is not set.
        for name in (*PIPELINE_VARIABLES, *(() if env.get(PIPELINE_VARIABLES[0]) else [BARE_PIPELINE_VARIABLE])):
            if env.get(name, "1") not in ("", "1"):
                yield VariableProblem(name, "refused-option", "1, as it has no pipeline parallelism", repr(env[name]))
        in_force = {"shards": setup.plan.shards, "max_batch_size": setup.engine.default_sequences}
        for name, setting in VLLM_NAMES.items():
            own = str(setup.engine.variable_for(setting))
            value = setup.settings.get(setting, in_force[setting])
            if env.get(name) == str(value):
                yield VariableProblem(name, "ignored", own, "nothing")
            elif env.get(name):
                yield VariableProblem(name, "refused-option", f"only {own}", f"{env[name]} here while {own} is {value}")

    def engine_arguments(self, plan: ServingPlan, model_folder: str) -> list[str]:
        """Return the flags with which LMI starts vLLM."""
        engine = load_engine(plan.engine)
        passed = self.passed_variables(engine, plan.env).values
        texts = {"max_batch_size": str(engine.default_sequences)}
        texts |= {
            known.setting: passed[name][1]
            for name, known in engine.variables.items()
            if known.setting and known.setting not in WITHOUT_FLAG and name in passed
        }
        texts |= {"quantize": plan.quantize} if plan.quantize else {}
        lines = [_setting_words(engine, setting, text) for setting, text in texts.items()]
        lines += [words for name, words in _engine_options(engine, plan.env).items() if _reaches_engine(engine, name)]
        words = [word for line in lines for word in line]
        return ["--model", model_folder, "--tensor-parallel-size", str(plan.shards), *words]

    def launch_command(self, plan: ServingPlan, model_folder: str) -> list[str]:
        return ["serve"]


def _words(flag: str, value: str) -> list[str]:
    return {"true": [flag], "false": [f"--no-{flag[2:]}"]}.get(value.lower(), [flag, value])


def _setting_words(engine: Engine, setting: str, value: str) -> list[str]:
    return _words(flag_of(str(load_engine(engine.core).variable_for(setting))), value)


def _engine_options(engine: Engine, env: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the words for each variable that is not one of LMI's own, whether or not vLLM has such a flag."""
    own = (*engine.variables, *engine.other_variables, *VLLM_NAMES, *PIPELINE_VARIABLES)
    names = (name for name, value in env.items() if name.startswith(PREFIX) and name not in own and value)
    return {name: _words(flag_of(name, PREFIX), env[name]) for name in names}


def _reaches_engine(engine: Engine, variable: str) -> bool:
    flag = flag_of(variable, PREFIX)
    known = engine.record["flags"].get(flag) if engine.record else None
    return known is not None and (not known.get("of_server") or flag in SERVER_FLAGS)


FAMILY = Lmi()
