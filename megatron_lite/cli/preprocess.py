"""Turn text into Megatron's .bin and .idx token files. The same command resumes a run that was interrupted."""

import signal
import time
from collections.abc import Sequence

from megatron_lite.config.commands import PREPROCESS
from megatron_lite.data.indexed.preprocess import preprocess
from megatron_lite.data.tokenizers.huggingface import encode_on_calling_thread
from megatron_lite.utils.console import say


def main(argv: Sequence[str]) -> None:
    settings = PREPROCESS.resolve(argv)
    for notice in settings.legacy.notices():
        say(notice)
    # A batch system's stop signal then tidies up, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    encode_on_calling_thread()
    started = time.monotonic()
    outputs = preprocess(settings.preprocess, show_progress=True, notify=say)
    for output in outputs:
        say(
            f"Wrote {output.prefix}.bin and .idx: {output.documents:,} documents, {output.tokens:,} tokens, "
            f"{output.skipped:,} empty texts skipped."
        )
    say(f"Took {time.monotonic() - started:.1f} s. Train on it with --data-path {outputs[0].prefix}")
