"""A model behind /ping and /invocations, with the requests, answers and refusals of TGI's router or of vLLM's."""

import json
import threading

import torch
from packaging.version import Version
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer
from werkzeug import Request, Response
from werkzeug.serving import make_server

LOADING = threading.Lock()  # transformers changes torch's globals while it loads


class Invalid(Exception):
    pass


VARIABLES = {
    "tgi": ("HF_MODEL_ID", "SM_NUM_GPUS"),
    "vllm": ("SM_VLLM_MODEL", "SM_VLLM_TENSOR_PARALLEL_SIZE"),
    "djl-inference": ("OPTION_MODEL_ID", "OPTION_TENSOR_PARALLEL_DEGREE"),
}


class Container:
    def __init__(self, folder, image, env):
        """Raises what the engine would log."""
        self.env, self.is_tgi = env, "tgi" in image
        self.version = Version(image.rpartition("-tgi")[2].partition("-")[0]) if self.is_tgi else None
        model_variable, shard_variable = next(names for word, names in VARIABLES.items() if word in image)
        if env.get(model_variable) != "/opt/ml/model":
            raise RuntimeError("HF_MODEL_ID must be set")
        config = AutoConfig.from_pretrained(folder)
        heads = config.num_attention_heads
        shards = int(env[shard_variable])
        if heads % shards:
            raise ValueError(
                f"`num_heads` must be divisible by `num_shards` (got `num_heads`: {heads} and `num_shards`: {shards}"
            )
        with LOADING:
            self.model = (AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM).from_pretrained(
                folder
            )
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        # TGI's router reads the template only from this file.
        self.template = json.loads((folder / "tokenizer_config.json").read_text()).get("chat_template")
        self.total_tokens = int(env.get("MAX_TOTAL_TOKENS") or getattr(config, "max_position_embeddings", 2048))
        self.server = make_server("127.0.0.1", 0, self.answer)
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self.server.shutdown()

    @Request.application
    def answer(self, request):
        if (request.method, request.path) == ("GET", "/ping"):
            return Response()
        if (request.method, request.path, request.mimetype) != ("POST", "/invocations", "application/json"):
            return Response(status=404)
        try:
            body = self.invocation(request.json)
        except Invalid as error:
            return Response(json.dumps({"error": str(error), "error_type": "validation"}), 422)
        if request.json.get("stream"):
            (choice,) = body["choices"]
            events = [{"delta": {"content": letter}} for letter in choice["message"]["content"]]
            events.append({"delta": {}, "finish_reason": choice["finish_reason"]})
            lines = (f"data: {json.dumps({'model': body['model'], 'choices': [event]})}\n\n" for event in events)
            return Response("".join(lines), mimetype="text/event-stream")
        return Response(json.dumps(body), mimetype="application/json")

    def invocation(self, body):
        forms = {"messages", "prompt"}
        if self.is_tgi and self.version >= Version("2.4.0"):
            forms |= {"inputs"}
        elif self.is_tgi:
            is_switched = self.version >= Version("1.4.0") and self.env.get("MESSAGES_API_ENABLED") == "true"
            forms = {"messages" if is_switched else "inputs"}
        if not forms & body.keys():
            raise Invalid(f"Failed to deserialize the JSON body into the target type: missing field `{min(forms)}`")
        if "inputs" in body:
            return [self.generate_route(body["inputs"], body.get("parameters", {}))]
        if self.is_tgi and self.version < Version("2.1.0") and "model" not in body:
            raise Invalid("Failed to deserialize the JSON body into the target type: missing field `model`")
        names = [value for name, value in self.env.items() if name.endswith("_SERVED_MODEL_NAME")]
        if not self.is_tgi and body.get("model") not in (None, *names):
            raise Invalid(f"The model `{body['model']}` does not exist.")
        knows_newer_limit = not self.is_tgi or self.version >= Version("3.0.2")
        newer_limit = body.get("max_completion_tokens") if knows_newer_limit else None
        if self.is_tgi and newer_limit and "max_tokens" in body:
            raise Invalid("Failed to deserialize the JSON body into the target type: duplicate field `max_tokens`")
        if self.is_tgi and self.version < Version("2.0.2") and body.get("temperature") == 0:
            raise Invalid("Input validation error: `temperature` must be strictly positive")
        if "messages" in body and not self.template:
            raise Invalid("Template error: template not found")
        prompt = body.get("prompt") or self.tokenizer.apply_chat_template(
            body["messages"], chat_template=self.template, tokenize=False, add_generation_prompt=True
        )
        text, reason, tokens = self.generate(prompt, newer_limit or body.get("max_tokens") or 100)
        if reason == "eos_token" and (not self.is_tgi or self.version >= Version("2.3.0")):
            reason = "stop"
        content = {"message": {"role": "assistant", "content": text}} if "messages" in body else {"text": text}
        choices = [{"index": 0, **content, "finish_reason": reason}]
        return {"model": self.name_in_answer(body, names), "choices": choices, "usage": {"completion_tokens": tokens}}

    def name_in_answer(self, body, served_names):
        """TGI gives its model's path, but from 3.0.0 a chat's answer repeats any name other than `tgi`."""
        is_repeated = self.is_tgi and self.version >= Version("3.0.0") and "messages" in body
        if is_repeated and body.get("model") not in (None, "tgi"):
            return body["model"]
        return next(iter(served_names), "/opt/ml/model")

    def generate_route(self, prompt, parameters):
        if parameters.get("temperature") == 0:
            raise Invalid("Input validation error: `temperature` must be strictly positive")
        text, reason, tokens = self.generate(prompt, parameters.get("max_new_tokens") or 100)
        details = (
            {"details": {"finish_reason": reason, "generated_tokens": tokens}} if parameters.get("details") else {}
        )
        return {"generated_text": prompt * parameters.get("return_full_text", True) + text, **details}

    @torch.no_grad()
    def generate(self, prompt, most):
        ids = self.tokenizer(prompt, return_tensors="pt")["input_ids"]
        if ids.shape[1] + most > self.total_tokens:
            raise Invalid(f"Input validation error: `inputs` tokens + `max_new_tokens` must be <= {self.total_tokens}.")
        output = self.model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=most)[0]
        answer = output[1 if self.model.config.is_encoder_decoder else ids.shape[1] :]
        stops = torch.tensor(self.model.generation_config.eos_token_id)
        reason = "eos_token" if torch.isin(answer[-1], stops) else "length"
        return self.tokenizer.decode(answer, skip_special_tokens=True), reason, len(answer)
