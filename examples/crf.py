"""A linear-chain CRF part-of-speech tagger with L2 or L1 penalties, compared with python-crfsuite.

Both minimize the negative log-likelihood + c1·‖w‖₁ + c2·‖w‖², with the same features. Every fifth
sentence is held out.
"""

import argparse
import collections
import itertools
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
import pycrfsuite
import treebank

import lbfgs_jax as lj

jax.config.update("jax_enable_x64", True)

PENALTIES = {"L2": (0.0, 0.1), "L1": (0.1, 0.001)}


def extract_features(sentence):
    words = ["<s>", *(word.lower() for word, _ in sentence), "</s>"]
    for k, (token, _) in enumerate(sentence):
        previous_word, word, next_word = words[k : k + 3]
        shape = f"{token[:1].isupper()},{token[:1].isdigit()}"
        parts = shape, word, word[-2:], word[-3:], previous_word, next_word
        yield [f"{kind}={part}" for kind, part in enumerate(parts)]


def encode_sentences(sentences, get_feature_index, get_tag_index):
    """Return feature indices and tags per word, and word indices[position, sentence] (−1 pads)."""
    feature_rows = [
        [get_feature_index(f) for f in row] for s in sentences for row in extract_features(s)
    ]
    tags = [get_tag_index(tag) for sentence in sentences for _, tag in sentence]
    lengths = np.array([len(sentence) for sentence in sentences])
    positions = np.arange(lengths.max())[:, None]
    word_indices = np.where(positions < lengths, np.cumsum(lengths) - lengths + positions, -1)
    return jax.device_put((np.int32(feature_rows), np.int32(tags), np.int32(word_indices)))


def compute_word_scores(params, feature_rows):
    """A feature absent from the training set has an out-of-range index, and contributes 0."""
    return sum(
        params["word"].at[column].get(mode="fill", fill_value=0) for column in feature_rows.T
    )


def loss(params, feature_rows, tags, word_indices, c2):
    scores = compute_word_scores(params, feature_rows)
    max_scores = jax.lax.stop_gradient(scores.max(axis=1))
    weights, transitions = jnp.exp(scores - max_scores[:, None]), jnp.exp(params["transition"])

    def forward_step(alpha, weights):
        """One step of the forward algorithm, batched over sentences and normalized per word."""
        total = jnp.sum(alpha * weights, axis=1)
        return (alpha * weights / total[:, None]) @ transitions, total

    _, totals = jax.lax.scan(
        forward_step, jnp.ones((word_indices.shape[1], len(transitions))), weights[word_indices]
    )
    log_partition = jnp.sum(jnp.where(word_indices >= 0, jnp.log(totals), 0)) + jnp.sum(max_scores)
    transition_scores = jnp.where(
        word_indices[1:] >= 0,
        params["transition"][tags[word_indices[:-1]], tags[word_indices[1:]]],
        0,
    )
    gold_score = jnp.sum(jnp.take_along_axis(scores, tags[:, None], axis=1)) + jnp.sum(
        transition_scores
    )
    return log_partition - gold_score + c2 * sum(jnp.sum(w**2) for w in params.values())


def decode_viterbi(scores, transitions):
    best_scores, backpointers = scores[0], []
    for row in scores[1:]:
        backpointers.append(np.argmax(best_scores[:, None] + transitions, axis=0))
        best_scores = np.max(best_scores[:, None] + transitions, axis=0) + row
    path = [np.argmax(best_scores)]
    for backpointer in reversed(backpointers):
        path.append(backpointer[path[-1]])
    return path[::-1]


def train_lbfgs_jax(training, held_out, c1, c2):
    feature_indices, tags = (collections.defaultdict(itertools.count().__next__) for _ in range(2))
    data = encode_sentences(training, feature_indices.__getitem__, tags.__getitem__)
    x0 = {
        "word": jnp.zeros((len(feature_indices), len(tags))),
        "transition": jnp.zeros((len(tags),) * 2),
    }
    # python-crfsuite stops when the relative decrease over 10 iterations is below 1e-5.
    result = lj.minimize(loss, x0, (*data, c2), l1=c1 or None, ftol=1e-6)

    feature_rows, _, word_indices = encode_sentences(
        held_out, lambda name: feature_indices.get(name, len(feature_indices)), lambda _: 0
    )
    scores, transitions = (
        np.asarray(compute_word_scores(result.x, feature_rows)),
        np.asarray(result.x["transition"]),
    )
    paths = (
        decode_viterbi(scores[words[words >= 0]], transitions)
        for words in np.asarray(word_indices).T
    )
    tag_names = list(tags)
    return float(result.fun), [tag_names[tag] for path in paths for tag in path]


def train_crfsuite(training, held_out, c1, c2):
    dense_options = {"feature.possible_states": True, "feature.possible_transitions": True}
    trainer = pycrfsuite.Trainer("lbfgs", {"c1": c1, "c2": c2} | dense_options, verbose=False)
    for sentence in training:
        trainer.append(list(extract_features(sentence)), [tag for _, tag in sentence])
    with tempfile.TemporaryDirectory() as directory:
        trainer.train(f"{directory}/model")
        with (tagger := pycrfsuite.Tagger()).open(f"{directory}/model"):
            predicted = [
                tag for sentence in held_out for tag in tagger.tag(list(extract_features(sentence)))
            ]
    return trainer.logparser.last_iteration["loss"], predicted


def main(path):
    sentences = treebank.read_sentences(path)
    training, held_out = [s for k, s in enumerate(sentences, 1) if k % 5], sentences[4::5]
    if not held_out:
        raise SystemExit(f"{path} has {len(sentences)} sentences. At least 5 are required.")
    expected = np.array([tag for sentence in held_out for _, tag in sentence])
    print(f"{len(training):,} training sentences, {len(held_out):,} held out")
    print(f"{'':20}{'objective':>11}{'accuracy':>10}   seconds, compilation included")
    for name, penalties in PENALTIES.items():
        values = []
        for train in (train_lbfgs_jax, train_crfsuite):
            start_time = time.perf_counter()
            value, predicted = train(training, held_out, *penalties)
            seconds, accuracy = time.perf_counter() - start_time, np.mean(expected == predicted)
            print(f"{name}  {train.__name__:16}{value:11.2f}{accuracy:10.1%}{seconds:10.2f}")
            values.append(value)
        np.testing.assert_allclose(*values, rtol=2e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", default=treebank.SAMPLE, help="CoNLL-U, plain or .gz")
    main(parser.parse_args().file)
