"""Parse the text of `where` into a tree. It is never run as code.

condition := term (("and" | "or") term)*         "and" binds more tightly
term      := "not" term | "(" condition ")" | test
test      := operand (("==" | "!=" | "<" | "<=" | ">" | ">=") operand)*
           | operand ["not"] "in" "(" operand ("," operand)* ")"
           | operand "is" ["not"] ("null" | "nan")
operand   := name | `any name` | "len(" name ")" | number | 'text' | date | "true" | "false"

The tree's repr is part of the identity of an interrupted conversion, so its names must stay.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple, NoReturn, TypeAlias

LONGEST = 10_000  # characters
DEEPEST = 50

_TOKEN = re.compile(
    r"""(?P<date>[0-9]{4}-[0-9]{2}-[0-9]{2}(?:T[0-9:.+Z-]+)?)
      | (?P<number>[-+]?(?:[0-9]{1,400}(?:\.[0-9]{0,400})?|\.[0-9]{1,400})(?:[eE][-+]?[0-9]{1,3})?
            (?![\w.]))
      | (?P<text>'(?:[^']|'')*+'|"(?:[^"]|"")*+")
      | (?P<quoted>`(?:[^`]|``)*+`)
      | (?P<word>[^\W\d][\w/.]*)
      | (?P<sign>[=!<>]=|<>|[=<>(),\[\]])
      | (?P<other>\S)""",
    re.VERBOSE,
)
_KEYWORDS = ("and", "or", "not", "in", "is", "null", "true", "false")
_SYNONYMS = {"=": "==", "<>": "!=", "[": "(", "]": ")"}
_MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}


@dataclasses.dataclass(frozen=True)
class Name:
    """Refer to a feature, or to its length."""

    name: str
    is_length: bool = False


Literal: TypeAlias = Fraction | str | bool


@dataclasses.dataclass(frozen=True)
class Test:
    """Compare two sides or, with nothing on the right, test for "null", "nan" or "true"."""

    left: Name
    operator: str
    right: Name | Literal | None = None


@dataclasses.dataclass(frozen=True)
class Logic:
    """Apply "and" or "or" to several terms, or "not" to one."""

    operator: str
    terms: tuple[Condition, ...]


Condition: TypeAlias = Test | Logic


class _Token(NamedTuple):
    kind: str
    text: str
    start: int


def _tokens(text: str) -> list[_Token]:
    tokens = []
    for match in _TOKEN.finditer(text):
        kind, word = str(match.lastgroup), match[0]
        if kind == "sign" or (kind == "word" and word.lower() in _KEYWORDS):
            kind = _SYNONYMS.get(word, word.lower())
        tokens.append(_Token(kind, word, match.start()))
    return [*tokens, _Token("end", "", len(text))]


def _unquoted(text: str) -> str:
    return text[1:-1].replace(text[0] * 2, text[0])


def _joined(operator: str, terms: list[Condition]) -> Condition:
    return terms[0] if len(terms) == 1 else Logic(operator, tuple(terms))


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens, self._place = _tokens(text), 0

    @property
    def _next(self) -> _Token:
        return self._tokens[self._place]

    def _takes(self, kind: str) -> bool:
        found = self._next.kind == kind
        self._place += found
        return found

    def _fail(self, expected: str) -> NoReturn:
        token = self._next
        found = f"{token.text[:40]!r} at character {token.start + 1}" if token.text else "the end"
        if token.text in ("'", '"', "`"):
            found += ", which is never closed"
        raise ValueError(f"the condition needs {expected}, but has {found}")

    def expect(self, kind: str, words: str) -> None:
        if not self._takes(kind):
            self._fail(words)

    def _series(self, operator: str, term: Callable[[], Condition]) -> Condition:
        terms = [term()]
        while self._takes(operator):
            terms.append(term())
        return _joined(operator, terms)

    def condition(self, depth: int) -> Condition:
        return self._series("or", lambda: self._series("and", lambda: self._term(depth)))

    def _term(self, depth: int) -> Condition:
        if depth > DEEPEST:
            raise ValueError(f"the condition is nested more than {DEEPEST} deep")
        if self._takes("not"):
            return Logic("not", (self._term(depth + 1),))
        if self._takes("("):
            condition = self.condition(depth + 1)
            self.expect(")", "')'")
            return condition
        return self._test()

    def _test(self) -> Condition:
        left = self._operand()
        if self._next.kind in _MIRRORED:
            return self._comparisons(left)
        if not isinstance(left, Name):
            self._fail("a comparison")
        test: Condition
        if self._takes("is"):
            is_negated, word = self._takes("not"), self._next.text.lower()
            if word not in ("null", "nan"):
                self._fail("'null' or 'nan'")
            self._place += 1
            test = Test(left, word)
        elif (is_negated := self._takes("not")) or self._next.kind == "in":
            self.expect("in", "'in'")
            self.expect("(", "'('")
            choices: list[Condition] = [Test(left, "==", self._operand())]
            while self._takes(","):
                choices.append(Test(left, "==", self._operand()))
            self.expect(")", "',' or ')'")
            test = _joined("or", choices)
        else:
            test = Test(left, "true")
        return Logic("not", (test,)) if is_negated else test

    def _comparisons(self, left: Name | Literal) -> Condition:
        """Parse a chain: `0 < x <= 5` means `0 < x and x <= 5`."""
        tests: list[Condition] = []
        while (operator := self._next.kind) in _MIRRORED:
            self._place += 1
            right = self._operand()
            if isinstance(left, Name):
                tests.append(Test(left, operator, right))
            elif isinstance(right, Name):
                tests.append(Test(right, _MIRRORED[operator], left))
            else:
                self._place -= 1
                self._fail("a feature on one side (quotes make text, and `backticks` a name)")
            left = right
        return _joined("and", tests)

    def _name(self) -> str:
        token = self._next
        if not (self._takes("word") or self._takes("quoted")):
            hint = " (write 'is null' or 'is not null')" * (token.kind == "null")
            self._fail(f"a feature or a value{hint}")
        return token.text if token.kind == "word" else _unquoted(token.text)

    def _operand(self) -> Name | Literal:
        token = self._next
        if self._takes("number"):
            return Fraction(token.text)
        if self._takes("text") or self._takes("date"):
            return _unquoted(token.text) if token.kind == "text" else token.text
        if self._takes("true") or self._takes("false"):
            return token.kind == "true"
        name = self._name()
        if token.text.lower() == "len" and self._takes("("):
            name = self._name()
            self.expect(")", "')'")
            return Name(name, is_length=True)
        return Name(name)


def parse(text: str) -> Condition:
    """Parse a condition, or raise a ValueError that says where the text goes wrong."""
    if len(text) > LONGEST:
        raise ValueError(f"the condition is longer than {LONGEST:,} characters")
    parser = _Parser(text)
    condition = parser.condition(0)
    parser.expect("end", "a comparison, 'and', 'or' or its end")
    return condition


def names_in(condition: Condition) -> list[str]:
    """List the features that a condition needs, each once."""
    if isinstance(condition, Logic):
        return list(dict.fromkeys(name for term in condition.terms for name in names_in(term)))
    sides = (side for side in (condition.left, condition.right) if isinstance(side, Name))
    return list(dict.fromkeys(side.name for side in sides))
