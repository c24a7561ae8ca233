//! One test, since it lowers the limit on open files for its whole process.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use gpunap_protocol::{Channel, Kind, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[test]
fn a_channel_outlasts_descriptors_that_do_not_fit_and_knows_when_it_is_closed() {
    let (near, far) = UnixStream::pair().map(|(near, far)| (Channel::from(near), Channel::from(far))).unwrap();
    let open_files = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let (stdin, before, limit) = (std::io::stdin(), open_files(), getrlimit(Resource::Nofile));
    far.send_descriptors(&[stdin.as_fd(); 200]).unwrap();
    far.send_with(&"dropped", &[stdin.as_fd(); 64]).unwrap();
    far.send_descriptors(&[stdin.as_fd(); 3]).unwrap();
    far.send(&Result::<()>::Err(Kind::Failed.because("the connection was closed"))).unwrap();

    setrlimit(Resource::Nofile, Rlimit { current: Some(before as u64 + 20), ..limit }).unwrap();
    assert!(near.receive_descriptors(200).unwrap_err().message.contains("too many open files"));
    assert!(near.receive_with::<String>().unwrap_err().message.contains("too many open files"));
    assert_eq!(open_files(), before);
    assert_eq!(near.receive_descriptors(3).unwrap().len(), 3);

    assert!(near.ask::<()>(&()).is_err() && !near.is_closed() && !near.has_hung_up());
    drop(far);
    assert!(near.receive::<()>().is_err() && near.is_closed() && near.has_hung_up());
}
