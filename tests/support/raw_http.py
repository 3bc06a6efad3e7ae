"""A client on a bare socket, which can leave or stop reading at any moment."""

import asyncio
import json
import socket
from urllib.parse import urlsplit


def request_bytes(body, path="/v1/chat/completions", key=""):
    data = json.dumps(body).encode()
    head = [f"POST {path} HTTP/1.1", "Host: localhost", "Connection: close", f"Content-Length: {len(data)}"]
    head += [f"x-api-key: {key}"] if key else []
    return "\r\n".join([*head, "", ""]).encode() + data


def send_request(url, body, path="/v1/chat/completions", key=""):
    address = urlsplit(url)
    connection = socket.create_connection((address.hostname, address.port))
    connection.sendall(request_bytes(body, path, key))
    return connection


async def exchange(url, body, leave_after=None, key=""):
    """The status and the text of a streamed chat; or None, if the client left after so many seconds."""
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    try:
        writer.write(request_bytes(body, key=key))
        async with asyncio.timeout(leave_after):
            answer = await reader.read()
    except TimeoutError:
        return None
    finally:
        writer.transport.abort()
    events = [json.loads(line[6:]) for line in answer.split(b"\n") if line.startswith(b"data: {")]
    return int(answer[9:12]), "".join(event["choices"][0]["delta"].get("content", "") for event in events)
