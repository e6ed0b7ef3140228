"""The decoder for callers that never pass the stop token, and never say that the turn has ended."""

from collections.abc import Sequence

from .calls import may_be_nameless_call
from .decoder import Decoder
from .json_text import ObjectScanner
from .tokens import CHANNEL, END, START, STOP_TOKENS, Vocabulary
from .tools import Offer
from .transcript import Text


class EagerDecoder(Decoder):
    """Releases a call as soon as its JSON object closes, and holds no `!` back."""

    def __init__(self, vocabulary: Vocabulary, offer: Offer) -> None:
        super().__init__(vocabulary, offer)
        self._scanner: ObjectScanner | None = ObjectScanner()
        self._released = False  # the rest of this message has nothing to add

    def feed(self, tokens: Sequence[int]) -> list[Text]:
        texts = self._feed_each(tokens)
        if not self.damage:
            self._release_bangs()
        return texts + self.transcript.take_unsent()

    def _add_text(self, text: str) -> None:
        if self._released:
            return
        super()._add_text(text)
        if self._scanner and not self._message.streaming_as and self._scanner.closes_in(text):
            self._scanner = None
            header, _ = self._message.split(self._offer, ends_in_call=False)
            if header.has_recipient or may_be_nameless_call(header, "{", self._offer):
                self._close(None)
                self._released = True

    def _read_special(self, token: int) -> None:
        if not (self._released and token == END):
            super()._read_special(token)
        if token in (END, START, CHANNEL, *STOP_TOKENS):
            self._scanner, self._released = ObjectScanner(), False
