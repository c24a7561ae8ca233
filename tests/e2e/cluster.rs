//! Jobs on several nodes. `scripts/test-slurm-nodes` has a real Slurm carry the same lines.

use std::time::Duration;

use gpunap_simctl::Fault;
use serde_json::{Value, json};

use crate::cluster_support::{Cluster, Ring, Then, node, plan, settle};
use crate::support::{Cgroup, Job, MIB, PATIENCE, World, eventually, exit, number, poll, signal};

cases! {
    ranks_that_wait_for_each_other_on_three_nodes_are_suspended_together: sim_both;
    a_node_that_fails_in_any_phase_leaves_the_job_in_one_state: sim;
    a_coordinator_that_dies_in_any_phase_leaves_the_job_in_one_state: sim;
    nodes_that_hear_nothing_run_on_when_their_lease_ends: sim_both, gpu_both;
    a_node_that_falls_silent_is_named_and_the_others_run_on: sim;
    a_node_whose_agent_is_killed_runs_on_once_it_has_room: sim;
    a_suspend_that_commits_calls_off_a_node_s_return: sim;
    an_agent_that_has_finished_by_itself_says_so: sim;
    restored_neighbours_that_wait_for_each_other_across_nodes_are_held: sim;
    a_restored_neighbour_waits_for_the_switch_of_a_killed_agent: sim;
    a_listing_that_slurm_breaks_off_is_asked_for_again: sim;
    a_node_that_lacks_host_memory_has_another_job_spill: cgroup;
    a_node_without_room_is_named_and_all_stay_suspended: sim;
    a_step_that_fails_on_one_node_is_undone_on_all: sim;
    a_job_in_two_states_is_mended_either_way: sim, gpu;
    jobs_that_do_not_fit_together_are_switched_on_all_nodes_or_none: sim;
    bad_plans_are_refused_by_name: sim;
    a_job_with_ranks_on_other_nodes_is_refused_a_snapshot: sim;
}

const PHASES: [&str; 6] = ["begin", "pause", "check", "move", "commit", "finish"];

fn puppets(world: &World, count: usize, script: &str) -> Vec<Job> {
    (0..count).map(|number| node(world, number).puppet(script)).collect()
}

#[track_caller]
fn assert_refused(last: &Value, kind: &str, nodes: &[&str], words: &str) {
    let (error, message) = (&last["error"], last["error"]["message"].as_str().unwrap_or_default());
    assert!(error["kind"] == kind && error["nodes"] == json!(nodes) && message.contains(words), "{last}");
    assert!(nodes.iter().all(|node| message.contains(&format!("node {node}: "))), "{last}");
}

fn ranks_that_wait_for_each_other_on_three_nodes_are_suspended_together(world: World) {
    let (ring, cluster) = (Ring::start(&world, 3), Cluster::new(&world, 3));
    let state = || cluster.ok(&plan("status", &ring.ranks, &[]))["state"].take();
    for _ in 0..3 {
        let result = cluster.ok(&plan("suspend", &ring.ranks, &[]));
        assert!((0..3).all(|it| result["nodes"][format!("n{it}")]["out"]["tracked_bytes"] == 2 * MIB), "{result}");
        assert_eq!(state(), "suspended");
        cluster.ok(&plan("resume", &[], &ring.ranks));
        assert_eq!(state(), "running");
        ring.make_progress();
    }
    ring.verify();
}

/// Has `disturb` run a suspend, and a resume, for each phase. It says whether the operation is to take effect.
fn in_each_phase(world: &World, disturb: impl Fn(Cluster, &Value, &str) -> bool) {
    let (ring, calm) = (Ring::start(world, 2), Cluster::new(world, 2));
    let (suspend, resume) = (plan("suspend", &ring.ranks, &[]), plan("resume", &[], &ring.ranks));
    // What a process does by itself follows the end of its agent a moment later.
    let reach = |plan: &Value, state| {
        eventually(state, || matches!(calm.run(plan)["error"]["kind"].as_str(), None | Some("wrong_state")));
    };
    for phase in PHASES {
        let has_moved = disturb(Cluster::new(world, 2), &suspend, phase);
        settle(world, &ring.ranks, if has_moved { "suspended" } else { "running" });
        if !has_moved {
            ring.make_progress();
        }
        if phase != "pause" {
            reach(&suspend, "suspended");
            let has_moved = disturb(Cluster::new(world, 2), &resume, phase);
            settle(world, &ring.ranks, if has_moved { "running" } else { "suspended" });
        }
        reach(&resume, "running");
        ring.make_progress();
    }
    ring.verify();
}

fn a_node_that_fails_in_any_phase_leaves_the_job_in_one_state(world: World) {
    in_each_phase(&world, |cluster, plan, phase| {
        let last = cluster.run_with(plan, |step| {
            if step == phase {
                cluster.agents.borrow_mut()[1].kill();
            }
            Then::Pass
        });
        if phase != "finish" || plan["do"] == "resume" {
            assert_refused(&last, "failed", &["n1"], "its agent has ended");
        }
        cluster.hang_up();
        phase == "finish"
    });
}

fn a_coordinator_that_dies_in_any_phase_leaves_the_job_in_one_state(world: World) {
    in_each_phase(&world, |cluster, plan, phase| {
        // Dying before an order is dying after the one before, but for the answers to that.
        let then = || if phase == "finish" { Then::Kill } else { Then::KillAfter };
        assert!(cluster.run_with(plan, |step| if step == phase { then() } else { Then::Pass }).is_null());
        cluster.hang_up();
        ["commit", "finish"].contains(&phase)
    });
}

fn with_short_lease(mut plan: Value) -> Value {
    plan["options"]["lease"] = json!(8);
    plan
}

fn nodes_that_hear_nothing_run_on_when_their_lease_ends(world: World) {
    let (job, cluster) = (puppets(&world, 2, "alloc 0 4M"), Cluster::new(&world, 2));
    let last = cluster.run_with(&with_short_lease(plan("suspend", &job, &[])), |step| {
        if step == "commit" { Then::Kill } else { Then::Pass }
    });
    assert!(last.is_null() && job.iter().all(|process| process.status()["checkpoints"] == 1), "{last}");
    job.iter().for_each(Job::verify);
}

fn a_node_that_falls_silent_is_named_and_the_others_run_on(world: World) {
    let (job, cluster) = (puppets(&world, 2, "alloc 0 4M"), Cluster::new(&world, 2));
    let agent = cluster.agents.borrow()[0].child.id();
    let last = cluster.run_with(&with_short_lease(plan("suspend", &job, &[])), |step| {
        if step == "move" {
            signal(agent, libc::SIGSTOP);
        }
        Then::Pass
    });
    assert_refused(&last, "failed", &["n0"], "has not answered for 8s");
    assert_eq!(job[1].state(), "running");
    signal(agent, libc::SIGCONT);
    cluster.hang_up();
    settle(&world, &job, "running");
    job.iter().for_each(Job::verify);
}

/// A job whose second node is waiting for room to return, and the process that has taken the room.
fn stranded(world: &World) -> (Vec<Job>, Job) {
    let world = world.clone().with("GPUNAP_SIM_MEMORY", (64 * MIB).to_string());
    let (job, cluster, other) = (puppets(&world, 2, "alloc 0 4M"), Cluster::new(&world, 2), node(&world, 1).puppet(""));
    let last = cluster.run_with(&plan("suspend", &job, &[]), |step| {
        if step == "commit" {
            other.obey("hog");
            cluster.agents.borrow_mut()[1].kill();
        }
        Then::Pass
    });
    assert_refused(&last, "failed", &["n1"], "nodes that answer have gone back");
    assert_eq!(job[0].state(), "running");
    assert_ne!(job[1].state(), "running");
    (job, other)
}

/// The last line of a plan, once no process is busy.
fn when_free(cluster: &Cluster, plan: &Value) -> Value {
    let mut last = Value::Null;
    eventually("none is busy", || {
        last = cluster.run(plan);
        last["error"]["kind"] != "busy"
    });
    last
}

fn a_node_whose_agent_is_killed_runs_on_once_it_has_room(world: World) {
    let ((job, other), cluster) = (stranded(&world), Cluster::new(&world, 2));
    // A command that is refused changes nothing about that.
    assert_refused(&when_free(&cluster, &plan("resume", &[], &job)), "no_gpu_memory", &["n1"], "stays suspended");
    other.obey("unhog");
    job.iter().for_each(Job::verify);
}

fn a_suspend_that_commits_calls_off_a_node_s_return(world: World) {
    let ((job, other), cluster) = (stranded(&world), Cluster::new(&world, 2));
    assert_eq!(when_free(&cluster, &plan("suspend", &job, &[]))["result"]["done"], "suspended");
    other.obey("unhog");
    // That nothing happens cannot be waited for. A return takes a fraction of this.
    std::thread::sleep(std::time::Duration::from_secs(2));
    assert!(job.iter().all(|process| process.state() == "suspended"));
    cluster.ok(&plan("resume", &[], &job));
    job.iter().for_each(Job::verify);
}

fn an_agent_that_has_finished_by_itself_says_so(world: World) {
    let (job, agent) = (puppets(&world, 1, "alloc 0 4M"), world.start(&mut world.command("agent --node n0")));
    job[0].suspend("");
    let mut plan = plan("resume", &[], &job);
    plan["options"]["lease"] = json!(2);
    let order = |step| json!({ "step": step, "operation": 1, "plan": plan, "round": 0, "patience": 60 }).to_string();
    let has_done = |line: String| assert!(line.contains(r#""done":"#), "{line}");
    // In one piece, so that the lease cannot run out between two.
    agent.send(["begin", "check", "move", "commit"].map(order).join("\n"));
    (0..4).for_each(|_| has_done(agent.line()));
    job[0].verify();
    has_done(agent.ask(order("finish")));
    assert!(agent.ask(order("undo")).contains("so it has finished"));
}

fn restored_neighbours_that_wait_for_each_other_across_nodes_are_held(world: World) {
    let (job, ring, cluster) = (puppets(&world, 3, "alloc 0 4M"), Ring::start(&world, 3), Cluster::new(&world, 3));
    cluster.ok(&plan("suspend", &ring.ranks, &[]));
    cluster.ok(&plan("resume", &[], &ring.ranks));
    assert!(ring.ranks.iter().all(|rank| rank.status()["driver_restored"] == true));
    for plan in [plan("suspend", &job, &[]), plan("resume", &[], &job)].iter().cycle().take(4) {
        ring.make_progress();
        cluster.ok(plan);
    }
    job.iter().for_each(Job::verify);
    ring.verify();
}

fn a_restored_neighbour_waits_for_the_switch_of_a_killed_agent(world: World) {
    let [out, incoming] = [(); 2].map(|()| puppets(&world, 2, "alloc 0 4M"));
    let (restored, cluster) = (node(&world, 1).puppet("alloc 0 4M; churn 1"), Cluster::new(&world, 2));
    restored.cycle();
    cluster.ok(&plan("suspend", &incoming, &[]));
    let leaving = Fault::hang().call("cuCheckpointProcessCheckpoint").arm(out[1].pid).unwrap();
    let agent = cluster.agents.borrow()[1].child.id();
    let last = std::thread::scope(|scope| {
        scope.spawn(|| leaving.wait(PATIENCE).map(|_| signal(agent, libc::SIGKILL)));
        cluster.run(&plan("switch", &out, &incoming))
    });
    let before = restored.rounds();
    assert!(poll(Duration::from_millis(500), || (restored.rounds() > before + 1).then_some(())).is_none());
    drop(leaving);
    restored.make_progress();
    assert_refused(&last, "failed", &["n1"], "its agent has ended");
    settle(&world, &out, "running");
    settle(&world, &incoming, "suspended");
    out.iter().for_each(Job::verify);
}

fn a_listing_that_slurm_breaks_off_is_asked_for_again(world: World) {
    let (job, mark, script) = (puppets(&world, 2, "alloc 0 4M"), world.path("asked"), world.path("listing"));
    let (mark, first, second) = (mark.display(), job[0].pid, job[1].pid);
    let text = format!("echo {first}; [ -e {mark} ] || {{ : >{mark}; exit 1; }}; echo {second}");
    // The shell reads the file that the first argument names.
    std::fs::create_dir(&script).unwrap();
    std::fs::write(script.join("listpids"), text).unwrap();
    std::os::unix::fs::symlink("/bin/sh", script.join("scontrol")).unwrap();
    let agent = world.start(world.command("agent --node n0").env("PATH", &script).current_dir(&script));
    let plan = json!({ "do": "status", "nodes": { "n0": {} }, "slurm": "7" });
    let answer: Value = serde_json::from_str(&agent.ask(json!({ "step": "status", "plan": plan }))).unwrap();
    assert_eq!(answer["done"]["processes"].as_array().map(Vec::len), Some(2), "{answer}");
}

fn a_node_that_lacks_host_memory_has_another_job_spill(world: World) {
    let (cgroup, world) = (Cgroup::new("nodes"), world.without_keeper());
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let parked = cgroup.puppet(&node(&world, 1), &format!("--spill {}", folder.path().display()));
    let (job, cluster) = ([node(&world, 0).puppet(""), cgroup.puppet(&node(&world, 1), "")], Cluster::new(&world, 2));
    parked.obey("alloc 0 96M");
    job.iter().for_each(|process| _ = process.obey("alloc 0 48M"));
    parked.suspend("");
    cgroup.leave(job[1].pid, 48 * MIB);
    cluster.ok(&plan("suspend", &job, &[]));
    assert_eq!(number(&parked.status(), "disk_bytes"), 96 * MIB);
    cgroup.limit(4096 * MIB);
    cluster.ok(&plan("resume", &[], &job));
    job.iter().for_each(Job::verify);
}

fn a_node_without_room_is_named_and_all_stay_suspended(world: World) {
    let world = world.with("GPUNAP_SIM_MEMORY", (64 * MIB).to_string());
    let (job, cluster, other) = (puppets(&world, 3, "alloc 0 4M"), Cluster::new(&world, 3), node(&world, 1).puppet(""));
    cluster.ok(&plan("suspend", &job, &[]));
    let mut resume = plan("resume", &[], &job);
    // The room goes after the check, so the others have loaded, and then it is missing at the check.
    for _ in 0..2 {
        let last = cluster.run_with(&resume, |step| {
            if step == "move" {
                other.obey("hog");
            }
            Then::Pass
        });
        assert_refused(&last, "no_gpu_memory", &["n1"], "the job stays suspended");
        assert!(job.iter().all(|process| process.state() == "suspended"));
    }
    assert_eq!(gpunap_simctl::restores(job[0].pid).unwrap(), 1);
    resume["options"]["wait"] = json!(600);
    let last = cluster.run_with(&resume, |step| {
        if step == "undo" {
            other.obey("unhog");
        }
        Then::Pass
    });
    assert_eq!(last["result"]["done"], "resumed", "{last}");
    job.iter().for_each(Job::verify);
}

fn a_step_that_fails_on_one_node_is_undone_on_all(world: World) {
    let (job, cluster) = (puppets(&world, 2, "alloc 0 4M"), Cluster::new(&world, 2));
    let mut suspend = plan("suspend", &job, &[]);
    let fault = Fault::fail(999).call("cuCheckpointProcessCheckpoint").arm(job[1].pid).unwrap();
    assert_refused(&cluster.run(&suspend), "failed", &["n1"], "the job is as it was");
    assert!(fault.hit().is_some() && job[0].status()["checkpoints"] == 1);
    assert!(job.iter().all(|process| process.state() == "running"));
    job[0].obey("block");
    suspend["options"]["timeout"] = json!(1);
    let last = cluster.run(&suspend);
    // On a machine that is slow enough, the other misses the last round too.
    assert!(last["error"]["kind"] == "timeout" && last["error"]["nodes"][0] == "n0", "{last}");
    job[0].obey("unblock");
    job.iter().for_each(Job::verify);
}

fn a_job_in_two_states_is_mended_either_way(world: World) {
    let (job, cluster) = (puppets(&world, 2, "alloc 0 4M"), Cluster::new(&world, 2));
    let (mut suspend, resume) = (plan("suspend", &job, &[]), plan("resume", &[], &job));
    assert_refused(&cluster.run(&resume), "wrong_state", &[], "running already");
    job[0].suspend("--keep-context");
    assert_eq!(cluster.ok(&plan("status", &job, &[]))["state"], "mixed");
    assert!(cluster.ok(&suspend)["nodes"]["n0"]["out"].is_null());
    assert_refused(&cluster.run(&suspend), "wrong_state", &[], "suspended already");
    suspend["options"]["contexts"] = json!("free");
    assert_eq!(cluster.ok(&suspend)["nodes"]["n0"]["out"]["context_stays"], false);
    job[0].resume("");
    cluster.ok(&resume);
    job.iter().for_each(Job::verify);
}

fn jobs_that_do_not_fit_together_are_switched_on_all_nodes_or_none(world: World) {
    let world = world.with("GPUNAP_SIM_MEMORY", (64 * MIB).to_string());
    let (cluster, script) = (Cluster::new(&world, 3), "alloc 0 12M; alloc 1 12M; alloc 2 12M");
    // The second job is on two of the three nodes.
    let two = puppets(&world, 2, script);
    cluster.ok(&plan("suspend", &two, &[]));
    let one = puppets(&world, 3, script);
    for phase in ["move", "commit"] {
        let disturbed = Cluster::new(&world, 3);
        let last = disturbed.run_with(&plan("switch", &one, &two), |step| {
            if step == phase {
                disturbed.agents.borrow_mut()[1].kill();
            }
            Then::Pass
        });
        assert_refused(&last, "failed", &["n1"], "its agent has ended");
        settle(&world, &one, "running");
        settle(&world, &two, "suspended");
    }
    for (out, incoming) in [(&one, &two), (&two, &one)] {
        assert_eq!(when_free(&cluster, &plan("switch", out, incoming))["result"]["done"], "switched");
        assert!(out.iter().all(|process| process.state() == "suspended"));
        incoming.iter().for_each(Job::verify);
    }
}

fn bad_plans_are_refused_by_name(world: World) {
    let (job, cluster) = (puppets(&world, 1, "alloc 0 4M"), Cluster::new(&world, 1));
    let nodes = json!({ "n0": { "out": [job[0].pid] } });
    for (plan, words) in [
        (json!({ "do": "nap", "nodes": nodes }), "unknown variant `nap`"),
        (json!({ "do": "suspend", "nodes": {} }), "names no node"),
        (json!({ "do": "suspend", "nodes": nodes, "slurm": "1,2" }), "not a Slurm job's id"),
        (json!({ "do": "resume", "nodes": nodes }), "takes no \"out\""),
        (json!({ "do": "suspend", "nodes": nodes, "options": { "lease": 0 } }), "at least 100ms"),
        (json!({ "do": "suspend", "nodes": nodes, "options": { "timeout": -1 } }), "negative"),
        (json!({ "do": "suspend", "nodes": nodes, "options": { "ful": true } }), "unknown field `ful`"),
    ] {
        assert_refused(&cluster.run(&plan), "failed", &[], words);
    }
    let on = |pid: u32| json!({ "do": "suspend", "nodes": { "n0": { "out": [pid] } } });
    assert_refused(&cluster.run(&on(i32::MAX as u32)), "no_job", &["n0"], "there is no process");
    assert_refused(&cluster.run(&on(world.start(&mut world.under("cat")).pid)), "no_job", &[], "on any node");
    for words in ["suspend --slurm 1,2", "resume --slurm 1 4242", "status --lease 5s", "suspend --slurm 1 --lease 0"] {
        assert_eq!(world.gpunap(words).status.code(), Some(exit::USAGE), "{words}");
    }
    world.clone().with("PATH", world.path("empty")).gpunap("status --slurm 1").refused(exit::UNSUPPORTED, "squeue");
    job[0].verify();
}

fn a_job_with_ranks_on_other_nodes_is_refused_a_snapshot(world: World) {
    let job = world.clone().with("WORLD_SIZE", "16").with("LOCAL_WORLD_SIZE", "8").puppet("alloc 0 4M");
    let store = world.path("store");
    job.gpunap(&format!("snapshot --to {}", store.display())).refused(exit::UNSUPPORTED, "other nodes (WORLD_SIZE=16)");
    assert!(!store.exists());
    let doctor = |world: World| world.gpunap(&format!("doctor --json {}", job.pid)).json()["can_snapshot"].take();
    assert_eq!([world.clone(), world.clone().with("GPUNAP_ONE_NODE", "1")].map(doctor), [false, true]);
    job.cycle();
    job.verify();
}
