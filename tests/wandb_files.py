"""Reading an offline W&B run back. Its file is a LevelDB-style log of protobuf records."""

import json
import struct
from types import SimpleNamespace

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7
FULL, LAST = 1, 4


def _iterate_records(data):
    offset, pieces = HEADER, b""
    while offset + HEADER <= len(data):
        if BLOCK - offset % BLOCK < HEADER:
            offset += BLOCK - offset % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        pieces += data[offset + HEADER : offset + HEADER + length]
        offset += HEADER + length
        if kind in (FULL, LAST):
            yield Record.FromString(pieces)
            pieces = b""


def _decode_values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def read_wandb_runs(directory):
    runs = []
    for path in sorted(directory.glob("**/offline-run-*/*.wandb")):
        run = SimpleNamespace(directory=path.parent, config={}, history=[], summary={}, artifacts=[], exit_code=None)
        for record in _iterate_records(path.read_bytes()):
            match record.WhichOneof("record_type"):
                case "run":
                    run.id, run.name, run.group = record.run.run_id, record.run.display_name, record.run.run_group
                    run.tags, run.job_type = list(record.run.tags), record.run.job_type
                    run.project = record.run.project
                    run.config.update(_decode_values(record.run.config.update))
                case "history":
                    run.history.append(_decode_values(record.history.item))
                case "summary":
                    run.summary.update(_decode_values(record.summary.update))
                case "artifact":
                    run.artifacts.append(record.artifact)
                case "exit":
                    run.exit_code = record.exit.exit_code
        runs.append(run)
    return runs
