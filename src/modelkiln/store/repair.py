"""Mends index.json from history/, and history/ from index.json."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from modelkiln.errors import DamagedIndexError, InputError, StoreAccessError
from modelkiln.store import trust
from modelkiln.store.base import Store
from modelkiln.store.index import (
    INDEX,
    history_key,
    is_gone,
    kept_generations,
    parse,
    read_generation,
)
from modelkiln.store.records import Author, Index
from modelkiln.store.writer import keep, seal


@dataclass
class Repairs:
    restored: Index | None = None
    """The generation, as it was, that the index was made from."""
    lost: list[int] = field(default_factory=list)
    """Generations of which no sound copy was left."""
    copied: bool = False
    """Whether the current generation was missing from the history, or damaged there."""


def repair(store: Store, author: Author | None = None, to: int | None = None) -> Repairs:
    """`to` accepts an earlier generation, where the last one cannot be had."""
    repairs = Repairs()
    try:
        head = trust.read_head(store)
    except StoreAccessError as error:
        repairs.restored = _restore(store, error, author, to)
        head = trust.read_head(store)
    else:
        if to is not None:
            raise InputError(f"{INDEX} is sound. To go back, run `kiln rollback --all --to {to}`.")
    if head.found is None:
        raise InputError(
            f"{store.address} has no {INDEX} and no history. Check --store. If it is right, run "
            "the manifests: they publish what is built again."
        )
    current = head.index.generation
    copy = store.find(history_key(current))
    if copy is None or copy.data != head.found.data:
        store.write(history_key(current), head.found.data)
        repairs.copied = True
    repairs.lost = list(_unreadable(store, range(min(head.kept, default=current), current)))
    for number in repairs.lost:
        # A gap would end the history for every reader, so something sound takes its place.
        filler = head.index.model_copy(update={"lost": True})
        store.write(history_key(number), seal(store, filler, number, "lost", author))
    return repairs


def _unreadable(store: Store, numbers: range) -> Iterator[int]:
    for number in numbers:
        try:
            if read_generation(store, number) is None:
                yield number
        except DamagedIndexError:
            yield number


def _sound(store: Store, generation: int, *, signed: bool) -> Index | None:
    key = history_key(generation)
    if not (found := store.find(key)):
        return None
    try:
        past = parse(store, key, found.data)
    except DamagedIndexError:
        return None
    try:
        if signed:
            trust.require_signed(store, key, found.data)
    except StoreAccessError:
        return None
    return None if past.lost else past


def _restore(store: Store, fault: StoreAccessError, author: Author | None, to: int | None) -> Index:
    kept, found = kept_generations(store), store.find(INDEX)
    try:
        claimed = parse(store, INDEX, found.data) if found else None  # a newer format ends here
    except DamagedIndexError:
        claimed = None
    signed = bool(store.key_files.public or (claimed and claimed.signature))
    signed = signed or trust.was_signed(store, kept)
    if signed and not store.key_files.signing:
        raise StoreAccessError(f"{store.address} is signed. Set KILN_SIGNING_KEY to repair it.")
    candidates = reversed(kept) if to is None else [to]
    past = next(filter(None, (_sound(store, n, signed=signed) for n in candidates)), None)
    if past is None:
        raise StoreAccessError(
            f"{fault}\nhistory/ has no sound {'generation' if to is None else to} to make it from"
            f"{', signed with this key' * signed}. Restore {INDEX} from the bucket's versions, or "
            "delete it and history/ and run the manifests, which publish what is built again."
        )
    if to is None and past.generation != kept[-1]:
        raise InputError(
            f"The last generation, {kept[-1]}, is damaged in history/ too"
            f"{', or not signed with this key' * signed}. Nothing was changed. To give up all that "
            f"changed after generation {past.generation} ({past.reason}), run "
            f"`kiln repair --to {past.generation}`."
        )
    if to is None:
        latest = past
        for other in filter(None, (_sound(store, n, signed=signed) for n in kept)):
            latest = other if other.was_published_after(latest) else latest
        if latest is not past:
            raise InputError(
                f"Generation {past.generation} is the highest in history/, and {latest.generation} "
                "was written later, so the store may once have been begun afresh. Nothing was "
                "changed. Choose one with `kiln repair --to GENERATION`."
            )
    if gone := [e for e in past.entries() if is_gone(store, past, e.prefix, e.files)]:
        raise StoreAccessError(
            f"Generation {past.generation} names {gone[0].prefix}, which is no longer whole. "
            "Nothing was changed. Restore its files, or choose another generation with --to."
        )
    index = past.model_copy(deep=True)
    data = seal(store, index, kept[-1] + 1, f"repair from generation {past.generation}", author)
    store.commit(INDEX, data, found.tag if found else None)
    keep(store, index.generation, data)
    return past
