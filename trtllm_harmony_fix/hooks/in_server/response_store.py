"""Hook `response-store`: upstream's store of responses becomes one for each owner, and overwrites nothing."""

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
    parts: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
    made: weakref.WeakSet[Any] = weakref.WeakSet()

    def new_part() -> Any:
        made.add(part := kind())
        return part

    def owners_part(store: Any) -> Any:
        if store in made or not (owner := CURRENT_OWNER.get()):
            return store
        return parts.setdefault(store, collections.defaultdict(new_part))[owner]

    async def on_owners_part(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        return await original(owners_part(self), *args, **kwargs)

    async def if_new(original: Function, self: Any, resp_id: str, *args: Any, **kwargs: Any) -> Any:
        """It is the first write for a response, before the engine is asked. Upstream makes a 400 of the error."""
        if await load_response(owners_part(self), resp_id):
            raise id_in_use()
        return await on_owners_part(original, self, resp_id, *args, **kwargs)

    for name, _ in inspect.getmembers(kind, inspect.iscoroutinefunction):
        patcher.wrap(kind, name)(if_new if name == "store_messages" else on_owners_part)
