"""Run in a fresh network namespace: prints what an admin route answers to callers in three places."""

import asyncio
import json
import os
import subprocess
import sys

import fastlb

CALL = """
import http.client, sys
connection = http.client.HTTPConnection("10.1.0.1", 30000, timeout=10, source_address=(sys.argv[1], 0))
connection.request("POST", "/remove_worker?url=http://127.0.0.1:1")
print(connection.getresponse().status)
"""
# In a second namespace, joined to ours by a veth pair.
ELSEWHERE = """set -e
ip link add far type veth peer name near netns {pid}
nsenter --net=/proc/{pid}/ns/net sh -c 'ip addr add 10.1.0.1/8 dev near && ip link set near up'
ip addr add 10.2.0.1/8 dev far; ip addr add 10.3.0.1/8 dev far; ip link set far up
"$0" -c "$1" 10.2.0.1; "$0" -c "$1" 10.3.0.1; "$0" -c "$1" 10.3.0.1 >/dev/null
nsenter --net=/proc/{pid}/ns/net "$0" -c "$1" 10.1.0.1
"""


async def main():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    async with fastlb.Router(fastlb.RouterArgs(host="0.0.0.0", admin_allow=["10.2.0.0/16"])):
        command = ["unshare", "--net", "sh", "-c", ELSEWHERE.format(pid=os.getpid()), sys.executable, CALL]
        statuses = (await asyncio.to_thread(subprocess.check_output, command)).split()
    print(json.dumps(dict(zip(("allowed network", "other network", "this machine"), map(int, statuses), strict=True))))


if __name__ == "__main__":
    asyncio.run(main())
