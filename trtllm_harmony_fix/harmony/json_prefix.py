"""Follows a growing text for as long as it can still become one JSON object."""

from typing import Any, NamedTuple

# A state lists, for each ASCII code, the next state. None is an error, or a character that needs the stack.
_State = list[Any]
_SPACE, _DIGITS, _HEX = " \t\r\n", "0123456789", "0123456789abcdefABCDEF"


def _states(count: int) -> list[_State]:
    return [[None] * 128 for _ in range(count)]


def _on(state: _State, characters: str, following: _State) -> None:
    for character in characters:
        state[ord(character)] = following


def _string(then: _State) -> list[_State]:
    """Build the states for the inside of a string. The first is the state outside any escape sequence."""
    inside, escape, *digits = _states(6)
    _on(inside, "".join(map(chr, range(32, 128))), inside)
    _on(inside, '"', then)
    _on(inside, "\\", escape)
    _on(escape, '"\\/bfnrt', inside)
    for state, characters, following in zip([escape, *digits], ["u", *[_HEX] * 4], [*digits, inside], strict=True):
        _on(state, characters, following)
    return [inside, escape, *digits]


_BEFORE, _CLOSED, _FIRST_KEY, _KEY, _COLON, _FIRST_ITEM, _VALUE, _AFTER_VALUE = _states(8)
_ZERO, _WHOLE, _FRACTION, _EXPONENT = _states(4)
_KEY_STATES, _TEXT_STATES = _string(then=_COLON), _string(then=_AFTER_VALUE)
_IN_KEY, _IN_TEXT = _KEY_STATES[0], _TEXT_STATES[0]
# _IN_DATA is a string that so far holds only what JSON has between strings: numbers, literals and punctuation.
_IN_DATA, _AFTER_DATA = list(_IN_TEXT), [None] * 128
_VALUE_MAY_END = frozenset(map(id, (_AFTER_VALUE, _AFTER_DATA, _ZERO, _WHOLE, _FRACTION, _EXPONENT)))
_IN_STRING = frozenset(map(id, (_IN_KEY, _IN_TEXT, _IN_DATA)))
# In these states the latest text is not yet safe to send. A stray quotation mark may have opened a key or a data-like
# string, which shows only after the string ends.
_UNSURE = frozenset(map(id, (*_KEY_STATES, _COLON, _IN_DATA, _AFTER_DATA, _CLOSED)))


def _link_states() -> None:
    minus, point, e, sign = _states(4)
    for state in (_BEFORE, _CLOSED, _FIRST_KEY, _KEY, _COLON, _FIRST_ITEM, _VALUE, _AFTER_VALUE):
        _on(state, _SPACE, state)
    for state in (_FIRST_KEY, _KEY):
        _on(state, '"', _IN_KEY)
    _on(_IN_DATA, _DIGITS + " ,.+-eE[]{}truefalsn", _IN_DATA)
    _on(_IN_DATA, '"', _AFTER_DATA)
    _on(_AFTER_DATA, _SPACE, _AFTER_DATA)
    _on(_CLOSED, ")]}", _CLOSED)  # extra closing brackets are allowed, and later cut from the arguments
    for state in (_FIRST_ITEM, _VALUE, minus):
        _on(state, _DIGITS, _WHOLE)
        _on(state, "0", _ZERO)
    for state in (_FIRST_ITEM, _VALUE):
        _on(state, '"', _IN_DATA)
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
_COMMA, _COLON_SIGN, _OPEN_OBJECT, _OPEN_ARRAY, _CLOSE_OBJECT, _CLOSE_ARRAY = b",:{[}]"


class Container(NamedTuple):
    start: int
    end: int
    is_object: bool


class JsonPrefix:
    def __init__(self) -> None:
        self.length = 0
        self._state = _BEFORE
        self._open: Any = None  # a linked stack of open containers: (closing bracket, start, outer containers)
        self._last_structure = 0  # where the last bracket, comma or colon is
        self._closed: tuple[int, int, bool] | None = None

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @property
    def is_in_string(self) -> bool:
        return id(self._state) in _IN_STRING

    @property
    def open_array(self) -> int | None:
        """Where the innermost open container starts, if it is an array."""
        return self._open[1] if self._open and self._open[0] == _CLOSE_ARRAY else None

    @property
    def last_value_start(self) -> int | None:
        """If the text ends in a whole value, the position of the last bracket, colon or comma. Otherwise None."""
        return self._last_structure if id(self._state) in _VALUE_MAY_END else None

    @property
    def sure_length(self) -> int:
        """The length of the text that is safe to send.

        It stops before the closing brace, an unfinished key, or a string that a stray quotation mark may have opened.
        """
        return self._last_structure if id(self._state) in _UNSURE else self.length

    @property
    def just_closed(self) -> Container | None:
        """The last array or object to end, unless a member of an object has begun since."""
        return self._closed and Container(*self._closed)

    def extend(self, text: str) -> bool:
        """Add text. Returns False, and changes nothing, if the result could not become a JSON object."""
        state, stack, structure, closed = self._state, self._open, self._last_structure, self._closed
        # Non-ASCII characters become "?", which JSON allows in exactly the same places: inside strings.
        for index, code in enumerate(text.encode("ascii", "replace"), self.length):
            if following := state[code]:
                state = following
                continue
            structure = index
            if code == _COLON_SIGN and state is _COLON:
                state, closed = _VALUE, None
            elif code == _COMMA and id(state) in _VALUE_MAY_END:
                state = _KEY if stack[0] == _CLOSE_OBJECT else _VALUE
            elif code == _OPEN_OBJECT and (state is _VALUE or state is _FIRST_ITEM or state is _BEFORE):
                state, stack = _FIRST_KEY, (_CLOSE_OBJECT, index, stack)
            elif code == _OPEN_ARRAY and (state is _VALUE or state is _FIRST_ITEM):
                state, stack = _FIRST_ITEM, (_CLOSE_ARRAY, index, stack)
            elif (id(state) in _VALUE_MAY_END or state is _FIRST_KEY or state is _FIRST_ITEM) and code == stack[0]:
                closed, stack = (stack[1], index, code == _CLOSE_OBJECT), stack[2]
                state = _AFTER_VALUE if stack else _CLOSED
            else:
                return False
        self._state, self._open, self._last_structure, self._closed = state, stack, structure, closed
        self.length += len(text)
        return True
