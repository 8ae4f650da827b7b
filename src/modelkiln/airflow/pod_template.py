"""KILN_POD_TEMPLATE, joined with the fields of a pod that modelkiln sets too.

Airflow joins the two pods' labels, volumes and variables. Of each field named here, it would keep
only the operator's.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.providers.cncf.kubernetes.pod_generator import PodGenerator
from kubernetes.client import ApiClient

from modelkiln._util.text import read_text
from modelkiln.errors import InputError

ARCHITECTURE, GPU = "kubernetes.io/arch", "nvidia.com/gpu"
_VIDEO_GROUP = 44
"""On a Jetson, /dev/nvmap belongs to this group, and CUDA does not start without it."""


def apply(path: Path | None, operator: KubernetesPodOperator) -> None:
    """Give the operator its pod template, and the fields that are made of both.

    The template has the last word on security, and modelkiln's settings on nodes and resources.
    """
    template = _read(path) if path else {}
    spec = template.setdefault("spec", {})
    # Airflow takes the first container for the build's, whatever its name.
    containers = sorted(
        spec.get("containers", []), key=lambda container: container["name"] != "base"
    )
    spec["containers"] = containers or [{"name": "base"}]
    base = spec["containers"][0]
    plain = ApiClient().sanitize_for_serialization
    spec["tolerations"] = [*spec.get("tolerations", []), *plain(operator.tolerations)]
    spec["nodeSelector"] = spec.get("nodeSelector", {}) | operator.node_selector
    base["resources"] = _merged(base.get("resources", {}), plain(operator.container_resources))
    for part, ours in (
        (spec, operator.security_context),
        (base, operator.container_security_context),
    ):
        part["securityContext"] = _merged(plain(ours), part.get("securityContext", {}))
    groups = spec["securityContext"].setdefault("supplementalGroups", [])
    on_arm = spec["nodeSelector"].get(ARCHITECTURE) == "arm64"
    if GPU in base["resources"]["limits"] and (on_arm or not groups):
        groups[:] = dict.fromkeys([*groups, _VIDEO_GROUP])

    joined = PodGenerator.deserialize_model_dict(template).spec
    operator.pod_template_dict = template
    operator.tolerations, operator.node_selector = joined.tolerations, joined.node_selector
    operator.security_context = joined.security_context
    operator.container_resources = joined.containers[0].resources
    operator.container_security_context = joined.containers[0].security_context


def _merged(under: Any, over: Any) -> Any:
    if isinstance(under, dict) and isinstance(over, dict):
        return under | {key: _merged(under.get(key), value) for key, value in over.items()}
    return over


def _read(path: Path) -> dict[str, Any]:
    """The template as a pod's JSON. Airflow would pass over a missing file and an unknown key."""
    try:
        written = yaml.safe_load(read_text(path, "pod template"))
        pod = PodGenerator.deserialize_model_dict(written)
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise InputError(f"{path} is not a pod template: {error}\nCorrect the file.") from error
    template: dict[str, Any] = ApiClient().sanitize_for_serialization(pod)
    if unknown := list(_lost_keys(written, template)):
        raise InputError(
            f"The pod template {path} has keys that a pod does not: {', '.join(unknown)}. Correct "
            "their spelling or their indentation."
        )
    return template


def _lost_keys(written: Any, kept: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(written, list) and isinstance(kept, list):
        for one, other in zip(written, kept, strict=True):
            yield from _lost_keys(one, other, prefix)
    elif isinstance(written, dict) and isinstance(kept, dict):
        for key, value in written.items():
            if key in kept:
                yield from _lost_keys(value, kept[key], f"{prefix}{key}.")
            elif value is not None:
                yield f"{prefix}{key}"
