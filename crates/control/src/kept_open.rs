//! Connections that outlive a command which is killed.
//!
//! A process that is paused or held runs as soon as its connection closes. But the GPU work that the command has set off
//! goes on without it, and a restored process must not run beside that. So the keeper gets a copy of the connection.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use gpunap_protocol::job::State;
use gpunap_protocol::keeper::{self, Request};
use gpunap_protocol::{Channel, Result, socket};

use crate::member::Member;

/// Keepers, each by its name and its user.
pub(crate) type Keepers = BTreeSet<(String, u32)>;

/// The keepers close their copies when this is dropped.
#[derive(Default)]
pub(crate) struct KeptOpen(Vec<Channel>);

impl KeptOpen {
    /// If this process dies, `connections` stay open until the GPU work of `pids` has ended. None of that work may be
    /// waiting for more to come over them.
    pub fn new<'a>(keepers: &Keepers, pids: &BTreeSet<u32>, connections: impl Iterator<Item = &'a Channel>) -> Self {
        let connections: Vec<(&Channel, u32)> = connections.filter_map(|it| Some((it, user_at(it)?))).collect();
        let hand_over = |(name, user): &(String, u32)| {
            let channel = keeper::connect_for(name, *user).ok()?;
            // A connection gives control of its process, so no other user's keeper gets it.
            let its_user = user_at(&channel)?;
            let allowed = connections.iter().filter(|(_, user)| [0, *user].contains(&its_user));
            let descriptors: Vec<BorrowedFd> = allowed.map(|(it, _)| it.stream().as_fd()).collect();
            let request = Request::KeepOpen { pids: pids.iter().copied().collect(), descriptors: descriptors.len() };
            channel.set_timeout(Some(Duration::from_secs(1))).and_then(|()| channel.send(&request)).ok()?;
            channel.send_descriptors(&descriptors).ok().map(|()| channel)
        };
        // A keeper that is gone has no work.
        Self(keepers.iter().filter(|_| !connections.is_empty()).filter_map(hand_over).collect())
    }
}

impl Drop for KeptOpen {
    fn drop(&mut self) {
        self.0.iter().for_each(|keeper| _ = keeper.send(&()));
    }
}

/// The user at the other end.
fn user_at(channel: &Channel) -> Option<u32> {
    socket::peer(channel.stream()).ok().map(|peer| peer.uid)
}

/// Whether a process is on its way off the GPU or back.
pub fn is_moving(pid: u32) -> bool {
    let state = Member::find(pid, &socket::job_names()).and_then(Result::ok).map(|member| member.status.state);
    matches!(state, Some(State::Suspending | State::Resuming | State::Snapshotting))
}

#[cfg(test)]
mod tests {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

    use rustix::process::Uid;

    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn a_keeper_gets_no_connection_to_another_user_s_process() {
        const NOBODY: u32 = 65534;
        let name = format!("gpunap-test/kept-open/{}", std::process::id());
        let address = SocketAddr::from_abstract_name(&name).unwrap();
        let as_nobody = std::thread::spawn(move || {
            rustix::thread::set_thread_uid(Uid::from_raw(NOBODY)).unwrap();
            (UnixListener::bind_addr(&address).unwrap(), UnixStream::pair().unwrap())
        });
        let ((keeper, (own, _own_end)), (roots, _roots_end)) = (as_nobody.join().unwrap(), UnixStream::pair().unwrap());
        let _kept = KeptOpen::new(&[(name, NOBODY)].into(), &[1].into(), [roots, own].map(Channel::from).iter());
        let channel = Channel::from(keeper.accept().unwrap().0);
        assert!(matches!(channel.receive().unwrap(), Request::KeepOpen { descriptors: 1, .. }));
        let got = UnixStream::from(channel.receive_descriptors(1).unwrap().remove(0));
        assert_eq!(user_at(&got.into()), Some(NOBODY));
    }
}
