//! Framed JSON with descriptors, over a Unix stream socket. A frame is a little-endian `u32` length and its text.

use std::io::{self, Read};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::descriptors::Guarded;
use crate::{Kind, Result};

/// The most descriptors that one frame carries.
pub const MAX_DESCRIPTORS: usize = 64;
const MAX_FRAME: usize = 64 << 20;

/// Room for one control message of [`MAX_DESCRIPTORS`], aligned for its header.
type Control = [usize; 2 + MAX_DESCRIPTORS / 2];

/// One end of a connection.
pub struct Channel(Guarded<UnixStream>);

impl From<UnixStream> for Channel {
    fn from(stream: UnixStream) -> Self {
        Self(Guarded::new(stream))
    }
}

impl Channel {
    /// The socket.
    pub fn stream(&self) -> &UnixStream {
        &self.0
    }

    /// Limits how long one read or write may wait.
    pub fn set_timeout(&self, timeout: Option<Duration>) -> Result<()> {
        self.0.set_read_timeout(timeout)?;
        Ok(self.0.set_write_timeout(timeout)?)
    }

    /// Whether the other end is closed.
    pub fn has_hung_up(&self) -> bool {
        let mut watched = libc::pollfd { fd: self.0.as_raw_fd(), events: 0, revents: 0 };
        // SAFETY: it points to one entry.
        unsafe { libc::poll(&mut watched, 1, 0) > 0 }
    }

    /// Sends a message.
    pub fn send(&self, message: &impl Serialize) -> Result<()> {
        self.send_with(message, &[])
    }

    /// Sends a message with up to [`MAX_DESCRIPTORS`] descriptors.
    pub fn send_with(&self, message: &impl Serialize, descriptors: &[BorrowedFd]) -> Result<()> {
        let mut frame = vec![0; 4];
        serde_json::to_writer(&mut frame, message).map_err(io::Error::from)?;
        let len = frame.len() - 4;
        if len > MAX_FRAME || descriptors.len() > MAX_DESCRIPTORS {
            return Err(Kind::Failed.because("the message is too large"));
        }
        frame[..4].copy_from_slice(&(len as u32).to_le_bytes());
        let mut sent = self.transmit(&frame, descriptors)?;
        while sent < frame.len() {
            sent += self.transmit(&frame[sent..], &[])?;
        }
        Ok(())
    }

    /// Sends any number of descriptors, as frames of their own.
    pub fn send_descriptors(&self, descriptors: &[BorrowedFd]) -> Result<()> {
        descriptors.chunks(MAX_DESCRIPTORS).try_for_each(|batch| self.send_with(&(), batch))
    }

    /// Receives a message.
    pub fn receive<T: DeserializeOwned>(&self) -> Result<T> {
        Ok(self.receive_with()?.0)
    }

    /// Receives a message and the descriptors that came with it.
    pub fn receive_with<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>)> {
        let mut header = [0; 4];
        let (got, descriptors) = self.collect(&mut header)?;
        let mut stream = self.stream();
        stream.read_exact(&mut header[got..]).map_err(lost)?;
        let len = u32::from_le_bytes(header) as usize;
        if len > MAX_FRAME {
            return Err(Kind::Failed.because("the message is too large"));
        }
        // The buffer grows with what arrives, so a false length costs nothing.
        let mut text = Vec::new();
        if stream.take(len as u64).read_to_end(&mut text).map_err(lost)? < len {
            return Err(lost(io::ErrorKind::UnexpectedEof.into()));
        }
        match serde_json::from_slice(&text) {
            Ok(message) => Ok((message, descriptors)),
            Err(error) => Err(Kind::Failed.because(format_args!("malformed message: {error}"))),
        }
    }

    /// Receives what [`Self::send_descriptors`] sent.
    pub fn receive_descriptors(&self, count: usize) -> Result<Vec<OwnedFd>> {
        let mut all = Vec::new();
        while all.len() < count {
            let ((), batch) = self.receive_with()?;
            all.extend(batch);
        }
        Ok(all)
    }

    /// Sends a request and returns its answer, which may be the other side's failure.
    pub fn ask<T: DeserializeOwned>(&self, request: &impl Serialize) -> Result<T> {
        self.send(request)?;
        self.receive::<Result<T>>()?
    }

    fn transmit(&self, bytes: &[u8], descriptors: &[BorrowedFd]) -> Result<usize> {
        let mut control: Control = [0; _];
        let mut part = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        let mut header = message_header(&mut part, &mut control);
        let len = size_of_val(descriptors);
        // SAFETY: `control` is aligned and holds a header and MAX_DESCRIPTORS ints, which the caller does not exceed.
        // A BorrowedFd has the layout of an int.
        unsafe {
            let entry = libc::CMSG_FIRSTHDR(&header);
            (*entry).cmsg_level = libc::SOL_SOCKET;
            (*entry).cmsg_type = libc::SCM_RIGHTS;
            (*entry).cmsg_len = libc::CMSG_LEN(len as u32) as usize;
            libc::CMSG_DATA(entry).copy_from(descriptors.as_ptr().cast(), len);
            header.msg_controllen = if len == 0 { 0 } else { libc::CMSG_SPACE(len as u32) as usize };
        }
        // SAFETY: the header points at `part` and `control`, which outlive the call.
        retry(|| unsafe { libc::sendmsg(self.0.as_raw_fd(), &header, libc::MSG_NOSIGNAL) })
    }

    fn collect(&self, bytes: &mut [u8]) -> Result<(usize, Vec<OwnedFd>)> {
        let mut control: Control = [0; _];
        let mut part = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        let mut header = message_header(&mut part, &mut control);
        // SAFETY: the header points at `part` and `control`, which outlive the call.
        let got = retry(|| unsafe { libc::recvmsg(self.0.as_raw_fd(), &mut header, libc::MSG_CMSG_CLOEXEC) })?;
        // SAFETY: the kernel filled in the control message, and the descriptors in it are new and ours.
        let descriptors = unsafe {
            let entry = libc::CMSG_FIRSTHDR(&header);
            let rights = !entry.is_null() && (*entry).cmsg_type == libc::SCM_RIGHTS;
            let count = if rights { ((*entry).cmsg_len - libc::CMSG_LEN(0) as usize) / size_of::<RawFd>() } else { 0 };
            (0..count).map(|index| OwnedFd::from_raw_fd(*libc::CMSG_DATA(entry).cast::<RawFd>().add(index))).collect()
        };
        if header.msg_flags & libc::MSG_CTRUNC != 0 {
            return Err(Kind::Failed.because("too many open files; raise the hard limit (ulimit -Hn)"));
        }
        Ok((got, descriptors))
    }
}

fn message_header(part: &mut libc::iovec, control: &mut Control) -> libc::msghdr {
    // SAFETY: all zeros is a valid msghdr.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    header.msg_iov = part;
    header.msg_iovlen = 1;
    header.msg_controllen = size_of::<Control>();
    header.msg_control = control.as_mut_ptr().cast();
    header
}

fn retry(mut call: impl FnMut() -> isize) -> Result<usize> {
    loop {
        match usize::try_from(call()).map_err(|_| io::Error::last_os_error()) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => return outcome.map_err(lost),
        }
    }
}

fn lost(error: io::Error) -> crate::Failure {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, TimedOut, UnexpectedEof, WouldBlock};
    match error.kind() {
        UnexpectedEof | BrokenPipe | ConnectionReset => Kind::Failed.because("the connection was closed"),
        WouldBlock | TimedOut => Kind::Timeout.because("no answer"),
        _ => error.into(),
    }
}
