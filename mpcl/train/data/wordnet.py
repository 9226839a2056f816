"""Writes a small retrieval set from Debian's wordnet-base: a definition finds its words.

python -m mpcl.train.data.wordnet OUTPUT_FOLDER [--records N]

WordNet 3.0 is copyright 2006 by Princeton University, under the licence that heads its files.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from random import Random

from mpcl.train.data.records import DataError

NOUNS = Path("/usr/share/wordnet/data.noun")
NEGATIVES = 3


def _siblings() -> list[list[tuple[str, str]]]:
    """(definition, words) of the nouns, grouped by the more general noun that they fall under."""
    groups, seen = defaultdict(list), set()
    for line in NOUNS.read_text(encoding="utf-8").splitlines():
        head, _, gloss = line.partition(" | ")
        fields = head.split()
        if line.startswith(" ") or "@" not in fields:
            continue
        words = ", ".join(fields[4 : 4 + 2 * int(fields[3], 16) : 2]).replace("_", " ")
        definition = gloss.partition('; "')[0].strip()
        if words not in seen and definition not in seen:
            seen |= {words, definition}
            groups[fields[fields.index("@") + 1]].append((definition, words))
    return [group for group in groups.values() if len(group) > NEGATIVES]


def write_wordnet(folder: Path | str, records: int = 4000) -> None:
    """Write train.jsonl and, with a fifth of the records, eval.jsonl. They share no text.

    A query's hard negatives are its siblings: other kinds of the same thing.
    """
    if not NOUNS.exists():
        raise DataError(f"{NOUNS}: no such file. Run: apt install wordnet-base")
    random, groups = Random(0), _siblings()
    random.shuffle(groups)
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, count in (("eval", records // 5), ("train", records - records // 5)):
        lines: list[str] = []
        while groups and len(lines) < count:
            group = groups.pop()
            for definition, words in random.sample(group, min(len(group), 8)):
                others = random.sample([w for _, w in group if w != words], NEGATIVES)
                lines.append(json.dumps({"query": definition, "pos": [words], "neg": others}))
        Path(folder, f"{name}.jsonl").write_text("".join(f"{line}\n" for line in lines[:count]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--records", type=int, default=4000, help="at most so many in all")
    arguments = parser.parse_args()
    try:
        write_wordnet(arguments.output, arguments.records)
    except DataError as error:
        parser.error(str(error))
