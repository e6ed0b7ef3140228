"""The responses that `previous_response_id`, `item_reference`, GET and DELETE can find. In memory, and bounded."""

import collections
import logging
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..harmony.history import Entry
from .errors import BadRequest

logger = logging.getLogger(__name__)
MAX_BYTES = 64 << 20  # for one owner
_FULL_STORES = 8  # all owners together may hold this many times what one may
_LARGEST_SHARE = 1 / 8  # the share of the store that one request may add to it
_OVERHEAD = 300  # bytes for an entry or a response, beyond its text


@dataclass(eq=False)
class Link:
    """The entries that one request's input, or one response's output, added to a conversation.

    Links form a chain through `earlier`. A link is kept as long as any stored response's chain includes it.
    """

    earlier: "Link | None"
    entries: Sequence[Entry]
    updates: Sequence[str] = ()  # the input items that change the tools, the effort or the format, as JSON
    holders: int = 0  # a reference count of the stored responses and later links that need this link

    def __post_init__(self) -> None:
        self.size = _OVERHEAD + sum(
            _OVERHEAD + sum(map(sys.getsizeof, filter(None, entry[1:]))) for entry in self.entries
        )
        self.size += sum(map(sys.getsizeof, self.updates))
        self.chain_size: int = self.size + (self.earlier.chain_size if self.earlier else 0)

    def conversation(self) -> list[Entry]:
        return [entry for link in self._chain() for entry in link.entries]

    def all_updates(self) -> list[str]:
        return [update for link in self._chain() for update in link.updates]

    def _chain(self) -> list["Link"]:
        links: list[Link] = [self]
        while earlier := links[-1].earlier:
            links.append(earlier)
        return links[::-1]


@dataclass(frozen=True)
class _StoredResponse:
    body: str
    link: Link
    items: Mapping[str, Sequence[Entry]]

    @property
    def size(self) -> int:
        return sys.getsizeof(self.body) + _OVERHEAD * (1 + len(self.items))


class Store:
    """Keeps responses in memory. When the store is full, the least recently used response is dropped.

    Requests are parsed on threads, so the store has a lock.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self.size = 0
        self._max_bytes = max_bytes
        self._responses: collections.OrderedDict[str, _StoredResponse] = collections.OrderedDict()
        self._response_of_item: dict[str, str] = {}
        self._lock = threading.RLock()
        self._of_owner = {"": self}

    def of(self, owner: str) -> "Store":
        """This owner's store. No owner can read another's responses, or push another below an even share."""
        with self._lock:
            if owner not in self._of_owner:
                store = self._of_owner[owner] = Store(self._max_bytes)
                store._of_owner, store._lock = self._of_owner, self._lock
            return self._of_owner[owner]

    def __contains__(self, response_id: str) -> bool:
        return response_id in self._responses

    def put(self, response_id: str, body: str, link: Link, items: Mapping[str, Sequence[Entry]]) -> bool:
        """Stores a response, unless it is too large or its id is in use. Returns whether it was stored."""
        stored = _StoredResponse(body, link, items)
        added = stored.size + link.size + (link.earlier.size if link.earlier else 0)  # the response's output and input
        if added > self._max_bytes * _LARGEST_SHARE or stored.size + link.chain_size > self._max_bytes:
            logger.warning("request=%.100a is too large to be stored.", response_id)
            return False
        with self._lock:
            if response_id in self:  # two requests that ran at once chose the same id
                logger.warning("request=%.100a is not stored, because its id is in use.", response_id)
                return False
            self._hold(link)
            self._responses[response_id] = stored
            self._response_of_item |= dict.fromkeys(items, response_id)
            self.size += stored.size
            self._make_room()
        return True

    def body(self, response_id: str) -> str:
        return self._use(response_id).body

    def link(self, response_id: str) -> Link:
        return self._use(response_id, is_previous=True).link

    def item(self, item_id: str) -> Sequence[Entry] | None:
        with self._lock:
            response_id = self._response_of_item.get(item_id)
            return self._use(response_id).items[item_id] if response_id else None

    def delete(self, response_id: str) -> None:
        with self._lock:
            stored = self._use(response_id)
            del self._responses[response_id]
            for item_id in stored.items:
                del self._response_of_item[item_id]
            self.size -= stored.size
            self._release(stored.link)

    def _make_room(self) -> None:
        """Keeps this store within its size, and all stores within theirs, however many keys are added later."""
        while self.size > self._max_bytes:
            self.delete(next(iter(self._responses)))
        stores = self._of_owner.values()
        while sum(store.size for store in stores) > _FULL_STORES * self._max_bytes:
            largest = max(stores, key=lambda store: store.size)
            largest.delete(next(iter(largest._responses)))

    def _use(self, response_id: str, *, is_previous: bool = False) -> _StoredResponse:
        with self._lock:
            if response_id in self._responses:
                self._responses.move_to_end(response_id)
                return self._responses[response_id]
        if is_previous:
            message = f"Previous response with id '{response_id}' not found. Send the whole conversation in `input`."
            raise BadRequest("previous_response_id", message, code="previous_response_not_found", status=404)
        raise BadRequest(None, f"Response with id '{response_id}' not found.", code="not_found", status=404)

    def _hold(self, link: Link | None) -> None:
        """Adds a reference to the link.

        The first one adds the link's size to the store's, and holds the link before.
        """
        while link:
            link.holders += 1
            if link.holders > 1:
                return
            self.size += link.size
            link = link.earlier

    def _release(self, link: Link | None) -> None:
        while link:
            link.holders -= 1
            if link.holders:
                return
            self.size -= link.size
            link = link.earlier
