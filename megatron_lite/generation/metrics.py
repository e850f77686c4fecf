"""Scores of generated text, out of 100. Each example gives a few counts, from whose sums any group's scores follow."""

import re
import string
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from statistics import fmean
from typing import Any

from megatron_lite.data.sft.extraction import items_of

SCORE_NAMES = {
    "rouge": ("rouge1", "rouge2", "rougeL", "rougeLsum"),
    "exact_match": ("exact_match",),
    "f1": ("f1", "precision", "recall", "items_match"),
}
# ROUGE-Lsum needs sentences. NLTK's splitter would download a model.
_SENTENCE_END = re.compile(r"(?<!\bMr\.)(?<!\bMs\.)(?<!\bDr\.)(?<!\bMrs\.)(?<=[.!?])\s+")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)

Counts = Mapping[str, float]


def count(metrics: Sequence[str], prediction: str, reference: str, task: str) -> Counts:
    return {name: value for metric in metrics for name, value in _COUNTERS[metric](prediction, reference, task).items()}


def summarize(examples: Sequence[tuple[str, str, Counts]]) -> dict[str, float]:
    """Returns the scores, given each example's task, dataset and counts.

    A task's is the plain mean of its datasets'.
    """
    scores = _scores([counts for _, _, counts in examples])
    tasks: dict[str, dict[str, list[Counts]]] = defaultdict(lambda: defaultdict(list))
    for task, dataset, counts in examples:
        if task:
            tasks[task][dataset].append(counts)
    for task, datasets in tasks.items():
        by_dataset = {dataset: _scores(group) for dataset, group in datasets.items()}
        for name in next(iter(by_dataset.values())):
            scores[f"{name}/{task}"] = fmean(dataset_scores[name] for dataset_scores in by_dataset.values())
            scores |= {
                f"{name}/{task}/{dataset}": dataset_scores[name] for dataset, dataset_scores in by_dataset.items()
            }
    return scores


def _scores(group: Sequence[Counts]) -> dict[str, float]:
    sums: Counter[Any] = Counter()
    for counts in group:
        sums.update(counts)
    scores = {}
    if "right" in sums:
        right = 100 * sums.pop("right")
        predicted, wanted = sums.pop("predicted"), sums.pop("wanted")
        scores = {
            "f1": 2 * right / max(predicted + wanted, 1),
            "precision": right / max(predicted, 1),
            "recall": right / max(wanted, 1),
        }
    return scores | {name: 100 * total / len(group) for name, total in sums.items()}


def _rouge(prediction: str, reference: str, task: str) -> Counts:
    scores = _rouge_scorer().score(*(_SENTENCE_END.sub("\n", text.strip()) for text in (reference, prediction)))
    return {name: score.fmeasure for name, score in scores.items()}


@cache
def _rouge_scorer() -> Any:
    from rouge_score import rouge_scorer, tokenizers

    return rouge_scorer.RougeScorer(SCORE_NAMES["rouge"], tokenizer=tokenizers.DefaultTokenizer(use_stemmer=True))


def _exact_match(prediction: str, reference: str, task: str) -> Counts:
    predicted, wanted = (text.lower().translate(_NO_PUNCTUATION).split() for text in (prediction, reference))
    return {"exact_match": predicted == wanted}


def _items(prediction: str, reference: str, task: str) -> Counts:
    predicted, wanted = items_of(prediction, task), items_of(reference, task)
    return {
        "right": len(predicted & wanted),
        "predicted": len(predicted),
        "wanted": len(wanted),
        "items_match": predicted == wanted,
    }


_COUNTERS: dict[str, Callable[[str, str, str], Counts]] = {"rouge": _rouge, "exact_match": _exact_match, "f1": _items}
