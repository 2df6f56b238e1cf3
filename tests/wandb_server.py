"""A mock of the W&B server on loopback: as much of its API as a run, an artifact and an agent use."""

import gzip
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.history = defaultdict(list)
        self.configs = {}
        self.uploads = {}
        self.exit_codes = {}
        self.sweep = None
        self.operations = []
        self.is_down = False
        self.on_heartbeat = lambda running: []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def get_environment(self, home):
        directories = {f"WANDB_{kind}_DIR": str(home) for kind in ("CONFIG", "CACHE", "DATA")}
        return directories | {"WANDB_MODE": "online", "WANDB_BASE_URL": self.url, "WANDB_API_KEY": "0" * 40}

    def handle_graphql(self, operation, variables):
        project = {"name": "ctrl_rl", "entity": {"name": "lab"}}
        mutation_input = variables.get("input", {})
        name = variables.get("name")
        match operation.lower():
            case "upsertbucket":
                name = name or variables["id"]
                self.configs[name] = json.loads(variables.get("config") or "null") or self.configs.get(name)
                bucket = {"id": name, "name": name, "displayName": name, "project": project}
                return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(self.history[name])}}}
            case "runresumestatus":
                rows = self.history[name]
                tail = {"historyTail": json.dumps([json.dumps(row) for row in rows[-1:]]), "eventsTail": "[]"}
                counts = {"historyLineCount": len(rows), "logLineCount": 0, "eventsLineCount": 0}
                run = {
                    "id": name,
                    "name": name,
                    "config": "{}",
                    "summaryMetrics": "{}",
                    "wandbConfig": '{"t": 1}',
                }
                return {"model": {"bucket": run | tail | counts if name in self.configs else None}}
            case "createrunfiles":
                files = [
                    {"name": file, "uploadUrl": f"{self.url}/upload/{file}"} for file in variables["files"]
                ]
                return {"createRunFiles": {"runID": "", "uploadHeaders": [], "files": files}}
            case "createartifact":
                artifact = {"id": "a", "state": "PENDING", "artifactSequence": {"latestArtifact": None}}
                return {"createArtifact": {"artifact": artifact}}
            case "createartifactmanifest" | "updateartifactmanifest":
                file = {"id": "m", "uploadUrl": f"{self.url}/upload/manifest", "uploadHeaders": []}
                return {operation[0].lower() + operation[1:]: {"artifactManifest": {"id": "m", "file": file}}}
            case "createartifactfiles":
                nodes = [
                    {
                        "uploadUrl": f"{self.url}/upload/{file['name']}",
                        "uploadHeaders": [],
                        "artifact": {"id": "a"},
                    }
                    for file in variables.get("artifactFiles") or mutation_input["artifactFiles"]
                ]
                return {"createArtifactFiles": {"files": {"edges": [{"node": node} for node in nodes]}}}
            case "artifacttype":
                return {"project": {"artifact": None}}
            case "upsertsweep":
                self.sweep = variables["config"]
                sweep = {"name": "sweep1", "project": project}
                return {"upsertSweep": {"sweep": sweep, "configValidationWarnings": []}}
            case "sweepwithruns":
                sweep = {
                    "id": "s",
                    "name": "sweep1",
                    "state": "RUNNING",
                    "config": self.sweep,
                    "runs": {"edges": []},
                }
                return {"project": {"sweep": sweep}}
            case "createagent":
                return {"createAgent": {"agent": {"id": "agent"}}}
            case "heartbeat" | "agentheartbeat":
                commands = self.on_heartbeat(json.loads(variables["runState"]))
                return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}
        viewer = {"id": "u", "entity": "lab", "username": "lab", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}}

    def handle_file_stream(self, run, message):
        lines = message.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
        self.history[run] += map(json.loads, lines)
        if message.get("complete"):
            self.exit_codes[run] = message.get("exitcode")
        return {}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        if server.is_down:
            return self.send_error(503)
        response = {}
        if self.path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation)\s*(\w*)", request["query"])[1]
            server.operations.append(operation)
            response = {"data": server.handle_graphql(operation, request.get("variables") or {})}
        elif self.path.endswith("/file_stream"):
            response = server.handle_file_stream(self.path.split("/")[-2], json.loads(body))
        else:
            server.uploads[self.path.removeprefix("/upload/")] = body
        content = json.dumps(response).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_POST

    def log_message(self, *_):
        pass
