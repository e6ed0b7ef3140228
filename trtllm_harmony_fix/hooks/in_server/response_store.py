"""Hook `response-store`: gives each API key its own copy of upstream's response store, and refuses an id in use."""

import collections
import inspect
import weakref
from typing import Any

from ...api.errors import id_in_use
from ...serving.access import CURRENT_OWNER
from ...trtllm.lookup import find
from ..patcher import Function, Patcher


def install(patcher: Patcher) -> None:
    kind = find("response_store")
    load_response = kind.load_response
    by_owner: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
    made: weakref.WeakSet[Any] = weakref.WeakSet()

    def new_store() -> Any:
        made.add(store := kind())
        return store

    def owners_store(store: Any) -> Any:
        if store in made or not (owner := CURRENT_OWNER.get()):
            return store
        return by_owner.setdefault(store, collections.defaultdict(new_store))[owner]

    async def on_owners_store(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        return await original(owners_store(self), *args, **kwargs)

    async def if_new(original: Function, self: Any, resp_id: str, *args: Any, **kwargs: Any) -> Any:
        """Refuses a response id that is in use, with an error that upstream turns into HTTP 400.

        This wraps `store_messages`, which is the first write for a response and comes before the engine is asked.
        """
        if await load_response(owners_store(self), resp_id):
            raise id_in_use()
        return await on_owners_store(original, self, resp_id, *args, **kwargs)

    for name, _ in inspect.getmembers(kind, inspect.iscoroutinefunction):
        patcher.wrap(kind, name)(if_new if name == "store_messages" else on_owners_store)
