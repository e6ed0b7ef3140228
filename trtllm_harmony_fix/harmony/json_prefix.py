"""Follows a growing text for as long as it can still become one JSON object."""

import copy
import itertools
from typing import Any

# A state lists, for each ASCII code, the next state. None is an error, or a character that needs the stack.
_State = list[Any]
_SPACE, _DIGITS, _HEX = " \t\r\n", "0123456789", "0123456789abcdefABCDEF"


def _states(count: int) -> list[_State]:
    return [[None] * 128 for _ in range(count)]


def _on(state: _State, characters: str, following: _State) -> None:
    for character in characters:
        state[ord(character)] = following


def _string(then: _State) -> _State:
    inside, escape, *digits = _states(6)
    _on(inside, "".join(map(chr, range(32, 128))), inside)
    _on(inside, '"', then)
    _on(inside, "\\", escape)
    _on(escape, '"\\/bfnrt', inside)
    for state, characters, following in zip([escape, *digits], ["u", *[_HEX] * 4], [*digits, inside], strict=True):
        _on(state, characters, following)
    return inside


_BEFORE, _CLOSED, _FIRST_KEY, _KEY, _COLON, _FIRST_ITEM, _VALUE, _AFTER_VALUE = _states(8)
_ZERO, _WHOLE, _FRACTION, _EXPONENT = _states(4)
_IN_KEY, _IN_TEXT = _string(then=_COLON), _string(then=_AFTER_VALUE)
_VALUE_MAY_END = frozenset(map(id, (_AFTER_VALUE, _ZERO, _WHOLE, _FRACTION, _EXPONENT)))


def _link_states() -> None:
    minus, point, e, sign = _states(4)
    for state in (_BEFORE, _CLOSED, _FIRST_KEY, _KEY, _COLON, _FIRST_ITEM, _VALUE, _AFTER_VALUE):
        _on(state, _SPACE, state)
    for state in (_FIRST_KEY, _KEY):
        _on(state, '"', _IN_KEY)
    _on(_COLON, ":", _VALUE)
    _on(_CLOSED, ")]}", _CLOSED)  # these are cut from a call's arguments
    for state in (_FIRST_ITEM, _VALUE, minus):
        _on(state, _DIGITS, _WHOLE)
        _on(state, "0", _ZERO)
    for state in (_FIRST_ITEM, _VALUE):
        _on(state, '"', _IN_TEXT)
        _on(state, "-", minus)
        for word in ("true", "false", "null"):
            steps = [state, *_states(len(word) - 1), _AFTER_VALUE]
            for index, letter in enumerate(word):
                _on(steps[index], letter, steps[index + 1])
    for sources, characters, following in (
        ((_ZERO, _WHOLE, _FRACTION, _EXPONENT), _SPACE, _AFTER_VALUE),
        ((_WHOLE,), _DIGITS, _WHOLE),
        ((_ZERO, _WHOLE), ".", point),
        ((point, _FRACTION), _DIGITS, _FRACTION),
        ((_ZERO, _WHOLE, _FRACTION), "eE", e),
        ((e,), "+-", sign),
        ((e, sign, _EXPONENT), _DIGITS, _EXPONENT),
    ):
        for state in sources:
            _on(state, characters, following)


_link_states()
_COMMA, _OPEN_OBJECT, _OPEN_ARRAY, _CLOSE_OBJECT, _CLOSE_ARRAY = b",{[}]"


class JsonPrefix:
    def __init__(self) -> None:
        self._state = _BEFORE
        self._open: Any = None  # the innermost closing bracket that is owed, and those outside it

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @property
    def is_in_string(self) -> bool:
        return self._state is _IN_TEXT or self._state is _IN_KEY

    def extend(self, text: str, *, may_close: bool = True) -> bool:
        """False, with nothing changed, if the text cannot come next."""
        state, stack = self._state, self._open
        for code in text.encode("ascii", "replace"):  # "?" is legal just where any other character is
            if following := state[code]:
                state = following
            elif code == _COMMA and id(state) in _VALUE_MAY_END:
                state = _KEY if stack[0] == _CLOSE_OBJECT else _VALUE
            elif code == _OPEN_OBJECT and (state is _VALUE or state is _FIRST_ITEM or state is _BEFORE):
                state, stack = _FIRST_KEY, (_CLOSE_OBJECT, stack)
            elif code == _OPEN_ARRAY and (state is _VALUE or state is _FIRST_ITEM):
                state, stack = _FIRST_ITEM, (_CLOSE_ARRAY, stack)
            elif (id(state) in _VALUE_MAY_END or state is _FIRST_KEY or state is _FIRST_ITEM) and code == stack[0]:
                stack = stack[1]
                state = _AFTER_VALUE if stack else _CLOSED
            else:
                return False
        if state is _CLOSED and not may_close:
            return False
        self._state, self._open = state, stack
        return True

    def take(self, text: str) -> str | None:
        """Extend by the text, and return the part of it that comes before the closing brace."""
        if self.extend(text, may_close=False):
            return text
        before = copy.copy(self)
        if not self.extend(text):
            return None
        return "".join(itertools.takewhile(lambda character: before.extend(character, may_close=False), text))
