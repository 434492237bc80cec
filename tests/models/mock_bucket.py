"""An S3 server on loopback, in memory, that a test can make fail. It checks no signature."""

import hashlib
import re
import secrets
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.models.buckets import Bucket


class Failure(NamedTuple):
    status: int
    code: str
    lands: bool = False  # Whether the request takes effect all the same.


class MockBucket(Bucket):
    """`interfere` is given each request, whose body is unread, and may return a `Failure`."""

    def __init__(self):
        self.objects, self.parts = {}, {}
        self.interfere = lambda request: None
        self.lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Request)
        self._server.socket.listen(128)
        self._server.mock = self
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        super().__init__(self._server.server_port)

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


class _Request(BaseHTTPRequestHandler):
    def answer(self):
        mock, url = self.server.mock, urlsplit(self.path)
        bucket, _, self.key = unquote(url.path[1:]).partition("/")
        self.query = dict(parse_qsl(url.query, keep_blank_values=True))
        failure = mock.interfere(self)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if bucket != "models":
            failure = Failure(404, "NoSuchBucket")
        if failure is None or failure.lands:
            with mock.lock:
                result = self._act(mock.objects, mock.parts)
            failure = failure or (result if isinstance(result, Failure) else None)
        if failure:
            error = _xml("Error", Code=failure.code, Message="As the test asked")
            result = b'<?xml version="1.0" encoding="UTF-8"?>\n' + error, {}
        content, headers = result
        self.send_response(failure.status if failure else 200)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def log_message(self, *arguments):
        pass

    def _act(self, objects, parts):
        if "list-type" in self.query:
            prefix = self.query.get("prefix", "")
            found = [
                _listed(key, *objects[key]) for key in sorted(objects) if key.startswith(prefix)
            ]
            return b"<ListBucketResult>%s</ListBucketResult>" % b"".join(found), {}
        if "delete" in self.query:
            keys = re.findall("<Key>(.*?)</Key>", self.body.decode())
            for key in keys:
                objects.pop(key, None)
            deleted = b"".join(_xml("Deleted", Key=key) for key in keys)
            return b"<DeleteResult>%s</DeleteResult>" % deleted, {}
        if "uploads" in self.query:
            parts[upload := secrets.token_hex()] = {}
            return _xml("InitiateMultipartUploadResult", UploadId=upload), {}
        if upload := self.query.get("uploadId"):
            return self._act_on_parts(objects, parts, upload)
        if self.command == "PUT":
            if self.headers.get("If-None-Match") and self.key in objects:
                return Failure(412, "PreconditionFailed")
            return b"", {"ETag": self._put(objects, self.body)}
        if self.key not in objects:
            return Failure(404, "NoSuchKey")
        content, tag, seconds = objects[self.key]
        return content, {"ETag": tag, "Last-Modified": formatdate(seconds, usegmt=True)}

    def _act_on_parts(self, objects, parts, upload):
        if upload not in parts:
            return Failure(404, "NoSuchUpload")
        if self.command == "PUT":
            parts[upload][int(self.query["partNumber"])] = self.body
            return b"", {"ETag": '"part"'}
        content = b"".join(part for _, part in sorted(parts.pop(upload).items()))
        if self.command == "DELETE":
            return b"", {}
        return _xml("CompleteMultipartUploadResult", ETag=self._put(objects, content)), {}

    def _put(self, objects, content):
        tag = f'"{hashlib.sha256(content).hexdigest()[:32]}"'
        objects[self.key] = content, tag, time.time()
        return tag


def _listed(key, content, tag, seconds):
    changed = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
    return _xml("Contents", Key=key, Size=len(content), ETag=tag, LastModified=changed)


def _xml(root, **fields):
    inner = "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())
    return f"<{root}>{inner}</{root}>".encode()
