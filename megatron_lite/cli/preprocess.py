"""Turn text into Megatron's .bin and .idx token files. The same command resumes a run that was interrupted."""

import signal
import time
from collections.abc import Sequence

from megatron_lite.config.commands import COMMANDS
from megatron_lite.config.legacy import LegacyPreprocessConfig
from megatron_lite.config.preprocess import PreprocessConfig
from megatron_lite.data.preprocess import preprocess
from megatron_lite.data.tokenizer import encode_on_calling_thread


def main(argv: Sequence[str]) -> None:
    given = COMMANDS["preprocess"].parse(argv)
    config = PreprocessConfig.from_flags(given)
    for notice in LegacyPreprocessConfig.from_flags(given).notices():
        print(notice)
    # A batch system's stop signal then tidies up, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    encode_on_calling_thread()
    started = time.monotonic()
    outputs = preprocess(config, show_progress=True, notify=lambda notice: print(notice, flush=True))
    for output in outputs:
        print(
            f"Wrote {output.prefix}.bin and .idx: {output.documents:,} documents, {output.tokens:,} tokens, "
            f"{output.skipped:,} empty texts skipped."
        )
    print(f"Took {time.monotonic() - started:.1f} s. Train on it with --data-path {outputs[0].prefix}")
