//! Stores at `s3://` URLs, on a real server. Leases, pruning and the kinds of damage are tested in their crate.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use gpunap_minio::{Relay, Server};
use serde_json::{Value, json};

use crate::snapshot_support::{Site, crash, flip, hear, is_alive, processes, restored, until};
use crate::support::{PATIENCE, World, eventually, exit, number, poll, signal};
use crate::team::{self, ask};

const URL: &str = "s3://jobs/train";

/// A machine with a local copy of its own, which reaches the server through a relay. All share their simulated GPU.
pub fn machine(world: &World, server: &Server, name: &str) -> (Site, Relay) {
    behind(Relay::start(server.address).unwrap(), world, server, name)
}

fn behind(relay: Relay, world: &World, server: &Server, name: &str) -> (Site, Relay) {
    let world = server.variables(relay.address).iter().fold(world.clone(), |world, (name, it)| world.with(name, it));
    let mut site = Site::new(world.clone().with("GPUNAP_S3_CACHE", world.path(name)));
    site.store = URL.into();
    (site, relay)
}

fn start() -> (World, Server) {
    let world = World::sim();
    let server = Server::start(&world.path("")).unwrap();
    (world, server)
}

/// The objects that hold data, the largest first.
fn objects(server: &Server) -> Vec<String> {
    let mut all: Vec<Value> = serde_json::from_slice(&server.run(&["lsjson", "s3:jobs/train/data"]).unwrap()).unwrap();
    all.sort_by_key(|object| std::cmp::Reverse(number(object, "Size")));
    all.iter().map(|object| format!("jobs/train/data/{}", object["Name"].as_str().unwrap())).collect()
}

#[test]
#[ignore = "needs MinIO, CRIU and root"]
fn minio_holds_a_job_for_another_machine() {
    let (world, server) = start();
    let [(here, _a), (there, relay), (fresh, _c)] =
        ["here", "there", "fresh"].map(|name| machine(&world, &server, name));
    let job = here.start(here.trainer("--snapshots", ""));
    here.run_to(&job, 10);
    let told = here.gpunap(&format!("-vvv snapshot {} --to STORE --json", job.pid));
    assert!(told.stderr.contains("uploaded snapshot 1 to s3://jobs/train"), "{}", told.stderr);
    assert!([&server.secret, "gpunap-user", "Signature"].iter().all(|it| !told.stderr.contains(it)));
    assert!(number(&told.json(), "uploaded_bytes") > 0);
    let (older, steps) = (objects(&server), here.run_to(&job, 15));
    let script = "import gpunap, pathlib, sys; gpunap.snapshot(int(sys.argv[1]), pathlib.Path(sys.argv[2]), stop=True)";
    let mut python = here.world.bare("python3");
    python.env("GPUNAP_COMMAND", World::binary()).env("PYTHONPATH", concat!(env!("CARGO_MANIFEST_DIR"), "/python"));
    world.run(python.args(["-B", "-c", script, &job.pid.to_string(), URL])).ok();
    assert!(!job.finish().success());

    assert_eq!((there.gpunap("inspect STORE --json").json()["path"].clone(), there.ids()), (json!(URL), vec![1, 2]));
    assert_eq!(there.gpunap("verify STORE --json").json()["whole"], json!([1, 2]));
    assert_eq!(fs::read_dir(world.path("there")).unwrap().count(), 0);
    // A server that falls silent in mid-download is no reason to take an older snapshot, although that one is here.
    there.gpunap("restore STORE --check --snapshot 1").ok();
    relay.hold_after(1 << 20);
    world
        .run(there.command("restore STORE").env("GPUNAP_S3_TIMEOUT", "20"))
        .refused(exit::FAILED, "cannot restore snapshot 2: cannot read s3://jobs/train");
    relay.lead_to(Some(server.address));
    assert_eq!(there.gpunap("restore STORE --check --json").json()["chosen"], 2);
    // Damage to the local copy costs a download, and not the snapshot.
    let copy = fs::read_dir(world.path("there")).unwrap().next().unwrap().unwrap().path();
    flip(&copy.join("store/snapshots/2/files/inventory.img"), 0, 0);
    let (job, id) = there.restore("");
    assert!(id == 2 && there.spin(&job) > 15);
    crash(job);

    let newer = objects(&server).into_iter().find(|object| !older.contains(object)).unwrap();
    let (file, object) = (world.path("object"), format!("s3:{newer}"));
    fs::write(&file, server.run(&["cat", &object]).unwrap()).unwrap();
    flip(&file, 100, 3);
    server.run(&["copyto", "--ignore-times", file.to_str().unwrap(), &object]).unwrap();
    let verdict = fresh.gpunap("verify STORE");
    assert!(verdict.stdout.contains(&format!("s3://{newer}")) && verdict.stdout.contains("whole snapshots: 1\n"));
    assert_eq!(verdict.status.code(), Some(exit::DAMAGED));
    assert!(fresh.gpunap("inspect STORE").ok().contains("damage"));
    fresh.order("run 0");
    let (job, id) = fresh.restore("");
    assert_eq!((id, fresh.run_to(&job, 15)), (1, steps));
    assert_eq!(fresh.snapshot(&job, "--keep 1")["snapshot"], 3);
    assert_eq!(here.gpunap("verify STORE --json").json()["whole"], json!([3]));
}

#[test]
#[ignore = "needs MinIO, CRIU and root"]
fn minio_s_refusals_and_its_death_leave_the_job_running() {
    let (world, mut server) = start();
    let (site, relay) = machine(&world, &server, "here");
    let job = site.start(site.trainer("--snapshots", ""));
    site.run_to(&job, 3);
    let stop = |url: &str| site.command(&format!("snapshot {} --stop --to {url}", job.pid));
    world.run(stop(URL).env("AWS_SECRET_ACCESS_KEY", "wrong")).refused(exit::FAILED, "SignatureDoesNotMatch");
    world.run(&mut stop("s3://absent/train")).refused(exit::FAILED, "NoSuchBucket");
    world.run(stop(URL).env_remove("GPUNAP_S3_KEY")).refused(exit::UNSUPPORTED, "needs GPUNAP_S3_KEY");
    let told = world.run(&mut stop("s3://me:hunter2@jobs/train"));
    assert!(told.status.code() == Some(exit::USAGE) && !told.stderr.contains("hunter2"), "{told}");

    relay.hold_after(200 << 10);
    let stopping = world.begin(stop(URL).env("GPUNAP_S3_TIMEOUT", "20"));
    assert!(relay.wait_until_holding());
    server.kill();
    relay.lead_to(None);
    stopping.finish().refused(exit::FAILED, "for `gpunap upload`; the job runs on");
    site.spin(&job);

    server.restart().unwrap();
    relay.lead_to(Some(server.address));
    assert_eq!(site.ids(), [0; 0]);
    assert_eq!(site.gpunap("upload STORE --json").json()["snapshots"], json!([1]));
    site.gpunap("verify STORE").ok();

    // A slow server keeps the job paused no longer than `--timeout`, and still gets the snapshot.
    relay.hold_after(200 << 10);
    let stopping = world.begin(stop(URL).args(["--timeout", "10s"]).env("GPUNAP_S3_TIMEOUT", "600"));
    assert!(relay.wait_until_holding());
    site.spin(&job);
    relay.lead_to(Some(server.address));
    let told = stopping.finish();
    assert!(told.status.code() == Some(exit::TIMEOUT) && told.stderr.contains("has the snapshot now"), "{told}");
    assert_eq!(site.ids(), [1, 2]);
    let stranger = |words| world.run(site.command(words).env("GPUNAP_S3_KEY", "x".repeat(32)));
    stranger("restore STORE").refused(exit::UNSUPPORTED, "not written with this GPUNAP_S3_KEY");
}

#[test]
#[ignore = "needs MinIO, CRIU and root"]
fn minio_is_not_waited_for_by_a_supervised_job() {
    let (world, server) = start();
    let [(here, relay), (there, far)] = ["here", "there"].map(|name| machine(&world, &server, name));
    let line = |site: &Site| -> Command { site.trainer("--to STORE --every 500ms --restart 1 --on-signal USR1", "") };
    let job = here.start(line(&here));
    hear(&job, "uploaded snapshot ");
    world.run(&mut line(&there)).refused(exit::BUSY, "one writer at a time");

    // With the server out of reach it runs, is saved, crashes and is restored.
    relay.hold_after(0);
    assert!(relay.wait_until_holding());
    here.spin(&job);
    (0..3).for_each(|_| _ = hear(&job, "gpunap: snapshot "));
    signal(processes(&job)[0], libc::SIGKILL);
    assert!(restored(&job) > *there.ids().last().unwrap());
    let (step, root) = (here.spin(&job), processes(&job)[0]);
    signal(job.pid, libc::SIGUSR1);
    let last: u64 = hear(&job, "the job is stopped").split(' ').nth(2).unwrap().parse().unwrap();
    eventually("the job has ended", || !is_alive(root));
    relay.lead_to(Some(server.address));
    hear(&job, &format!("uploaded snapshot {last} "));
    assert_eq!(job.finish().code(), Some(75));
    let record = fs::read_dir(world.path("here")).unwrap().next().unwrap().unwrap().path().join("store/job");
    let record = String::from_utf8_lossy(&fs::read(record).unwrap()).into_owned();
    assert!(record.contains("GPUNAP_HOME") && !record.contains("AWS_") && !record.contains("GPUNAP_S3_"));

    // A warning ends a download. The manifests are there before, so it is data that is held up.
    there.gpunap("upload STORE").ok();
    far.hold_after(1 << 20);
    let mut patient = line(&there);
    patient.env("GPUNAP_S3_TIMEOUT", "600");
    let job = there.start(patient);
    hear(&job, "continuing from");
    assert!(far.wait_until_holding());
    signal(job.pid, libc::SIGUSR1);
    hear(&job, "the download has been given up; a warning has come");
    far.lead_to(Some(server.address));
    assert_eq!(job.finish().code(), Some(75));

    let job = there.start(line(&there));
    assert_eq!(restored(&job), last);
    assert!(there.spin(&job) > step);
    // By hand, beside the supervisor.
    let id = poll(PATIENCE, || {
        let told = there.gpunap(&format!("snapshot {} --to STORE --json", job.pid));
        (told.status.code() != Some(exit::BUSY)).then(|| number(&told.json(), "snapshot"))
    });
    assert!(id > Some(last));
    until(&job, &format!("gpunap: snapshot {} ", id.unwrap() + 2));
    there.order("exit 0");
    assert!(job.finish().success());
    assert_eq!(fs::read_dir(world.path("there")).unwrap().count(), 0);
    assert_eq!(here.gpunap("verify STORE --json").json()["whole"].as_array().unwrap().len(), 2);
    world.run(&mut line(&here)).refused(exit::WRONG_STATE, "has finished");
}

#[test]
#[ignore = "needs MinIO, CRIU and root"]
fn minio_gives_an_ordinary_user_replicas_for_one_download() {
    let (world, server) = start();
    let world = world.on_machine(true);
    let [(here, _a), (there, _b)] = ["here", "there"].map(|name| {
        let listener = world.machine().within(false, || TcpListener::bind("127.0.0.1:0")).unwrap();
        behind(Relay::start_on(listener, server.address).unwrap(), &world, &server, name)
    });
    let job = here.start(team::command(&here, "--to STORE --on-signal TERM", "0.0.0.0"));
    let port: u16 = hear(&job, "ready ")["ready ".len()..].parse().unwrap();
    assert_eq!(ask(&job, "step()"), "1");
    here.snapshot(&job, "");
    ask(&job, "named.unlink()");
    signal(job.pid, libc::SIGTERM);
    hear(&job, "uploaded snapshot 2 ");
    assert_eq!(job.finish().code(), Some(75));

    let words = format!("restore STORE --snapshot 1 --replica --port 0:{port} --detach --json");
    let starting = [(); 2].map(|()| world.begin(there.command(&words).env("TMPDIR", world.path(""))));
    let told = starting.map(|pending| pending.finish());
    assert_eq!(told.iter().filter(|it| it.stderr.contains("downloaded snapshot 1")).count(), 1);
    // They do not need the local copy any more.
    fs::remove_dir_all(world.path("there")).unwrap();
    for report in told.map(|it| it.json()) {
        let address = ("127.0.0.1", number(&report["ports"][0], "outer") as u16);
        assert_eq!(world.machine().call(false, address, "step()").as_deref(), Some("2"));
    }
}

#[test]
#[ignore = "needs MinIO, CRIU and root"]
fn minio_s_case_of_the_benchmark_runs() {
    let world = World::sim();
    let (results, folder) = (world.path("results"), world.path(""));
    let mut command = world.command("bench --sim --only s3 --size 8M --cycles 1 --json");
    let mut bench = world.begin(command.arg(&results).arg("--stores").arg(folder));
    // It starts two servers and a dozen commands.
    poll(PATIENCE * 3, || bench.has_ended().then_some(()));
    bench.finish().ok();
    let results: Value = fs::read_to_string(results).unwrap().parse().unwrap();
    let is_measured = |row: &&Value| row["status"] == "ok" && row["facts"]["download_share_of_rclone"].is_f64();
    assert_eq!(results["rows"].as_array().unwrap().iter().filter(is_measured).count(), 2, "{results}");
}
