"""Servers on loopback: a made-up model, and a proxy that injects faults in front of it or of a real one."""

import json
import socket
import subprocess
import threading
import time
import urllib.error
import urllib.request
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class MadeUp:
    """Its answer is a hash of the input. It lists at most `longest` tokens, and only on its `routes`."""

    def __init__(self, routes=("chat", "completions"), logprobs=("chat", "completions"), longest=20, words=None):
        self.routes, self.logprobs, self.longest = routes, logprobs, longest
        self.words = words or ("terrible", "great")

    def __call__(self, path, body):
        route = "chat" if "chat" in path else "completions"
        if route not in self.routes or body["model"] != "made-up":
            return 404, {"error": {"message": f"The model {body['model']} does not exist"}}
        count = body.get("top_logprobs" if route == "chat" else "logprobs") or 0
        if count > self.longest:
            return 400, {"error": {"message": "too many log-probabilities"}}
        text = body["messages"][0]["content"] if route == "chat" else body["prompt"]
        share, space = zlib.crc32(f"{text}{body.get('seed')}".encode()) / 2**32, " " * (route != "chat")
        top = {space + self.words[0]: -1 - share, space + self.words[1]: share - 2}
        said = f"I say {max(top, key=top.get).strip()}."
        choice = {"message": {"content": said}} if route == "chat" else {"text": said}
        if count and route in self.logprobs:
            listed = {"content": [{"top_logprobs": [{"token": t, "logprob": p} for t, p in top.items()]}]}
            choice["logprobs"] = listed if route == "chat" else {"top_logprobs": [top]}
        return 200, {"choices": [choice], "usage": {"total_tokens": len(text.split()) + 1}}


class Pauses:
    """Stands in for the event that a client waits on, and records each wait instead."""

    def __init__(self):
        self.seconds = []

    def wait(self, seconds):
        self.seconds.append(seconds)


def forwarding(url):
    def upstream(path, body):
        request = urllib.request.Request(url + path, json.dumps(body).encode(), {"Content-Type": "application/json"})
        try:
            with _DIRECT.open(request) as reply:
                return reply.status, json.load(reply)
        except urllib.error.HTTPError as error:
            return error.code, {"error": {"message": error.read().decode()}}

    return upstream


class Proxy(ThreadingHTTPServer):
    """`fault(number)` may name what happens to each request: a status, `stall`, `cut` or `half`."""

    request_queue_size = 64

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.fault, self.retry_after = upstream, lambda number: None, "0"
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.arrivals, self.answered, self.keys, self.tokens = [], [], set(), 0
        self.header_values = set()
        self.busy = self.most_busy = 0
        self.lock, self.closing = threading.Lock(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        proxy, raw = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        with proxy.lock:
            fault = proxy.fault(len(proxy.arrivals))
            proxy.arrivals.append(time.monotonic())
            proxy.keys.add(self.headers["Authorization"])
            proxy.header_values.update(self.headers.values())
            proxy.busy += 1
            proxy.most_busy = max(proxy.most_busy, proxy.busy)
        if fault == "stall":
            proxy.closing.wait(60)
            return
        if isinstance(fault, int):
            status, reply = fault, {"error": {"message": f"Injected for {self.headers['Authorization']}"}}
        else:
            status, reply = proxy.upstream(self.path, json.loads(raw))
        content = json.dumps(reply).encode()
        with proxy.lock:
            proxy.busy -= 1
            if status == 200 and not fault:
                proxy.answered.append(raw)
                proxy.tokens += reply["usage"]["total_tokens"]
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After", proxy.retry_after)
        # `cut` drops the connection early, and `half` is a whole reply that holds half the JSON.
        self.send_header("Content-Length", str(len(content) // 2 if fault == "half" else len(content)))
        with suppress(OSError):
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if fault in ("cut", "half") else content)

    def log_message(self, *_):
        pass


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command, log):
    """Start a real server, and give its address once it is healthy."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    with log.open("w") as output:
        arguments = [*command, "--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen(arguments, stdout=output, stderr=subprocess.STDOUT)
    try:
        for _ in range(1200):
            assert process.poll() is None, log.read_text()
            with suppress(OSError), _DIRECT.open(f"{url}/health"):
                break
            time.sleep(0.25)
        yield url
    finally:
        process.kill()
        process.wait()
