"""A model on the Hugging Face Hub, pinned to a commit."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from modelkiln._util.machine import require_disk
from modelkiln._util.tensors import FileTensor
from modelkiln.errors import InputError, KilnError
from modelkiln.manifest import names
from modelkiln.source import checkpoint
from modelkiln.source.base import Source

_DOWNLOADS = 4
_TOKEN = "set HF_TOKEN (in Airflow, the Hugging Face connection) to a token that can read it"


def _status(error: BaseException | None) -> int | None:
    """The Hub's own answer, which huggingface_hub may wrap in a complaint about the cache."""
    while error is not None:
        if isinstance(error, hub_errors.HfHubHTTPError):
            return error.response.status_code
        error = error.__cause__
    return None


class HubSource(Source):
    is_shared = True

    def __init__(self, model: str, revision: str | None) -> None:
        self.label = model
        self.repo = model.removeprefix(names.HUB_PREFIX)
        self._revision = revision
        with self._explained():
            info = hub.HfApi().model_info(
                self.repo, revision=revision, files_metadata=True, timeout=60
            )
        self._commit = str(info.sha)
        self._sizes = {f.rfilename: f.size for f in info.siblings or [] if "/" not in f.rfilename}
        self.files = frozenset(self._sizes)
        tags = [
            tag.removeprefix("license:") for tag in info.tags or [] if tag.startswith("license:")
        ]
        self.license = tags[0] if tags else None
        self._folder: Path | None = None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except hub_errors.GatedRepoError as error:
            raise InputError(
                f"{self.repo} is gated. Accept its licence at https://huggingface.co/{self.repo}, "
                f"and {_TOKEN}."
            ) from error
        except hub_errors.RevisionNotFoundError as error:
            raise InputError(
                f"{self.repo} has no revision {self._revision!r}. Correct or remove it."
            ) from error
        except Exception as error:
            status = _status(error)
            if status in (401, 403, 404):
                cause = "refused access to" if status == 403 else "does not show"
                raise InputError(
                    f"The Hub {cause} {self.repo} (HTTP {status}). Check the name. If the model "
                    f"is gated or private, {_TOKEN}."
                ) from error
            cause = f"HTTP {status}" if status else f"{type(error).__name__}: {str(error)[:200]}"
            raise KilnError(
                f"Could not fetch {self.repo} from the Hub ({cause}). Check the network, "
                "HF_ENDPOINT and the disk of the Hugging Face cache, and try again."
            ) from error

    @property
    def commit(self) -> str:
        return self._commit

    def _download(self, name: str) -> Path:
        with self._explained():
            return Path(hub.hf_hub_download(self.repo, name, revision=self.commit)).parent

    def _cached(self, name: str) -> bool:
        return isinstance(hub.try_to_load_from_cache(self.repo, name, revision=self.commit), str)

    def fetch(self, names: Iterable[str]) -> Path:
        wanted = [name for name in names if not self._cached(name)]
        with disable_progress_bars(), ThreadPoolExecutor(_DOWNLOADS) as pool:
            list(pool.map(self._download, wanted))
        self._folder = self._folder or self._download("config.json")
        return self._folder

    def size(self, name: str) -> int:
        if self._sizes[name] is None:  # some mirrors list no sizes
            with self._explained():
                url = hub.hf_hub_url(self.repo, name, revision=self.commit)
                self._sizes[name] = hub.get_hf_file_metadata(url).size
        return self._sizes[name] or 0

    def header(self, name: str) -> dict[str, FileTensor] | None:
        if self._cached(name):
            return super().header(name)
        if not name.endswith(".safetensors"):
            return None
        with self._explained():
            try:
                found = hub.parse_safetensors_file_metadata(self.repo, name, revision=self.commit)
            except hub_errors.SafetensorsParsingError:
                return None  # reading the whole file will name what is wrong with it
        return checkpoint.from_header(Path(name), {k: vars(v) for k, v in found.tensors.items()})

    def make_room(self) -> None:
        needed = sum(self.size(name) for name in self.weight_files if not self._cached(name))
        advice = "Free some, or point HF_HOME at a larger disk."
        require_disk(Path(hub.constants.HF_HUB_CACHE), needed, advice)
