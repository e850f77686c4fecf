"""Writes two CoNLL files, with a word and its BIO tag on each line, as a NER task for instruction_tuning.sh.

python examples/conll_to_tasks.py wnut17 train.conll dev.conll tasks
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

INSTRUCTION = "List the entities in the text that fit an option, as 'type: name; type: name'. \n"


def records_in(path: str) -> list[dict[str, Any]]:
    records = []
    for block in re.split(r"\n\s*\n", Path(path).read_text("utf-8-sig").strip()):
        rows = [line.split() for line in block.splitlines()]
        entities: list[dict[str, str]] = []
        for (word, *_, tag), before in zip(rows, [["O"], *rows], strict=False):
            if tag.startswith("I-") and before[-1][2:] == tag[2:]:
                entities[-1]["name"] += f" {word}"
            elif tag != "O":
                entities.append({"name": word, "type": tag[2:]})
        records.append({"sentence": " ".join(row[0] for row in rows), "entities": entities})
    return records


def convert(name: str, train: str, dev: str, folder: Path) -> None:
    files: dict[str, Any] = {"instructions": {"NER": [{"instruction_type": "zero-shot", "instruction": INSTRUCTION}]}}
    for split, path in (("train", train), ("dev", dev)):
        files[f"NER/{name}/{split}"] = records_in(path)
        files[f"{split}_tasks"] = {"NER": [{"dataset name": name, "sampling strategy": "random"}]}
    labels = {entity["type"] for record in files[f"NER/{name}/train"] for entity in record["entities"]}
    files[f"NER/{name}/labels"] = sorted(labels)
    (folder / "NER" / name).mkdir(parents=True, exist_ok=True)
    for file, content in files.items():
        (folder / f"{file}.json").write_text(json.dumps(content, indent=1))
    print(f"DATA={folder} TASKS={folder} INSTRUCTIONS={folder}/instructions.json")


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    convert(sys.argv[1], sys.argv[2], sys.argv[3], Path(sys.argv[4]))
