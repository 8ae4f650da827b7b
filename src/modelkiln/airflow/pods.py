"""The tasks that run in pods."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowTaskTimeout
from kubernetes.client import ApiException
from kubernetes.client import models as k8s

from modelkiln.airflow import handover
from modelkiln.errors import KilnError
from modelkiln.manifest import Manifest
from modelkiln.settings import Settings
from modelkiln.store.records import now

GPU = "nvidia.com/gpu"
_ARCHITECTURE = "kubernetes.io/arch"
_REPLY = ["--reply", "/dev/termination-log"]
_USER = 10001
_TOOLCHAIN_SECONDS = 600
_SLACK_SECONDS = 300


def _mebibytes(count: int) -> str:
    return f"{math.ceil(count / 2**20)}Mi"


class KilnPodOperator(KubernetesPodOperator):
    """Runs `kiln` in the worker image, and succeeds only on seeing its container exit with 0."""

    # No field goes through Jinja or is read as a template file, so text stays text.
    template_fields = ()
    gpus = 0

    def __init__(self, *, settings: Settings, seconds: int, **kwargs: Any) -> None:
        environment = {
            "HOME": "/scratch",
            "TMPDIR": "/scratch",
            "KILN_CHECK_TIMEOUT": str(settings.check_timeout),
        }
        super().__init__(
            name="kiln-"
            + re.sub(r"[^a-z0-9]+", "-", kwargs["task_id"].lower())[:40].strip("-")
            + "-pod",
            image=settings.worker_image,
            image_pull_policy=settings.image_pull_policy,
            namespace=settings.namespace,
            service_account_name=settings.service_account,
            kubernetes_conn_id=settings.kubernetes_conn_id,
            pod_template_file=str(settings.pod_template) if settings.pod_template else None,
            cmds=["kiln"],
            env_vars=environment,
            volumes=[k8s.V1Volume(name="scratch", empty_dir=k8s.V1EmptyDirVolumeSource())],
            volume_mounts=[k8s.V1VolumeMount(name="scratch", mount_path="/scratch")],
            labels={"app.kubernetes.io/name": "modelkiln"},
            # A build runs code from its image on files from strangers, so it gets no privileges.
            security_context=k8s.V1PodSecurityContext(
                run_as_non_root=True,
                run_as_user=_USER,
                run_as_group=_USER,
                fs_group=_USER,
                seccomp_profile=k8s.V1SeccompProfile(type="RuntimeDefault"),
            ),
            container_security_context=k8s.V1SecurityContext(
                allow_privilege_escalation=False,
                read_only_root_filesystem=True,
                capabilities=k8s.V1Capabilities(drop=["ALL"]),
            ),
            # It never calls the API server. Cloud identity brings a token of its own.
            automount_service_account_token=False,
            deferrable=settings.deferrable,
            # Airflow's two minutes are too short for a GPU queue, or for pulling a CUDA image.
            schedule_timeout_seconds=settings.schedule_timeout,
            startup_timeout_seconds=settings.schedule_timeout,
            # The kubelet ends a pod that hangs, even if Airflow has lost sight of it.
            active_deadline_seconds=seconds,
            execution_timeout=timedelta(
                seconds=2 * settings.schedule_timeout + seconds + _SLACK_SECONDS
            ),
            # The cause comes in the termination message, and the spec would bury it.
            log_pod_spec_on_failure=False,
            **kwargs,
        )
        self.settings = settings
        self._seen: k8s.V1Pod | None = None

    def prepare(self, context: Context) -> bool:
        """Whether there is anything to run."""
        raise NotImplementedError

    def execute(self, context: Context) -> None:
        with handover.reporting(context):
            if self.prepare(context):
                self._settle(context, lambda: KubernetesPodOperator.execute(self, context))

    def trigger_reentry(self, context: Context, event: dict[str, Any]) -> None:
        with handover.reporting(context):
            self._settle(
                context, lambda: KubernetesPodOperator.trigger_reentry(self, context, event)
            )

    def _look(self) -> None:
        """Note the pod's state. It is the only record of why it ended, and cleanup deletes it."""
        if self.pod is not None:
            with suppress(ApiException):
                self._seen = self.client.read_namespaced_pod(
                    self.pod.metadata.name, self.pod.metadata.namespace
                )

    def cleanup(self, *args: Any, **kwargs: Any) -> None:
        self._look()
        super().cleanup(*args, **kwargs)

    def _settle(self, context: Context, wait: Callable[[], object]) -> None:
        """KubernetesPodOperator calls a killed task a success, and gives every failure one type."""
        failure: BaseException | None = None
        try:
            wait()
        except (Exception, AirflowTaskTimeout) as error:
            failure = error
            self._look()
            if self.pod is not None:
                self.process_pod_deletion(self.pod, reraise=False)
        status = self._seen.status if self._seen else None
        containers = (status.container_statuses or []) if status else []
        state = next((c.state for c in containers if c.name == self.base_container_name), None)
        ended = state.terminated if state else None
        if self._killed:
            raise KilnError(
                "The task was terminated, and its pod deleted. Clear the task to try again."
            )
        if self.gpus and self._seen and status and status.start_time:
            # A pod holds its GPUs from the moment that it has a node, also while its image comes.
            end = max(status.start_time, (ended and ended.finished_at) or now())
            seconds = (end - status.start_time).total_seconds() * self.gpus
            handover.note_gpu_time(context, self._seen.metadata.uid, seconds)
        if not (ended and ended.exit_code == 0) and (cause := self._interruption(state, failure)):
            raise KilnError(cause) from failure
        if ended is None:
            raise KilnError(
                f"The pod was lost before it ended: deleted, or its node is gone. ({failure!r})"
            ) from failure
        handover.require_success("The pod", ended.exit_code, ended.message)
        # The XCom sidecar needs another image, and has a history of hangs.
        context["ti"].xcom_push(handover.REPLY, ended.message)

    def _interruption(self, state: Any, failure: BaseException | None) -> str | None:
        """What the cluster, not the build, did to end the pod."""
        if self._seen is None:
            if isinstance(failure, ApiException) and self.pod is None:
                return (
                    f"Kubernetes refused the pod ({failure.status}): {failure.body}. Check "
                    "KILN_NAMESPACE and deploy/rbac.yaml."
                )
            return None
        status = self._seen.status
        conditions = {condition.type: condition for condition in status.conditions or []}
        if status.reason == "DeadlineExceeded":
            return (
                f"The pod did not finish in {self.active_deadline_seconds} s, and was deleted. If "
                "it is only slow, raise KILN_BUILD_TIMEOUT."
            )
        if status.reason or "DisruptionTarget" in conditions:
            return (
                f"The pod was evicted: {status.message or conditions['DisruptionTarget'].message}"
            )
        if (scheduled := conditions.get("PodScheduled")) and scheduled.status == "False":
            return (
                f"The pod could not be scheduled in {self.settings.schedule_timeout} s, and was "
                f"deleted. {scheduled.message} Add capacity, or raise KILN_SCHEDULE_TIMEOUT."
            )
        if state and state.waiting:
            return (
                f"The pod did not start ({state.waiting.reason}: {state.waiting.message}). Check "
                "KILN_WORKER_IMAGE."
            )
        if self._seen.metadata.deletion_timestamp:
            return "The pod was deleted while it ran."
        return None


class ToolchainPodOperator(KilnPodOperator):
    """Asks the worker image what it can make, on the CPU architecture of the GPU nodes."""

    def __init__(self, *, settings: Settings, **kwargs: Any) -> None:
        super().__init__(settings=settings, seconds=_TOOLCHAIN_SECONDS, **kwargs)

    def prepare(self, context: Context) -> bool:
        self.arguments = ["toolchain", "--json", *_REPLY]
        self.node_selector = {
            k: v for k, v in self.settings.node_selector.items() if k == _ARCHITECTURE
        }
        self.container_resources = k8s.V1ResourceRequirements(
            requests={"cpu": "250m", "memory": "512Mi"}, limits={"memory": "2Gi"}
        )
        return True


class BuildPodOperator(KilnPodOperator):
    def __init__(self, *, manifest: Manifest, settings: Settings, **kwargs: Any) -> None:
        super().__init__(settings=settings, seconds=settings.build_timeout, **kwargs)
        self.manifest, self.gpus = manifest, settings.gpus

    def prepare(self, context: Context) -> bool:
        from modelkiln.airflow.planning import job_for

        settings = self.settings
        if (job := job_for(context, self.manifest, settings)) is None:
            return False
        self.arguments = ["build", job.encode(), *_REPLY]
        self.env_from = [
            k8s.V1EnvFromSource(
                secret_ref=k8s.V1SecretEnvSource(name=settings.secret, optional=True)
            )
        ]
        wanted = {
            "cpu": str(settings.pod_cpus),
            "memory": settings.pod_memory or _mebibytes(job.memory_bytes),
            "ephemeral-storage": _mebibytes(job.disk_bytes),
        }
        if settings.gpus:
            wanted[GPU] = str(settings.gpus)
            self.node_selector = settings.node_selector
            self.tolerations = [k8s.V1Toleration(key=GPU, operator="Exists", effect="NoSchedule")]
        self.container_resources = k8s.V1ResourceRequirements(requests=wanted, limits=wanted)
        if settings.model_cache_claim:
            claim = k8s.V1PersistentVolumeClaimVolumeSource(claim_name=settings.model_cache_claim)
            self.volumes = [
                *self.volumes,
                k8s.V1Volume(name="models", persistent_volume_claim=claim),
            ]
            self.volume_mounts = [
                *self.volume_mounts,
                k8s.V1VolumeMount(name="models", mount_path="/models"),
            ]
            self.env_vars = [*self.env_vars, k8s.V1EnvVar("HF_HOME", "/models/huggingface")]
        return True
