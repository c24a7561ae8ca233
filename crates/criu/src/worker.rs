//! The conversation with CRIU over its request socket.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc::Sender;

use gpunap_os::namespace::is_rootless;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use crate::error::{Context, Error, Result};
use crate::proto::Message;
use crate::spawn::{KINDS, Place};
use crate::tool::{self, Criu, Log, Run};
use crate::{Pid, proc, streams, stuck};

/// Field numbers and values of CRIU's `rpc.proto`.
mod rpc {
    pub const KIND: u32 = 1;
    pub const DUMP: u64 = 1;
    pub const RESTORE: u64 = 2;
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
    pub const AS_SIBLING: u32 = 26;
    pub const INHERIT: u32 = 27;
    pub const INHERITED_NAME: u32 = 1;
    pub const INHERITED_FD: u32 = 2;
    pub const EXTERNAL: u32 = 37;
    pub const IMAGES_PATH: u32 = 68;
    pub const LOG_TO_STDERR: u32 = 71;
}

/// A CRIU that waits for our answer at each stage. If the socket closes, it lets a dumped tree run on, or
/// kills a half-restored one, and exits.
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
    /// Starts a dump. After a failure its log is in `logs`.
    pub fn dump(criu: &Criu, root: Pid, images: &Path, logs: &Path) -> Result<Self> {
        let (ours, theirs) = packet_socket_pair()?;
        let directory = File::open(images).cannot(|| format!("open {}", images.display()))?;
        // Seen from inside its namespaces, the tree is an ordinary one.
        let apart = KINDS.iter().any(|kind| proc::is_apart(root, kind));
        let place = if apart { Place::Beside(root) } else { Place::OwnSession };
        let mut arguments = ["--link-remap", "--ghost-limit=1024G", "--skip-in-flight"].map(OsString::from).to_vec();
        // Only root can ask the kernel which file a watch is on. CRIU then searches, and only if the job has a watch.
        let folder = std::fs::read_link(format!("/proc/{root}/cwd")).ok();
        let searched = folder.filter(|folder| is_rootless() && folder.parent().is_some());
        arguments.extend(searched.into_iter().flat_map(|folder| ["--irmap-scan-path".into(), folder.into()]));
        let images = Path::new("/proc/self/fd/4");
        let run = criu.start(Log::of_dump(logs)?, images, &arguments, &[theirs.as_fd(), directory.as_fd()], place)?;
        let mut options = Message::default();
        options.set(rpc::PID, proc::own_id(root).unwrap_or(root) as u64).set(rpc::LEAVE_RUNNING, 1);
        let watching = run.pid.map(stuck::watch_dump);
        Ok(Self::begin(ours, run, watching, rpc::DUMP, images, options))
    }

    /// Starts a restore, whose root becomes a child of the calling thread. `held` is the three streams for the job,
    /// and whatever CRIU should keep open until it ends.
    pub fn restore(
        criu: &Criu,
        images: &Path,
        log: Log,
        arguments: &[OsString],
        held: &[BorrowedFd],
        place: Place,
    ) -> Result<Self> {
        let (ours, theirs) = packet_socket_pair()?;
        let run = criu.start(log, images, arguments, &[&[theirs.as_fd()], held].concat(), place)?;
        let mut options = Message::default();
        options.set(rpc::AS_SIBLING, 1);
        for stream in 0..3 {
            let mut inherited = Message::default();
            inherited.set_bytes(rpc::INHERITED_NAME, streams::inherited_name(stream));
            options.push_bytes(rpc::INHERIT, inherited.set(rpc::INHERITED_FD, 4 + stream as u64).encode());
        }
        Ok(Self::begin(ours, run, None, rpc::RESTORE, images, options))
    }

    fn begin(
        socket: OwnedFd,
        run: Run,
        _watching: Option<Sender<()>>,
        kind: u64,
        images: &Path,
        mut options: Message,
    ) -> Self {
        let mut worker = Self { socket: socket.into(), run, _watching, waits: false, answer: Message::default() };
        let _ = worker.socket.set_read_timeout(Some(stuck::LOOK));
        options.set(rpc::IMAGES_FD, -1i64 as u64).set_bytes(rpc::IMAGES_PATH, images.as_os_str().as_bytes());
        options.set(rpc::NOTIFY_STAGES, 1).set(rpc::LOG_LEVEL, tool::verbosity()).set(rpc::LOG_TO_STDERR, 1);
        worker.send(Message::default().set(rpc::KIND, kind).set_bytes(rpc::OPTIONS, options.encode()));
        worker
    }

    /// CRIU's pid, until it has been waited for.
    pub fn pid(&self) -> Option<Pid> {
        self.run.pid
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

    /// Lets CRIU go on from the stage at which it waits, if it does.
    pub fn go_on(&mut self) {
        if std::mem::take(&mut self.waits) {
            let (mut request, mut options) = (Message::default(), std::mem::take(&mut self.answer));
            request.set(rpc::KIND, rpc::NOTIFY).set(rpc::NOTIFY_SUCCESS, 1);
            self.send(request.set_bytes(rpc::OPTIONS, options.set(rpc::IMAGES_FD, -1i64 as u64).encode()));
        }
    }

    /// Returns the next stage at which CRIU waits, and calls `meanwhile` every [`stuck::LOOK`] until then.
    fn step(&mut self, meanwhile: &mut dyn FnMut()) -> Option<Vec<u8>> {
        self.go_on();
        let mut packet = [0; 4096];
        let length = loop {
            match self.socket.read(&mut packet) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => meanwhile(),
                other => break other.ok()?,
            }
        };
        let response = Message::decode(&packet[..length])?;
        self.waits = response.number(rpc::KIND) == rpc::NOTIFY;
        self.waits.then(|| response.nested(rpc::NOTIFICATION).bytes(rpc::STAGE).to_vec())
    }

    pub fn reach(&mut self, stage: &str, meanwhile: &mut dyn FnMut()) -> Result<()> {
        while let Some(reached) = self.step(meanwhile) {
            if reached == stage.as_bytes() {
                tracing::debug!(stage, "CRIU has reached a stage");
                return Ok(());
            }
        }
        self.finish(meanwhile)?;
        Err(Error::Unavailable(format!("CRIU ended without reporting the stage {stage}; CRIU 4.2 is known to work")))
    }

    pub fn finish(&mut self, meanwhile: &mut dyn FnMut()) -> Result<()> {
        while self.waits {
            self.step(meanwhile);
        }
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        self.run.finish()
    }

    /// Has CRIU give up at its next stage, and waits for that.
    pub fn cancel(&mut self) {
        self.waits = false;
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        let _ = self.run.pid.take().map(crate::spawn::wait);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.cancel();
    }
}

fn packet_socket_pair() -> Result<(OwnedFd, OwnedFd)> {
    let pair = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None);
    pair.map_err(io::Error::from).cannot(|| "create a socket for CRIU".into())
}
