"""`tunegate diagnose` for a saved log."""

from pathlib import Path

from charset_normalizer import from_bytes

from tunegate.core.errors import ConfigError
from tunegate.core.findings import Finding
from tunegate.core.signatures import diagnose

MAX_LOG_BYTES = 256 << 20


def diagnose_file(path: Path) -> list[Finding]:
    if not path.is_file():
        raise ConfigError.of("config.invalid", path, "There is no such file.", "Name a saved log, or use --endpoint.")
    if path.stat().st_size > MAX_LOG_BYTES:
        raise ConfigError.of("config.invalid", path, "It is larger than 256 MiB.", "Keep only its last lines.")
    text = from_bytes(path.read_bytes(), threshold=1.1, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if text is None:
        raise ConfigError.of("config.invalid", path, "It is not text.", "If it is compressed, unpack it.")
    return diagnose(str(text), str(path))
