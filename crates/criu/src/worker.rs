//! The conversation with a dumping CRIU over its request socket.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc::Sender;

use crate::error::{Context, Error, Result, checked};
use crate::proto::Message;
use crate::spawn::Place;
use crate::tool::{self, Criu, Run};
use crate::{Pid, procfs, stuck};

/// Field numbers and values of CRIU's `rpc.proto`.
mod rpc {
    pub const KIND: u32 = 1;
    pub const DUMP: u64 = 1;
    pub const NOTIFY: u64 = 6;
    pub const OPTIONS: u32 = 2;
    pub const NOTIFY_SUCCESS: u32 = 3;
    pub const NOTIFICATION: u32 = 5;
    pub const STAGE: u32 = 1;

    pub const IMAGES_FD: u32 = 1;
    pub const PID: u32 = 2;
    pub const LEAVE_RUNNING: u32 = 3;
    pub const LOG_LEVEL: u32 = 9;
    pub const NOTIFY_STAGES: u32 = 12;
    pub const EXTERNAL: u32 = 37;
    pub const IMAGES_PATH: u32 = 68;
    pub const LOG_TO_STDERR: u32 = 71;
}

/// A CRIU that waits for our answer at each stage. If the socket closes, it lets the tree run on and exits.
pub(crate) struct Worker {
    /// Declared before `run`, so that it closes before that is waited for.
    socket: UnixStream,
    run: Run,
    _watching: Option<Sender<()>>,
    waits: bool,
    /// Options to send with the next answer.
    answer: Message,
}

impl Worker {
    pub fn start(criu: &Criu, root: Pid, images: &Path, work: &Path) -> Result<Self> {
        let (ours, theirs) = packet_socket_pair().cannot(|| "create a socket for CRIU".into())?;
        let directory = File::open(images).cannot(|| format!("open {}", images.display()))?;
        // Seen from inside its namespaces, the tree is an ordinary one.
        let apart = ["pid", "mnt"].iter().any(|kind| procfs::namespace(root, kind) != procfs::namespace("self", kind));
        let place = if apart { Place::Beside(root) } else { Place::OwnSession };
        let arguments = ["--link-remap", "--ghost-limit=1024G", "--skip-in-flight", "swrk", "3"].map(OsString::from);
        let run = criu.start("dump", work, arguments.into(), &[theirs.as_fd(), directory.as_fd()], place)?;
        let _watching = run.pid.map(stuck::watch);
        let mut worker = Self { socket: ours.into(), run, _watching, waits: false, answer: Message::default() };

        let (mut request, mut options) = <(Message, Message)>::default();
        options.set(rpc::IMAGES_FD, -1i64 as u64).set_bytes(rpc::IMAGES_PATH, "/proc/self/fd/4");
        options.set(rpc::PID, procfs::own_pid(root).unwrap_or(root) as u64);
        options.set(rpc::LEAVE_RUNNING, 1).set(rpc::NOTIFY_STAGES, 1);
        options.set(rpc::LOG_LEVEL, tool::verbosity()).set(rpc::LOG_TO_STDERR, 1);
        worker.send(request.set(rpc::KIND, rpc::DUMP).set_bytes(rpc::OPTIONS, options.encode()));
        Ok(worker)
    }

    /// Tells CRIU, which waits at the stage `query-ext-files`, of something that leads out of the tree.
    pub fn declare_external(&mut self, name: &str) {
        self.answer.push_bytes(rpc::EXTERNAL, name);
    }

    fn send(&mut self, request: &Message) {
        // If this fails, CRIU has exited or is about to, and its log says why.
        if self.socket.write_all(&request.encode()).is_err() {
            let _ = self.socket.shutdown(std::net::Shutdown::Both);
        }
    }

    /// Lets CRIU go on, and returns the next stage at which it waits.
    fn step(&mut self) -> Option<Vec<u8>> {
        if std::mem::take(&mut self.waits) {
            let (mut request, mut options) = (Message::default(), std::mem::take(&mut self.answer));
            request.set(rpc::KIND, rpc::NOTIFY).set(rpc::NOTIFY_SUCCESS, 1);
            self.send(request.set_bytes(rpc::OPTIONS, options.set(rpc::IMAGES_FD, -1i64 as u64).encode()));
        }
        let mut packet = [0; 4096];
        let length = loop {
            match self.socket.read(&mut packet) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                other => break other.ok()?,
            }
        };
        let response = Message::decode(&packet[..length])?;
        self.waits = response.number(rpc::KIND) == rpc::NOTIFY;
        self.waits.then(|| response.nested(rpc::NOTIFICATION).bytes(rpc::STAGE).to_vec())
    }

    pub fn reach(&mut self, stage: &str) -> Result<()> {
        while let Some(reached) = self.step() {
            if reached == stage.as_bytes() {
                return Ok(());
            }
        }
        self.finish()?;
        Err(Error::Unavailable(format!("CRIU ended without reporting the stage {stage}; CRIU 4.2 is known to work")))
    }

    pub fn finish(&mut self) -> Result<()> {
        while self.waits {
            self.step();
        }
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        self.run.finish()
    }

    pub fn abandon(&mut self) {
        self.waits = false;
        let _ = self.finish();
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.abandon();
    }
}

fn packet_socket_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let mut pair = [0; 2];
    // SAFETY: `pair` has room for the two descriptors, which nothing else owns.
    unsafe {
        checked(libc::socketpair(libc::AF_UNIX, libc::SOCK_SEQPACKET | libc::SOCK_CLOEXEC, 0, pair.as_mut_ptr()))?;
        Ok((OwnedFd::from_raw_fd(pair[0]), OwnedFd::from_raw_fd(pair[1])))
    }
}
