"""Fails unless the `rtiod serve` on this machine's given port is getting frames."""

import os
import sys
from http.client import HTTPConnection

connection = HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=10)
connection.request("GET", "/health", headers={"Authorization": f"Bearer {os.environ.get('RTIOD_TOKEN', '')}"})
sys.exit(connection.getresponse().status != 200)
