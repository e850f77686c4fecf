"""Corpora whose tokens tell where they are from, and random changes of the mix between them."""

from tests.data.corpora import numbered_documents, write_corpus

SEQ_LENGTH, IDS_PER_SOURCE = 4, 200
LENGTHS = {"web": [3, 9, 1, 14, 6] * 3, "code": [5, 2, 11] * 2, "math": [7, 4] * 4, "books": [23, 18]}
VOCAB_SIZE = IDS_PER_SOURCE * len(LENGTHS)


def write_sources(folder):
    folder.mkdir(exist_ok=True)
    return {
        name: write_corpus(folder / name, numbered_documents(lengths, number * IDS_PER_SOURCE))
        for number, (name, lengths) in enumerate(LENGTHS.items())
    }


def random_mix(rng, prefixes):
    """The words of a --data-path: some of the sources, in any order, with weights or without."""
    chosen = rng.sample(sorted(prefixes.values()), rng.randint(1, len(prefixes)))
    if rng.random() < 0.2:
        return chosen
    return [word for prefix in chosen for word in (rng.choice(["1", "3", "0.25", "0.7"]), prefix)]


def by_source(rows):
    names = list(LENGTHS)
    return {name: [row for row in rows if names[row[0] // IDS_PER_SOURCE] == name] for name in names}


def per_epoch(name):
    return (sum(LENGTHS[name]) - 1) // SEQ_LENGTH


def assert_whole_epochs(rows):
    """`rows` are the labels of a run's samples, in order.

    An epoch has no token twice, so a repeated sample shows at once. After a skipped one, a run of `per_epoch` samples
    reaches into the next shuffle, and has tokens twice too.
    """
    for name, own in by_source(rows).items():
        for start in range(0, len(own), per_epoch(name)):
            tokens = [token for row in own[start : start + per_epoch(name)] for token in row]
            assert len(set(tokens)) == len(tokens), f"{name} repeats a token in epoch {start // per_epoch(name) + 1}"
