"""A real RTSP camera on loopback: mediamtx, fed by ffmpeg."""

import json
import os
import socket
import subprocess
from contextlib import contextmanager

from support import find_program, wait_until

PASSWORD = "hunter2"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(*command, **options):
    with subprocess.Popen(
        list(map(str, command)), stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, **options
    ) as child:
        try:
            yield child
        finally:
            child.kill()


class RtspCamera:
    def __init__(self, video, directory):
        self._port, self._directory, self._clip = free_port(), directory, directory / "clip.mp4"
        self.url = f"rtsp://admin:{PASSWORD}@127.0.0.1:{self._port}/live"
        encoding = ["-c:v", "libx264", "-preset", "ultrafast", "-g", "12", "-pix_fmt", "yuv420p"]
        subprocess.run([find_program("ffmpeg"), "-v", "error", "-y", "-i", video, *encoding, self._clip], check=True)

    @contextmanager
    def start_server(self):
        """Yields the server's process."""
        user = {"user": "admin", "pass": PASSWORD, "permissions": [{"action": "read"}, {"action": "publish"}]}
        config = self._directory / "mediamtx.yml"
        config.write_text(json.dumps({"authInternalUsers": [user], "paths": {"live": {}}}))
        settings = {"RTSPADDRESS": f"127.0.0.1:{self._port}", "RTSPTRANSPORTS": "tcp"}
        settings |= dict.fromkeys(("RTMP", "HLS", "WEBRTC", "SRT", "MOQ"), "no")
        environment = os.environ | {f"MTX_{name}": value for name, value in settings.items()}
        with running(find_program("mediamtx"), config, env=environment, cwd=self._directory) as server:
            wait_until(lambda: is_listening(self._port))
            feed = ["-re", "-stream_loop", "-1", "-i", self._clip, "-c", "copy", "-rtsp_transport", "tcp", "-f", "rtsp"]
            with running(find_program("ffmpeg"), "-v", "quiet", *feed, self.url):
                yield server
