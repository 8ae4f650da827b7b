"""A run with Doctor on: each builder's pod has looked around, and Airflow adds its own view."""

from collections.abc import Iterator

from airflow.sdk import Context

from modelkiln.airflow import pools, xcom
from modelkiln.airflow.connections import credentials
from modelkiln.backends.toolchain import require_this_release
from modelkiln.doctor import builder, rights, sources
from modelkiln.doctor.findings import FINDINGS, Finding, about, tried
from modelkiln.errors import InputError
from modelkiln.manifest import BuildSpec
from modelkiln.settings import Settings
from modelkiln.store import open_store

VERBS = {
    "pods": ["create", "get", "list", "patch", "delete"],
    "pods/log": ["get"],
    "events": ["list", "watch"],
}


def _namespace(settings: Settings) -> str:
    from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook
    from kubernetes.client import AuthorizationV1Api
    from kubernetes.client import models as k8s

    def may(api: AuthorizationV1Api, verb: str, what: str) -> bool:
        resource, _, part = what.partition("/")
        wish = k8s.V1ResourceAttributes(
            namespace=settings.namespace, verb=verb, resource=resource, subresource=part
        )
        review = k8s.V1SelfSubjectAccessReview(
            spec=k8s.V1SelfSubjectAccessReviewSpec(resource_attributes=wish)
        )
        return bool(api.create_self_subject_access_review(review).status.allowed)

    try:
        api = AuthorizationV1Api(KubernetesHook(settings.kubernetes_conn_id).api_client)
        denied = [f"{v} {what}" for what in VERBS for v in VERBS[what] if not may(api, v, what)]
    except Exception as error:  # of the kubeconfig, the network or the server, each its own kind
        raise InputError(
            f"The cluster could not be asked ({str(error)[:300]}). Check the connection "
            f"{settings.kubernetes_conn_id}."
        ) from error
    if denied:
        raise InputError(
            f"Airflow may not {', '.join(denied)} there. Apply deploy/rbac.yaml with Airflow's "
            "service accounts as its subjects, and check KILN_NAMESPACE."
        )
    return "Airflow may run and watch pods there."


def _pod(context: Context, name: str | None) -> list[Finding]:
    task = xcom.task_of(xcom.TOOLCHAIN, name)
    reply = context["ti"].xcom_pull(task_ids=task, key=xcom.REPLY)
    release, _, found = (reply or "").rpartition("\n")

    def ran() -> str:
        if not reply:
            cause = xcom.cause_of(context, task)
            raise InputError(cause or f"The task {task} gave no reply. See its log.")
        require_this_release(release or "before 0.3.0", "Its image")
        return "It ran."

    return [tried("pod", ran), *FINDINGS.validate_json(found or "[]")]


def _airflow(builds: list[BuildSpec], settings: Settings) -> Iterator[Finding]:
    with credentials(settings, builds):
        yield from about("Airflow", rights.examine(open_store(None, settings), "airflow", ""))
        models = (where for build in builds for where in build.sources)
        yield from about("Airflow", sources.examine(models, settings))
        if not settings.worker_image:
            order = builder.Examination.of(builds, None, settings)
            yield from about("default builder", builder.examine(order, settings, in_pod=False))


def examine(context: Context, builds: list[BuildSpec], settings: Settings) -> Iterator[Finding]:
    try:
        yield from _airflow(builds, settings)
    except Exception as error:  # such as a role that cannot be assumed
        detail = f"{error} Check the connection {settings.aws_conn_id}, and KILN_STORE."
        yield Finding(subject="Airflow: the store", state="problem", detail=detail)
    if in_pods := xcom.pod_builders(builds, settings):
        yield tried(f"namespace {settings.namespace}", lambda: _namespace(settings))
        told = (context["dag_run"].conf or {}).get(pools.POOLS)
        yield from pools.examine(told, in_pods, settings)
    for name in in_pods:
        yield from about(f"{name or 'default'} builder", _pod(context, name))
    for name in sorted({name for build in builds for name in build.builders} - {*in_pods}):
        try:
            settings.of_builder(name)
        except InputError as error:
            yield Finding(subject=f"{name} builder", state="problem", detail=str(error))
