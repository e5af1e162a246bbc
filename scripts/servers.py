"""Throwaway PostgreSQL, Temporal and S3 servers on 127.0.0.1, for tests, benchmarks and trying a fleet.

    python scripts/servers.py [postgres] [temporal] [s3]

prints the hames.toml that uses them, and runs until interrupted. Their data goes with them. Programs are looked for in
the folders of HAMES_SERVICES_PATH, then on PATH, and PostgreSQL's also where `pg_config` says.
"""

import argparse
import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

HOST = "127.0.0.1"
START_TIMEOUT_S = 90
STOP_TIMEOUT_S = 30


class MissingProgram(Exception):
    pass


def find_program(name, source, *other_folders):
    folders = [os.environ.get("HAMES_SERVICES_PATH"), os.environ.get("PATH"), *other_folders]
    if found := shutil.which(name, path=os.pathsep.join(filter(None, folders))):
        return Path(found).resolve()
    raise MissingProgram(f"`{name}` is not on PATH or HAMES_SERVICES_PATH; install {source}")


def free_ports(count):
    """Below the range that systems lend to outgoing connections, which could take a port during a restart."""
    ports = set()
    while len(ports) < count:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((HOST, 20_000 + secrets.randbelow(12_000)))
            ports.add(probe.getsockname()[1])
    return list(ports)


class Server:
    """A server process and its temporary folder. It may be stopped and started again on the same data."""

    stop_signal = signal.SIGKILL
    user = None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="hames-service-"))
        self.process = None
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self.prepare()
            self.start()
            on_failure.pop_all()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def prepare(self):
        """Fill the folder, before the first start."""

    def start(self):
        log = self.folder / "server.log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                self.command(), cwd=self.folder, stdout=output, stderr=output, user=self.user
            )
        deadline = time.monotonic() + START_TIMEOUT_S
        while not self.is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{self.command()[0]} did not start:\n{log.read_text(errors='replace')[-3000:]}")
            time.sleep(0.1)

    def stop(self, how=None):
        if self.process:
            self.process.send_signal(how or self.stop_signal)
            self.process.wait(STOP_TIMEOUT_S)


class Postgres(Server):
    stop_signal = signal.SIGQUIT  # a crash; SIGINT is a clean shutdown
    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root

    def __init__(self):
        pg_config = shutil.which("pg_config")
        bindir = pg_config and subprocess.run([pg_config, "--bindir"], capture_output=True, text=True).stdout.strip()
        self.bin = find_program("initdb", "PostgreSQL (Debian's or conda-forge's postgresql)", bindir).parent
        [self.port] = free_ports(1)
        self._password = secrets.token_hex(8)

    def url(self, database="postgres"):
        return f"postgresql://hames:{self._password}@{HOST}:{self.port}/{database}"

    def new_database(self):
        name = f"hames_{secrets.token_hex(4)}"
        subprocess.run([self.bin / "psql", "-qX", "-c", f"CREATE DATABASE {name}", self.url()], check=True)
        return self.url(name)

    def prepare(self):
        (self.folder / "password").write_text(self._password)
        if self.user:
            for path in (self.folder, self.folder / "password"):
                shutil.chown(path, self.user)
        options = ["--username=hames", "--pwfile=password", "--auth=md5", "--encoding=UTF8", "--no-locale", "--no-sync"]
        initdb = [self.bin / "initdb", *options, "data"]
        subprocess.run(initdb, cwd=self.folder, user=self.user, check=True, stdout=subprocess.DEVNULL)

    def command(self):
        return [self.bin / "postgres", "-D", "data", "-h", HOST, "-p", str(self.port), "-k", ""]

    def is_ready(self):
        return subprocess.run([self.bin / "pg_isready", "-q", "-d", self.url()]).returncode == 0

    def settings(self):
        return f'store = "{self.url()}"\n'


class Temporal(Server):
    def __init__(self):
        self.program = find_program("temporal", "conda-forge's temporalio-cli")
        [self.port] = free_ports(1)
        self.address = f"{HOST}:{self.port}"

    def command(self):
        where = ["--ip", HOST, "--port", str(self.port), "--db-filename", "temporal.db"]
        quick_commits = ["--sqlite-pragma", "journal_mode=wal", "--sqlite-pragma", "synchronous=normal"]
        return [self.program, "server", "start-dev", "--headless", *where, *quick_commits]

    def is_ready(self):
        ask = ["operator", "namespace", "describe", "--namespace", "default", "--address", self.address]
        isolated = ["--disable-config-env", "--disable-config-file", "--command-timeout", "5s"]
        return subprocess.run([self.program, *ask, *isolated], capture_output=True).returncode == 0

    def settings(self):
        return f'[temporal]\naddress = "{self.address}"\n'


class S3(Server):
    """SeaweedFS, with one bucket."""

    def __init__(self):
        self.program = find_program("weed", "conda-forge's seaweedfs")
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        self.ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.archive = {
            "url": "s3://hames/archive",
            "endpoint": f"http://{HOST}:{self.ports['s3.port']}",
            "access_key_id": "hames",
            "secret_access_key": secrets.token_hex(16),
        }

    def __exit__(self, *_):
        super().__exit__()
        for port in self.ports.values():  # it has no flag for where these go
            for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                leftover.unlink()

    def prepare(self):
        credentials = {"accessKey": self.archive["access_key_id"], "secretKey": self.archive["secret_access_key"]}
        identity = {"name": "hames", "credentials": [credentials], "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def command(self):
        return [
            *(self.program, "server", "-dir=.", f"-ip={HOST}", f"-ip.bind={HOST}", "-master.telemetry=false"),
            *("-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=0", "-master.raftHashicorp"),
            *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock"),
            "-filer.localSocket=filer.sock",
            *(f"-{name}={port}" for name, port in self.ports.items()),
        ]

    def is_ready(self):
        """Writing a file through the filer makes the bucket, and shows that the volumes are up."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = f"http://{HOST}:{self.ports['filer.port']}/buckets/hames/ready"
        try:
            socket.create_connection((HOST, self.ports["s3.port"])).close()
            direct.open(urllib.request.Request(url, b"ready", method="PUT"), timeout=10).close()
        except OSError:
            return False
        return True

    def settings(self):
        return "[archive]\n" + "".join(f'{key} = "{value}"\n' for key, value in self.archive.items())


def main():
    kinds = {"postgres": Postgres, "temporal": Temporal, "s3": S3}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("servers", nargs="*", help="postgres, temporal or s3; by default all")
    wanted = parser.parse_args().servers or kinds
    if unknown := set(wanted) - kinds.keys():
        parser.error(f"there is no server called {min(unknown)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as running:
        try:
            servers = [kind() for name, kind in kinds.items() if name in wanted]
        except MissingProgram as error:
            parser.exit(2, f"{error}\n")
        for server in servers:
            print(running.enter_context(server).settings(), flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
