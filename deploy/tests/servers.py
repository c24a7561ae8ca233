"""Real servers for the tests. The ports are fixed, since scripts/test-kubernetes makes a network namespace."""

import http.client
import json
import os
import re
import secrets
import ssl
import subprocess
import tempfile
import time
from pathlib import Path

PROGRAMS = Path(os.environ["GPUNAP_TEST_SERVERS"])
PATIENCE = 180


def wait_until(condition, what, *processes):
    """`condition` may fail to connect meanwhile. The processes must not end."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            if condition():
                return
        except OSError:
            pass
        assert all(it.poll() is None for it in processes), f"a process has ended while waiting for {what}"
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.05)


def ask(port, method, path, body=None, headers=None, context=None):
    """The status and text of an answer."""
    kind, how = (http.client.HTTPSConnection, {"context": context}) if context else (http.client.HTTPConnection, {})
    connection = kind("127.0.0.1", port, timeout=PATIENCE, **how)
    try:
        connection.request(method, path, body, headers or {})
        answer = connection.getresponse()
        return answer.status, answer.read().decode()
    finally:
        connection.close()


class Servers:
    def __init__(self):
        self.folder, self.processes = Path(tempfile.mkdtemp()), []

    def start(self, program, *words, **variables):
        with open(self.folder / f"{program}.log", "w") as log:
            env = {"HOME": str(self.folder), "PATH": os.defpath, **variables}
            self.processes.append(
                subprocess.Popen([PROGRAMS / program, *words], cwd=self.folder, env=env, stdout=log, stderr=log)
            )

    def wait_until(self, condition, what):
        try:
            wait_until(condition, what, *self.processes)
        except AssertionError as error:
            logs = "\n".join(log.read_text()[-3000:] for log in self.folder.glob("*.log"))
            raise AssertionError(f"{error}\n{logs}") from None

    def end(self):
        for process in self.processes:
            process.kill(), process.wait()


class ApiServer(Servers):
    def __init__(self):
        super().__init__()
        self.token = secrets.token_hex()
        (self.folder / "tokens").write_text(f"{self.token},tester,1,system:masters\n")
        certificate = "req -x509 -newkey rsa:2048 -nodes -keyout key -out certificate -subj /CN=test -addext"
        words = ["openssl", *certificate.split(), "subjectAltName=IP:127.0.0.1"]
        subprocess.run(words, cwd=self.folder, check=True, capture_output=True)
        self.context = ssl.create_default_context(cafile=self.folder / "certificate")
        self.start(
            "etcd", "--listen-client-urls=http://127.0.0.1:2379", "--advertise-client-urls=http://127.0.0.1:2379"
        )
        self.start(
            "kube-apiserver",
            *["--etcd-servers=http://127.0.0.1:2379", "--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"],
            *["--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24", "--token-auth-file=tokens"],
            *["--tls-cert-file=certificate", "--tls-private-key-file=key", "--service-account-issuer=test"],
            *["--service-account-key-file=key", "--service-account-signing-key-file=key"],
        )
        self.wait_until(lambda: self.call("GET", "/readyz")[0] == 200, "the API server")

    def call(self, method, path, body=None):
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/yaml"}
        return ask(6443, method, path, body, headers, self.context)

    def create(self, document, namespace, dry=False):
        """Sends an object as YAML or JSON. Returns the object that results, or raises the refusal as ValueError."""
        version, kind = (re.search(rf'(?m)(?:^|"){key}"?: "?([\w/]+)', document)[1] for key in ("apiVersion", "kind"))
        path = f"/{'apis' if '/' in version else 'api'}/{version}" + f"/namespaces/{namespace}" * bool(namespace)
        status, text = self.call(
            "POST", f"{path}/{kind.lower()}s?fieldValidation=Strict{'&dryRun=All' * dry}", document
        )
        if status != 201:
            raise ValueError(json.loads(text)["message"])
        return json.loads(text)

    def add(self, kind, name, namespace=None, labels=None, **rest):
        document = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "labels": labels}, **rest}
        return self.create(json.dumps(document), namespace, dry=kind == "Pod")


class ObjectStore(Servers):
    """It has one bucket. `variables` lead to it."""

    def __init__(self, bucket):
        super().__init__()
        (self.folder / "data" / bucket).mkdir(parents=True)
        user, password = "tester", secrets.token_hex()
        quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CI_CD": "1"}
        self.start(
            "minio",
            "server",
            "--address=127.0.0.1:9000",
            "data",
            MINIO_ROOT_USER=user,
            MINIO_ROOT_PASSWORD=password,
            **quiet,
        )
        self.wait_until(lambda: ask(9000, "GET", "/minio/health/cluster")[0] == 200, "the object store")
        self.variables = {
            "AWS_ACCESS_KEY_ID": user,
            "AWS_SECRET_ACCESS_KEY": password,
            "AWS_ENDPOINT_URL": "http://127.0.0.1:9000",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "GPUNAP_S3_KEY": secrets.token_hex(),
        }
