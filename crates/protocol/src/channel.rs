//! Framed JSON with descriptors, over a Unix stream socket. A frame is a little-endian `u32` length and its text.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use gpunap_os::descriptors::Guarded;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Failure, Kind, Result};

/// The most descriptors that one frame carries.
pub const MAX_DESCRIPTORS: usize = 64;
const MAX_FRAME: usize = 64 << 20;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));

/// One end of a connection.
pub struct Channel {
    stream: Guarded<UnixStream>,
    closed: AtomicBool,
}

struct Frame {
    text: Vec<u8>,
    /// `None` if this process could not open them all.
    descriptors: Option<Vec<OwnedFd>>,
}

impl From<UnixStream> for Channel {
    fn from(stream: UnixStream) -> Self {
        Self { stream: Guarded::new(stream), closed: AtomicBool::new(false) }
    }
}

impl Channel {
    /// The socket.
    pub fn stream(&self) -> &UnixStream {
        &self.stream
    }

    /// Limits how long one read or write may wait.
    pub fn set_timeout(&self, timeout: Option<Duration>) -> Result<()> {
        self.stream.set_read_timeout(timeout)?;
        Ok(self.stream.set_write_timeout(timeout)?)
    }

    /// Whether the other end is closed. What it sent before may still be there to read.
    pub fn has_hung_up(&self) -> bool {
        let mut watched = [PollFd::new(self.stream(), PollFlags::empty())];
        poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    /// Whether a send or a receive has failed because the other end was closed. A failure that the other end sent as
    /// its answer never makes this true.
    pub fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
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
            return Err(too_large());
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

    /// Receives a message and the descriptors that came with it. If there is no room for those, the message is dropped
    /// and the next one can be read.
    pub fn receive_with<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>)> {
        let frame = self.read_frame()?;
        Ok((parse(&frame.text)?, frame.descriptors.ok_or_else(too_many_files)?))
    }

    /// Receives what [`Self::send_descriptors`] sent. If there is no room for them all, it keeps none, and the next
    /// message can be read.
    pub fn receive_descriptors(&self, count: usize) -> Result<Vec<OwnedFd>> {
        let mut all = Some(Vec::new());
        for _ in 0..count.div_ceil(MAX_DESCRIPTORS) {
            let frame = self.read_frame()?;
            parse::<()>(&frame.text)?;
            match (&mut all, frame.descriptors) {
                (Some(all), Some(batch)) => all.extend(batch),
                _ => all = None,
            }
        }
        match all.ok_or_else(too_many_files)? {
            all if all.len() == count => Ok(all),
            all => Err(Kind::Failed.because(format_args!("{} descriptors came instead of {count}", all.len()))),
        }
    }

    /// Sends a request and returns its answer, which may be the other side's failure.
    pub fn ask<T: DeserializeOwned>(&self, request: &impl Serialize) -> Result<T> {
        self.send(request)?;
        self.receive::<Result<T>>()?
    }

    fn transmit(&self, bytes: &[u8], descriptors: &[BorrowedFd]) -> Result<usize> {
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
            return Err(too_large());
        }
        retry_on_intr(|| sendmsg(self.stream(), &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL))
            .map_err(|error| self.lost(error.into()))
    }

    fn read_frame(&self) -> Result<Frame> {
        let (mut header, mut space) = ([0; 4], [MaybeUninit::uninit(); CONTROL_BYTES]);
        let (mut stream, mut control) = (self.stream(), RecvAncillaryBuffer::new(&mut space));
        let got = retry_on_intr(|| {
            recvmsg(stream, &mut [IoSliceMut::new(&mut header)], &mut control, RecvFlags::CMSG_CLOEXEC)
        })
        .map_err(|error| self.lost(error.into()))?;
        let mut descriptors = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(batch) = message {
                descriptors.extend(batch);
            }
        }
        stream.read_exact(&mut header[got.bytes..]).map_err(|error| self.lost(error))?;
        let len = u32::from_le_bytes(header) as usize;
        if len > MAX_FRAME {
            return Err(too_large());
        }
        // The buffer grows with what arrives, so a false length costs nothing.
        let mut text = Vec::new();
        if stream.take(len as u64).read_to_end(&mut text).map_err(|error| self.lost(error))? < len {
            return Err(self.lost(io::ErrorKind::UnexpectedEof.into()));
        }
        Ok(Frame { text, descriptors: (!got.flags.contains(ReturnFlags::CTRUNC)).then_some(descriptors) })
    }

    fn lost(&self, error: io::Error) -> Failure {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, TimedOut, UnexpectedEof, WouldBlock};
        match error.kind() {
            UnexpectedEof | BrokenPipe | ConnectionReset => {
                self.closed.store(true, Relaxed);
                Kind::Failed.because("the connection was closed")
            }
            WouldBlock | TimedOut => Kind::Timeout.because("no answer"),
            _ => error.into(),
        }
    }
}

fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T> {
    serde_json::from_slice(text).map_err(|error| Kind::Failed.because(format_args!("malformed message: {error}")))
}

fn too_large() -> Failure {
    Kind::Failed.because("the message is too large")
}

fn too_many_files() -> Failure {
    Kind::Failed.because("too many open files; raise the hard limit (ulimit -Hn)")
}
