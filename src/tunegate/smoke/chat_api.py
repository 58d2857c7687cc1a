"""Asks an OpenAI-style API that tunegate did not start: a judge, or an endpoint that is being compared."""

import os
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import httpx

from tunegate.core.errors import ConfigError, StageFailed, TransientFailure
from tunegate.core.masking import MASK, mask
from tunegate.smoke.client import Reply, read_completion

TIMEOUT_SECONDS = 600
PAUSES_SECONDS = (1, 4, 15)
BUSY_STATUSES = (0, 408, 429, 502, 503, 504)
PARALLEL_REQUESTS = 4


@dataclass(frozen=True)
class ChatApi:
    url: str
    """The address up to the routes, such as https://HOST/v1."""
    model: str | None = None
    key_variable: str | None = None

    def _key(self) -> str:
        key = os.environ.get(self.key_variable, "").strip() if self.key_variable else ""
        if self.key_variable and not (key and key.isascii() and key.isprintable()):
            message = f"The variable {self.key_variable} is not set, or holds no key."
            raise ConfigError.of("config.invalid", self.url, message, "Set it where tunegate or its worker runs.")
        return key

    def _send(self, body: dict[str, Any]) -> tuple[Reply, bool]:
        """Return the reply, and whether the same request might do better later."""
        key = self._key()
        try:
            response = httpx.post(
                f"{self.url}/chat/completions" if "messages" in body else f"{self.url}/completions",
                json=body | ({"model": self.model} if self.model else {}),
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=TIMEOUT_SECONDS,
                trust_env=urlsplit(self.url).hostname not in ("127.0.0.1", "localhost", "::1"),
            )
        except httpx.HTTPError as error:
            return Reply(0, type(error).__name__), True
        if response.status_code == 200 and (reply := read_completion(response.content)).status == 200:
            return reply, False
        # Some servers repeat a key that they refuse, and some gateways do so with status 200.
        text = response.text.replace(key, MASK) if key else response.text
        if response.status_code == 200:
            return Reply(0, f"not a completion: {mask(text)[:300]}"), False
        return Reply(response.status_code, mask(text)[:300]), response.status_code in BUSY_STATUSES

    def ask(self, body: dict[str, Any]) -> Reply:
        """Send a request. Raise TransientFailure if the server stays busy or out of reach."""
        for pause in (*PAUSES_SECONDS, 0):
            reply, may_pass = self._send(body)
            if not may_pass:
                return reply
            time.sleep(pause)
        raise TransientFailure(refusal(self.url, reply).report)


def refusal(address: str, reply: Reply) -> StageFailed:
    status = f"status {reply.status}: " if reply.status else ""
    remedy = "Check the address, the model's name and the key, and that the server is up."
    return StageFailed.of("endpoint.failed", address, f"It gave no answer ({status}{reply.detail}).", remedy)
