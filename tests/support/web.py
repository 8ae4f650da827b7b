"""A folder store behind a web server on loopback."""

import hashlib
import threading
from urllib.parse import urlsplit

from support import servers

SHARD = "params_shard_0.bin"


class Web(servers.Server):
    """Until `resume` is set, a shard stops half way. `fault` may change any reply."""

    def __init__(self, root, ranges=True):
        super().__init__()
        self.root, self.ranges, self.asked, self.resume = root, ranges, [], threading.Event()
        self.fault, self.statuses = lambda request, reply: reply, []
        self.resume.set()

    def reply(self, request):
        reply = self.fault(request, self._sound_reply(request))
        self.statuses.append(reply and reply[0])
        return reply

    def _sound_reply(self, request):
        path = self.root / urlsplit(request.path).path.lstrip("/")
        if not path.is_file():
            return 404, {}, b""
        self.asked.append((path.name, request.headers.get("Range")))
        data = path.read_bytes()
        if path.name == SHARD and not self.resume.is_set():
            request.wfile.write(
                b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(data)
                + data[: len(data) // 2]
            )
            self.resume.wait(600)
            return None
        tag = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if request.headers.get("If-None-Match") == tag["ETag"]:
            return 304, tag, b""
        return servers.ranged(request, data, tag) if self.ranges else (200, tag, data)

    def __exit__(self, *_):
        self.resume.set()
        super().__exit__()
