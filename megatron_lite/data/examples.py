"""Fine-tuning's examples as text, from records of any format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from megatron_lite.config.pairs import PromptConfig
from megatron_lite.data.chat import Chat, ChatTemplate
from megatron_lite.data.readers.reader import RecordReader
from megatron_lite.data.readers.record import Record


@dataclass(frozen=True, slots=True)
class Example:
    source: str
    target: str
    cue: str = ""  # follows the source, and stays when that is cut
    task: str = ""
    dataset: str = ""


def read_examples(
    names: Sequence[str],
    flag: str,
    config: PromptConfig,
    target_field: str | None,
    limit: int | None,
    template: Callable[[], ChatTemplate],
    notices: list[str],
) -> list[Example | Chat]:
    """Without a `target_field` they are prompts alone."""

    def convert(record: Record) -> Example | Chat:
        if config.messages_field or ("messages" in record.fields and config.source_field not in record.fields):
            return template().read(record, config.messages_field or "messages", has_answer=target_field is not None)
        source = record.text(config.source_field, "--source-field")
        return Example(source, "" if target_field is None else record.text(target_field, "--target-field"))

    keys = [config.messages_field] if config.messages_field else [config.source_field, *filter(None, [target_field])]
    reader = RecordReader(names, flag, keys, "--source-field and --target-field", config)
    examples = list(islice(reader.read(convert), limit))
    notices += [f"{flag}: {notice}" for notice in reader.notices()]
    return examples
