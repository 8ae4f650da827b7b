"""Plans a run: each build of a manifest, and what the run prunes."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from modelkiln.backends.toolchain import Toolchain
from modelkiln.errors import InputError, KilnError, about
from modelkiln.manifest import BuildSpec, Manifest
from modelkiln.manifest.builds import AdapterSpec, Whereabouts
from modelkiln.manifest.git import commit_of
from modelkiln.pipeline import keys
from modelkiln.pipeline.decisions import Decision, Options, Plan
from modelkiln.pipeline.plan.offline import about_draft
from modelkiln.pipeline.plan.planner import decide
from modelkiln.pipeline.plan.resolved import Context, ResolvedBuild
from modelkiln.pipeline.plan.targets import Builders
from modelkiln.settings import Settings
from modelkiln.source import Source, open_model, open_source
from modelkiln.source.adapted import read_adapter
from modelkiln.store import Store, listings, releases
from modelkiln.store.index import read_index
from modelkiln.store.listings import Listing
from modelkiln.store.records import now
from modelkiln.store.status import read_status
from modelkiln.store.trust import read_head

log = logging.getLogger(__name__)
_PARALLEL = 8


def make_plan(
    manifest: Manifest,
    store: Store,
    toolchain: Toolchain,
    options: Options,
    settings: Settings,
    builders: Builders | None = None,
    deployment: str = "",
) -> Plan:
    """Decide each build. `deployment` is the address of the Airflow that plans, unless local."""
    specs, started = manifest.select(options.only), now()
    index = read_index(store) if options.dry_run else read_head(store).index
    context = Context(
        store, index, toolchain, builders or {}, options, settings, commit_of(manifest.path)
    )
    with ThreadPoolExecutor(_PARALLEL) as pool:
        decisions = list(pool.map(partial(_decide, manifest, context, _Sources(settings)), specs))
    names = [spec.name for spec in manifest.builds]
    listing = None if manifest.given_name else Listing.of(manifest.path, deployment, names)
    unlisted, prunes = [], []
    if options.prune:
        unlisted = releases.prunable(index, manifest.name, set(names), (index.generation, started))
        prunes = listings.may_prune(read_status(store, manifest.name).files, listing, unlisted)
    return Plan(
        manifest=manifest.name,
        store=store.address,
        generation=index.generation,
        planned_at=started,
        options=options,
        decisions=decisions,
        toolchains={
            name: found.model_dump(mode="json")
            for name, found in {"": toolchain, **context.builders}.items()
            if isinstance(found, Toolchain)
        },
        file_name=manifest.file_name,
        listing=listing,
        listed=names if options.prune else [],
        prunes=prunes,
        spares=[name for name in unlisted if name not in prunes],
    )


class _Sources:
    """Pins each model once, so that its quantizations all come from one commit."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._pinned: dict[object, Source] = {}
        self._locks: dict[object, threading.Lock] = {}

    def open(self, where: Whereabouts) -> Source:
        return self._once(where, partial(open_model, where, self._settings))

    def open_adapter(self, name: str, adapter: AdapterSpec) -> Source:
        """An adapter's own files, without its base."""
        place = adapter.source, adapter.revision

        def opened() -> Source:
            read_adapter(source := open_source(*place, settings=self._settings))
            return source

        with about(f"Its adapter {name}"):
            return self._once(place, opened)

    def _once(self, place: object, opener: Callable[[], Source]) -> Source:
        with self._locks.setdefault(place, threading.Lock()):
            if place not in self._pinned:
                source = opener()
                _ = source.commit
                self._pinned[place] = source
        return self._pinned[place]


def _decide(manifest: Manifest, context: Context, sources: _Sources, spec: BuildSpec) -> Decision:
    """One build's decision. Any error becomes a refusal, so that it holds back no other model."""
    try:
        decision = _decide_if_owned(manifest, context, sources, spec)
    except KilnError as error:
        transient = not isinstance(error, InputError)
        decision = Decision(name=spec.name, action="refuse", why=str(error), transient=transient)
    except Exception as error:
        log.warning("Could not plan %s", spec.name, exc_info=True)
        why = (
            f"Planning met an error that it does not know ({type(error).__name__}: {error}). "
            "Check the model's files, and report it with the plan's log."
        )
        decision = Decision(name=spec.name, action="refuse", why=why, transient=True)
    decision.request = keys.request(spec)
    return decision


def _decide_if_owned(
    manifest: Manifest, context: Context, sources: _Sources, spec: BuildSpec
) -> Decision:
    """Refuse a name that another manifest owns, unless this is that one, newly given a `name`."""
    owner = context.index.state(spec.name).owner
    remedy = "remove it there and run that manifest with --prune"
    if owner in (None, manifest.name, manifest.file_name):
        source = sources.open(spec.whereabouts)
        with about_draft(spec):
            draft_source = sources.open(spec.sources[-1]) if spec.draft else None
        adapters = {name: sources.open_adapter(name, each) for name, each in spec.adapters.items()}
        decision = decide(ResolvedBuild(spec, source, context, draft_source, adapters))
        present = {entry.key for entry in context.index.entries() if entry.name == spec.name}
        unchanged = decision.action == "reuse" and decision.key in present
        if owner in (None, manifest.name) or unchanged:
            return decision
        remedy = 'if this is that manifest, run it once with nothing changed but its "name"'
    raise InputError(
        f"The name {spec.name} belongs to the manifest {owner}. Give this build another "
        f"destination, or {remedy}."
    )
