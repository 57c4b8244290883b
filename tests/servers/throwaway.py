"""Real servers on loopback, each in a folder of its own that goes when it does.

    with running(Postgresql) as server:
        url = server.new_url()
        server.restart(crash=True)

Programs are looked for in $TENURE_TEST_SERVERS, in .servers/bin, then on PATH.
"""

import glob
import importlib.util
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import pytest

from tests.servers.certificates import write_certificates

HOST = "127.0.0.1"
PASSWORD = "hunter2/@ é#"  # needs escaping in a URL, and is not ASCII
START_TIMEOUT_S = 60
STOP_TIMEOUT_S = 30


def find_program(name):
    chosen = os.environ.get("TENURE_TEST_SERVERS")
    folders = [chosen, f"{chosen}/bin"] if chosen else []
    folders += [str(Path(__file__).parents[2] / ".servers/bin"), *os.get_exec_path()]
    folders += sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)  # Debian's place
    found = shutil.which(name, path=os.pathsep.join(folders))
    return found and os.path.abspath(found)


def unavailable(reason):
    """Skip, except in CI, where a test that did not run must not look green."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@contextmanager
def running(kind, *arguments):
    if not find_program(kind.program):
        unavailable(f"{kind.program} is not in $TENURE_TEST_SERVERS, in .servers/bin or on PATH")
    if not importlib.util.find_spec(kind.driver):
        unavailable(f"{kind.driver} is not installed; install tenure[all]")
    with tempfile.TemporaryDirectory(prefix=f"tenure-{kind.program}-") as folder:
        server = kind(Path(folder), *arguments)
        try:
            server.initialize()
            server.start()
            yield server
        finally:
            server.kill()


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


class Server:
    """A process that can be stopped, killed, frozen and started again, on the same port."""

    program: str
    driver: str
    stop_signal = signal.SIGTERM

    def __init__(self, folder):
        self.folder = folder
        self.data = folder / "data"
        self.port = free_port()
        self._process = None
        self._spawn_options = {}

    def initialize(self):
        """Make the data folder."""

    def command(self):
        raise NotImplementedError

    def ping(self):
        """Raise unless the server is ready for work."""
        raise NotImplementedError

    def new_url(self):
        """The URL of a new, empty store."""
        raise NotImplementedError

    def start(self, *options):
        self._process = self._spawn(*self.command(), *options)
        deadline = time.monotonic() + START_TIMEOUT_S
        while True:
            try:
                return self.ping()
            except Exception as error:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    raise self._failure() from error
            time.sleep(0.05)

    def stop(self):
        self._process.send_signal(self.stop_signal)
        self._process.wait(STOP_TIMEOUT_S)

    def kill(self):
        """End it as a crash would."""
        if self._process and self._process.poll() is None:
            family = self.freeze()
            _signal_all(family, signal.SIGKILL)
            self._process.wait(STOP_TIMEOUT_S)
            deadline = time.monotonic() + STOP_TIMEOUT_S
            while _live_processes().keys() & family and time.monotonic() < deadline:
                time.sleep(0.02)

    def restart(self, *options, crash=False):
        self.kill() if crash else self.stop()
        self.start(*options)

    def freeze(self):
        """Stop the server and its children, whose process ids are returned."""
        self._process.send_signal(signal.SIGSTOP)  # first, so that it starts no more children
        return _signal_all(self._family(), signal.SIGSTOP)

    def thaw(self):
        _signal_all(self._family(), signal.SIGCONT)

    @contextmanager
    def frozen(self):
        self.freeze()
        try:
            yield
        finally:
            self.thaw()

    def _family(self):
        pid = self._process.pid
        return [child for child, parent in _live_processes().items() if parent == pid] + [pid]

    def _spawn(self, program, *arguments):
        with open(self.folder / "log", "ab") as log:
            return subprocess.Popen(
                [find_program(program), *map(str, arguments)],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **self._spawn_options,
            )

    def _run(self, *command):
        self._process = self._spawn(*command)
        if self._process.wait(START_TIMEOUT_S):
            raise self._failure()

    def _failure(self):
        log = (self.folder / "log").read_text(errors="replace")
        return RuntimeError(f"{self.program} did not start:\n{log[-3000:]}")


def _live_processes():
    """Each process's parent."""
    table = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,stat="], text=True)
    rows = map(str.split, table.splitlines())
    return {int(pid): int(parent) for pid, parent, state in rows if state[0] != "Z"}


def _signal_all(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
    return pids


class SqlServer(Server):
    """A SQL server. Its TLS certificate is for 127.0.0.1, signed by `folder / "ca.pem"`."""

    scheme: str
    admin: str

    def connect(self, database=None):
        """The driver's own connection, as the administrator, in autocommit mode."""
        raise NotImplementedError

    def sql(self, *statements, database=None):
        """Run these as the administrator, and return the last one's rows."""
        with closing(self.connect(database)) as connection:
            cursor = connection.cursor()
            for statement in statements:
                cursor.execute(statement)
            return list(cursor.fetchall()) if cursor.description else []

    def ping(self):
        self.sql("SELECT 1")

    def new_database(self):
        name = f"db_{secrets.token_hex(6)}"
        self.sql(f"CREATE DATABASE {name}")
        return name

    def url(self, database, *, user=None, password=PASSWORD, host=HOST, port=None):
        login = f"{user or self.admin}:{quote(password, safe='')}"
        return f"{self.scheme}://{login}@{host}:{port or self.port}/{database}"

    def new_url(self):
        return self.url(self.new_database())


class Mysql(SqlServer):
    """A MySQL server with one user, the administrator."""

    program, driver, scheme, admin = "mysqld", "pymysql", "mysql", "admin"

    def initialize(self):
        write_certificates(self.folder)
        setup = self.folder / "setup.sql"
        setup.write_text(
            f"SET NAMES utf8mb4;\nCREATE USER admin IDENTIFIED BY '{PASSWORD}';\n"
            "GRANT ALL ON *.* TO admin WITH GRANT OPTION;\n",
            encoding="utf-8",
        )
        hurry = "--innodb-flush-method=nosync", "--innodb-doublewrite=OFF"
        self._run(*self.command(), *hurry, "--initialize-insecure", f"--init-file={setup}")

    def command(self):
        return [
            self.program,
            "--no-defaults",
            *(["--user=root"] if os.geteuid() == 0 else []),
            f"--datadir={self.data}",
            f"--bind-address={HOST}",
            f"--port={self.port}",
            f"--socket={self.folder}/socket",
            f"--ssl-cert={self.folder}/server.pem",
            f"--ssl-key={self.folder}/server.key",
            f"--ssl-ca={self.folder}/ca.pem",
            "--mysqlx=OFF",
            "--skip-name-resolve",
            "--performance-schema=OFF",
        ]

    def connect(self, database=None):
        import pymysql

        return pymysql.connect(
            host=HOST,
            port=self.port,
            user=self.admin,
            password=PASSWORD.encode(),
            database=database,
            autocommit=True,
            read_timeout=30,
        )


class Postgresql(SqlServer):
    """A PostgreSQL server with one user, the administrator."""

    program, driver, scheme, admin = "postgres", "psycopg", "postgresql", "admin"
    stop_signal = signal.SIGINT  # SIGTERM would wait for the clients to leave

    def initialize(self):
        write_certificates(self.folder)
        (self.folder / "password").write_text(PASSWORD, encoding="utf-8")
        if os.geteuid() == 0:
            # PostgreSQL refuses root, so the programs must lie where any user may run them.
            user = pwd.getpwnam("nobody")
            self._spawn_options = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
            for path in (self.folder, *self.folder.iterdir()):
                os.chown(path, user.pw_uid, user.pw_gid)
        self._make_data()

    def _make_data(self):
        self._run(
            *("initdb", "--no-sync", "--no-locale", "--encoding=UTF8", "--auth=scram-sha-256"),
            *(f"--pgdata={self.data}", f"--username={self.admin}", "--pwfile=password"),
        )

    def command(self):
        return [
            *(self.program, "-D", self.data, "-h", HOST, "-p", self.port),
            f"--unix_socket_directories={self.folder}",
            "--ssl=on",
            f"--ssl_cert_file={self.folder}/server.pem",
            f"--ssl_key_file={self.folder}/server.key",
        ]

    def connect(self, database=None):
        import psycopg

        return psycopg.connect(
            host=HOST,
            port=self.port,
            user=self.admin,
            password=PASSWORD,
            dbname=database or "postgres",
            autocommit=True,
            connect_timeout=30,
        )


class PostgresqlStandby(Postgresql):
    """A standby that streams from `primary`, under the name "standby"."""

    def __init__(self, folder, primary):
        super().__init__(folder)
        self._primary = primary

    def _make_data(self):
        source = f"host={HOST} port={self._primary.port} user={self.admin} password='{PASSWORD}'"
        self._run(
            *("pg_basebackup", "--no-sync", "--checkpoint=fast", "--write-recovery-conf"),
            *(f"--pgdata={self.data}", f"--dbname={source}"),
        )

    def command(self):
        return [*super().command(), "--cluster_name=standby"]

    def take_over(self):
        """Kill the primary, and serve in its place, on its port, with only what has arrived."""
        self._primary.kill()
        self.kill()
        self.port = self._primary.port
        self.start("--primary_conninfo=", "--synchronous_standby_names=")
        assert self.sql("SELECT pg_promote()") == [(True,)]


class Minio(Server):
    """A MinIO server. Clients need `environment()`, which `use` sets for this process."""

    program, driver = "minio", "boto3"
    access_key, secret_key = "tenure-test", "hunter2-secret"

    def initialize(self):
        self._spawn_options["env"] = {
            "HOME": str(self.folder),
            "PATH": os.defpath,
            "MINIO_ROOT_USER": self.access_key,
            "MINIO_ROOT_PASSWORD": self.secret_key,
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
        }

    def command(self):
        return [self.program, "server", "--quiet", "--address", f"{HOST}:{self.port}", self.data]

    def environment(self):
        return {
            "AWS_ENDPOINT_URL": f"http://{HOST}:{self.port}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": HOST,
        }

    def use(self, monkeypatch):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in self.environment().items():
            monkeypatch.setenv(name, value)

    def client(self):
        import boto3
        from botocore.config import Config

        with pytest.MonkeyPatch.context() as patch:
            self.use(patch)
            return boto3.Session().client(
                "s3",
                endpoint_url=f"http://{HOST}:{self.port}",
                config=Config(retries={"total_max_attempts": 1}),
            )

    def ping(self):
        socket.create_connection((HOST, self.port), 1).close()
        with closing(self.client()) as client:
            client.list_buckets()

    def new_bucket(self):
        name = f"bucket-{secrets.token_hex(6)}"
        with closing(self.client()) as client:
            client.create_bucket(Bucket=name)
        return name

    def new_url(self):
        return f"s3://{self.new_bucket()}/some/prefix"
