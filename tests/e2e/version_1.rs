//! Jobs from a store of format 1, which run with the library of commit d0806e2.
//!
//! `GPUNAP_TEST_V1` names that commit's command; `scripts/build-release` makes it.

use crate::snapshot_support::{Site, crash};
use crate::support::{Job, MIB, World, exit, number, programs};

/// A site whose store the old command has made, of a job that has ended since.
fn made_by_the_old_command(script: &str) -> Site {
    let old = std::env::var_os("GPUNAP_TEST_V1").expect("GPUNAP_TEST_V1");
    let site = Site::new(World::sim());
    let mut run = site.world.bare(&old);
    let job = site.world.start(run.args(["run", "--sim", "--snapshots", "--"]).arg(programs::puppet())).ready(script);
    site.world.run(site.world.bare(&old).args(["snapshot", &job.pid.to_string(), "--to"]).arg(&site.store)).ok();
    crash(job);
    site
}

fn protocol(job: &Job) -> u64 {
    number(&job.status()["hello"], "protocol")
}

#[test]
#[ignore = "needs CRIU, root and GPUNAP_TEST_V1"]
fn such_a_job_is_restored_suspended_and_snapshotted() {
    let site = made_by_the_old_command(
        "alloc 0 6M; fill 0 0 2M 0; weights 0 4M 2M 1; vmm 1 2M; alloc 2 4096; record 0; launch 0",
    );
    let (job, _) = site.restore("");
    assert_eq!(protocol(&job), 1);
    job.obey("verify; replay 0");
    let report = job.cycle();
    assert_eq!((number(&report, "tracked_bytes"), &report["keeper"]), (8 * MIB, &true.into()));
    job.obey("verify; flip 1 7 1");
    job.gpunap("suspend --keep-context").refused(exit::UNSUPPORTED, "an earlier gpunap");
    job.gpunap("doctor").ok();

    // Its library then reads the new keeper's pool by itself, so the weights there have to be raw.
    let keeper = job.keeper();
    job.suspend("");
    crate::support::signal(keeper, libc::SIGKILL);
    assert_eq!(job.resume("--check")["keeper"], false);
    job.obey("verify; flip 0 3M 1");

    let taken = site.snapshot(&job, "");
    assert!(number(&taken, "snapshot") == 2 && number(&taken, "reused_bytes") > 5 * MIB, "{taken}");
    crash(job);
    assert_eq!(site.gpunap("verify STORE --json").json()["whole"], serde_json::json!([1, 2]));
    let (job, id) = site.restore("");
    assert_eq!((id, protocol(&job)), (2, 1));
    job.verify();
}
