"""Runs a pod's one container as its spec says, with namespaces and setpriv in place of a container engine.

It gets the spec's command, variables, user, capabilities and volumes, and what an engine gives: a partly covered /proc,
a read-only /sys and a small /dev. It shares the caller's network, and has no seccomp, AppArmor or cgroup.
`hostUsers` has no effect.
The image is this machine's /usr, with the Dockerfile's variables, the simulated driver and programs.py.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
GPUNAP = Path(os.environ["GPUNAP_COMMAND"]).resolve()
CRIU = Path(os.environ["GPUNAP_CRIU"]).resolve().parent

IMAGE = r"""
set -e
cd "$ROOT" && mount -t tmpfs -o mode=755 tmpfs . && cd "$ROOT"
give() { if [[ -d $1 ]]; then mkdir -p ".$2"; else install -D /dev/null ".$2"; fi; mount --bind "$1" ".$2"; }
show() { give "$1" "${2:-$1}"; mount -o remount,bind,ro ".${2:-$1}"; }
for folder in /usr /etc /bin /sbin /lib /lib64; do
    if [[ -L $folder ]]; then cp -P $folder .; elif [[ $folder == /etc ]]; then mkdir etc; else show $folder; fi
done
mkdir -p proc sys old dev/{pts,shm} var && mkdir -m 1777 tmp var/tmp
mount -t proc proc proc && mount -t sysfs -o ro sysfs sys
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts && ln -s pts/ptmx /proc/self/fd dev/
for device in null zero full random urandom tty; do give /dev/$device /dev/$device; done
hostname "pod-$RANDOM"
"""
COVER_PROC = r"""
for name in bus fs irq sys sysrq-trigger; do
    if [[ -e proc/$name ]]; then mount --bind proc/$name proc/$name; mount -o remount,bind,ro proc/$name; fi
done
for name in acpi interrupts kcore keys latency_stats scsi timer_list; do
    if [[ -d proc/$name ]]; then mount -t tmpfs -o ro tmpfs proc/$name; fi
    if [[ -f proc/$name ]]; then mount --bind /dev/null proc/$name; fi
done
"""
ENTER = "pivot_root . old && cd / && umount --lazy old"


class Node:
    """What outlasts a pod: the driver, the GPU, and the objects and volumes that pods refer to by name."""

    def __init__(self, folder, objects):
        self.folder, self.objects = folder, objects
        home = {"GPUNAP_HOME": str(folder / "home")}
        self.driver = folder / "libcuda.so.1"
        shutil.copyfile(
            subprocess.check_output([GPUNAP, "lib-path", "--sim"], env=home, text=True).strip(), self.driver
        )
        self.programs = folder / "bin"
        self.programs.mkdir()
        (self.programs / "python3").symlink_to(Path(sys.executable).resolve())
        (self.programs / "vllm").write_text('#!/bin/sh\nexec python3 /app/train.py "$@"\n')
        (self.programs / "vllm").chmod(0o755)
        (self.programs / "gpunap").symlink_to("/opt/gpunap")

    def new_folder(self, mode=0o755):
        folder = Path(tempfile.mkdtemp(dir=self.folder, prefix="pod-"))
        folder.chmod(mode)
        return folder

    def claim(self, name):
        assert ("PersistentVolumeClaim", name) in self.objects
        (self.folder / name).mkdir(exist_ok=True)
        return self.folder / name

    def volume(self, volume, spec):
        if "persistentVolumeClaim" in volume:
            folder = self.claim(volume["persistentVolumeClaim"]["claimName"])
            if group := spec.get("securityContext", {}).get("fsGroup"):
                os.chown(folder, 0, group), folder.chmod(0o2775)
            return folder
        if "configMap" in volume:
            folder = self.new_folder()
            for name, text in self.objects["ConfigMap", volume["configMap"]["name"]]["data"].items():
                (folder / name).write_text(text)
            return folder
        return self.new_folder(0o777)

    def variables(self, container):
        lines = re.findall(r"^ENV (.*)", (HERE.parent / "Dockerfile").read_text(), re.M)
        variables = dict(word.split("=") for line in lines for word in line.split())
        variables |= {"PATH": "/opt/bin:/usr/bin:/usr/sbin", "LD_LIBRARY_PATH": "/driver"}
        for source in container.get("envFrom", ()):
            variables |= self.objects["Secret", source["secretRef"]["name"]]
        for each in container.get("env", ()):
            secret = each.get("valueFrom", {}).get("secretKeyRef")
            variables[each["name"]] = self.objects["Secret", secret["name"]][secret["key"]] if secret else each["value"]
        return variables

    def start(self, spec, **popen):
        """Returns the process above the container, which ends as that does."""
        (container,) = spec["containers"]
        security, volumes = container["securityContext"], {volume["name"]: volume for volume in spec["volumes"]}
        shown = [(GPUNAP, "/opt/gpunap"), (CRIU, "/opt/criu"), (self.programs, "/opt/bin")]
        shown += [(self.driver, "/driver/libcuda.so.1"), (HERE / "programs.py", "/app/train.py")]
        shown += [(sys.base_prefix, sys.base_prefix)] * (sys.base_prefix != "/usr")
        lines = [IMAGE, *(shlex.join(["show", str(source), target]) for source, target in shown)]
        for mount in container["volumeMounts"]:
            volume, path = volumes[mount["name"]], mount["mountPath"]
            if volume.get("emptyDir") == {"medium": "Memory"}:
                lines.append(f"mkdir -p .{path} && mount -t tmpfs tmpfs .{path}")
            else:
                lines.append(f"{'show' if mount.get('readOnly') else 'give'} {self.volume(volume, spec)} {path}")
        lines += [COVER_PROC] * (security.get("procMount") != "Unmasked") + [ENTER]
        lines += ["mount -o remount,bind,ro /"] * security.get("readOnlyRootFilesystem", False)

        assert security["capabilities"]["drop"] == ["ALL"]
        added = "".join(f",+{name.lower()}" for name in security["capabilities"].get("add", ()))
        words = ["setpriv", f"--bounding-set=-all{added}", "--inh-caps=-all", "--clear-groups"]
        words += [f"--reuid={security['runAsUser']}", f"--regid={security['runAsGroup']}"]
        words += ["--no-new-privs"] * (not security.get("allowPrivilegeEscalation", True))
        words += ["env", "-i", *(f"{name}={value}" for name, value in self.variables(container).items())]
        words += [*container["command"], *container.get("args", ())]
        lines.append(f"cd {container.get('workingDir', '/')}")
        # A shell stands in for the pod's own first process.
        lines.append(
            f"{shlex.join(words)} & wait $!" if spec.get("shareProcessNamespace") else f"exec {shlex.join(words)}"
        )
        namespaces = ["unshare", "--mount", "--pid", "--uts", "--ipc", "--fork", "--kill-child", "setsid"]
        env = {"ROOT": str(self.new_folder()), "PATH": "/usr/bin:/usr/sbin:/bin:/sbin"}
        return subprocess.Popen(
            [*namespaces, "bash", "-c", "\n".join(lines)], env=env, stdin=subprocess.DEVNULL, **popen
        )


def main_process(pod, spec):
    """The pid that the kubelet's TERM goes to."""
    pid = pod.pid
    for _ in range(1 + spec.get("shareProcessNamespace", False)):
        pid = int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0])
    return pid
