"""Download files from the Hugging Face hub, and cache what is needed to work offline.

The hub client locks each file and renames it when it is complete. Any number of ranks can
therefore request the same file, and an interrupted download is never taken for a complete one.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import constants, errors
lazy from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from rfs_dist.errors import EvaluationError, summarize_error
from rfs_dist.filesystem import write_atomically

# Guides for hub proxies set timeouts of decades, but epoll accepts at most 2**31 milliseconds.
MAX_TIMEOUT_SECONDS = 2_000_000
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS)


def get_cache_path(name: str) -> Path:
    """Return the path of the entry `name` in our directory of the Hugging Face assets cache."""
    return Path(constants.HF_ASSETS_CACHE) / "rfs_dist" / name


def write_cache_entry(path: Path, text: str) -> None:
    """Write `text` to `path`, which other jobs may be writing at the same time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, text, concurrent=True)


def is_hub_name(name: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) is not None


@dataclass(frozen=True)
class Repository:
    name: str
    repo_type: str  # "model" or "dataset"
    revision: str | None = None

    def resolve_commit(self, pin: bool) -> Repository:
        """Return this repository with `revision` resolved to a commit hash.

        Training pushes new weights to the same name, so the hub is queried unless `revision` is
        a hash or has been pinned. With `pin`, later runs use this commit and send no request.
        """
        if re.fullmatch("[0-9a-f]{40}", self.revision or ""):
            return self
        pin_path = get_cache_path(self._cache_key)
        with self._wrap_hub_errors():
            if pin_path.is_file() and not pin:
                return replace(self, revision=pin_path.read_text())
            commit = self._fetch_latest_commit(allow_cached=not pin)
            if pin:
                write_cache_entry(pin_path, commit)
        return replace(self, revision=commit)

    def find_cached_file(self, filename: str) -> Path | None:
        with self._wrap_hub_errors():
            path = huggingface_hub.try_to_load_from_cache(
                self.name, filename, repo_type=self.repo_type, revision=self.revision
            )
        return Path(path) if isinstance(path, str) else None

    def fetch_file(self, filename: str) -> Path:
        """Return the local path of `filename`. No request is sent if it is cached."""
        if cached_path := self.find_cached_file(filename):
            return cached_path
        with self._wrap_hub_errors():
            return Path(
                huggingface_hub.hf_hub_download(
                    self.name, filename, repo_type=self.repo_type, revision=self.revision
                )
            )

    def list_files(self) -> list[str]:
        with self._wrap_hub_errors():
            return huggingface_hub.list_repo_files(
                self.name, repo_type=self.repo_type, revision=self.revision
            )

    def fetch_file_commit_times(self) -> dict[str, float] | None:
        """Return the time of each top-level file's last commit, or None if offline and uncached."""
        if cached_json := self.read_cache_entry("files"):
            return dict(json.loads(cached_json))
        with self._wrap_hub_errors(), suppress(*_get_offline_error_types()):
            entries = huggingface_hub.list_repo_tree(
                self.name, repo_type=self.repo_type, revision=self.revision, expand=True
            )
            commit_times = {
                entry.path: entry.last_commit.date.timestamp() if entry.last_commit else 0
                for entry in entries
            }
            self.write_cache_entry("files", json.dumps(commit_times))
            return commit_times
        return None

    def read_cache_entry(self, name: str) -> str | None:
        """Return the text that was cached under `name` for this revision, if any."""
        with suppress(OSError):
            return get_cache_path(f"{self._cache_key}.{name}").read_text(encoding="utf-8")
        return None

    def write_cache_entry(self, name: str, text: str) -> None:
        with suppress(OSError):  # a read-only cache only costs the next run some requests
            write_cache_entry(get_cache_path(f"{self._cache_key}.{name}"), text)

    @property
    def _cache_key(self) -> str:
        return quote(f"{self.repo_type}/{self.name}@{self.revision or 'main'}", safe="")

    @property
    def _ref_path(self) -> Path:
        """The file in which the hub cache's documented layout keeps a revision's last commit.

        Downloads by commit do not write it. We do, so that a copy of that cache works offline.
        """
        directory_name = "--".join([f"{self.repo_type}s", *self.name.split("/")])
        return Path(constants.HF_HUB_CACHE, directory_name, "refs", self.revision or "main")

    def _fetch_latest_commit(self, allow_cached: bool) -> str:
        """Query the hub. With `allow_cached`, return the cached commit if it is unreachable."""
        cached_commit = self._ref_path.read_text().strip() if self._ref_path.is_file() else None
        try:
            commit = huggingface_hub.repo_info(
                self.name,
                repo_type=self.repo_type,
                revision=self.revision,
                timeout=constants.HF_HUB_ETAG_TIMEOUT,
            ).sha
        except Exception as error:
            if cached_commit is None or not allow_cached:
                raise
            if isinstance(error, _get_offline_error_types()):
                return cached_commit
            # The hub is reachable, so the cached commit may be out of date.
            raise EvaluationError(
                f"Could not query the hub for the latest commit of {self.name} "
                f"({_describe_error(error)}). Try again, or set HF_HUB_OFFLINE=1 to use the "
                f"cached commit {cached_commit[:10]}."
            ) from error
        assert commit
        if commit != cached_commit:
            with suppress(OSError):
                write_cache_entry(self._ref_path, commit)
        return commit

    @contextmanager
    def _wrap_hub_errors(self) -> Iterator[None]:
        flag = "--model" if self.repo_type == "model" else "--data"
        try:
            yield
        except EvaluationError:
            raise
        except errors.GatedRepoError as error:
            raise EvaluationError(
                f"{self.name} is gated. Accept its terms on the hub, then run `hf auth login`."
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise EvaluationError(
                f"Unknown {flag} {self.name!r}: there is no such file or directory, and no such "
                f"{self.repo_type} on the hub. If it is private, run `hf auth login`."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise EvaluationError(f"{self.name} has no revision {self.revision!r}.") from error
        except errors.RemoteEntryNotFoundError as error:
            filename = error.response.url.path.rpartition("/")[2]
            raise EvaluationError(f"{self.name} lacks the file {filename}.") from error
        except Exception as error:  # the client also raises OSError and its HTTP library's errors
            raise EvaluationError(
                f"Could not get {self.name} from the hub ({_describe_error(error)}). "
                "Check the name and the network, or point --data and --model at local files."
            ) from error


def _get_offline_error_types() -> tuple[type[Exception], ...]:
    # A module-level constant would import httpx at start-up.
    return errors.OfflineModeIsEnabled, httpx.ConnectError, httpx.ConnectTimeout


def _describe_error(error: Exception) -> str:
    if isinstance(error, errors.HfHubHTTPError):
        return f"HTTP {error.response.status_code} {error.response.reason_phrase}"
    return summarize_error(error.__cause__ or error)
