import random

import pytest

from trtllm_harmony_fix.api.errors import BadRequest
from trtllm_harmony_fix.api.store import Link, Store
from trtllm_harmony_fix.harmony.history import Entry, Role


def put(store, name, earlier=None, size=10_000):
    entries = [Entry(Role.USER, name.ljust(size))]
    return store.put(name, "{}", Link(earlier and store.link(earlier), entries), {f"msg_{name}": entries})


def has(store, name):
    return store.item(f"msg_{name}") is not None


def test_the_least_recently_used_goes_first():
    store = Store(105_000)
    for name in "abcdefghi":
        put(store, name)
    store.body("a")
    put(store, "j")
    assert [name for name in "abcdefghij" if not has(store, name)] == ["b"]
    with pytest.raises(BadRequest, match="Previous response with id 'b' not found"):
        store.link("b")


def test_a_chain_shares_its_history_and_outlives_its_first_responses():
    store = Store()
    for step in range(2000):
        put(store, str(step), step and str(step - 1), size=1000)
    assert store.size < 2000 * 3000
    for step in range(1999):
        store.delete(str(step))
    assert [entry.text.strip() for entry in store.link("1999").conversation()] == list(map(str, range(2000)))
    store.delete("1999")
    assert store.size == 0


def test_one_request_cannot_take_much_of_the_store(caplog):
    store = Store(160_000)
    assert put(store, "a") and not put(store, "large", size=20_000)
    assert has(store, "a") and not has(store, "large") and "too large to be stored" in caplog.text


def test_a_response_is_never_overwritten():
    store = Store()
    assert put(store, "a", size=1) and not put(store, "a", size=2)
    assert store.link("a").conversation()[0].text == "a"


def test_an_owner_neither_finds_nor_pushes_out_anothers_responses():
    store = Store(105_000)
    put(store.of("key-1"), "hers")
    for number in range(100):
        put(store.of("key-2"), str(number))
    assert [has(store.of(owner), "hers") for owner in ("key-1", "key-2", "")] == [True, False, False]


def test_the_size_is_that_of_what_can_be_reached():
    chance, store = random.Random(0), Store(200_000)
    for _ in range(2000):
        names = list(store._responses)
        if names and chance.random() < 0.2:
            store.delete(chance.choice(names))
        else:
            put(store, str(chance.randrange(60)), chance.choice([None, *names]), chance.randrange(20_000))
        links = {id(link): link for stored in store._responses.values() for link in chain(stored.link)}
        assert store.size == sum(one.size for one in (*links.values(), *store._responses.values())) <= 200_000


def chain(link):
    while link:
        yield link
        link = link.earlier


def test_keys_that_are_added_later_share_one_bound_and_the_largest_store_gives_way():
    store, owners = Store(105_000), [f"key-{number}" for number in range(20)]
    put(store.of("modest"), "hers")
    for owner in owners:
        for number in range(30):
            put(store.of(owner), str(number))
    assert 7 * 105_000 < sum(store.of(owner).size for owner in [*owners, "modest"]) <= 8 * 105_000
    assert has(store.of("modest"), "hers") and all(has(store.of(owner), "29") for owner in owners)
