//! Dirty tracking: what is predicted, when a scan is skipped, and that the data always comes back.

use std::time::Duration;

use gpunap_protocol::job::Request;
use gpunap_protocol::socket;
use serde_json::{Value, json};

use crate::support::{CHUNK, Job, MIB, World, eventually, exit, number, programs};

cases! {
    proved_writes_are_all_that_is_scanned: sim_both, gpu;
    shadow_mode_copies_without_scanning: sim_both, gpu;
    every_way_to_load_and_launch_is_proved: sim, gpu;
    launches_through_the_runtime_are_proved: gpu;
    every_shape_of_copy_and_fill_is_proved: sim, gpu;
    guessed_and_unknown_writes_fall_back_to_a_scan: sim, gpu;
    later_launches_are_judged_like_the_first: sim, gpu;
    a_wrong_guess_is_counted_and_loses_nothing: sim, gpu;
    graphs_follow_their_updates: sim, gpu;
    new_and_aliased_memory_is_not_taken_for_clean: sim, gpu;
    lent_memory_is_never_clean: sim;
    a_miss_among_proofs_ends_all_skipping: sim, gpu;
    private_tables_end_skipping: sim;
    scan_mode_tracks_nothing: sim;
    by_default_tracking_stays_on_where_it_spares_scans: sim, gpu;
    by_default_private_tables_stand_tracking_down: sim;
    a_runtime_program_stands_down_and_is_explained: gpu;
    tracking_rests_after_a_guess_until_the_next_checkpoint: sim;
    muted_writes_go_unnoted_and_are_not_lost: sim, gpu;
    endless_launches_take_bounded_memory: sim;
    a_file_is_explained_without_a_gpu: sim;
}

/// The size of the scribe's two buffers.
const ALL: u64 = 16 * MIB;

/// `tests/programs/scribe.c` after its first checkpoint.
fn scribe(world: &World, mode: &str) -> Job {
    let program = programs::linked(source!("scribe.c"), &[]);
    let job = world.start(&mut world.under_with(&format!("--dirty={mode}"), program)).ready("");
    assert_eq!(number(&job.cycle(), "scanned_bytes"), ALL);
    job
}

fn explain(job: &Job) -> Value {
    job.gpunap("explain --json").json()["processes"][0].take()
}

#[track_caller]
fn writer(explanation: &Value, name: &str) -> Value {
    let found = explanation["writers"].as_array().unwrap().iter().find(|writer| writer["name"] == name);
    found.unwrap_or_else(|| panic!("no {name} in {explanation}")).clone()
}

/// Has the scribe obey `script`, and makes a cycle that must bring its data back. Returns the tier, and the chunks
/// that were predicted beforehand, scanned and moved.
#[track_caller]
fn round(job: &Job, script: &str) -> (String, [u64; 3]) {
    job.obey(script);
    // This also waits for the analysis.
    let dirty = explain(job)["dirty"].take();
    let (before, report) = (job.obey("sum"), job.cycle());
    assert_eq!(job.obey("sum"), before, "after {script}");
    let bytes = [number(&dirty, "predicted_bytes"), number(&report, "scanned_bytes"), number(&report, "moved_bytes")];
    (dirty["tier"].as_str().unwrap().into(), bytes.map(|bytes| bytes / CHUNK))
}

fn proved(chunks: [u64; 3]) -> (String, [u64; 3]) {
    ("proved".into(), chunks)
}

fn proved_writes_are_all_that_is_scanned(world: World) {
    let job = scribe(&world, "verified");
    assert_eq!(round(&job, ""), proved([0, 0, 0]));
    // The launch has threads to spare, which its guard keeps from the next chunk.
    assert_eq!(round(&job, &format!("stamp {} 5; stamp {} 6", 3 * CHUNK - 20, 9 * CHUNK - 20)), proved([3, 3, 3]));
    job.obey("stamp 1M 1");
    assert_eq!(
        job.status()["dirty"],
        json!({"mode": "verified", "tier": "proved", "predicted_bytes": CHUNK, "missed_bytes": 0})
    );
    assert!(job.gpunap("status").ok().contains("64.0 KiB"));
    let checked = job.suspend("--check");
    assert_eq!(["scanned_bytes", "predicted_bytes", "missed_bytes"].map(|key| number(&checked, key)), [ALL, CHUNK, 0]);
    job.resume("");

    let explanation = explain(&job);
    let stamp = writer(&explanation, "stamp");
    assert_eq!(["launches", "proved", "predicted_bytes"].map(|key| number(&stamp, key)), [3, 3, 4 * CHUNK]);
    assert_eq!(stamp["since_checkpoint"]["launches"], 0);
    assert_eq!(explanation["launch_shares"]["proved"], 1.0);
    assert_eq!(explanation["last_checkpoint"]["changed_bytes"], CHUNK);
    assert!(job.gpunap("explain").ok().contains("100.0% proved"));
}

fn shadow_mode_copies_without_scanning(world: World) {
    let job = scribe(&world, "shadow");
    assert_eq!(round(&job, "stamp 1M 100; fill8 2M 1M"), proved([17, 0, 17]));
    assert_eq!(round(&job, ""), proved([0, 0, 0]));
    // The resume has fingerprinted the chunks that were copied unseen.
    assert_eq!(round(&job, "scatter 5M"), ("guessed".into(), [128, 256, 1]));
    assert_eq!(round(&job, "stamp 1M 100"), proved([1, 0, 1]));
}

fn every_way_to_load_and_launch_is_proved(world: World) {
    let job = scribe(&world, "verified");
    // On a GPU, the real runtime's wrapper has a case of its own.
    for way in
        ["file", "kernel", "function", "wrapper", "text"].into_iter().filter(|&way| !world.is_gpu || way != "wrapper")
    {
        let script = format!("load {way}; stamp 1M 40; packed 2M 40; configured {} 70", 3 * MIB - 4 * 69);
        assert_eq!(round(&job, &script), proved([4, 4, 4]), "loaded as {way}");
    }
}

fn launches_through_the_runtime_are_proved(world: World) {
    // A virtual architecture, since `native` leaves no PTX.
    let program = programs::build("nvcc", source!("runtime.cu"), &["-arch=compute_75"]);
    let job = world.start(&mut world.under_with("--dirty=verified", program));
    job.lines_until_ready();
    let explanation = explain(&job);
    let kernel = writer(&explanation, "_Z9add_indexPj");
    assert_eq!(["proved", "predicted_bytes"].map(|key| number(&kernel, key)), [1, 16 * MIB], "{explanation}");
    assert!(explanation["always_scans"].is_string(), "{explanation}");
    job.cycle();
    assert_eq!(job.ask("check"), "0 wrong, errors 0 0");
}

fn every_shape_of_copy_and_fill_is_proved(world: World) {
    let job = scribe(&world, "verified");
    // Each ends just inside its second chunk.
    let linear = ["upload", "copy", "peer", "fill8", "fill16", "fill32"];
    let script = (1..).zip(linear).map(|(at, verb)| format!("{verb} {} 64;", at * MIB - 60)).collect::<String>();
    assert_eq!(round(&job, &(script + "value 7M")), proved([13, 13, 13]));
    let pitch = 2 * CHUNK;
    assert_eq!(round(&job, &format!("fill2d 1M {pitch}; copy2d {} {pitch}", 2 * MIB + CHUNK - 1)), proved([9, 9, 9]));
    assert_eq!(round(&job, &format!("copy3d {} {pitch}", 9 * pitch + 5)), proved([6, 6, 6]));
}

fn guessed_and_unknown_writes_fall_back_to_a_scan(world: World) {
    let job = scribe(&world, "verified");
    assert_eq!(round(&job, "stamp 0 1; scatter 5M"), ("guessed".into(), [128, 256, 2]));
    assert_eq!(round(&job, "chase 6M"), ("unknown".into(), [256, 256, 1]));
    assert_eq!(round(&job, "stamp 0 1"), proved([1, 1, 1]));
    let explanation = explain(&job);
    assert_eq!(explanation["launch_shares"], json!({"proved": 0.5, "guessed": 0.25, "unknown": 0.25}));
    assert_eq!(["scatter", "chase"].map(|name| writer(&explanation, name)["tier"].take()), ["guessed", "unknown"]);
    assert_eq!(explanation["dirty"]["missed_bytes"], 0);
}

/// From its third launch on, a kernel that is never proved takes a shorter way into the journal.
fn later_launches_are_judged_like_the_first(world: World) {
    let job = scribe(&world, "verified");
    for _ in 0..3 {
        assert_eq!(round(&job, "scatter 5M"), ("guessed".into(), [128, 256, 1]));
        assert_eq!(round(&job, "chase 6M"), ("unknown".into(), [256, 256, 1]));
    }
    // The last word lies past the struct.
    for word in [7, 7, 1, 15, 16, 31, 32, 40, 41] {
        let predicted = if word < 41 { 256 } else { 128 };
        assert_eq!(round(&job, &format!("bundle 1M {word}")), ("guessed".into(), [predicted, 256, 1]), "word {word}");
    }
    let bundle = writer(&explain(&job), "bundle");
    assert_eq!(["guessed", "predicted_bytes"].map(|key| number(&bundle, key)), [9, 8 * ALL + ALL / 2]);
}

fn a_wrong_guess_is_counted_and_loses_nothing(world: World) {
    let job = scribe(&world, "shadow");
    assert_eq!(round(&job, "stray 1M"), ("guessed".into(), [128, 256, 1]));
    assert_eq!(explain(&job)["last_checkpoint"]["missed_bytes"], CHUNK);
    assert!(job.gpunap("status").ok().contains("64.0 KiB that predictions missed"));
    // A guess was never trusted, so its miss takes nothing from proofs.
    assert_eq!(round(&job, "stamp 0 1"), proved([1, 0, 1]));
}

fn graphs_follow_their_updates(world: World) {
    let job = scribe(&world, "verified");
    assert_eq!(round(&job, "record 1M; replay"), proved([3, 3, 3]));
    assert_eq!(round(&job, ""), proved([0, 0, 0]));
    // The fill repeats its value.
    assert_eq!(round(&job, "replay; replay"), proved([3, 3, 2]));
    assert_eq!(round(&job, "replay; retarget 4M; replay"), proved([4, 4, 3]));
    assert_eq!(round(&job, "replay"), proved([3, 3, 1]));
    // What is captured counts as written, so the capture gets a round of its own.
    assert_eq!(round(&job, "update 6M").1[2], 0);
    assert_eq!(round(&job, "replay"), proved([3, 3, 3]));
    assert_eq!(writer(&explain(&job), "graph replays")["proved"], 7);
}

fn new_and_aliased_memory_is_not_taken_for_clean(world: World) {
    let job = scribe(&world, "shadow");
    assert_eq!(round(&job, "alias 0"), proved([128, 128, 128]));
    assert_eq!(round(&job, "alias 3M"), proved([1, 0, 1]));
}

fn lent_memory_is_never_clean(world: World) {
    let lender = world.puppet("alloc 0 4M; alloc 1 2M");
    lender.cycle();
    let borrower = world.puppet(&format!("open 0 4M {}; fill 0 1M 100 7; free 0", lender.obey("export 0")));
    drop(borrower);
    assert_eq!(number(&lender.cycle(), "scanned_bytes"), 4 * MIB);
    lender.obey("assume 0 1M 100 7; verify");
}

fn a_miss_among_proofs_ends_all_skipping(world: World) {
    let job = scribe(&world, "verified");
    job.obey("unseen 1M");
    assert_eq!(number(&job.suspend("--check"), "missed_bytes"), CHUNK);
    job.resume("");
    assert_eq!(round(&job, "unseen 2M"), proved([0, 256, 1]));
    let explanation = explain(&job);
    assert_eq!(explanation["dirty"]["missed_bytes"], 2 * CHUNK);
    assert!(explanation["always_scans"].as_str().unwrap().contains("no proved write accounts for"));
}

fn private_tables_end_skipping(world: World) {
    assert_eq!(round(&scribe(&world, "verified"), "table runtime; unseen 1M"), proved([0, 256, 1]));
    let job = scribe(&world, "shadow");
    assert_eq!(round(&job, "table runtime"), proved([0, 0, 0]));
    assert_eq!(round(&job, "table other; unseen 1M"), proved([0, 256, 1]));

    let closed = world.path("libcublas.so.13");
    std::fs::copy(programs::c(source!("mute.c"), &["-shared"]), &closed).unwrap();
    let job = scribe(&world.clone().with("LD_PRELOAD", closed), "shadow");
    assert_eq!(round(&job, "table runtime; unseen 1M"), proved([0, 256, 1]));
    assert!(job.gpunap("explain").ok().contains("it has loaded libcublas.so.13"));
}

fn muted_writes_go_unnoted_and_are_not_lost(world: World) {
    let job = scribe(&world, "verified");
    let launches = || number(&writer(&explain(&job), "stamp"), "launches");
    let channel = socket::connect_to_job(job.pid).unwrap();
    for (muted, script, count) in [(false, "stamp 1M 1", 1), (true, "stamp 2M 1", 1), (false, "stamp 3M 1", 2)] {
        channel.ask::<()>(&Request::DisableTracking(muted)).unwrap();
        job.obey(script);
        assert_eq!(launches(), count);
    }
    channel.ask::<()>(&Request::DisableTracking(true)).unwrap();
    job.gpunap("suspend").refused(exit::BUSY, "try again");
    drop(channel);
    assert_eq!(round(&job, ""), ("unknown".into(), [ALL / CHUNK, ALL / CHUNK, 3]));
    assert_eq!(round(&job, "stamp 4M 1"), proved([1, 1, 1]));
}

fn scan_mode_tracks_nothing(world: World) {
    let job = scribe(&world, "scan");
    let before = job.obey("stamp 1M 1; sum");
    let explanation = explain(&job);
    assert_eq!((&explanation["writers"], &explanation["dirty"]["predicted_bytes"]), (&json!([]), &Value::Null));
    assert_eq!(
        ["scanned_bytes", "moved_bytes"].map({
            let report = job.cycle();
            move |key| number(&report, key)
        }),
        [ALL, CHUNK]
    );
    assert_eq!(job.obey("sum"), before);
    let misspelt = world.run(&mut world.under_with("--dirty=shade", "true"));
    assert!(misspelt.to_string().contains("the modes are verified, shadow and scan"));
}

fn by_default_tracking_stays_on_where_it_spares_scans(world: World) {
    let job = world.start(&mut world.under(programs::linked(source!("scribe.c"), &[]))).ready("");
    job.cycle();
    assert_eq!(round(&job, "stamp 1M 1"), proved([1, 1, 1]));
    let dirty = job.status()["dirty"].take();
    assert_eq!(
        (&dirty["mode"], &dirty["auto"], &dirty["stood_down"]),
        (&json!("verified"), &json!(true), &Value::Null)
    );
    assert_eq!(explain(&job)["sampled_seconds"], Value::Null);
}

/// Why a job's tracking has stood down.
#[track_caller]
fn stood_down(job: &Job) -> String {
    let dirty = job.status()["dirty"].take();
    assert!(dirty["mode"] == "scan" && dirty["tier"].is_null() && dirty["predicted_bytes"].is_null(), "{dirty}");
    dirty["stood_down"].as_str().unwrap().into()
}

/// Makes a cycle that must bring the scribe's data back, and returns the chunks that were scanned and moved.
#[track_caller]
fn scanned_and_moved(job: &Job) -> [u64; 2] {
    let (before, report) = (job.obey("sum"), job.cycle());
    assert_eq!((job.obey("sum"), number(&report, "missed_bytes")), (before, 0));
    ["scanned_bytes", "moved_bytes"].map(|key| number(&report, key) / CHUNK)
}

/// Explains a scribe that obeys `script` over and over meanwhile.
fn explain_during(world: &World, job: &Job, script: &str) -> Value {
    let mut asking = world.begin(&mut world.command(&format!("explain {} --json", job.pid)));
    while !asking.has_ended() {
        job.obey(script);
        std::thread::sleep(Duration::from_millis(20));
    }
    asking.finish().json()["processes"][0].take()
}

fn by_default_private_tables_stand_tracking_down(world: World) {
    let job = scribe(&world, "auto");
    let threads = || std::fs::read_dir(format!("/proc/{}/task", job.pid)).unwrap().count();
    let before = threads();
    job.obey("table runtime; stamp 1M 1; load file; record 4M; retarget 2M; replay; unseen 6M");
    assert!(stood_down(&job).contains("private tables"));
    // A connection's thread may linger, but one that analyses kernels would stay.
    eventually("no thread has been added", || threads() <= before);
    assert_eq!(scanned_and_moved(&job), [256, 4]);
    assert_eq!(explain(&job)["kernels"]["launches"], 0);

    let explanation = explain_during(&world, &job, "stamp 7M 1");
    let stamp = writer(&explanation, "stamp");
    assert!(explanation["sampled_seconds"] == 1.0 && number(&stamp, "guessed") > 0, "{explanation}");
    assert!(stamp["reason"].as_str().unwrap().contains("its code was not kept"), "{stamp}");
    job.obey("stamp 3M 1");
    assert_eq!(writer(&explain(&job), "stamp")["launches"], stamp["launches"], "the sample has ended");
    assert_eq!(scanned_and_moved(&job), [256, 2]);
    assert!(job.gpunap("explain").ok().contains("tracked for 1 s"));
}

fn a_runtime_program_stands_down_and_is_explained(world: World) {
    let job = world.start(&mut world.under(programs::build("nvcc", source!("runtime.cu"), &["-arch=compute_75"])));
    job.lines_until_ready();
    assert!(stood_down(&job).contains("private tables"));
    job.cycle();
    assert_eq!(explain(&job)["sampled_seconds"], 1.0);
    assert_eq!(job.ask("check"), "0 wrong, errors 0 0");
}

fn tracking_rests_after_a_guess_until_the_next_checkpoint(world: World) {
    let job = scribe(&world, "auto");
    for _ in 0..2 {
        // More calls than a page of the journal holds.
        job.obey("scatter 5M");
        (0..30).for_each(|_| drop(job.obey("value 5M;".repeat(40))));
        eventually("tracking rests", || job.status()["dirty"]["mode"] == "scan");
        assert!(stood_down(&job).contains("was not proved"));
        job.obey("stamp 1M 1");
        assert_eq!(scanned_and_moved(&job), [256, 2]);
        assert_eq!(round(&job, "stamp 2M 1"), proved([1, 1, 1]));
    }
}

fn endless_launches_take_bounded_memory(world: World) {
    let mute = programs::c(source!("mute.c"), &["-shared"]);
    let job = world.start(&mut world.under(programs::linked(source!("scribe.c"), &[mute.to_str().unwrap()])));
    let job = job.ready("stamp 0 1");
    let peak_kib = || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", job.pid)).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap()
    };
    explain(&job);
    let before = peak_kib();
    // Ten million launches take an unoptimised library a minute.
    let rounds: u64 = if cfg!(debug_assertions) { 2 } else { 50 };
    (0..rounds).for_each(|_| drop(job.obey("spin 20 10000")));
    assert_eq!(writer(&explain(&job), "stamp")["proved"], rounds * 200_000 + 1);
    // Keeping every launch would take over 100 bytes each.
    assert!(peak_kib() - before < 9 << 10, "{before} KiB have become {}", peak_kib());
}

fn a_file_is_explained_without_a_gpu(world: World) {
    let text = ".version 8.0\n.target sm_90\n.address_size 64\n.entry clear(.param .u64 out, .param .s32 at) {
        .reg .b32 %r<2>; .reg .b64 %rd<2>;
        ld.param.u64 %rd0, [out]; ld.param.s32 %r1, [at]; // from here on
        mov.u32 %r0, %tid.x; add.s32 %r0, %r0, %r1; mad.wide.s32 %rd1, %r0, 4, %rd0; st.global.u32 [%rd1], 0;\n}\n";
    let path = world.path("clear.ptx");
    let run = |contents: &[u8], options: &str| {
        std::fs::write(&path, contents).unwrap();
        world.gpunap(&format!("explain {} {options}", path.display()))
    };
    let launch = "--kernel clear --grid 1 --block 64,1,1 --args 0x10000,-2";
    let wide: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for contents in [text.as_bytes(), format!("\u{feff}{}", text.replace('\n', "\r\n")).as_bytes(), &wide] {
        let found = run(contents, &format!("{launch} --json")).json();
        assert_eq!((&found["tier"], &found["writes"]), (&json!("proved"), &json!([{"start": 0xfff8, "len": 256}])));
    }
    assert!(run(text.as_bytes(), launch).ok().contains("0xfff8..0x100f8"));
    assert_eq!(run(&text.as_bytes()[..150], &format!("{launch} --json")).json()["tier"], "unknown");
    run(text.as_bytes(), "--kernel clean --grid 1 --block 1").refused(exit::FAILED, "the module has clear");
    run(text.as_bytes(), "--kernel clear --grid 1 --block 1 --args 1").refused(exit::FAILED, "takes 2 argument(s)");
    run(text.as_bytes(), "").refused(exit::USAGE, "give --kernel");
}
