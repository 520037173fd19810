"""What `python -m sglang.launch_server` runs in these tests: a stand-in server with a subprocess, like a scheduler."""

import argparse
import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.standin import Cluster
from tests.support.waiting import until


async def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("model-path", "host", "port", "disaggregation-mode", "disaggregation-bootstrap-port", "config"):
        parser.add_argument(f"--{flag}")
    parser.add_argument("--fail-if-exists")
    parser.add_argument("--hang", action="store_true")
    parser.add_argument("--served-model-name")
    parser.add_argument("--stop-once-exists")
    parser.add_argument("--polls", type=int, default=0)
    parser.add_argument("--token-delay", type=float, default=0)
    args, _ = parser.parse_known_args()
    keys = json.loads(Path(args.config).read_text()) if args.config else {}
    print("settings:", keys)
    print('[12:00:00] INFO:     127.0.0.1:33738 - "GET /ready HTTP/1.1" 200 OK\n' * args.polls, end="")
    scheduler = subprocess.Popen(["sleep", "120"], start_new_session=True)
    record = {"pids": [os.getpid(), scheduler.pid], "argv": sys.argv, "keys": keys}
    with open(os.environ["FAKE_STARTS"], "a") as starts:
        print(json.dumps(record), file=starts)
    if args.fail_if_exists and Path(args.fail_if_exists).exists():
        sys.exit("CUDA out of memory")
    if not args.hang:
        await Cluster().start(
            args.disaggregation_mode or "plain",
            host=args.host,
            port=int(args.port),
            model=args.model_path,
            token_delay=args.token_delay,
            served_name=args.served_model_name,
            bootstrap_port=int(args.disaggregation_bootstrap_port or 0),
            api_key=keys.get("api-key"),
            admin_key=keys.get("admin-api-key"),
        )
    if args.stop_once_exists:  # A real engine finishes its requests before it obeys SIGTERM.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        await until(Path(args.stop_once_exists).exists)
    else:
        await asyncio.sleep(120)
