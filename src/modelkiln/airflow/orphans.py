"""Deletes the pods whose tasks have ended without doing so.

A task deletes its own pod, unless its worker is killed or the scheduler fails it from outside.
"""

import hashlib
import logging

from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook
from airflow.providers.cncf.kubernetes.utils.pod_manager import PodManager
from airflow.sdk import Context

from modelkiln.settings import Settings
from modelkiln.store import store_address

log = logging.getLogger("modelkiln.progress")
_RUN, _TASK = "modelkiln/run-id", "modelkiln/task-id"
_ENDED = {"success", "failed", "skipped", "upstream_failed", "removed"}


def labels(dag_id: str, settings: Settings) -> dict[str, str]:
    """The labels of a DAG's pods. Deployments that share a namespace differ in their stores."""
    owner = hashlib.sha256(ascii((dag_id, store_address(settings.store))).encode())
    return {"app.kubernetes.io/name": "modelkiln", "modelkiln/owner": owner.hexdigest()[:32]}


def annotations(context: Context) -> dict[str, str]:
    """The run and task of a pod. Airflow's own labels for them are shortened."""
    return {_RUN: str(context["ti"].run_id), _TASK: str(context["ti"].task_id)}


def delete_orphans(context: Context, settings: Settings) -> None:
    """Delete each pod of this DAG, of any run, whose task this Airflow knows has ended."""
    ti = context["ti"]
    selector = ",".join(f"{key}={value}" for key, value in labels(ti.dag_id, settings).items())
    try:
        client = KubernetesHook(settings.kubernetes_conn_id).core_v1_client
        found = client.list_namespaced_pod(
            settings.namespace, label_selector=selector, _request_timeout=60
        )
        for pod in found.items:
            run, task = (pod.metadata.annotations[key] for key in (_RUN, _TASK))
            states = ti.get_task_states(ti.dag_id, task_ids=[task], run_ids=[run])
            if states.get(run, {}).get(task) in _ENDED and not pod.metadata.deletion_timestamp:
                log.info("Deleting the pod %s, which %s left behind", pod.metadata.name, task)
                PodManager(client).delete_pod(pod)
    except Exception as error:  # of the kubeconfig, the network or the server, each its own kind
        log.warning("Pods that were left behind wait for the next run: %s", str(error)[:300])
