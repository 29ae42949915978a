"""A loopback server that speaks OpenAI's chat protocol, and enough of Anthropic's and Ollama's."""

import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Reply:
    text: str | None = ""
    finish: str = "stop"
    usage: tuple[int, int] | None = (1000, 100)
    status: int = 200
    headers: dict = field(default_factory=dict)
    delay: float = 0
    body: object = None
    """In place of a well-formed one."""
    hang_up: bool = False


@dataclass
class Seen:
    body: dict
    headers: dict
    at: float

    @property
    def system(self):
        return self.body["messages"][0]["content"]

    @property
    def step(self):
        return self.body["messages"][-1]["content"]


class ModelServer(ThreadingHTTPServer):
    """`script` is a list of replies, whose last one repeats, or a function of the request."""

    daemon_threads = True
    block_on_close = False

    def __init__(self, script, remember=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.seen, self.remember = script, [], remember
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that has timed out or was killed is part of the script."""

    def reply_to(self, seen):
        with self.lock:
            number = len(self.seen)
            self.seen += [seen] * self.remember
        script = self.script
        reply = script(seen) if callable(script) else script[min(number, len(script) - 1)]
        return reply if isinstance(reply, Reply) else Reply(reply)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        reply = Reply(body={})
        if "messages" in body:
            headers = {name.lower(): value for name, value in self.headers.items()}
            reply = self.server.reply_to(Seen(body, headers, time.monotonic()))
        time.sleep(reply.delay)
        if reply.hang_up:
            return
        content = _well_formed(self.path, body, reply) if reply.body is None else reply.body
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(reply.status)
        usual = {"content-type": "application/json", "content-length": len(data)}
        for name, value in (usual | reply.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def _well_formed(path, request, reply):
    if reply.status != 200:
        return {"error": {"message": reply.text, "type": "error", "code": None}}
    read, written = reply.usage or (0, 0)
    common = {"id": "1", "model": request["model"]}
    message = {"role": "assistant", "content": reply.text}
    if path.endswith("/messages"):
        return common | {
            "role": "assistant",
            "content": [{"type": "text", "text": reply.text}],
            "stop_reason": "max_tokens" if reply.finish == "length" else "end_turn",
            "usage": {"input_tokens": read, "output_tokens": written},
        }
    if path.endswith("/api/chat"):
        counts = {"prompt_eval_count": read, "eval_count": written}
        return common | counts | {"message": message, "done": True, "done_reason": reply.finish}
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    choices = [{"index": 0, "message": message, "finish_reason": reply.finish}]
    answer = common | {"object": "chat.completion", "created": 0, "choices": choices}
    return answer | ({"usage": usage} if reply.usage else {})
