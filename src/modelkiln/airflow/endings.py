"""Puts into words how the cluster, and not the build, ended a pod."""

from typing import Any

from kubernetes.client import models as k8s

_NEVER_RAN = ("StartError", "ContainerCannotRun")


def container_state(pod: k8s.V1Pod | None, name: str) -> Any:
    containers = (pod.status.container_statuses or []) if pod and pod.status else []
    return next((container.state for container in containers if container.name == name), None)


def interruption(pod: k8s.V1Pod, state: Any, waited: int, builder: str | None) -> str | None:
    """How the cluster ended a pod, if it did. The pod could wait `waited` seconds for a node."""
    status, asked = pod.status, pod.spec.containers[0].resources.requests or {}
    conditions = {condition.type: condition for condition in status.conditions or []}

    def setting(name: str, key: str) -> str:
        return f"the {key} of {builder} in KILN_BUILDERS" if builder else name

    if status.reason == "DeadlineExceeded":
        return (
            f"The pod did not finish in {pod.spec.active_deadline_seconds} s, and was deleted. If "
            "it is only slow, raise KILN_BUILD_TIMEOUT."
        )
    if status.reason or "DisruptionTarget" in conditions:
        return f"The pod was evicted: {status.message or conditions['DisruptionTarget'].message}"
    if (scheduled := conditions.get("PodScheduled")) and scheduled.status == "False":
        wishes = {**asked, **(pod.spec.node_selector or {})}
        return (
            f"The pod could not be scheduled in {waited} s, and was deleted. {scheduled.message} "
            f"It asks for {', '.join(f'{key}={value}' for key, value in wishes.items())}. Add such "
            f"a node, check {setting('KILN_NODE_SELECTOR', 'node_selector')}, or raise "
            "KILN_SCHEDULE_TIMEOUT."
        )
    stuck = state and state.waiting
    if state and state.terminated and state.terminated.reason in _NEVER_RAN:
        stuck = state.terminated
    if stuck:
        return (
            f"The pod did not start ({stuck.reason}: {stuck.message}). Check "
            f"{setting('KILN_WORKER_IMAGE', 'image')}, and the node's container runtime."
        )
    if pod.metadata.deletion_timestamp:
        return "The pod was deleted while it ran."
    return None
