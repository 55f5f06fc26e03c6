"""Stand-ins on loopback for two stores that have no server to install. They follow the vendors' manuals."""

import gzip
import json
import re
import secrets
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape


@contextmanager
def serving(handler):
    """Gives the server, whose attributes hold its objects and make it misbehave."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.objects, server.uploads, server.requests, server.failures = {}, {}, [], []
        server.gzipped, server.always_unpacks, server.denies_downloads = set(), False, False
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Store(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url, server = urlsplit(self.path), self.server
        server.requests.append(self.path)
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        status, content, headers = (
            (server.failures.pop(), b"", {})
            if server.failures
            else self.answer(server.objects, unquote(url.path), query, body)
        )
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond

    def log_message(self, *_):
        pass

    def download(self, content, headers):
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return 200, content, headers
        return 206, content[int(wanted[1]) : int(wanted[2]) + 1], headers


def _entries(keys, prefix):
    """The keys and the folders right below a prefix."""
    below = (key.removeprefix(prefix).partition("/") for key in list(keys) if key.startswith(prefix))
    return sorted({prefix + name + slash for name, slash, _ in below})


class Gcs(_Store):
    """The JSON API of one bucket."""

    def answer(self, objects, path, query, body):
        key = path.partition("/o/")[2]
        if self.command == "POST":
            _, about, content = body.rpartition(b"\n--")[0].split(b"\n\n", 2)
            key = json.loads(about.splitlines()[0])["name"]
            if query.get("ifGenerationMatch") == "0" and key in objects:
                return 412, b"", {}
            objects[key] = content
        elif not key:
            entries = _entries(objects, query.get("prefix", ""))
            items = [self.describe(each) for each in entries if not each.endswith("/")]
            folders = [each for each in entries if each.endswith("/")]
            return 200, json.dumps({"items": items, "prefixes": folders}).encode(), {}
        elif key not in objects:
            return 404, b"", {}
        elif self.command == "DELETE":
            del objects[key]
            return 204, b"", {}
        elif query.get("alt") == "media":
            if self.server.denies_downloads:
                return 403, b"", {}
            if key not in self.server.gzipped:
                return self.download(objects[key], {})
            if "gzip" in self.headers.get("Accept-Encoding", "") and not self.server.always_unpacks:
                return self.download(objects[key], {"Content-Encoding": "gzip"})
            return 200, gzip.decompress(objects[key]), {}  # Transcoding ignores the range.
        return 200, json.dumps(self.describe(key)).encode(), {}

    def describe(self, key):
        encoding = {"contentEncoding": "gzip"} if key in self.server.gzipped else {}
        return {"name": key, "size": str(len(self.server.objects[key])), **encoding}


def _xml(root, inner, status=200):
    return status, f"<{root}>{inner}</{root}>".encode(), {}


def _refusal(status, code, message=""):
    return _xml("Error", f"<Code>{code}</Code><Message>{message}</Message>", status)


class DirectoryBucket(_Store):
    """S3 with sessions, no MD5, random ETags, and unsorted listings that show unfinished uploads."""

    def answer(self, objects, path, query, body):
        key, etag = path[1:].partition("/")[2], {"ETag": f'"{secrets.token_urlsafe()}"'}
        if "session" in query:
            fields = "".join(f"<{n}>fake</{n}>" for n in ("AccessKeyId", "SecretAccessKey", "SessionToken"))
            expiry = "<Expiration>2100-01-01T00:00:00Z</Expiration>"
            return _xml("CreateSessionResult", f"<Credentials>{fields}{expiry}</Credentials>")
        if "x-amz-s3session-token" not in self.headers:
            return _refusal(403, "AccessDenied")
        if "Content-MD5" in self.headers or "x-amz-acl" in self.headers:
            return _refusal(501, "NotImplemented", "This bucket does not support that header.")
        if "list-type" in query:
            return self.list(objects, query)
        if "uploads" in query:
            self.server.uploads[key] = {}
            return _xml("InitiateMultipartUploadResult", "<UploadId>1</UploadId>")
        if "partNumber" in query:
            self.server.uploads[key][int(query["partNumber"])] = body
        elif "uploadId" in query:
            parts = self.server.uploads.pop(key)
            if sorted(parts) != list(range(1, len(parts) + 1)):
                return _refusal(400, "InvalidPartOrder")
            objects[key] = b"".join(parts[number] for number in sorted(parts))
            return _xml("CompleteMultipartUploadResult", "")
        elif self.command == "PUT":
            if "If-None-Match" in self.headers and key in objects:
                return _refusal(412, "PreconditionFailed")
            objects[key] = body
        elif self.command == "DELETE":
            objects.pop(key, None)
        else:
            return self.download(objects[key], etag) if key in objects else _refusal(404, "NoSuchKey")
        return 200, b"", etag

    def list(self, objects, query):
        prefix = query.get("prefix", "")
        if (
            prefix[-1:] not in ("", "/")
            or query.get("delimiter", "") not in ("", "/")
            or "start-after" in query
        ):
            return _refusal(400, "InvalidRequest", "A prefix must end in the delimiter.")
        keys = _entries([*objects, *self.server.uploads], prefix)
        if not query.get("delimiter"):
            keys = sorted(key for key in objects if key.startswith(prefix))
        entries = [
            f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>"
            if key.endswith("/")
            else f"<Contents><Key>{escape(key)}</Key><Size>{len(objects[key])}</Size></Contents>"
            for key in reversed(keys)
            if key.endswith("/") or key in objects
        ]
        return _xml("ListBucketResult", "".join(entries))
