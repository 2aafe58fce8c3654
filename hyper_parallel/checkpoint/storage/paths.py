"""From a path or a URL, as someone typed it, to a `Location`."""

import contextlib
import os
import re
from pathlib import Path
from urllib.parse import unquote

from hyper_parallel.checkpoint.storage.local import LocalPath
from hyper_parallel.checkpoint.storage.location import Location
from hyper_parallel.checkpoint.storage.remote import Url, without

PathOrUrl = str | os.PathLike[str]

_SCHEME = r"[A-Za-z][A-Za-z0-9+]+"  # one letter is a drive
_LOGIN = re.compile(r"[^/@:]*:.*(?=@)|[^/@]+(?=@)")  # a secret key may hold a slash


def locate(path: PathOrUrl) -> Location:
    # The path of a `CloudPath` is a local cache. Its text is the URL.
    text = str(path) if isinstance(path, os.PathLike) and "://" in str(path) else os.fspath(path)
    if "://" in text:
        return _url(text.strip())
    if not text:
        raise ValueError("The path is empty. Pass a folder or a URL.")
    local = Path(text).expanduser()
    for folder in (local, *local.parents):
        begins_so = folder.parent == Path()
        if re.fullmatch(f"{_SCHEME}:", folder.name) and (begins_so or not folder.is_dir()):
            raise ValueError(
                f"The path has a folder called {folder.name!r}, which is what Path makes of a URL. "
                f"Pass the URL as a str, with two slashes: '{folder.name}//bucket/run'."
            )
    return LocalPath(local.absolute())


def _url(text: str) -> Location:
    scheme, _, rest = text.partition("://")
    if not re.fullmatch(_SCHEME, scheme):
        raise ValueError("A URL must begin with one protocol, as 's3://bucket/run' does.")
    scheme = scheme.lower()
    if scheme == "file":
        with contextlib.suppress(UnicodeDecodeError):  # then it was never quoted, as in "10%data"
            rest = unquote(rest, errors="strict")
        local = re.sub(r"^(localhost|127\.0\.0\.1)/", "/", rest)
        if os.name == "nt":
            local = re.sub("^/(?=[A-Za-z]:)", "", local)  # file:///C:/run
        return LocalPath(Path(local).expanduser().absolute(), is_url=True)
    login = match[0] if (match := _LOGIN.match(rest)) else ""
    place, _, query = rest[len(login) :].partition("?")
    password = login.partition(":")[2]
    secrets = tuple(filter(None, (login, password, unquote(password), query)))
    names = [name for name in place.split("/") if name not in ("", ".")]
    text = f"{scheme}://{login}{'/' * place.startswith('/')}{'/'.join(names)}"
    shown = without(secrets, text)
    if not names or ".." in names:
        raise ValueError(f"{shown} must name a bucket, and a folder in it without '..'.")
    if "::" in place:
        raise ValueError(f"{shown} has '::', which fsspec takes for a chain of URLs. Rename it.")
    try:
        from fsspec.core import url_to_fs

        fs, inside = url_to_fs(text)
    except ImportError as error:
        raise ImportError(
            f"Cannot open {shown}: {error}. For S3, pip install '.[s3]' in a clone of "
            "hyper_parallel. Other stores need fsspec and its driver for them."
        ) from None
    except Exception as error:  # a driver may connect as it is made
        raise ValueError(f"Cannot open {shown}: {without(secrets, str(error))}") from None
    if query or (login and f"{login}@" in inside):
        raise ValueError(
            f"{shown} cannot carry credentials or options. Give them to the driver through the "
            "environment, as in AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL, or fsspec's configuration."
        )
    return Url(fs, inside, text, secrets)
