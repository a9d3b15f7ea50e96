"""gcp-storage-emulator on loopback, with TensorStore's generations and gcsfs's moves added.

It has a process of its own: a thread could not answer a client that waits holding the GIL.
"""

import functools
import http.server
import re
from urllib.parse import parse_qs, unquote, urlparse

from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage

ADDRESS = ("127.0.0.1", 9023)


class Handler(RequestHandler):
    def query(self):
        return parse_qs(urlparse(self.path).query)

    def generation(self):
        """Of the object that the request names, or "0" if there is none."""
        in_path = re.search("/b/bucket/o/(.+)", urlparse(self.path).path)
        name = unquote(in_path[1]) if in_path else self.query().get("name", [""])[0]
        return self.storage.objects.get("bucket", {}).get(name, {}).get("generation", "0")

    def end_headers(self):
        if self.command == "GET" and self.generation() != "0":
            self.send_header("x-goog-generation", self.generation())
        super().end_headers()

    def do_POST(self):
        expected = self.query().get("ifGenerationMatch")
        moved = re.search("/b/bucket/o/(.+)/moveTo/o/(.+)", urlparse(self.path).path)
        if expected and expected != [self.generation()]:
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_error(http.HTTPStatus.PRECONDITION_FAILED)
        elif moved:
            self.path = f"/storage/v1/b/bucket/o/{moved[1]}/copyTo/b/bucket/o/{moved[2]}"
            super().do_POST()
            self.storage.delete_file("bucket", unquote(moved[1]))
        else:
            super().do_POST()


class Server(http.server.HTTPServer):
    request_queue_size = 256


if __name__ == "__main__":
    storage = Storage(use_memory_fs=True)
    create_bucket("bucket", storage)
    Server(ADDRESS, functools.partial(Handler, storage)).serve_forever()
