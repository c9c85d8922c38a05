"""Objects in Google Cloud Storage. Each is written atomically, and none is appended to or renamed."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any

from shardgraph.common.errors import InputError

_REFRESH_RETRY_SECONDS = (1, 2, 4, 8, 16, 32)


class GenerationMismatchError(OSError):
    """A conditional write failed, because another process wrote the object first."""


class _CredentialRefreshError(ConnectionError):
    """The token service could not be reached. Google's client retries other transient failures, but not this one."""


def _retry_credential_refresh[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Retries `function` with exponential backoff while the token service is unreachable."""

    @wraps(function)
    def call_with_retries(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        for delay in _REFRESH_RETRY_SECONDS:
            with suppress(_CredentialRefreshError):
                return function(*arguments, **options)
            time.sleep(delay)
        return function(*arguments, **options)

    return call_with_retries


def is_gcs_url(path: object) -> bool:
    """Returns whether `path` is a gs:// URL. Raises `InputError` if it is a URL with another scheme."""
    scheme, separator, _ = str(path).partition("://")
    if separator and scheme.isalnum() and scheme != "gs":
        raise InputError(f"{path} is neither a local path nor a gs:// URL.")
    return scheme == "gs" and bool(separator)


@_retry_credential_refresh
def read_object(url: str) -> tuple[bytes, int]:
    """Returns the content and the generation of the object at `url`."""
    with _open_blob(url) as blob:
        return blob.download_as_bytes(), int(blob.generation)


@_retry_credential_refresh
def write_object(url: str, data: bytes, *, if_generation_match: int | None = None) -> None:
    """Writes `data` to the object at `url`.

    Args:
        url: The gs:// URL of the object.
        data: Its new content.
        if_generation_match: If given, the generation that the object must have. With 0, the object must not exist.

    Raises:
        GenerationMismatchError: The object has another generation.
    """
    with _open_blob(url) as blob:
        blob.upload_from_string(data, content_type="application/octet-stream", if_generation_match=if_generation_match)


@_retry_credential_refresh
def delete_object(url: str) -> None:
    """Deletes the object at `url`."""
    with _open_blob(url) as blob:
        blob.delete()


@_retry_credential_refresh
def download_object(url: str, name: str, directory: Path) -> None:
    """Copies the object `name` under `url` to the same relative path in `directory`."""
    path = (directory / name).resolve()
    if not path.is_relative_to(directory.resolve()):
        raise InputError(f"{url} contains an object named {name!r}, which cannot be a file's name.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with _open_blob(f"{url}/{name}") as blob:
        blob.download_to_filename(path)


@_retry_credential_refresh
def upload_file(path: Path, url: str) -> None:
    """Copies the file at `path` to the object at `url`."""
    with _open_blob(url) as blob:
        blob.upload_from_filename(path, content_type="application/octet-stream")


@_retry_credential_refresh
def list_objects(url: str, *, recursive: bool = True) -> list[str]:
    """Returns the names, relative to `url`, of the objects under it: at any depth if `recursive`."""
    bucket, prefix = _split_url(url.rstrip("/") + "/")
    with _translate_errors(url):
        blobs = _get_client().list_blobs(bucket, prefix=prefix, delimiter=None if recursive else "/")
        return [blob.name.removeprefix(prefix) for blob in blobs if not blob.name.endswith("/")]


def _split_url(url: str) -> tuple[str, str]:
    """Returns the bucket name and the object name of `url`."""
    bucket, _, name = url.removeprefix("gs://").partition("/")
    if not (bucket[:1].isalnum() and bucket[-1].isalnum()):
        raise InputError(f"{url} does not name a bucket.")
    return bucket, name


@contextmanager
def _open_blob(url: str) -> Iterator[Any]:
    bucket, name = _split_url(url)
    with _translate_errors(url):
        yield _get_client().bucket(bucket).blob(name)


@contextmanager
def _translate_errors(url: str) -> Iterator[None]:
    """Re-raises the errors of Google's client as subclasses of `OSError` that name `url`."""
    from google.api_core import exceptions
    from google.auth.exceptions import GoogleAuthError, TransportError
    from requests import RequestException

    try:
        yield
    except exceptions.NotFound as error:
        raise FileNotFoundError(f"There is no {url}.") from error
    except exceptions.PreconditionFailed as error:
        raise GenerationMismatchError(f"{url} was changed by another process.") from error
    except (GoogleAuthError, exceptions.Forbidden, exceptions.Unauthorized) as error:
        is_transport_error = any(isinstance(cause, TransportError) for cause in (error, *error.args))
        if is_transport_error or getattr(error, "retryable", False):
            raise _CredentialRefreshError(f"The credentials for {url} could not be refreshed: {error}") from error
        raise PermissionError(f"No access to {url}: {error}") from error
    except (exceptions.GoogleAPIError, RequestException) as error:
        raise ConnectionError(f"Cloud Storage failed at {url}: {error}") from error


@cache
def _get_client() -> Any:
    from google.cloud.storage import Client

    return Client(project=None)
