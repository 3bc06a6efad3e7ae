"""Decompresses a request's body, up to the same limit that an uncompressed body has."""

import sys
import zlib
from collections.abc import Callable
from typing import Any

from tabby_core.api import ApiError
from tabby_core.http.body import SizeLimit

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: zlib.decompressobj(wbits=31),  # 31 is the largest window, with gzip's header
    "deflate": zlib.decompressobj,
    "zstd": zstd.ZstdDecompressor,
}


def decompressed(body: bytes, content_encoding: str, limit: SizeLimit) -> bytes:
    """Return the plain body. This blocks."""
    encoding = content_encoding.strip().lower().removeprefix("x-")
    if encoding == "identity":
        return body
    if encoding not in _DECOMPRESSORS:
        message = f"Content-Encoding {content_encoding!r:.40} is not supported: use {', '.join(_DECOMPRESSORS)} or none"
        raise ApiError(message, status=415, code="unsupported_encoding")
    decompressor = _DECOMPRESSORS[encoding]()
    try:
        plain: bytes = decompressor.decompress(body, limit.most + 1)  # one byte more shows that it is over the limit
    except (zlib.error, zstd.ZstdError) as error:
        raise _broken(encoding, str(error)) from None
    limit.check(len(plain))
    if body and (not decompressor.eof or decompressor.unused_data):
        raise _broken(encoding, "it must be exactly one compressed stream")
    return plain


def _broken(encoding: str, cause: str) -> ApiError:
    return ApiError(f"the body is not valid {encoding}, as Content-Encoding says: {cause}", code="invalid_encoding")
