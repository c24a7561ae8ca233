//! End-to-end tests: the real command and library, driven as a user drives them.
//!
//! `TOPIC::sim::CASE` runs on the simulated driver. `TOPIC::gpu::CASE` is ignored, and needs a GPU and
//! `GPUNAP_TEST_GPU=1`. The binary carries its programs and needs only `cc`; `GPUNAP_TEST_BIN` names the command where
//! Cargo has not built it. `scripts/gpu-tests` runs the GPU cases.

#[macro_use]
mod support;

mod bad_input;
mod bucket;
mod built_in;
mod cluster;
mod cluster_support;
mod compression;
mod contexts;
mod control;
mod cycle;
mod dirty;
mod doctor;
mod dropin;
mod ending;
mod equal_chunks;
mod exactness;
mod faults;
mod fidelity;
mod files;
mod frameworks;
mod incremental;
mod ipc;
mod jobs;
mod launch;
mod layout;
mod logs;
mod policy;
mod profiler;
mod ranks;
mod replicas;
mod rootless;
mod routing;
mod scale;
mod serve;
mod sharing;
mod shortage;
mod snapshot;
mod snapshot_damage;
mod snapshot_kills;
mod snapshot_refusals;
mod snapshot_session;
mod snapshot_supervisor;
mod snapshot_support;
mod snapshot_suspended;
mod soak;
mod switch;
mod team;
mod tiers;
mod transparency;
mod version_1;
