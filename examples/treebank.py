"""Read tagged sentences from a CoNLL-U file, for crf.py. Prints them when run as a script."""

import gzip
import sys
from pathlib import Path

import conllu
from conllu.exceptions import ParseException

SAMPLE = Path(__file__).with_name("sample.conllu")
FIELDS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")


def read_sentences(path):
    """Return each sentence as a list of (word, tag). Exit with an error if `path` is malformed."""
    opener = gzip.open if Path(path).suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            parsed = [tokens for tokens in conllu.parse_incr(file, FIELDS) if tokens]
        sentences = [
            _extract_words(sentence_number, tokens)
            for sentence_number, tokens in enumerate(parsed, 1)
        ]
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8 text. Save it as UTF-8; if it is gzipped, name it *.gz.")
    except (OSError, EOFError, ParseException) as error:
        sys.exit(f"{path} cannot be read as CoNLL-U: {error}")
    if not sentences:
        sys.exit(f"{path} contains no sentences.")
    return sentences


def _extract_words(sentence_number, tokens):
    # Multiword ranges such as 3-4 and empty nodes such as 8.1 have tuple IDs and are skipped.
    words = [token for token in tokens if not isinstance(token["id"], tuple)]
    for position, word in enumerate(words, 1):
        location = f"word {position} of sentence {sentence_number} ({word.get('form')!r})"
        if len(word) != len(FIELDS):
            raise ParseException(f"{location} has {len(word)} tab-separated columns, not 10.")
        if word["id"] != position:
            raise ParseException(
                f"{location} has the ID {word['id']}. A word line or a blank line may be missing."
            )
        if word["upos"].strip() in ("_", ""):
            raise ParseException(f"{location} has no tag in the fourth column, UPOS.")
    return [(word["form"].strip(), word["upos"].strip()) for word in words]


if __name__ == "__main__":
    for sentence in read_sentences(sys.argv[1] if sys.argv[1:] else SAMPLE):
        print(*map("/".join, sentence))
