"""Guesses how a text goes on from what followed its last few tokens before, as a tree."""

from collections.abc import Sequence
from typing import NamedTuple

LONGEST_MATCH = 4  # in tokens
DEEPEST = 6  # drafts on one branch


class Tree(NamedTuple):
    """Node 0 is the text's last token, and the others are drafts. A parent precedes its child."""

    tokens: list[int]
    parents: list[int]
    depths: list[int]

    def child(self, parent: int, token: int) -> int | None:
        nodes = enumerate(zip(self.parents, self.tokens, strict=True))
        return next((node for node, found in nodes if found == (parent, token)), None)

    def add(self, parent: int, token: int) -> int:
        self.tokens.append(token)
        self.parents.append(parent)
        self.depths.append(self.depths[parent] + 1)
        return len(self.tokens) - 1

    def accepted(self, choices: Sequence[int]) -> list[int]:
        """The path from node 0 along the drafts that are the model's choice after their parent."""
        path = [0]
        while node := self.child(path[-1], choices[path[-1]]):
            path.append(node)
        return path


def draft(text: Sequence[int], count: int) -> Tree:
    """With exactly `count` drafts, so that one program serves every step."""
    tree = Tree([text[-1]], [-1], [0])
    for start in _continuations(text):
        node = 0
        for token in text[start : start + DEEPEST]:
            if len(tree.tokens) > count:
                return tree
            node = tree.child(node, token) or tree.add(node, token)
    while len(tree.tokens) <= count:
        tree.add(0, text[-1])
    return tree


def _continuations(text: Sequence[int]) -> list[int]:
    """The places after each earlier match of the text's end: the longest first, then the latest."""
    lengths = {
        start: length
        for length in range(1, LONGEST_MATCH + 1)
        for start in range(length, len(text))
        if text[start - length : start] == text[-length:]
    }
    return sorted(lengths, key=lambda start: (lengths[start], start), reverse=True)
