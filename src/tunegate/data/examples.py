"""Writes token ids to disk, as an Arrow stream that the trainer memory-maps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from tunegate.data.encode import Example

TRAIN_FILE = "train.arrow"
HELD_OUT_FILE = "held_out.arrow"
SCHEMA = pa.schema([("input_ids", pa.list_(pa.int32())), ("labels", pa.list_(pa.int32()))])

Writer = Callable[[Sequence[Example]], None]


@contextmanager
def example_writer(folder: Path | None, name: str) -> Iterator[Writer]:
    """Provide a function that appends examples to the file `name`. Without a folder, it discards them."""
    if folder is None:
        yield lambda _: None
        return
    folder.mkdir(parents=True, exist_ok=True)
    with pa.ipc.new_stream(str(folder / name), SCHEMA) as stream:

        def write(examples: Sequence[Example]) -> None:
            # An example whose whole answer was cut off would have a loss of NaN. The data gate warns about these.
            if kept := [example for example in examples if example.trained_tokens]:
                stream.write_batch(pa.record_batch([[e.input_ids for e in kept], [e.labels for e in kept]], SCHEMA))

        yield write
