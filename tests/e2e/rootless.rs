//! Snapshots as an ordinary user, and stores that move to another machine.

use std::fs;
use std::io::{self, Write};
use std::net::{TcpListener, UdpSocket};

use gpunap_os::process;

use crate::snapshot_support::{Site, hear, restored};
use crate::support::machine::{ADDRESSES, TOOLS, USER};
use crate::support::{Job, PATIENCE, World, eventually, exit, signal};
use crate::team::{self, PYTHON, ask};

cases! {
    a_job_comes_back_with_its_connections_and_shared_memory: criu;
    a_job_reaches_the_network_and_is_reached: criu;
    a_supervised_job_survives_a_crash_and_a_warning: criu;
    a_restart_replaces_a_network_that_has_been_killed: criu;
    a_supervisor_that_is_pid_1_keeps_the_network: criu;
    the_last_bytes_reach_a_slow_peer: criu;
    files_come_back: criu;
    the_setting_in_the_way_is_named: criu;
    a_user_s_store_moves_to_another_machine: criu;
    root_s_store_moves_to_another_machine: criu;
}

const IDENTITY: &str = "os.getuid(), os.getgid(), os.getpid(), os.getcwd(), os.environ['HOME'], os.stat('.').st_uid, \
    [line for line in open('/proc/self/status') if line.startswith(('CapEff', 'CapAmb'))]";
const IO_URING: &str = "libc.syscall(425, 8, ctypes.create_string_buffer(120)), ctypes.get_errno()";

fn a_job_comes_back_with_its_connections_and_shared_memory(world: World) {
    let (site, job, _) = team::start(world.on_machine(true), "--snapshots", "127.0.0.1");
    let (identity, world) = (ask(&job, IDENTITY), &site.world);
    assert!(identity.starts_with(&format!("({USER}, {USER}, {}, ", job.pid)), "{identity}");
    assert!(identity.contains(&format!("{USER}, ['CapEff:\\t0000000000000000")), "{identity}");
    assert_eq!((ask(&job, IO_URING), ask(&job, "step()")), (format!("(-1, {})", libc::ENOSYS), "1".into()));
    let controls = |world: &World, pid: u32| {
        let everyone = world.gpunap("status --json").json();
        let own = everyone["processes"].as_array().unwrap().iter().filter(|it| it["pid"] == team::leader(pid));
        assert_eq!(own.count(), 1, "{everyone}");
        let suspended = world.gpunap(&format!("suspend {pid} --json")).json();
        assert_eq!(suspended["keeper"], true, "{suspended}");
        world.gpunap(&format!("resume {pid}")).ok();
    };
    controls(world, job.pid);
    // Root has reached the job if it knows its driver. It keeps away from a simulated one of another user's.
    world.as_root().gpunap(&format!("status {}", job.pid)).refused(exit::NO_JOB, "another user's simulated driver");

    let clock = |job: &Job| ask(job, "__import__('time').monotonic()").parse::<f64>().unwrap();
    let (mut job, mut steps) = (job, 1);
    for _ in 0..2 {
        let before = clock(&job);
        site.snapshot(&job, "");
        assert_eq!(ask(&job, "step()"), (steps + 1).to_string());
        let lost = clock(&job);
        team::crash(job);
        job = site.restore("").0;
        steps += 1;
        assert_eq!((ask(&job, "step()"), ask(&job, IDENTITY)), (steps.to_string(), identity.clone()));
        let offsets = ask(&job, "open('/proc/self/timens_offsets').read().split()[1]");
        assert!(clock(&job) > before && lost > before && offsets.starts_with("'-"), "{offsets}");
        controls(world, job.pid);
    }
    ask(&job, "named.unlink()");
    team::crash(job);
    team::await_quiet(world);
}

const GREET: &str = "__import__('threading').Thread(daemon=True, args=[hidden], target=lambda hidden: \
    [(call.recv(9), call.send(b'hello\\n'), call.close()) for call, _ in iter(hidden.accept, None)]).start()";

fn a_job_reaches_the_network_and_is_reached(world: World) {
    let (site, mut job, port) = team::start(world.on_machine(true), "--snapshots", "0.0.0.0");
    let machine = site.world.machine();
    let hidden = ask(&job, "(hidden := socket.create_server(('127.0.0.1', 0))).getsockname()[1]").parse().unwrap();
    ask(&job, GREET);
    for is_restored in [false, true] {
        for (from_peer, address) in [(false, "127.0.0.1"), (false, ADDRESSES[0]), (true, ADDRESSES[0])] {
            eventually("the job's port answers", || {
                machine.call(from_peer, (address, port), "6 * 7") == Some("42".into())
            });
        }
        eventually("its loopback answers", || machine.call(false, ("127.0.0.1", hidden), "") == Some("hello".into()));
        assert_eq!(machine.call(true, (ADDRESSES[0], hidden), ""), None);
        for (is_peer, address) in [(true, ADDRESSES[1]), (false, "127.0.0.1")] {
            let server = machine.within(is_peer, || TcpListener::bind((address, 0))).unwrap();
            let port = server.local_addr().unwrap().port();
            let call = format!("(call := socket.create_connection(('{address}', {port}))) and 'called'");
            eventually("the job reaches a server", || ask(&job, &call) == "'called'");
            server.accept().unwrap().0.write_all(b"hello").unwrap();
            assert_eq!(ask(&job, "call.recv(9), call.close()"), "(b'hello', None)");
        }
        let resolver = machine.within(false, || UdpSocket::bind("127.0.0.53:53")).unwrap();
        ask(&job, "(udp := socket.socket(type=socket.SOCK_DGRAM)).sendto(b'?', ('127.0.0.53', 53))");
        let (_, asker) = resolver.set_read_timeout(Some(PATIENCE)).and_then(|()| resolver.recv_from(&mut [0])).unwrap();
        resolver.send_to(b"!", asker).unwrap();
        assert_eq!(ask(&job, "udp.recvfrom(9), udp.close()"), "((b'!', ('127.0.0.53', 53)), None)");
        if !is_restored {
            let pasta = pasta(&site.world);
            eventually("pasta has collected its children", || process::children(pasta).is_empty());
            site.snapshot(&job, "");
            team::crash(job);
            job = site.restore("").0;
        }
    }
    ask(&job, "named.unlink()");
}

fn a_supervised_job_survives_a_crash_and_a_warning(world: World) {
    let options = "--to STORE --restart 1 --on-signal TERM";
    let (site, job, _) = team::start(world.on_machine(true), options, "127.0.0.1");
    assert_eq!(ask(&job, "step()"), "1");
    site.snapshot(&job, "");
    assert_eq!(ask(&job, "step()"), "2");
    signal(team::leader(job.pid), libc::SIGKILL);
    assert_eq!((restored(&job), ask(&job, "step()").as_str()), (1, "2"));
    // As a scheduler does, to every process.
    let others = site.world.machine().processes().into_iter().filter(|&pid| pid != job.pid);
    let others: Vec<_> = others.filter_map(process::ProcessId::of).collect();
    signal(job.pid, libc::SIGTERM);
    others.iter().for_each(|other| _ = other.signal(rustix::process::Signal::TERM));
    hear(&job, "the job is stopped");
    assert_eq!(job.finish().code(), Some(75));
    let job = site.start(team::command(&site, options, "127.0.0.1"));
    assert_eq!((restored(&job), ask(&job, "step()").as_str()), (2, "3"));
    ask(&job, "named.unlink()");
}

fn a_restart_replaces_a_network_that_has_been_killed(world: World) {
    let (site, job, port) = team::start(world.on_machine(true), "--to STORE --restart 3 --on-signal TERM", "0.0.0.0");
    site.snapshot(&job, "");
    // In the network that stays, the last call has left a TIME_WAIT on the job's port.
    for victim in [Some("gpunap-holder"), Some("hold-network"), None] {
        let is_victim = |&pid: &u32| victim.is_some_and(|word| process::command(pid).contains(&word.into()));
        let victims: Vec<u32> = site.world.machine().processes().into_iter().filter(is_victim).collect();
        assert_eq!(victims.is_empty(), victim.is_none());
        victims.into_iter().chain([team::leader(job.pid)]).for_each(|pid| signal(pid, libc::SIGKILL));
        assert_eq!(restored(&job), 1);
        let call = || site.world.machine().call(true, (ADDRESSES[0], port), "6 * 7");
        eventually("the job answers after its restart", || call() == Some("42".into()));
    }
    assert_eq!(site.snapshot(&job, "")["snapshot"], 2);
    [job.pid, team::leader(job.pid)].into_iter().for_each(|pid| signal(pid, libc::SIGTERM));
    hear(&job, "the job is stopped");
    assert_eq!(job.finish().code(), Some(75));
    team::await_quiet(&site.world);
}

fn pasta(world: &World) -> u32 {
    let is_pasta = |pid: u32| process::command(pid).contains(&"-T".into());
    let mut all = world.machine().processes().into_iter();
    all.find(|&pid| is_pasta(pid) && !process::parent(pid).is_some_and(is_pasta)).unwrap()
}

fn a_supervisor_that_is_pid_1_keeps_the_network(world: World) {
    let site = Site::new(world.on_machine(true));
    let (root, user) = (site.world.as_root(), format!("setpriv --reuid {USER} --regid {USER} --clear-groups"));
    let as_user_in = |place: &str, command: std::process::Command| {
        let mut shell = root.bare("sh");
        shell.args(["-c", &format!("exec {place} {user} \"$@\" 2>&1"), "sh"]);
        shell.arg(command.get_program()).args(command.get_args());
        shell
    };
    let command = team::command(&site, "--to STORE --restart 1", "0.0.0.0");
    let job = root.start(&mut as_user_in("unshare --pid --fork --kill-child --mount-proc", command));
    let port = hear(&job, "ready ")["ready ".len()..].parse().unwrap();
    let leader = team::leader(job.pid);
    let snapshot = site.command(&format!("snapshot {} --to STORE", process::own_pid(leader).unwrap()));
    root.run(&mut as_user_in(&format!("nsenter -t {} --pid --mount --wd", process::parent(leader).unwrap()), snapshot))
        .ok();
    signal(leader, libc::SIGKILL);
    assert_eq!((restored(&job), ask(&job, "step()").as_str()), (1, "1"));
    let answers = || site.world.machine().call(true, (ADDRESSES[0], port), "6 * 7") == Some("42".into());
    eventually("the job answers after its restart", answers);
    let first = process::ProcessId::of(pasta(&site.world)).unwrap();
    first.signal(rustix::process::Signal::KILL);
    eventually("pasta has died", || !first.is_alive());
    eventually("the job answers through another pasta", answers);
}

/// Sends until every buffer on the way is full, and ends.
const SENDER: &str = "
import socket, sys
call, sent = socket.create_connection((sys.argv[1], int(sys.argv[2]))), 0
call.settimeout(0.5)
try:
    while True:
        sent += call.send(bytes(1 << 16))
except TimeoutError:
    print('sent', sent)";

fn the_last_bytes_reach_a_slow_peer(world: World) {
    let world = world.on_machine(true);
    for (is_peer, address) in [(true, ADDRESSES[1]), (false, "127.0.0.1")] {
        let server = world.machine().within(is_peer, || TcpListener::bind((address, 0))).unwrap();
        let port = server.local_addr().unwrap().port().to_string();
        let job = world.start(world.under_with("--snapshots", PYTHON).args(["-c", SENDER, address, &port]));
        let sent: u64 = hear(&job, "sent ")["sent ".len()..].parse().unwrap();
        assert!(job.finish().success());
        let mut call = server.accept().unwrap().0;
        call.set_read_timeout(Some(PATIENCE)).unwrap();
        // The peer's slowness. The outcome does not depend on how long it is.
        std::thread::sleep(std::time::Duration::from_millis(500));
        assert_eq!(io::copy(&mut call, &mut io::sink()).unwrap(), sent, "{address}");
        team::await_quiet(&world);
    }
}

const OPEN_FILES: &str = "
import ctypes, os, sqlite3, sys, threading
os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
affinity, db = os.sched_getaffinity(0), sqlite3.connect('metrics.db')
db.execute('create table metrics (step)')
os.mkfifo('pipe'), os.mkdir('out'), open('input', 'w').write('first')
pipe, source, data = os.open('pipe', os.O_RDWR), open('input'), open('data', 'w+b', 0)
model, log = open('out/model.tmp', 'wb', 0), open('log', 'a', 1)
threading.Thread(target=threading.Event().wait, daemon=True).start()
task = open(f'/proc/self/task/{threading.enumerate()[1].native_id}/stat', 'rb', 0)
terminal, watcher = os.openpty(), ctypes.CDLL(None).inotify_init()
assert ctypes.CDLL(None).inotify_add_watch(watcher, b'out', 0x100) > 0
def work(step):
    db.execute('insert into metrics values (?)', [step]), db.commit(), print(step, file=log)
    os.pwrite(data.fileno(), b'%d' % step, 0), model.write(b'%d' % step)
print('ready', flush=True)
for line in sys.stdin:
    print('=', repr(eval(line)), flush=True)";

fn files_come_back(world: World) {
    let site = Site::new(world.on_machine(true).with("GPUNAP_NETWORK", "none"));
    let path = |name| site.world.path(name);
    fs::write(path("job.py"), OPEN_FILES).unwrap();
    let job = site.world.start(site.world.under_with("--snapshots", PYTHON).arg("job.py"));
    hear(&job, "ready");
    ask(&job, "work(1), (script := open('job.py'))");
    site.snapshot(&job, "");
    ask(&job, "work(2), os.rename('out/model.tmp', 'out/model'), open('input', 'a').write(' second')");
    team::crash(job);
    ["pipe", "job.py", "metrics.db"].into_iter().for_each(|name| fs::remove_file(path(name)).unwrap());
    let job = site.restore("").0;
    assert_eq!(ask(&job, "os.pread(data.fileno(), 9, 0), work(3), source.read()"), "(b'1', None, 'first second')");
    assert_eq!(ask(&job, "db.execute('select * from metrics').fetchall()"), "[(1,), (3,)]");
    assert_eq!(ask(&job, "os.write(pipe, b'x'), script.read(7), b'python' in task.read()"), "(1, '\\nimport', True)");
    assert_eq!(ask(&job, "os.write(terminal[1], b'x'), os.read(terminal[0], 9)"), "(1, b'x')");
    assert_eq!(ask(&job, "os.mkdir('out/new'), b'new' in os.read(watcher, 999)"), "(None, True)");
    assert_eq!(ask(&job, "os.sched_getaffinity(0) == affinity"), "True");
    let by_root = site.world.as_root().gpunap(&format!("snapshot {} --to /srv/store", job.pid));
    by_root.refused(exit::UNSUPPORTED, "take the snapshot as that user");
    let contents = ["out/model", "out/model.tmp", "log"].map(|name| fs::read_to_string(path(name)).unwrap());
    assert_eq!(contents, ["12", "13", "1\n2\n3\n"]);
}

fn the_setting_in_the_way_is_named(world: World) {
    let world = world.on_machine(true);
    let (root, user) = (world.as_root(), format!("setpriv --reuid {USER} --regid {USER} --clear-groups"));
    let limited =
        "unshare --map-current-user --keep-caps sh -c 'echo 0 >/proc/sys/user/max_user_namespaces; exec \"$@\"' sh";
    for (script, words) in [
        (format!("{user} {limited}"), "user.max_user_namespaces is 0"),
        (
            format!(
                "{} run --sim --no-keeper --snapshots -- 2>/dev/null sh -c 'unset LD_PRELOAD; exec \"$@\" 2>&3' sh {user}",
                TOOLS[0]
            ),
            "seccomp filter",
        ),
        (
            format!("unshare --mount sh -c 'mount --bind /dev/null /proc/uptime; exec \"$@\"' sh {user}"),
            "procMount Unmasked",
        ),
        (format!("chmod 600 /dev/net/tun; {user}"), "/dev/net/tun, whose mode is 0600"),
    ] {
        // Root and the user cannot share a home.
        let script =
            format!("exec 3>&2; own=$GPUNAP_HOME; GPUNAP_HOME=/srv/home; {script} env GPUNAP_HOME=$own \"$@\"");
        let run = |words: &str| root.run(root.bare("sh").args(["-c", &script, "sh", TOOLS[0]]).args(words.split(' ')));
        run("run --sim --snapshots -- true").refused(exit::UNSUPPORTED, words);
        run("run --sim --to store -- true").refused(exit::UNSUPPORTED, words);
        let diagnosis = run("doctor");
        assert!(
            diagnosis.stdout.lines().any(|line| line.starts_with("warning") && line.contains(words)),
            "{diagnosis}"
        );
    }
    let job = world.start(world.under("sh").args(["-c", "echo ready; read line"]));
    hear(&job, "ready");
    world.gpunap(&format!("snapshot {} --to plain", job.pid)).refused(exit::UNSUPPORTED, "run --snapshots");
}

fn a_user_s_store_moves_to_another_machine(world: World) {
    // The user cannot make the old home again.
    let job = moves(world.on_machine(true), "cp -r store copy; rsync -r copy/ moved", "chown root old");
    assert!(ask(&job, "[line for line in open('/proc/self/maps') if 'libgpunap' in line][0]").contains("/new/lib/"));
}

fn root_s_store_moves_to_another_machine(world: World) {
    let job = moves(world.on_machine(false), "mkdir moved; tar -C store -c . | tar -C moved -x", "rmdir old");
    let child = "__import__('subprocess').check_output(['grep', '-c', 'libgpunap', '/proc/self/maps']) > b'0'";
    assert_eq!(ask(&job, child), "True");
}

fn moves(world: World, copy: &str, take_home: &str) -> Job {
    let (old, new) = (world.path("old"), world.path("new"));
    let (site, job, port) = team::start(world.with("GPUNAP_HOME", old.join("home")), "--snapshots", ADDRESSES[0]);
    ask(&job, "step(), (mine := socket.create_connection(server.getsockname())).send(b'1\\n')");
    ask(&job, "(own := socket.create_server((server.getsockname()[0], 0)))");
    ask(&job, "(ends := (socket.create_connection(own.getsockname()), own.accept()[0]))[0].send(b'kept')");
    site.snapshot(&job, "--stop");
    job.finish();
    team::await_quiet(&site.world);
    let shell = |world: &World, script: &str| world.run(world.bare("sh").args(["-ec", script])).ok();
    shell(&site.world, &format!("{copy}; rm -r store old/home"));
    let [own, peer] = ADDRESSES;
    shell(&site.world.as_root(), &format!("{take_home}; hostname elsewhere; ip address del {own}/24 dev near"));
    shell(&site.world.as_root(), &format!("ip address add {own}0/24 dev near; ip route replace default via {peer}"));

    let site = Site { store: site.world.path("moved"), world: site.world.with("GPUNAP_HOME", new), ..site };
    let job = site.restore("").0;
    assert_eq!(ask(&job, "step(), ends[1].recv(9), socket.gethostname()"), "(2, b'kept', 'elsewhere')");
    let call = || site.world.machine().call(true, (&format!("{own}0"), port), "step()");
    eventually("the job answers at the new address", || call() == Some("3".into()));
    site.snapshot(&job, "");
    ask(&job, "named.unlink()");
    job
}
