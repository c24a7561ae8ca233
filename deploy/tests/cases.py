"""The manifests, before a real API server and the real command. scripts/test-kubernetes runs these."""

import copy
import itertools
import json
import os
import signal
import subprocess
import tempfile
import unittest
from pathlib import Path

from pod import HERE, Node, main_process
from servers import PATIENCE, ApiServer, ObjectStore, ask, wait_until

LEVELS = ["privileged", "baseline", "restricted"]
DOCUMENTS = {path.name: path.read_text().split("\n---\n") for path in HERE.parent.glob("*.yaml")}
# What the API server has made of them, by kind and name.
objects = {}


def setUpModule():
    global api
    api = ApiServer()
    unittest.addModuleCleanup(api.end)
    for level in LEVELS:
        api.add("Namespace", level, labels={"pod-security.kubernetes.io/enforce": level})
        api.add("ServiceAccount", "default", level)
    for documents in DOCUMENTS.values():
        for created in (api.create(document, "privileged") for document in documents):
            objects[created["kind"], created["metadata"]["name"]] = created


def pod_of(kind, name):
    return copy.deepcopy(objects[kind, name]["spec"]["template"]["spec"])


def without_root(spec):
    """The changes that docs/kubernetes.md lists."""
    (container,) = spec["containers"]
    container["securityContext"] |= {"runAsUser": 1000, "runAsGroup": 1000, "procMount": "Unmasked"}
    del container["securityContext"]["capabilities"]["add"]
    container["env"] = [{"name": "GPUNAP_NETWORK", "value": "none"}]
    return spec | {"hostUsers": False, "securityContext": {"fsGroup": 1000}}


class Accepted(unittest.TestCase):
    def test_every_object_is_stored(self):
        self.assertEqual(len(objects), sum(map(len, DOCUMENTS.values())))
        self.assertEqual(api.call("GET", "/apis/batch/v1/namespaces/privileged/jobs/train")[0], 200)
        labels = objects["Deployment", "serve"]["spec"]["template"]["metadata"]["labels"]
        self.assertEqual(objects["Service", "serve"]["spec"]["selector"], labels)

    def test_wrong_manifests_are_rejected(self):
        job = DOCUMENTS["train.yaml"][0]
        api.create(job, "baseline", dry=True)
        for right, wrong, complaint in [
            ("terminationGracePeriodSeconds", "terminationGraceSeconds", "unknown field.*terminationGraceSeconds"),
            ("  backoffLimit: 3\n", "  backoffLimit: 3\n" * 2, "backoffLimit.* already set"),
            ("restartPolicy: Never", "restartPolicy: OnFailure", "restartPolicy"),
            ("name: shm, mountPath", "name: absent, mountPath", "Not found.*absent"),
        ]:
            self.assertIn(right, job)
            self.assertRaisesRegex(ValueError, complaint, api.create, job.replace(right, wrong), "baseline", dry=True)

    def test_the_pods_meet_the_security_standards_that_the_docs_name(self):
        api.add("Pod", "serve", "restricted", spec=pod_of("Deployment", "serve"))
        api.add("Pod", "train", "privileged", spec=pod_of("Job", "train"))
        self.assertRaisesRegex(
            ValueError, "PodSecurity", api.add, "Pod", "train", "baseline", spec=pod_of("Job", "train")
        )


class Run(unittest.TestCase):
    def node(self, **secrets):
        named = {("Secret", name.replace("_", "-")): values for name, values in secrets.items()}
        return Node(Path(tempfile.mkdtemp()), objects | named)

    def start(self, node, spec):
        pod = node.start(spec, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        # A snapshot would count a file among those that the job writes. An engine gives pipes, too.
        relay = subprocess.Popen(["cat"], stdin=pod.stdout)
        pod.stdout.close()
        self.addCleanup(lambda: (pod.kill(), pod.wait(), relay.wait()))
        return pod

    def stop(self, pod, spec):
        os.kill(main_process(pod, spec), signal.SIGTERM)
        return pod.wait(PATIENCE)

    def test_the_job_is_saved_on_term_and_goes_on_in_new_pods(self):
        self.preempt_twice(pod_of("Job", "train"))

    def test_so_is_one_without_root(self):
        self.preempt_twice(api.add("Pod", "train", "privileged", spec=without_root(pod_of("Job", "train")))["spec"])

    def preempt_twice(self, spec):
        store = ObjectStore("snapshots")
        self.addCleanup(store.end)
        node = self.node(train_s3=store.variables)
        log = node.claim("train-results") / "steps.log"

        def train():
            goal = 4 + (len(log.read_text().split()) if log.exists() else 0)
            pod = self.start(node, spec)
            wait_until(lambda: len(log.read_text().split()) >= goal, "the job's steps", pod)
            return pod

        self.assertIn(75, objects["Job", "train"]["spec"]["podFailurePolicy"]["rules"][0]["onExitCodes"]["values"])
        for _ in range(2):
            self.assertEqual(self.stop(train(), spec), 75)
        pod = train()
        log.with_name("enough").touch()
        self.assertEqual(pod.wait(PATIENCE), 0)
        # The step that was ending at a snapshot may be logged by both pods.
        steps = [int(step) for step, _ in itertools.groupby(log.read_text().split())]
        self.assertEqual(steps, list(range(1, len(steps) + 1)))

    def test_serve_answers_its_probes_and_has_its_models_take_turns(self):
        spec = pod_of("Deployment", "serve")
        (container,) = spec["containers"]
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        port = ports[objects["Service", "serve"]["spec"]["ports"][0]["targetPort"]]
        pod = self.start(self.node(serve_key={"key": "the-key"}), spec)
        for probe in (container[name]["httpGet"] for name in ("readinessProbe", "livenessProbe")):
            wait_until(lambda it=probe: ask(ports[it["port"]], "GET", it["path"])[0] == 200, "the probe", pod)
        self.assertEqual(ask(port, "GET", "/v1/models")[0], 401)
        headers = {"Authorization": "Bearer the-key", "Content-Type": "application/json"}
        for count in (1, 2):
            for model in ("chat", "coder"):
                status, text = ask(port, "POST", "/v1/completions", json.dumps({"model": model}), headers)
                self.assertEqual((status, json.loads(text).get("requests")), (200, count), text)
        self.assertRegex(ask(port, "GET", "/metrics", None, headers)[1], r'wakes_total\{.*model="chat".*\} [1-9]')
        self.assertEqual(self.stop(pod, spec), 0)
