"""Decompresses a request's body, up to the same limit that an uncompressed body has."""

import sys
import zlib
from collections.abc import Callable
from typing import Protocol

from tabby_core.api import ApiError
from tabby_core.http.body import too_large

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


_DECOMPRESSORS: dict[str, Callable[[], _Decompressor]] = {
    "gzip": lambda: zlib.decompressobj(wbits=31),
    "deflate": zlib.decompressobj,
    "zstd": zstd.ZstdDecompressor,
}


def decompressed(body: bytes, content_encoding: str, limit: int, setting: str) -> bytes:
    """Return the plain body. `setting` is the limit's name. This blocks while it writes up to `limit` bytes."""
    encoding = content_encoding.strip().lower().removeprefix("x-")
    if encoding == "identity":
        return body
    if encoding not in _DECOMPRESSORS:
        message = f"Content-Encoding {content_encoding!r:.40} is not supported: use {', '.join(_DECOMPRESSORS)} or none"
        raise ApiError(message, status=415, code="unsupported_encoding")
    decompressor = _DECOMPRESSORS[encoding]()
    try:
        plain = decompressor.decompress(body, limit + 1)  # one byte more shows that the body is over the limit
    except (zlib.error, zstd.ZstdError) as error:
        raise _broken(encoding, str(error)) from None
    if len(plain) > limit:
        raise too_large(limit, setting)
    if body and (not decompressor.eof or decompressor.unused_data):
        raise _broken(encoding, "it must be exactly one compressed stream")
    return plain


def _broken(encoding: str, cause: str) -> ApiError:
    return ApiError(f"the body is not valid {encoding}, as Content-Encoding says: {cause}", code="invalid_encoding")
