"""The part of Cloud Storage's JSON API that reads, writes, lists and deletes objects, on loopback.

It serves one bucket under any name, to Google's client, gcsfs and TensorStore. Like the real service, it cannot append
or rename, and has no directories.
"""

import base64
import hashlib
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import google_crc32c

TIMESTAMP = "2027-01-01T00:00:00.000Z"


class FakeGcsServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        self.objects = {}
        """The content and the generation of each object."""
        self.is_upload_forbidden = lambda name: False
        """Whether an upload of the object `name` is forbidden."""
        self.partial_uploads = {}
        self.resumable_upload_count = 0
        self._generations = itertools.count(1)

    def put(self, name, data):
        self.objects[name] = data, next(self._generations)

    def get(self, name):
        return self.objects[name][0]

    def get_metadata(self, name):
        data, generation = self.objects[name]
        return {
            "kind": "storage#object",
            "name": name,
            "generation": str(generation),
            "size": str(len(data)),
            "updated": TIMESTAMP,
            "timeCreated": TIMESTAMP,
            "crc32c": base64.b64encode(google_crc32c.Checksum(data).digest()).decode(),
            "md5Hash": base64.b64encode(hashlib.md5(data).digest()).decode(),
        }


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def respond(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, content, headers = self.dispatch(url.path, dict(parse_qsl(url.query)), body)
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(data), "Content-Type": "application/json", **headers}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def dispatch(self, path, query, body):
        if path.startswith("/upload"):
            return self.upload(query, body)
        if self.command not in ("GET", "DELETE"):
            return make_error(400)
        if path.rstrip("/").endswith("/o"):
            return self.list_objects(query)
        bucket_path, _, name = path.partition("/o/")
        if not name:
            return 200, {"kind": "storage#bucket", "name": bucket_path.rpartition("/")[2]}, {}
        name = unquote(name)
        if name not in self.server.objects:
            return make_error(404)
        if not self.matches_generation(name, query):
            return make_error(412)
        if self.command == "DELETE":
            del self.server.objects[name]
            return 204, b"", {}
        if query.get("alt") == "media":
            return self.download(name, query)
        return 200, self.server.get_metadata(name), {}

    def matches_generation(self, name, query):
        _, generation = self.server.objects.get(name, (b"", 0))
        return int(query.get("ifGenerationMatch", generation)) == generation

    def list_objects(self, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter") or "\0"
        items, prefixes = [], set()
        for name in sorted(self.server.objects):
            if name.startswith(prefix) and query.get("startOffset", "") <= name < query.get("endOffset", "\U0010ffff"):
                child, separator, _ = name.removeprefix(prefix).partition(delimiter)
                if separator:
                    prefixes.add(prefix + child + separator)
                else:
                    items.append(self.server.get_metadata(name))
        return 200, {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}, {}

    def download(self, name, query):
        data, metadata = self.server.get(name), self.server.get_metadata(name)
        headers = {"x-goog-generation": metadata["generation"], "x-goog-metageneration": 1}
        if query.get("ifGenerationNotMatch") == metadata["generation"]:
            return 304, b"", headers
        if byte_range := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first = int(byte_range[1])
            last = min(int(byte_range[2] or len(data)), len(data) - 1)
            return 206, data[first : last + 1], headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
        return 200, data, headers | {"x-goog-hash": f"crc32c={metadata['crc32c']},md5={metadata['md5Hash']}"}

    def upload(self, query, body):
        if "session" in query:
            return self.continue_resumable_upload(query["session"], body)
        if query["uploadType"] == "resumable":
            name = json.loads(body)["name"]
            self.server.partial_uploads[name] = b""
            return 200, {}, {"Location": f"{self.server.address}/upload?{urlencode({'session': name})}"}
        if query["uploadType"] == "media":
            return self.store(query["name"], body, query)
        boundary = re.search(r'boundary="?([^"]+)', self.headers["Content-Type"])[1].encode()
        _, metadata_part, content_part, _ = body.split(b"--" + boundary)
        newline = b"\r\n" if metadata_part.startswith(b"\r\n") else b"\n"  # gcsfs omits the carriage return.
        name = json.loads(metadata_part.partition(2 * newline)[2])["name"]
        return self.store(name, content_part.partition(2 * newline)[2].removesuffix(newline), query)

    def continue_resumable_upload(self, name, chunk):
        self.server.partial_uploads[name] += chunk
        if self.headers["Content-Range"].endswith("/*"):
            return 308, b"", {"Range": f"bytes=0-{len(self.server.partial_uploads[name]) - 1}"}
        self.server.resumable_upload_count += 1
        return self.store(name, self.server.partial_uploads.pop(name), {})

    def store(self, name, data, query):
        if self.server.is_upload_forbidden(name):
            return make_error(403)
        if not self.matches_generation(name, query):
            return make_error(412)
        self.server.put(name, data)
        return 200, self.server.get_metadata(name), {}


def make_error(status):
    return status, {"error": {"code": status, "message": f"HTTP status {status}"}}, {}
