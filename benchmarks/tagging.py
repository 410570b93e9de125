"""Part-of-speech tagging on the English Web Treebank. The files are under LIKELIHAX_DATA."""

import pathlib

import numpy as np
import pycrfsuite
from sklearn.feature_extraction.text import CountVectorizer

import likelihax as lhx

RIDGE = 0.2


def read(data_folder, part):
    """The words and the tags of each sentence."""
    text = (pathlib.Path(data_folder) / "tagging" / f"{part}.tsv").read_text(encoding="utf-8")
    blocks = text.strip("\n").split("\n\n")
    return [tuple(zip(*(line.split("\t") for line in block.split("\n")), strict=True)) for block in blocks]


def attributes(words):
    lower = ["<s>", *(word.lower() for word in words), "</s>"]
    return [
        [
            "bias",
            f"word={own}",
            f"last2={own[-2:]}",
            f"last3={own[-3:]}",
            f"before={before}",
            f"after={after}",
            *(test for test in ("istitle", "isupper", "isdigit") if getattr(word, test)()),
        ]
        for word, before, own, after in zip(words, lower, lower[1:], lower[2:], strict=False)
    ]


class Corpus:
    def __init__(self, data_folder):
        self.train, self.test = read(data_folder, "train"), read(data_folder, "test")
        self.tags = sorted({tag for _, tags in self.train for tag in tags})

    def sequences(self, sentences, inputs):
        labels = [self.tags.index(tag) for _, tags in sentences for tag in tags]
        return lhx.sequences(inputs, labels, lengths=[len(words) for words, _ in sentences])

    def as_features(self):
        steps = [[step for words, _ in part for step in attributes(words)] for part in (self.train, self.test)]
        coder = CountVectorizer(analyzer=list).fit(steps[0])
        return self.sequences(self.train, coder.transform(steps[0])), self.sequences(
            self.test, coder.transform(steps[1])
        )

    def as_codes(self):
        """A word that training holds only once, or never, stands for its capital and its last two letters."""
        words, counts = np.unique([word for words, _ in self.train for word in words], return_counts=True)
        common = set(words[counts > 1])
        symbols = [
            [word if word in common else (word[0].isupper(), word[-2:]) for words, _ in part for word in words]
            for part in (self.train, self.test)
        ]
        codes = {symbol: code for code, symbol in enumerate(dict.fromkeys([None, *symbols[0]]))}
        train, test = ([codes.get(symbol, 0) for symbol in part] for part in symbols)
        return self.sequences(self.train, train), self.sequences(self.test, test)

    def crfsuite_trainer(self, **settings):
        """The same model: every pair of feature and tag has a weight, and "first" stands for `start`."""
        every = {"feature.possible_states": True, "feature.possible_transitions": True}
        trainer = pycrfsuite.Trainer("lbfgs", {"c2": RIDGE / 2, **every, **settings}, verbose=False)
        for words, tags in self.train:
            trainer.append(_marking_the_first(words), tags)
        return trainer

    def crfsuite_accuracy(self, path):
        tagger = pycrfsuite.Tagger()
        tagger.open(str(path))
        found = [tag for words, _ in self.test for tag in tagger.tag(_marking_the_first(words))]
        return np.mean(np.array(found) == [tag for _, tags in self.test for tag in tags])


def _marking_the_first(words):
    first, *rest = attributes(words)
    return [[*first, "first"], *rest]


def accuracy(model, params, data):
    return np.mean(model.decode(params, data).steps == data.labels)
