//! `gpunap restore --replica`.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use gpunap_os::process;
use serde_json::Value;

use crate::snapshot_support::{Site, hear};
use crate::support::machine::ADDRESSES;
use crate::support::{World, eventually, exit, number};
use crate::team::{self, ask};

cases! {
    root_s_replicas_run_beside_the_original: criu;
    a_user_s_replicas_run_beside_the_original: criu;
    a_replica_shows_no_more_than_the_job_did: criu;
    bad_ports_are_refused: sim;
}

fn root_s_replicas_run_beside_the_original(world: World) {
    run_beside_the_original(world.on_machine(false));
}

fn a_user_s_replicas_run_beside_the_original(world: World) {
    run_beside_the_original(world.on_machine(true));
}

const OPEN: &str = "os.mkdir('sub'), (data := open('data', 'w+b', 0)).write(b'first'), (log := open('log', 'a', 1)).write('first\\n'), \
    (unix := socket.socket(socket.AF_UNIX)).bind('sub/job.sock'), unix.listen(), __import__('fcntl').flock(data, 2), \
    (db := __import__('sqlite3').connect('sub/db')).execute('create table t (x)'), db.commit(), os.mkdir('common')";
const WRITE: &str = "(me := open('/dev/shm/gpunap-replica').read().strip()), os.pwrite(data.fileno(), me.encode(), 5), \
    log.write(me), open('new', 'x').write(me), open('sub/new', 'x'), db.execute('insert into t values (?)', [me]), db.commit(), \
    socket.socket(socket.AF_UNIX).connect('sub/job.sock'), unix.accept(), open(f'common/{me}', 'x')";
const READ: &str = "open('data').read(), open('new').read(), db.execute('select * from t').fetchall()";

fn run_beside_the_original(world: World) {
    let temporary = world.path("tmp");
    world.run(world.bare("mkdir").arg(&temporary)).ok();
    let (site, original, port) = team::start(world.with("TMPDIR", temporary), "--snapshots", "0.0.0.0");
    let (world, machine) = (&site.world, site.world.machine());
    ask(&original, OPEN);
    assert_eq!(ask(&original, "step()"), "1");
    site.snapshot(&original, "");
    ask(&original, "step(), os.pwrite(data.fileno(), b'later', 0)");
    world.as_root().run(world.as_root().bare("mount").args(["--bind", "-o", "ro", "store", "store"])).ok();

    let words = format!("restore STORE --replica --port 0:{port} --leave common --json");
    let starting = [(); 2].map(|()| world.begin(site.command(&words).arg("--detach")));
    let mut reports: Vec<Value> = starting.map(|pending| pending.finish().json()).into();
    let foreground = site.start(site.command(&format!("{words} --name third")));
    reports.push(serde_json::from_str(&hear(&foreground, "\"replica\":")).unwrap());
    let outer = |report: &Value| number(&report["ports"][0], "outer") as u16;
    let call = |report: &Value, line| machine.call(true, (ADDRESSES[0], outer(report)), line).unwrap();
    for report in &reports {
        assert!(!call(report, WRITE).starts_with("failed") && call(report, "step()") == "2", "{report}");
    }
    for report in &reports {
        let (id, files) = (report["replica"].as_str().unwrap(), Path::new(report["files"].as_str().unwrap()));
        assert_eq!(call(report, READ), format!("('first{id}', '{id}', [('{id}',)])"));
        let own = files.join("files").join(world.path("new").strip_prefix("/").unwrap());
        assert!(fs::read_to_string(own).unwrap() == id && world.path("common").join(id).exists());
    }
    assert_eq!(reports.iter().map(outer).collect::<BTreeSet<_>>().len(), 3);
    let untouched = "step(), os.path.exists('/dev/shm/gpunap-replica'), os.path.exists('new') or os.path.exists('sub/new'), open('data').read(), \
        open('log').read(), socket.socket(socket.AF_UNIX).connect('sub/job.sock'), bool(unix.accept())";
    assert_eq!(ask(&original, untouched), "(3, False, False, 'later', 'first\\n', None, True)");

    call(&reports[0], "print('to the log', flush=True)");
    assert_eq!(fs::read_to_string(reports[0]["log"].as_str().unwrap()).unwrap(), "to the log\n");
    for (job, report) in [(reports[0]["pid"].to_string(), &reports[0]), ("third".into(), &reports[2])] {
        assert_eq!(world.gpunap(&format!("suspend {job} --json")).json()["keeper"], true);
        world.gpunap(&format!("resume {job}")).ok();
        assert_eq!(call(report, "step()"), "3");
    }
    world.gpunap("snapshot third --to second").ok();
    world.gpunap("restore second").refused(exit::WRONG_STATE, "it is of a replica");
    let taken = format!("restore STORE --replica --port {}:{port}", outer(&reports[1]));
    site.gpunap(&taken).refused(exit::BUSY, "Address already in use");

    // The replicas are not in the way of the original's own restore.
    team::crash(original);
    world.as_root().run(world.as_root().bare("umount").arg("store")).ok();
    let original = site.restore("").0;
    assert_eq!((ask(&original, "step()"), call(&reports[1], "step()")), ("2".into(), "3".into()));

    reports.iter().for_each(|report| process::kill_tree(number(report, "pid") as u32, |_| false));
    assert_eq!(foreground.finish().code(), Some(137));
    eventually("the port is free", || machine.call(false, ("127.0.0.1", outer(&reports[1])), "1").is_none());
    ask(&original, "named.unlink()");
    team::crash(original);
    team::await_quiet(world);
}

fn a_replica_shows_no_more_than_the_job_did(world: World) {
    let [own, peer] = ADDRESSES;
    let (site, original, port) = team::start(world.on_machine(false), "--snapshots", own);
    let (world, machine) = (&site.world, site.world.machine());
    site.snapshot(&original, "--stop");
    original.finish();
    let shell = |script: &str| world.run(world.bare("sh").args(["-ec", script])).ok();
    let replica = |address: &str, options: &str| {
        let report = site.gpunap(&format!("restore STORE --replica --detach --json {options}")).json();
        assert_eq!(report["ports"][0]["address"], address);
        let outer = number(&report["ports"][0], "outer") as u16;
        let seen = machine.call(
            true,
            (address, outer),
            "print(open('/dev/shm/gpunap-replica').read(), os.listdir('/dev/shm'), flush=True)",
        );
        assert_eq!(seen.as_deref(), Some("None"));
        let log = fs::read_to_string(report["log"].as_str().map(|log| machine.path(log)).unwrap()).unwrap();
        assert!(log.starts_with(report["replica"].as_str().unwrap()), "{log}");
        process::kill_tree(number(&report, "pid") as u32, |_| false);
        log
    };
    shell("mkdir /dev/shm/gpunap-replica");
    replica(own, &format!("--port 0:{port}"));

    shell(
        "echo kept >other; cd /dev/shm; rmdir gpunap-replica; touch common; ln -s ~/other gpunap-replica; ln -s ~/other link",
    );
    shell(&format!(
        "ip address del {own}/24 dev near; ip address add {own}0/24 dev near; ip route replace default via {peer}"
    ));
    site.gpunap(&format!("restore STORE --replica --port 0:{port}")).refused(exit::UNSUPPORTED, "name an address");
    let log = replica(&format!("{own}0"), &format!("--port {own}0:0:{port} --leave /dev/shm"));
    assert!(log.contains("'common'") && !log.contains("'link'"), "{log}");
    assert_eq!(fs::read_to_string(world.path("other")).unwrap(), "kept\n");
}

fn bad_ports_are_refused(world: World) {
    let site = Site::new(world);
    for words in ["--port 1:2", "--detach", "--replica --port 80", "--replica --port 1:0", "--replica --port 70000:1"] {
        assert_eq!(site.gpunap(&format!("restore STORE {words}")).status.code(), Some(exit::USAGE), "{words}");
    }
}
