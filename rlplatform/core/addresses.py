"""Addresses in object stores, as `s3://BUCKET/PREFIX?OPTION=VALUE` or `gs://...`."""

import re
from dataclasses import dataclass, replace
from urllib.parse import unquote

from rlplatform.core.errors import InputError, brief

SCHEMES = {"s3": "s3", "gs": "gs", "gcs": "gs"}
# Matches a node's copy of a Ray job's --working-dir, whose name differs by edit and by cluster.
UPLOAD = re.compile(r".*/runtime_resources/working_dir_files/[^/]+")
_OPTIONS = ("endpoint_override", "scheme", "region", "anonymous")
_CREDENTIALS = (
    "Give every machine credentials of its own: a role or a service account, AWS_ACCESS_KEY_ID and "
    "AWS_SECRET_ACCESS_KEY, or GOOGLE_APPLICATION_CREDENTIALS."
)


@dataclass(frozen=True)
class Address:
    scheme: str
    key: str  # the bucket, and what follows it
    query: str

    def __str__(self) -> str:
        query = f"?{self.query}" if self.query else ""
        return f"{self.scheme}://{self.key}{query}"

    def at(self, key: str) -> "Address":
        return replace(self, key=key)

    @property
    def bucket(self) -> str:
        return self.key.partition("/")[0]

    @property
    def options(self) -> dict[str, str]:
        pairs = (each.partition("=") for each in self.query.split("&") if each)
        return {name: unquote(value) for name, _, value in pairs}


def is_address(text: str) -> bool:
    return "://" in text and text.partition("://")[0].lower() in SCHEMES


def parse(text: str) -> Address:
    refuse_credentials(text, "The address")
    scheme, _, rest = text.partition("://")
    if scheme.lower() not in SCHEMES:
        raise InputError(
            f"{scheme}:// storage is not supported. Use a folder, s3://BUCKET/PREFIX or "
            "gs://BUCKET/PREFIX."
        )
    key, *query = re.split(r"\?(?=\w+=)", rest, maxsplit=1)
    if key.startswith("anonymous@"):  # as Ray writes it
        key, query = key.removeprefix("anonymous@"), [*query, "anonymous=true"]
    parts = [part for part in key.split("/") if part not in ("", ".")]
    if not re.fullmatch(r"\w[\w.-]+", key.partition("/")[0]) or ".." in parts:
        raise InputError(
            f"{brief(text)} is not a place in a bucket. Write {scheme}://BUCKET/PREFIX, with no "
            "`..`. A server of your own goes in AWS_ENDPOINT_URL."
        )
    return Address(SCHEMES[scheme.lower()], "/".join(parts), "&".join(query))


def refuse_credentials(text: str, subject: str) -> None:
    """Refuse secrets, since an address is stored and logged. The messages never repeat it."""
    rest = text.partition("://")[2].removeprefix("anonymous@")
    query = "".join(re.split(r"\?(?=[\w-]+=)", rest, maxsplit=1)[1:])
    # A secret key may hold a slash.
    if re.match(r"[^/]*(@|:.*@)", rest) or "@" in unquote(query):
        raise InputError(f"{subject} has credentials in it, which would be stored. {_CREDENTIALS}")
    if any(each.partition("=")[0] not in _OPTIONS for each in query.split("&") if each):
        raise InputError(
            f"{subject} has an option other than {', '.join(_OPTIONS)}. Leave it out. "
            + _CREDENTIALS
        )


def refuse_one_slash(text: str, subject: str) -> None:
    """Refuse `s3:/BUCKET`, which `pathlib` makes of an address. It would name a local folder."""
    if match := re.match(r"(s3|gs|gcs):/(?!/)", text, re.IGNORECASE):
        raise InputError(
            f"{subject} starts with {match[0]}, which has one slash. Write {match[0]}/BUCKET, as "
            "text and not as a Path."
        )
