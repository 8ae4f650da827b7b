"""The decisions about a model, with no store."""

from contextlib import suppress
from copy import deepcopy

from hypothesis import given
from hypothesis import strategies as st

from modelkiln.errors import InputError
from modelkiln.store import transitions
from modelkiln.store.index import empty
from modelkiln.store.records import now
from support.versions import made_up

ENTRIES = [made_up("model", {}, generation=number) for number in range(3)]
CONTEXT = transitions.Context(None, now())
DECISIONS = {
    "offer": lambda state, entry: transitions.offer(state, entry, hold=False)[1],
    "offer to hold": lambda state, entry: transitions.offer(state, entry, hold=True)[1],
    "promote": lambda state, _: transitions.promote(state, state.waiting_version, CONTEXT),
    "reject": lambda state, _: transitions.reject(state, CONTEXT),
    "hold": lambda state, _: transitions.hold(state),
    "widen": lambda state, _: transitions.widen(state, state.held_version, CONTEXT, percent=5),
    "stop": lambda state, _: transitions.stop(state, []),
    "recall": lambda state, _: transitions.recall(state, CONTEXT),
    "rollback": lambda state, entry: transitions.rollback(state, entry, CONTEXT),
    "hand over": lambda state, _: transitions.hand_over(state, "other"),
    "prune": lambda state, _: transitions.prune(state),
}


@given(st.lists(st.tuples(st.sampled_from(list(DECISIONS)), st.sampled_from(ENTRIES)), min_size=8))
def test_a_decision_changes_no_argument_and_the_index_stores_its_whole_result(steps):
    index = empty()
    for name, entry in steps:
        before = index.state("model")
        copies = deepcopy((before, entry))
        with suppress(InputError):
            after = DECISIONS[name](before, entry)
            assert DECISIONS[name](before, entry) == after
            index.set_state(after)
            assert index.state("model") == after
        assert (before, entry) == copies
