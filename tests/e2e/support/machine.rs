//! A machine of a case's own: mount, network and host name namespaces, with a peer at the other end of its network.
//!
//! It has the usual `/dev/net/tun` whatever the real machine has, and the programs under test where any user can run them.
//! Its `/tmp` holds only the case's folder, and its `/dev/shm` is empty.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use gpunap_os::namespace::Namespaces;
use gpunap_os::process;

use super::{PATIENCE, World};

/// The ordinary user, who is in two more groups.
pub const USER: u32 = 4242;
/// The machine's address, and its peer's.
pub const ADDRESSES: [&str; 2] = ["198.51.100.2", "198.51.100.1"];
/// Where the command and CRIU's folder are.
pub const TOOLS: [&str; 2] = ["/srv/gpunap", "/srv/criu"];

const SET_UP: &str = r#"
set -e
mount -t tmpfs -o mode=755 tools /srv
touch /srv/gpunap && mount --bind "$1" /srv/gpunap
mkdir /srv/criu && mount --bind "$2" /srv/criu
mkdir /srv/case && mount --bind "$6" /srv/case
mount -t tmpfs temporary /tmp && mount -t tmpfs memory /dev/shm
mkdir -p "$6" && mount --bind /srv/case "$6" && umount /srv/case
mount -t tmpfs -o mode=755 devices /dev/net && mknod -m 666 /dev/net/tun c 10 200
echo 'nameserver 127.0.0.53' >/srv/resolv.conf && mount --bind /srv/resolv.conf /etc/resolv.conf
ip link add near type veth peer name far netns "$3"
ip link set lo up && ip link set near up && ip address add "$4/24" dev near && ip route add default via "$5"
nsenter --net -t "$3" sh -c "ip link set far up && ip address add $5/24 dev far""#;

/// See the module.
pub struct Machine {
    own: Child,
    peer: Child,
}

/// Runs a script in new namespaces, and then waits there for the end of its input.
fn hold(options: &[&str], script: &str, arguments: &[&str]) -> Child {
    let mut command = Command::new("unshare");
    command.args(options).args(["sh", "-c", &format!("{script}\necho ready; read -r _"), "sh"]).args(arguments);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let said = BufReader::new(child.stdout.take().unwrap()).lines().next();
    assert!(said.is_some(), "cannot set up a machine; that needs iproute2");
    child
}

impl Machine {
    pub(super) fn new(folder: &Path) -> Self {
        let criu = gpunap_criu::Criu::find().unwrap().path().canonicalize().unwrap();
        let (binary, tools) = (World::binary(), criu.parent().unwrap());
        assert!(tools.join("pasta").exists(), "this case needs the CRIU and the pasta of scripts/get-criu");
        let peer = hold(&["--net"], "", &[]);
        let paths = [&*binary, tools, folder].map(|path: &Path| path.to_str().unwrap());
        let arguments = [paths[0], paths[1], &peer.id().to_string(), ADDRESSES[0], ADDRESSES[1], paths[2]];
        Self { own: hold(&["--mount", "--net", "--uts"], SET_UP, &arguments), peer }
    }

    /// Has a command run on it, as root or as [`USER`].
    pub(super) fn host(&self, command: &mut Command, as_user: bool) {
        let inside = Namespaces::of(self.own.id(), &["mnt", "net", "uts"]).unwrap();
        // SAFETY: these are plain system calls, with buffers that outlive them.
        unsafe {
            command.pre_exec(move || {
                let mut folder = [0; 4096];
                libc::getcwd(folder.as_mut_ptr(), folder.len());
                inside.enter()?;
                let become_user =
                    || libc::setgroups(2, [USER + 1, USER + 2].as_ptr()) | libc::setgid(USER) | libc::setuid(USER);
                let failed = libc::chdir(folder.as_ptr()) != 0 || as_user && become_user() != 0;
                if failed { Err(std::io::Error::last_os_error()) } else { Ok(()) }
            })
        };
    }

    /// The way to one of its files from outside.
    pub fn path(&self, path: &str) -> String {
        format!("/proc/{}/root{path}", self.own.id())
    }

    /// Does something in its network, or in its peer's.
    pub fn within<T>(&self, is_peer: bool, work: impl FnOnce() -> std::io::Result<T>) -> std::io::Result<T> {
        Namespaces::of(if is_peer { &self.peer } else { &self.own }.id(), &["net"])?.within(work)
    }

    /// Sends a line to one of its ports, from its loopback or from its peer, and returns the answer.
    pub fn call(&self, from_peer: bool, address: (&str, u16), line: &str) -> Option<String> {
        let mut stream = self.within(from_peer, || TcpStream::connect(address)).ok()?;
        stream.set_read_timeout(Some(PATIENCE)).and_then(|()| writeln!(stream, "{line}")).ok()?;
        BufReader::new(stream).lines().next()?.ok()
    }

    /// The processes that run on it. A job may have a network of its own, and pasta has a host name of its own.
    pub fn processes(&self) -> Vec<u32> {
        let (all, own) = (process::all().into_iter(), self.own.id());
        let shares =
            |pid, kind| process::namespace(pid, kind).is_some_and(|it| Some(it) == process::namespace(own, kind));
        all.filter(|&pid| pid != own && (shares(pid, "uts") || shares(pid, "net"))).collect()
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        for process in self.processes().into_iter().filter_map(process::ProcessId::of) {
            process.signal(rustix::process::Signal::KILL);
        }
        for child in [&mut self.own, &mut self.peer] {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}
