"""Python's answers to the cases that both SDKs must answer alike."""

from tidegate import Limit, TidegateError
from tidegate._core.limits import encode_limits
from tidegate._core.subjects import canonical, library_namespace
from tidegate._sdk.arguments import _each_limit
from tidegate._sdk.enforcement.api_keys import presented_client, presented_key
from tidegate._sdk.enforcement.request import AsgiHeaders, is_preflight
from tidegate._sdk.remote.wire import subject_uuid


def limits_of(given):
    """The encoded limits of a rate string, or of `Limit.parse`'s arguments. None if invalid."""
    try:
        return encode_limits(_each_limit(given if isinstance(given, str) else Limit.parse(**given)))
    except TidegateError as error:
        assert error.code == "VALIDATION_FAILED"
        return None


def uuid_of(given):
    return subject_uuid(library_namespace(given["namespace"]), canonical(given["subject"]))


def credentials_of(given):
    headers = AsgiHeaders([(k.encode(), v.encode("latin-1")) for k, v in given.items()])
    return {
        "key": presented_key(headers),
        "client": presented_client(headers),
        "preflight": is_preflight(headers),
    }


ANSWERS = {"limits": limits_of, "subjects": uuid_of, "headers": credentials_of}
