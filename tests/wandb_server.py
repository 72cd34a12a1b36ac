"""A mock W&B server on the loopback interface, which the real wandb-core talks to."""

import gzip
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

PROJECT = {"id": "1", "name": "skyablate", "entity": {"id": "1", "name": "someone"}}


class MockWandbServer(ThreadingHTTPServer):
    """Stores `runs` by id. It rejects `deleted_ids`, and returns status 503 while `is_available` is false."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.deleted_ids, self.request_paths = {}, set(), []
        self.is_available = True

    def handle_error(self, request, client_address):
        """Ignore the connections of a killed wandb-core."""

    def get_response(self, path, body):
        self.request_paths.append(path)
        if not self.is_available:
            return 503, {}
        if path.endswith("/file_stream"):
            run, files = self.runs[path.split("/")[-2]], body.get("files", {})
            run.history += map(json.loads, files.get("wandb-history.jsonl", {}).get("content", []))
            for line in files.get("wandb-summary.json", {}).get("content", []):
                run.summary = json.loads(line)
            run.exit_code = body.get("exitcode", run.exit_code)
            return 200, {}
        query, variables = body.get("query", ""), body.get("variables") or {}
        if "upsertBucket" in query:
            return self._upsert_run(variables)
        if "createRunFiles" in query:
            return 200, {"data": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}}
        if "RunResumeStatus" in query:
            return 200, {"data": {"model": {**PROJECT, "bucket": self._get_resume_status(variables["name"])}}}
        return 200, {"data": {"viewer": {"id": "1", "entity": "someone", "username": "someone"}}}

    def _upsert_run(self, variables):
        run_id = variables.get("name") or variables["id"]
        if run_id in self.deleted_ids:
            return 410, {"errors": [{"message": f"run {run_id} was previously created and deleted"}]}
        job_type = variables.get("jobType")
        self.runs.setdefault(run_id, SimpleNamespace(job_type=job_type, history=[], summary={}, exit_code=None))
        return 200, {"data": {"upsertBucket": {"bucket": {"id": run_id, "name": run_id, "project": PROJECT}}}}

    def _get_resume_status(self, run_id):
        if (run := self.runs.get(run_id)) is None:
            return None
        return {
            "id": run_id,
            "name": run_id,
            "config": "{}",
            "wandbConfig": '{"t": 1}',
            "summaryMetrics": json.dumps(run.summary),
            "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
            "eventsTail": "[]",
            "historyLineCount": len(run.history),
            "eventsLineCount": 0,
            "logLineCount": 0,
        }


class RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            content = gzip.decompress(content)
        status, response = self.server.get_response(self.path, json.loads(content or "{}"))
        content = json.dumps(response).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *args):
        """Print no access log."""


@contextmanager
def serve_wandb(monkeypatch):
    """Yield a running server, with the environment logged in to it and W&B's system monitor disabled."""
    with MockWandbServer() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
        # The monitor can query a cloud's metadata address.
        monkeypatch.setenv("WANDB__DISABLE_STATS", "true")
        monkeypatch.setenv("WANDB__DISABLE_MACHINE_INFO", "true")
        monkeypatch.setenv("WANDB__STATS_COREWEAVE_METADATA_BASE_URL", server.url)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
